import jax
import numpy as np
import pytest

import specjax
from specjax.utils import free_memory
from tests.expected import TINY
from tests.helpers import all_logits


@pytest.mark.parametrize("name", TINY)
def test_logits_match_transformers(tiny, name):
    case = TINY[name]
    logits = all_logits(tiny(**case.checkpoint), np.array([case.prompt_ids]))
    np.testing.assert_allclose(logits[0], case.logits, atol=2e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.5)])
@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_one_token_at_a_time_matches_transformers(tiny_folder, backend, dtype, tolerance):
    case = next(iter(TINY.values()))
    model = specjax.load_model(tiny_folder(**case.checkpoint), dtype=dtype, backend=backend)
    np.testing.assert_allclose(
        all_logits(model, np.array([case.prompt_ids]), 1)[0], case.logits, atol=tolerance
    )


def test_a_tied_head_is_stored_once(tiny):
    tied, untied = (jax.tree.leaves(tiny(tie_word_embeddings=tie)) for tie in (True, False))
    assert sum(leaf.nbytes for leaf in untied) - sum(leaf.nbytes for leaf in tied) == 64 * 64 * 4


@pytest.mark.parametrize(("option", "value"), [("dtype", "float64"), ("backend", "metal")])
def test_an_unknown_option_is_refused_by_name(tiny_folder, option, value):
    with pytest.raises(specjax.SpecjaxError, match=value):
        specjax.load_model(tiny_folder(), **{option: value})


def test_a_containers_page_cache_counts_as_free(tmp_path):
    files = {"memory.max": "1000", "memory.current": "900", "memory.stat": "anon 400\ninactive_file 500"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert free_memory.container_room(tmp_path) == 600
    (tmp_path / "memory.max").write_text("max")
    assert free_memory.container_room(tmp_path) is None
