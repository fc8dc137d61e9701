"""`jax.tree.map` over a `Model` gives the model of the mapped tensors, or one that is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import Decoder, Params, SpecjaxError
from specjax.models.checks import check_leaves
from tests.helpers import REPETITIVE, all_logits, outputs, run


def in_floats(function):
    """Applies a function as NumPy would in float32, and keeps each leaf's dtype."""
    return lambda *leaves: function(*(np.asarray(each, np.float32) for each in leaves)).astype(leaves[0].dtype)


def only(kind, function):
    return lambda a, b: function(np.asarray(a), np.asarray(b)) if jnp.issubdtype(a.dtype, kind) else a


@pytest.mark.parametrize("devices", [1, 3])
def test_arithmetic_on_packed_bfloat16_is_arithmetic_on_the_weights(tiny_folder, devices):
    """The sum also fills the padding of three devices' uneven shares, and every copy of a bias."""
    mixed = in_floats(lambda a, b: 0.75 * a + 0.25 * b + 0.02)
    folders = [tiny_folder(dtype="bfloat16", attention_bias=True, mlp_bias=True, seed=seed) for seed in (0, 1)]
    models = [specjax.load_model(each, backend="cpu", tensor_parallel=devices) for each in folders]
    ours = jax.device_put(jax.tree.map(mixed, *models), jax.tree.map(lambda leaf: leaf.sharding, models[0]))
    tensors = [load_file(each / "model.safetensors") for each in folders]
    widened = jax.tree.map(lambda each: each.astype(np.float32) if each.ndim == 1 else each, tensors)
    theirs = specjax.load_model(folders[0], weights=jax.tree.map(mixed, *widened), backend="cpu")
    ids = np.array([REPETITIVE])
    np.testing.assert_allclose(all_logits(ours, ids), all_logits(theirs, ids), atol=0.02 * (devices > 1))


@pytest.mark.parametrize(("packed", "cast"), [("bfloat16", np.float32), ("float32", jnp.bfloat16)])
def test_a_packed_model_that_was_cast_is_refused(tiny_folder, packed, cast):
    model = specjax.load_model(tiny_folder(), dtype=packed, backend="cpu")
    other = jax.tree.map(lambda leaf: np.asarray(leaf).astype(cast), model)
    with pytest.raises(SpecjaxError, match=f"packed in {packed}, but cast"):
        run("plain", Params(other), [REPETITIVE], 4)
    with pytest.raises(TypeError, match="cast to another dtype"):
        all_logits(other, np.array([REPETITIVE]))


@pytest.fixture(scope="module", params=["int4", "int8", "copy"])
def rounded(request, tiny, tiny_folder):
    if request.param == "copy":
        return [specjax.with_draft_weights(tiny(seed=seed)) for seed in (0, 1)]
    return [specjax.load_model(tiny_folder(seed=seed), **{request.param: True}) for seed in (0, 1)]


def test_arithmetic_on_rounded_matrices_is_refused(rounded):
    for function in [
        lambda a, _: np.asarray(a).astype(jnp.bfloat16),
        lambda a, b: 0.9 * np.asarray(a) + 0.1 * np.asarray(b),
        lambda a, b: np.asarray(a) + np.asarray(b),
        lambda a, _: np.zeros_like(a),
        in_floats(lambda a, _: 0.9 * a + 0.1 * a),
        only(jnp.floating, lambda a, b: a + (b - a) / 100),
        only(jnp.integer, lambda a, _: a * 2),
    ]:
        with pytest.raises(SpecjaxError, match="went through arithmetic"), np.errstate(invalid="ignore"):
            specjax.generate(Decoder(), Params(jax.tree.map(function, *rounded)), [[1]], max_tokens=1)


def test_rounded_matrices_may_be_moved(rounded):
    model = rounded[0]
    for move in (jax.device_get, jax.lax.stop_gradient, lambda tree: jax.device_put(tree, jax.devices()[1])):
        check_leaves(move(model))
    shapes = jax.eval_shape(lambda model: check_leaves(model) or model, model)
    assert jax.tree.structure(shapes) == jax.tree.structure(model)


def test_under_jit_a_broken_copy_fails_its_rows_until_it_is_made_again(tiny):
    doubled = jax.tree.map(lambda leaf: np.asarray(leaf) * 2, specjax.with_draft_weights(tiny()))
    broken, mended = (
        run("plain", Params(m), [REPETITIVE], 4) for m in (doubled, specjax.with_draft_weights(doubled))
    )
    assert (broken.failed.tolist(), outputs(broken)) == ([True], [[]])
    assert (mended.failed.tolist(), mended.lengths.tolist()) == ([False], [4])
