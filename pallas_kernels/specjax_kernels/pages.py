"""The pool of pages that holds one layer's keys and values, in the layout that every backend reads.

Each token's key is followed by its value. One token is then one contiguous read, a page is one transfer, and
heads of 64 fill a TPU's 128 lanes.
"""

import dataclasses
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Int8, Shaped

from specjax_kernels.rows import NO_PAGE, Rows, window_start

# Distinct token positions in any order, for each KV head or for all. One outside the row selects nothing.
Selection: TypeAlias = Int[Array, "batch #kv_heads selected"]

NOWHERE = 2**30  # a position that no query sees

PAGE_SIZE = 128  # tokens; the default


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """One layer's KV. Every leaf has the pages as its first axis, so `jax.tree.map` can slice a pool.

    Pages of int8 come with `scales`: for each token, the factor of its key and then that of its value.
    """

    pages: Shaped[Array, "pages kv_heads page_size key_and_value"]
    scales: Float[Array, "pages kv_heads page_size 2"] | None = None

    @property
    def num_pages(self) -> int:
        return self.pages.shape[0]

    @property
    def kv_heads(self) -> int:
        return self.pages.shape[1]

    @property
    def page_size(self) -> int:
        return self.pages.shape[2]

    @property
    def head_dim(self) -> int:
        return self.pages.shape[3] // 2


def to_stored(values: Float[Array, "..."], dtype: jnp.dtype) -> Shaped[Array, "..."]:
    """Converts to the dtype of unscaled pages, in which uint16 stands for the bits of a bfloat16."""
    if dtype == jnp.uint16:
        return lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16)
    return values.astype(dtype)


def from_stored(stored: Shaped[Array, "..."]) -> Float[Array, "..."]:
    """The numbers that unscaled pages hold."""
    return lax.bitcast_convert_type(stored, jnp.bfloat16) if stored.dtype == jnp.uint16 else stored


def quantize(
    tokens: Float[Array, "*tokens key_and_value"],
) -> tuple[Int8[Array, "*tokens key_and_value"], Float[Array, "*tokens 2"]]:
    """Rounds each key and each value so that its largest channel becomes 127 or -127. NaN gives a NaN scale."""
    halves = tokens.astype(jnp.float32).reshape(*tokens.shape[:-1], 2, -1)
    largest = jnp.where(jnp.isnan(halves), jnp.inf, abs(halves)).max(-1)  # XLA's maximum may pass over NaN.
    # A product, because XLA may or may not turn a quotient into one, and the CPU kernel must round alike.
    scales = largest * (1 / 127) + (largest - largest)
    steps = jnp.round(halves / jnp.where(scales > 0, scales, 1.0)[..., None])
    return steps.astype(jnp.int8).reshape(tokens.shape), scales


def dequantize(pool: Pool) -> Float[Array, "*tokens key_and_value"]:
    """The keys and values that a pool stands for. Its leaves may have been gathered into any leading shape."""
    if pool.scales is None:
        return from_stored(pool.pages)
    return pool.pages.astype(jnp.float32) * pool.scales.repeat(pool.pages.shape[-1] // 2, axis=-1)


def by_slot(pool: Pool) -> Pool:
    """The same memory with one row for each slot, which is the place of one token in one KV head."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, leaf.shape[-1]), pool)


def take_slots(pool: Pool, slots: Int[Array, "*slots"]) -> Pool:
    return jax.tree.map(lambda leaf: jnp.take(leaf, slots, axis=0, mode="clip"), by_slot(pool))


def with_finite_values(
    keys: Float[Array, "*tokens dim"], values: Float[Array, "*tokens dim"], dtype: jnp.dtype
) -> Float[Array, "*tokens key_and_value"]:
    """Joins keys and values. Where either is NaN or too large for `dtype`, the key is NaN and the value 0.

    Only the queries that see such a token then get NaN. Attention ignores a masked key, but it multiplies a
    masked value by 0, so a NaN in the value of a rejected draft would spoil the tokens before it.
    """
    largest = float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.bfloat16).max)
    fits = (abs(keys) <= largest) & (abs(values) <= largest)
    overflow = jnp.where(fits, jnp.zeros_like(keys), jnp.inf)  # A constant NaN would trip `jax_debug_nans`.
    return jnp.concatenate([keys - (overflow - overflow), jnp.where(fits, values, 0.0)], axis=-1)


@jax.jit
def write(
    pool: Pool,
    keys: Float[Array, "tokens kv_heads dim"],
    values: Float[Array, "tokens kv_heads dim"],
    rows: Rows,
) -> Pool:
    """Stores each row's `count` tokens from position `start` on.

    A token is dropped if it belongs to no row, or if its row's table has no page for it.
    """
    entries, within = jnp.divmod(rows.positions, pool.page_size)
    page = jnp.take_along_axis(rows.table, entries, axis=1, mode="fill", fill_value=NO_PAGE)
    # A scatter drops an index past the end, but it would wrap a negative one.
    page = jnp.where(rows.live & (entries >= 0) & (page >= 0), page, pool.num_pages)
    page, within = rows.pack(page, len(keys), fill=pool.num_pages), rows.pack(within, len(keys))
    slots = (page[:, None] * pool.kv_heads + jnp.arange(pool.kv_heads)[None]) * pool.page_size + within[:, None]

    def scatter(leaf: Array, new: Array) -> Array:
        # Scattering whole rows of a matrix gives XLA no reason to choose another layout for the pool.
        return leaf.reshape(-1, leaf.shape[-1]).at[slots].set(new, mode="drop").reshape(leaf.shape)

    tokens = with_finite_values(keys, values, pool.pages.dtype)
    new = Pool(to_stored(tokens, pool.pages.dtype)) if pool.scales is None else Pool(*quantize(tokens))
    return jax.tree.map(scatter, pool, new)


def clamped_table(pool: Pool, rows: Rows) -> Int[Array, "batch table_width"]:
    """The rows' table with every entry inside the pool, for kernels that do not check what they read."""
    return rows.table.clip(0, pool.num_pages - 1)


def locate_selected(
    pool: Pool, rows: Rows, selected: Selection, window: int | None
) -> tuple[Int[Array, "batch kv_heads selected"], Int[Array, "batch kv_heads selected"]]:
    """Each selected token's slot in the pool, and its position.

    An entry that selects nothing gets the position `NOWHERE`. Its slot is that of the first token that the
    row may see, because any other slot might hold NaN.
    """
    first = 0 if window is None else window_start(rows.starts, window)[:, None, None]
    valid = (selected >= first) & (selected < rows.lengths[:, None, None])
    entries, within = jnp.divmod(jnp.where(valid, selected, first), pool.page_size)
    page = jnp.take_along_axis(clamped_table(pool, rows)[:, None], entries, axis=2, mode="clip")
    slots = (page * pool.kv_heads + jnp.arange(pool.kv_heads)[None, :, None]) * pool.page_size + within
    return slots, jnp.broadcast_to(jnp.where(valid, selected, NOWHERE), slots.shape)


def selected_ends(positions: Int[Array, "batch kv_heads selected"]) -> Int[Array, " batch"]:
    """Where each row's trailing empty entries begin, so that a small selection costs less than a large one."""
    return jnp.where(positions < NOWHERE, jnp.arange(1, positions.shape[2] + 1)[None, None], 0).max((1, 2))


def select_heads(pool: Pool, rows: Rows, kv_heads: Int[Array, " chosen"]) -> tuple[Pool, Rows]:
    """The same memory as a pool of one head, with a row for each request and chosen head. Nothing is copied."""
    if rows.offsets is not None:
        raise ValueError("select_heads takes only rectangular rows, which have no offsets")
    table = jnp.maximum(rows.table[:, None] * pool.kv_heads + kv_heads[None, :, None], NO_PAGE)
    lengths, starts, counts = (each.repeat(len(kv_heads)) for each in (rows.lengths, rows.starts, rows.counts))
    one_head = jax.tree.map(lambda leaf: leaf.reshape(-1, 1, *leaf.shape[2:]), pool)
    return one_head, Rows(table.reshape(-1, table.shape[-1]), lengths, starts, counts, rows.width)
