import jax
import numpy as np
import pytest

import specjax
from specjax import Engine
from tests.helpers import all_logits, ids, tokens


@pytest.mark.parametrize(("backend", "devices"), [("auto", 1), ("reference", 2)])
def test_a_rounded_model_is_close_but_not_equal_and_a_quarter_of_the_size(tiny, tiny_folder, backend, devices):
    rounded = specjax.load_model(
        tiny_folder(), dtype="float32", backend=backend, tensor_parallel=devices, int8=True
    )
    own, exact = (np.asarray(all_logits(model, np.arange(16)[None])) for model in (rounded, tiny()))
    assert 0 < np.linalg.norm(own - exact) < 0.08 * np.linalg.norm(exact)
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(model)) for model in (rounded, tiny())]
    assert sizes[0] < 0.33 * sizes[1]


def test_a_rounded_drafter_is_lossless_and_a_rounded_target_says_that_it_is_not(tiny_folder):
    settings, request = {"dtype": "float32", "page_size": 4, "prefill_chunk": 8}, [ids([9, 3], max_tokens=40)]
    plain, lossy = (
        Engine(tiny_folder(), method="plain", int8=each, **settings).generate(request)
        for each in ("none", "all")
    )
    drafted = Engine(
        tiny_folder(), draft_model=tiny_folder(), draft_length=4, int8="drafter", **settings
    ).generate(request)
    assert tokens(drafted) == tokens(plain)
    assert drafted[0].stats.mean_accepted_length > 3
    assert [each[0].stats.lossless for each in (drafted, lossy)] == [True, False]
