import numpy as np
import pytest

import specjax
from tests.helpers import DECODERS, generate, run, sparse_settings

pytestmark = pytest.mark.thorough

PROMPTS = np.ones((2, 8), np.int32)


def test_lengths_and_settings_do_not_recompile(tiny, compilations):
    params = specjax.Params(tiny(), tiny())
    run("draft", params, [[1], [2]], 7, width=8)
    assert compilations
    compilations.clear()
    run("draft", params, [[1, 2, 3], [4] * 8], 7, temperature=0.8, top_k=5, top_p=0.5, seed=9, ignore_eos=True)
    assert not compilations


def test_weights_are_arguments_rather_than_constants(tiny):
    def program_size(model):
        return len(
            generate.lower(DECODERS["draft"], specjax.Params(model, model), PROMPTS, max_tokens=4).as_text()
        )

    assert program_size(tiny(intermediate_size=8192)) < 1.02 * program_size(tiny())


@pytest.mark.parametrize("method", ["sparsespec-l", "aspire", "dustin"])
def test_no_sparse_program_copies_a_pool(tiny_folder, tmp_path, method):
    folder = tiny_folder(head_dim=128, max_position_embeddings=32768)
    settings = sparse_settings(tmp_path) | {"draft_length": None, "prefill_chunk": 16}
    engine = specjax.Engine(folder, draft_model=folder, method=method, **settings)
    runner = engine.core.runner
    for program in (runner.burst_program, runner.prefill_program):
        assert program.memory_analysis().temp_size_in_bytes < runner.state.kv.pools[0].pages.nbytes / 2


@pytest.mark.parametrize(
    ("backend", "window"),
    [("auto", 0), ("reference", 0), pytest.param("auto", 2**15, marks=pytest.mark.thorough)],
)
def test_no_program_copies_a_pool_or_a_weight(tiny_folder, backend, window):
    folder = tiny_folder(hidden_size=512, intermediate_size=2048, max_position_embeddings=32768)
    engine = specjax.Engine(
        folder, draft_model=folder, method="draft", draft_window=window, backend=backend, prefill_chunk=16
    )
    engine.warm_up()
    runner = engine.core.runner
    one_pool, one_matrix = runner.state.kv.pools[0].pages.nbytes, 2048 * 512 * 2
    for program in (runner.burst_program, runner.prefill_program, runner.admit_program):
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes >= 4 * one_pool
        assert memory.temp_size_in_bytes < (
            one_matrix if runner.params.target.backend.name == "cpu" else one_pool
        )
