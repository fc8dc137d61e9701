"""Rows, pools and writes, which every backend shares."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax_kernels import NO_PAGE, Backend, Pool, Rows, from_stored, select_heads, write
from specjax_kernels.pages import dequantize


def rows_of(table, starts, counts, width, offsets=None):
    lengths = np.add(starts, counts)
    arrays = (jnp.array(each, jnp.int32) for each in (table, lengths, starts, counts))
    return Rows(*arrays, width, offsets and jnp.array(offsets, jnp.int32))


def test_packing_keeps_each_rows_live_tokens_and_fills_the_gaps():
    rows = rows_of([[0]] * 4, starts=[0] * 4, counts=[2, 0, 3, 1], width=3, offsets=[1, 1, 3, 7])
    packed = rows.pack(jnp.arange(1, 13).reshape(4, 3), 9)
    assert packed.tolist() == [0, 1, 2, 7, 8, 9, 0, 10, 0]
    assert rows.unpack(packed).tolist() == [[1, 2, 0], [0, 0, 0], [7, 8, 9], [10, 0, 0]]
    assert rows.pack(rows.live, 9).tolist() == (packed > 0).tolist()


def test_rectangular_rows_are_packed_by_reshaping_alone():
    rows = rows_of([[0], [1]], starts=[0, 0], counts=[1, 3], width=3)
    program = jax.make_jaxpr(lambda rows, x: rows.pack(rows.unpack(x), 6))(rows, jnp.ones((6, 2)))
    assert {equation.primitive.name for equation in program.eqns} == {"reshape"}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.uint16])
def test_write_stores_only_live_tokens_and_drops_those_past_the_table(dtype):
    keys = jnp.arange(1.0, 10.0).reshape(9, 1, 1)
    rows = rows_of([[2, 0], [1, 3], [4, 5]], starts=[1, 3, 0], counts=[2, 3, 0], width=3)
    pages = from_stored(write(Pool(jnp.zeros((6, 1, 2, 2), dtype)), keys, -keys, rows).pages)
    expected = np.array([[2, 0], [0, 0], [0, 1], [0, 4], [0, 0], [0, 0]])
    np.testing.assert_array_equal(np.asarray(pages[:, 0], np.float32), np.stack([expected, -expected], -1))


def test_write_drops_tokens_that_have_no_row_or_no_page():
    keys = jnp.arange(1.0, 9.0).reshape(8, 1, 1)
    rows = rows_of([[1, NO_PAGE], [NO_PAGE, 2]], starts=[1, 1], counts=[3, 2], width=3, offsets=[1, 5])
    pages = write(Pool(jnp.zeros((4, 1, 2, 2), jnp.float32)), keys, keys, rows).pages
    assert pages[:, 0, :, 0].tolist() == [[0, 0], [0, 2], [7, 0], [0, 0]]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_each_backend_writes_the_same_bits(backend, dtype):
    rows = rows_of([[1, NO_PAGE], [3, 0], [2, 4]], [1, 1, 3], [3, 2, 3], width=3, offsets=[1, 5, 7])
    keys, values = np.random.default_rng(0).standard_normal((2, 10, 3, 20), np.float32)
    keys[5, 0, 0], values[5, 1, 19], values[6, 2, 3] = np.inf, np.nan, 3.4e38
    keys[5, 0, 1], keys[7, 0], keys[7, 1], values[7, 2] = -900, 0, 1e-30 * keys[7, 1], 1e37 * values[7, 2]
    values[8, 0] = [127, *np.arange(19) - 9.5]  # These are ties in int8.
    pool = jax.tree.map(jnp.ones_like, *backend.allocate(1, (5, 3, 2, 40), jnp.dtype(dtype)))
    pools = (jax.tree.leaves(each(pool, keys, values, rows)) for each in (jax.jit(backend.write), write))
    for leaves in zip(*pools, strict=True):
        np.testing.assert_array_equal(*(np.asarray(from_stored(each), np.float32) for each in leaves))


def test_int8_pages_hold_each_key_and_value_to_within_half_a_step(backend):
    (pool,) = backend.allocate(1, (2, 3, 2, 32), jnp.dtype(jnp.int8))
    random = np.random.default_rng(0)
    new = (random.standard_normal((2, 4, 3, 16)) * 10 ** random.uniform(-6, 6, (2, 4, 3, 1))).astype(np.float32)
    new[0, 1] = 0
    pool = write(pool, *new, rows_of([[0, 1]], starts=[0], counts=[4], width=4))
    held = np.asarray(dequantize(pool)).swapaxes(1, 2).reshape(4, 3, 2, 16).transpose(2, 0, 1, 3)
    assert (pool.pages.dtype, pool.scales.shape) == (jnp.int8, (2, 3, 2, 2))
    assert (abs(held - new) <= abs(new).max(-1, keepdims=True) / 253.9).all()


def test_selected_heads_keep_their_scales_and_their_missing_pages():
    scales = jnp.arange(12.0).reshape(2, 3, 1, 2)
    rows = rows_of([[1, NO_PAGE]], starts=[0], counts=[1], width=1)
    pool, rows = select_heads(Pool(jnp.zeros((2, 3, 1, 8), jnp.int8), scales), rows, jnp.array([0, 2]))
    np.testing.assert_array_equal(pool.scales[rows.table[:, 0], 0], scales[1, ::2])
    assert rows.table[:, 1].tolist() == [NO_PAGE] * 2


ROWS = Rows(np.zeros((2, 1), np.int32), *np.ones((3, 2), np.int32), width=3)
PAGES = np.zeros((1, 2, 4, 16), np.float32)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"q": np.zeros((2, 3, 2, 8), np.float32)}, "is not .tokens, heads, dim."),
        ({"q": np.zeros((5, 2, 8), np.float32)}, "need offsets"),
        ({"rows": dataclasses.replace(ROWS, offsets=np.zeros(1, np.int32))}, "table of 2 rows"),
        ({"pool": Pool(PAGES.astype(np.int8))}, "need scales"),
        ({"selected": np.zeros((2, 3, 1), np.int32)}, "a selection"),
        ({"window": 0}, "a window"),
    ],
)
def test_wrong_arguments_are_refused_before_they_reach_a_kernel(wrong, message):
    arguments = {"q": np.zeros((6, 2, 8), np.float32), "pool": Pool(PAGES), "rows": ROWS}
    with pytest.raises((TypeError, ValueError), match=message):
        Backend().attend(**arguments | wrong)
