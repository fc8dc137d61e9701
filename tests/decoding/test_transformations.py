"""`generate` gives one device's tokens under a mask, a mesh, `shard_map`, `vmap` and `jax.export`."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import specjax
from specjax import Decoder, Params, Sampling, SpecjaxError
from tests.helpers import SMALL, TRAINED, CheapPages, outputs, pad

thorough, slow = pytest.mark.thorough, pytest.mark.slow
needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
ONE_LAYER = {"num_hidden_layers": 1}
ROWS = jax.P("data")
# The first four rows are alike, so that only their random streams tell them apart. The last two are greedy.
PROMPTS, LENGTHS = pad([[9, 3, 5]] * 4 + [[1, 2, 3, 4, 5, 1, 2], [8]])
BATCH = PROMPTS, LENGTHS, np.array([2, 2, 2, 2, 0, 0], np.float32)


def answer(params, prompts, lengths, temperature, seed=3, decoder=Decoder(), max_tokens=6):  # noqa: B008
    sampling = Sampling(temperature=temperature, seed=seed, ignore_eos=True)
    return specjax.generate(decoder, params, prompts, lengths, sampling, max_tokens=max_tokens)


jitted = jax.jit(answer, static_argnames="max_tokens")


def make_mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"data": 2, "model": 2}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=jax.devices()[:4])


def by_row(mesh, tree=BATCH):
    return jax.device_put(tree, jax.NamedSharding(mesh, ROWS))


def specs(params):
    return jax.tree.map(lambda leaf: leaf.sharding.spec, params)


def rows_in_each_matmul(program):
    return {
        int(rows)
        for rows in re.findall(r"= f32\[(\d+),\d+\]\S* custom-call.*specjax_linear", program.as_text())
    }


@pytest.fixture(scope="module")
def load(tiny_folder):
    folder = tiny_folder(**ONE_LAYER)
    return functools.cache(lambda **options: Params(specjax.load_model(folder, **{"backend": "cpu"} | options)))


@pytest.fixture(scope="module")
def expected(load):
    rows = outputs(jitted(load(), *BATCH))
    assert len(set(map(tuple, rows))) == len(rows)
    return rows


@thorough
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
def test_a_mask_allows_padding_on_either_side(load, expected, compiled):
    def masked(params, prompts, mask):
        sampling = Sampling(temperature=BATCH[2], seed=3, ignore_eos=True)
        return specjax.generate(
            Decoder(), params, prompts, attention_mask=mask, sampling=sampling, max_tokens=6
        )

    live = np.arange(7) < LENGTHS[:, None]
    shifted = (
        np.stack([np.roll(row, shift) for row, shift in zip(each, [4, 0, 2, 4, 0, 6], strict=True)])
        for each in (np.where(live, PROMPTS, -100), live.astype(np.int64))
    )
    assert outputs((jax.jit(masked) if compiled else masked)(load(), *shifted)) == expected


@pytest.mark.parametrize("function", [specjax.generate, specjax.prefill])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": [[0, 1]], "lengths": [1]}, "not both"),
        ({"attention_mask": [[1]]}, "prompts' shape"),
        ({"attention_mask": [[0, 2]]}, "attention_mask takes"),
        ({"attention_mask": [[-np.inf, 0.0]]}, "attention_mask takes"),
        ({"attention_mask": [[1, 0]]}, "prompts takes"),
    ],
)
def test_a_bad_mask_is_refused(load, function, arguments, message):
    with pytest.raises(SpecjaxError, match=message):
        function(Decoder(), load(), [[-100, 3]], max_tokens=2, **arguments)


@needs_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=thorough)])
def test_each_device_of_a_mesh_computes_only_its_own_rows(load, expected, kind):
    mesh = make_mesh(kind)
    arguments = load(mesh=mesh), *by_row(mesh)
    program = jitted.lower(*arguments).compile()
    result = program(*arguments)
    assert outputs(result) == expected
    assert rows_in_each_matmul(program) == {3, 3 * 7}  # in a round, and in prefill
    assert result.tokens.sharding.shard_shape((6, 6)) == (3, 6)


@thorough
@needs_devices
@pytest.mark.parametrize("kind", [pytest.param(AxisType.Auto, marks=slow), AxisType.Explicit])
def test_a_batch_need_not_divide(load, expected, kind):
    params = load(mesh=make_mesh(kind, data=4))
    program = jitted.lower(params, *BATCH).compile()
    assert outputs(program(params, *BATCH)) == expected
    assert rows_in_each_matmul(program) == {2, 2 * 7}


@slow
@needs_devices
def test_a_mesh_in_force_needs_no_jit(load, expected):
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        assert outputs(answer(load(mesh=mesh), *by_row(mesh))) == expected


@thorough
@needs_devices
@pytest.mark.parametrize(
    "options", [{}, {"check_vma": False}, pytest.param({"axis_names": {"data"}}, marks=slow)], ids=str
)
def test_one_seed_gives_one_devices_tokens_under_shard_map(load, expected, options):
    params = load(mesh=(mesh := make_mesh()))
    takes = jax.P() if "axis_names" in options else specs(params), ROWS, ROWS, ROWS
    mapped = jax.shard_map(answer, mesh=mesh, in_specs=takes, out_specs=ROWS, **options)
    with jax.set_mesh(mesh):
        assert outputs(jax.jit(mapped)(params, *BATCH)) == expected


@slow
@needs_devices
def test_a_seed_that_differs_between_devices_is_used_as_it_is(load, expected):
    mapped = jax.shard_map(
        jax.vmap(functools.partial(answer, load())), mesh=make_mesh(data=4), in_specs=ROWS, out_specs=ROWS
    )
    result = jax.jit(mapped)(*(each[:4, None] for each in BATCH), np.array([3, 4, 5, 3]))
    assert [row == expected[0] for row in result.tokens[:, 0].tolist()] == [True, False, False, True]


@thorough
@needs_devices
@pytest.mark.parametrize("method", ["streamed", "aspire", pytest.param("hspec", marks=slow)])
def test_methods_draft_on_a_mesh_as_on_one_device(tiny_folder, tiny_drafter, method):
    decoder = {
        "streamed": Decoder(
            specjax.ModelDrafter(), specjax.FixedLength(2), specjax.StreamedKV(chunk=4, tail=2)
        ),
        "aspire": Decoder(CheapPages(8, synchronized=True), specjax.FixedLength(3)),
        "hspec": Decoder(TRAINED["hspec"], specjax.FixedLength(2)),
    }[method]
    folder, drafter = tiny_folder(), tiny_drafter("hspec") if method == "hspec" else None
    batch = np.arange(48).reshape(2, 24), np.array([24, 20]), np.array([3.0, 3.0])

    def run(mesh):
        small = specjax.load_model(tiny_folder(**ONE_LAYER), mesh=mesh)
        weights = specjax.load_drafter(drafter, folder, mesh=mesh) if drafter else small
        return jitted(Params(specjax.load_model(folder, mesh=mesh), weights), *batch, 3, decoder, max_tokens=24)

    ours, alone = run(make_mesh(AxisType.Explicit)), run(None)
    assert (outputs(ours), ours.accepted.tolist()) == (outputs(alone), alone.accepted.tolist())
    assert 0 < alone.accepted.sum() < alone.drafted.sum()


@needs_devices
def test_a_model_that_does_not_fit_the_mesh_is_refused(load):
    params = load(mesh=(mesh := make_mesh()))

    def mapped(function, weights, rows):
        return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(weights, rows), out_specs=rows))(
            params, PROMPTS
        )

    generate, prefill = (
        functools.partial(each, Decoder(), max_tokens=2) for each in (specjax.generate, specjax.prefill)
    )
    for call, message in [
        (lambda: jitted(load(tensor_parallel=2), *by_row(mesh)), r"mesh model=2 \(Auto\), but.*data=2.*mesh="),
        (lambda: mapped(generate, jax.P(), ROWS), "own share"),
        (lambda: mapped(generate, specs(params), jax.P("model")), "other axes"),
        (lambda: mapped(prefill, specs(params), ROWS), "check_vma=False"),
        (lambda: load(mesh=mesh, tensor_parallel=2), "not both"),
        (lambda: load(mesh=4), "must be a Mesh"),
    ]:
        with pytest.raises(SpecjaxError, match=message):
            call()


@thorough
def test_nested_vmaps_run_as_one_batch(load):
    batches = jax.tree.map(lambda each: np.stack([each, each[::-1]]), BATCH)
    over_batches = jax.vmap(answer, (None, 0, 0, 0, None))
    arguments = load(), *batches, np.array([3, 4, 5])
    program = jax.jit(jax.vmap(over_batches, (None, None, None, None, 0))).lower(*arguments).compile()
    singly = [[jitted(load(), *each, seed).tokens for each in zip(*batches, strict=True)] for seed in (3, 4, 5)]
    np.testing.assert_array_equal(program(*arguments).tokens, singly)
    assert rows_in_each_matmul(program) == {36, 36 * 7}


@slow
@needs_devices
def test_vmap_may_map_an_explicitly_sharded_axis(load, expected):
    mesh = make_mesh(AxisType.Explicit)
    mapped = jax.jit(jax.vmap(lambda params, seed: answer(params, *BATCH, seed), (None, 0)))
    first, second = np.asarray(mapped(load(mesh=mesh), by_row(mesh, np.array([4, 3]))).tokens).tolist()
    assert first != second == expected


@slow
def test_vmap_may_map_the_weights(load, expected):
    both = jax.tree.map(lambda leaf: jnp.stack([jnp.zeros_like(leaf), leaf]), load())
    first, second = jax.jit(jax.vmap(lambda params: answer(params, *BATCH)))(both).tokens.tolist()
    assert first != second == expected


@thorough
def test_generate_runs_inside_scan_and_grad(load, expected):
    def loss(scale):
        def turn(total, seed):
            tokens = answer(load(), PROMPTS, LENGTHS, BATCH[2] * scale, seed).tokens
            return total + scale * tokens.sum().astype(jnp.float32), None

        return jax.lax.scan(turn, jnp.float32(0), jnp.array([3, 3]))[0]

    assert float(jax.jit(jax.grad(loss))(1.0)) == 2 * np.sum(expected)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=thorough)])
def test_an_exported_program_gives_the_same_tokens(load, expected, tiny, backend):
    params = load(backend=backend)
    exported = jax.export.deserialize(specjax.export(answer, params, *BATCH).serialize())
    assert outputs(specjax.call_exported(exported, params, *BATCH)) == expected
    with pytest.raises(SpecjaxError, match="exported for other arguments"):
        specjax.call_exported(exported, Params(tiny(backend, rope_theta=5e5, **ONE_LAYER)), *BATCH)


LOADER = """
import pathlib, sys, jax, numpy, specjax
blob, model, drafter = sys.argv[1:]
params = specjax.Params(specjax.load_model(model), specjax.load_drafter(drafter, model))
exported = jax.export.deserialize(pathlib.Path(blob).read_bytes())
sampling = specjax.Sampling(logit_bias={5: 1.0})
print(specjax.call_exported(exported, params, numpy.array([[9, 3]]), sampling).tokens)
"""


@slow
def test_another_process_runs_an_exported_trained_drafter(tiny_folder, tiny_drafter, tmp_path):
    def drafted(params, prompts, sampling):
        return specjax.generate(Decoder(TRAINED["dflash"]), params, prompts, sampling=sampling, max_tokens=4)

    folders = tiny_folder(), tiny_drafter("dflash")
    params = Params(specjax.load_model(folders[0]), specjax.load_drafter(*folders[::-1]))
    arguments = np.array([[9, 3]]), Sampling(logit_bias={5: 1.0})
    (tmp_path / "program").write_bytes(specjax.export(drafted, params, *arguments).serialize())
    printed = subprocess.check_output([sys.executable, "-c", LOADER, tmp_path / "program", *folders], text=True)
    plain = specjax.generate(Decoder(), params, arguments[0], sampling=arguments[1], max_tokens=4)
    assert printed.strip() == str(plain.tokens)


@thorough
@needs_devices
def test_the_manuals_page_runs(tiny_folder):
    page = (Path(__file__).parents[2] / "docs" / "jax.md").read_text()
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace(
            SMALL, str(tiny_folder(**ONE_LAYER))
        ),
        names,
    )
    alone = outputs(names["alone"])
    assert [outputs(names[each]) for each in ("on_mesh", "manual", "restored")] == [alone] * 3
    assert names["samples"].tokens[0].tolist() == names["alone"].tokens.tolist()
    assert alone[0] != alone[1]
