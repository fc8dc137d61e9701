"""Which keys a pass attends to. Every view leaves the KV where it is."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.models.parallel import BY_HEAD, REPLICATED
from specjax.utils.structs import pytree, static
from specjax_kernels import Rows, Selection, select_pages

# From a layer to what the kernels read there: some rows, and within them some tokens or all.
Keys: TypeAlias = Callable[[int], tuple[Rows, Selection | None]]


@pytree
class View:
    """Attends to the whole context. Its subclasses attend to less."""

    spec: ClassVar[jax.P] = REPLICATED  # how its arrays are sharded under tensor parallelism

    def keys(self, rows: Rows) -> Keys:
        return lambda layer: (rows, None)

    def tokens_read(self, lengths: Int[Array, " batch"], layers: int) -> Float[Array, " batch"]:
        """Returns how many keys rows of these lengths read, on average over layers and heads."""
        return lengths.astype(jnp.float32)


@pytree
class SomeTokens(View):
    """Attends to the same selected tokens in every layer and head."""

    positions: Int[Array, "batch selected"]

    def keys(self, rows: Rows) -> Keys:
        return lambda layer: (rows, self.positions[:, None])

    def tokens_read(self, lengths: Int[Array, " batch"], layers: int) -> Float[Array, " batch"]:
        return ((self.positions >= 0) & (self.positions < lengths[:, None])).sum(1, dtype=jnp.float32)


@pytree
class TokensByHead(View):
    """Attends to different tokens in each layer and KV head.

    All of them select equally many tokens, and the same newest ones.
    """

    positions: Int[Array, "layers batch kv_heads selected"]

    spec: ClassVar[jax.P] = BY_HEAD

    def keys(self, rows: Rows) -> Keys:
        return lambda layer: (rows, self.positions[layer])

    def tokens_read(self, lengths: Int[Array, " batch"], layers: int) -> Float[Array, " batch"]:
        return SomeTokens(self.positions[0, :, 0]).tokens_read(lengths, layers)


@pytree
class SomePages(View):
    """Restricts the `narrowed` rows to their `pages`, except in `dense_layer`.

    Other rows attend to everything.
    """

    pages: Int[Array, "batch selected"]
    narrowed: Bool[Array, " batch"]
    page_size: int = static()
    dense_layer: int | None = static()

    def keys(self, rows: Rows) -> Keys:
        few = select_pages(rows, self.pages, self.page_size)
        table = jnp.pad(few.table, ((0, 0), (0, rows.table.shape[1] - few.table.shape[1])))
        mixed = replace(
            rows,
            table=jnp.where(self.narrowed[:, None], table, rows.table),
            lengths=jnp.where(self.narrowed, few.lengths, rows.lengths),
            starts=jnp.where(self.narrowed, few.starts, rows.starts),
        )
        return lambda layer: (rows if layer == self.dense_layer else mixed, None)

    def tokens_read(self, lengths: Int[Array, " batch"], layers: int) -> Float[Array, " batch"]:
        held = (lengths[:, None] - self.pages * self.page_size).clip(0, self.page_size)
        few = jnp.where(self.narrowed, jnp.where(self.pages >= 0, held, 0).sum(1), lengths)
        dense = (self.dense_layer is not None) / layers
        return (1 - dense) * few.astype(jnp.float32) + dense * lengths.astype(jnp.float32)
