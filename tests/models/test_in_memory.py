"""`load_model(weights=...)` gives the model that the same tensors give from files."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util
from jax.sharding import AxisType
from safetensors.numpy import load_file

import specjax
from specjax import SpecjaxError
from specjax.models import in_memory

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DOWN = "model.layers.1.mlp.down_proj.weight"
BIASES = {"attention_bias": True, "mlp_bias": True}
thorough = pytest.mark.thorough


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


def as_linen(tensors):
    def renamed(name, tensor):
        *module, _ = name.split(".")
        if name == EMBEDDING or tensor.ndim == 1:
            return (*module, "embedding" if name == EMBEDDING else "scale"), tensor
        return (*module, "kernel"), tensor.T

    return {"params": traverse_util.unflatten_dict(dict(renamed(*each) for each in tensors.items()))}


def with_a_list_of_layers(tensors):
    nested = traverse_util.unflatten_dict(tensors, ".")
    nested["model"]["layers"] = [nested["model"]["layers"][index] for index in "01"]
    return nested


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """A CPU's arrays then take the path of a GPU's, and none may be fetched."""
    monkeypatch.setattr(in_memory, "is_on_host", lambda array: isinstance(array, np.ndarray))
    monkeypatch.setattr(in_memory, "host_view", None)


@pytest.mark.parametrize(
    "held",
    [
        dict,
        jax.device_put,
        as_linen,
        with_a_list_of_layers,
        lambda tensors: traverse_util.flatten_dict(as_linen(tensors)),
        lambda tensors: traverse_util.flatten_dict(as_linen(tensors), sep="/"),
        lambda tensors: nnx.State(jax.tree.map(nnx.Param, as_linen(tensors)["params"])),
        lambda tensors: {f"_orig_mod.{name}": each for name, each in tensors.items()},
    ],
)
def test_arrays_need_only_a_config_and_compile_nothing(tiny, tiny_folder, tmp_path, compilations, held):
    shutil.copy(tiny_folder() / "config.json", tmp_path)
    assert_same(specjax.load_model(tmp_path, weights=held(tensors_in(tiny_folder(seed=1)))), tiny(seed=1))
    assert not compilations


@pytest.mark.parametrize(
    ("config", "options", "kind"),
    [
        (BIASES, {"tensor_parallel": 3, "dtype": "bfloat16"}, AxisType.Explicit),
        ({}, {"backend": "reference"}, AxisType.Auto),
        pytest.param({"family": "internlm2"}, {"int8": True}, AxisType.Explicit, marks=thorough),
        pytest.param({"family": "qwen3"}, {"tensor_parallel": 4, "int4": True}, AxisType.Auto, marks=thorough),
    ],
)
def test_sharded_arrays_are_packed_on_the_devices(tiny_folder, as_on_an_accelerator, config, options, kind):
    folder, mesh = tiny_folder(**config), jax.make_mesh((4,), ("fsdp",), (kind,), devices=jax.devices()[4:])
    arrays = jax.device_put(tensors_in(folder), jax.NamedSharding(mesh, jax.P("fsdp")))
    with jax.set_mesh(mesh):
        ours = specjax.load_model(folder, weights=arrays, **options)
    for array in arrays.values():
        assert array._npy_value is None  # JAX keeps here whatever it has fetched to the host.
        array.delete()
    assert_same(ours, theirs := specjax.load_model(folder, **options))
    for own, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert own.sharding.is_equivalent_to(other.sharding, own.ndim)


@pytest.mark.parametrize("kind", [None, pytest.param(AxisType.Auto, marks=thorough), AxisType.Explicit])
def test_traced_arrays_give_the_same_model(tiny_folder, kind):
    folder, mesh = tiny_folder(), kind and jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    arrays = jax.device_put(tensors_in(folder), mesh and jax.NamedSharding(mesh, jax.P("data")))

    def load(weights):
        return specjax.with_draft_weights(specjax.load_model(folder, weights=weights, mesh=mesh))

    assert_same(jax.jit(load)(arrays), load(None))


@pytest.mark.parametrize("path", ["numpy", "host", "device"])
def test_the_model_shares_no_memory_with_the_trainer(tiny, tiny_folder, request, path):
    arrays = tensors_in(tiny_folder())
    if path != "numpy":
        arrays = jax.device_put(arrays)
    if path == "device":
        request.getfixturevalue("as_on_an_accelerator")
    model = specjax.load_model(tiny_folder(), weights=arrays, backend="reference")
    theirs = {each.ctypes.data if path == "numpy" else each.unsafe_buffer_pointer() for each in arrays.values()}
    assert theirs.isdisjoint(leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(model))
    for array in arrays.values():
        array.fill(np.nan) if path == "numpy" else array.delete()
    assert_same(model, tiny("reference"))


def test_a_tied_head_may_be_given_twice_and_is_untied_if_it_differs(tiny, tiny_folder):
    folder = tiny_folder(tie_word_embeddings=True)
    tensors = tensors_in(folder)
    twice = specjax.load_model(folder, weights=tensors | {HEAD: tensors[EMBEDDING].copy()})
    assert_same(twice, tiny(tie_word_embeddings=True))
    assert_same(specjax.load_model(folder, weights=tensors_in(tiny_folder())), tiny())


def test_wrong_arrays_are_named(tiny_folder):
    good, donated = tensors_in(tiny_folder()), jnp.zeros((64, 128))
    donated.delete()
    for weights, message in [
        ({name.replace("down", "dawn"): each for name, each in good.items()}, r"lack .*down_proj.*hold .*dawn"),
        (good | {"value_head.weight": good[DOWN]}, "hold value_head.weight, which"),
        (good | {DOWN: good[DOWN].T}, r"down_proj.weight has shape \(128, 64\), not \(64, 128\)"),
        (good | {DOWN: good[DOWN].astype(np.int8)}, r"down_proj.weight. is int8\[64, 128\]"),
        (good | {DOWN: "text"}, "down_proj.weight. is 'text'"),
        (good | {DOWN: donated}, "down_proj.weight. has been donated"),
        (good | {f"module.{DOWN}": good[DOWN]}, "down_proj.weight. twice"),
        (good[DOWN], "must map"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            specjax.load_model(tiny_folder(), weights=weights)
