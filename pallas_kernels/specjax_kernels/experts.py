"""Lays out the rows of a mixture of experts, so that each tile of them meets one expert's matrix.

The experts' matrices are one tall matrix, in which each is padded to whole strips of every backend. So it is
packed, rounded and split like any other.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

EXPERT_COLUMNS = 128  # Each expert's columns are padded to a multiple of this.
LEAST_TILE, MOST_TILE = 16, 128  # rows


class Tiles(NamedTuple):
    owners: Int[Array, " tiles"]  # each one's expert; those past `used` repeat the last
    used: Int[Array, ""]
    places: Int[Array, " rows"]  # where each row lies in the tiles, or past their end if it has no expert
    size: int

    @classmethod
    def of(cls, experts: Int[Array, " rows"], count: int) -> "Tiles":
        rows = len(experts)
        size = min(max(LEAST_TILE, 1 << (rows // count).bit_length()), MOST_TILE)
        most = min(rows, count + rows // size)
        chosen = (experts[:, None] == jnp.arange(count, dtype=jnp.int32)[None]).astype(jnp.int32)
        ranks, tiles = chosen.cumsum(0, dtype=jnp.int32), -(-chosen.sum(0, dtype=jnp.int32) // size)
        ends = tiles.cumsum(dtype=jnp.int32)
        places = (chosen * (size * (ends - tiles)[None] + ranks - 1)).sum(1, dtype=jnp.int32)
        at = jnp.minimum(jnp.arange(most, dtype=jnp.int32), ends[-1] - 1)
        owners = (ends[None] <= at[:, None]).sum(1, dtype=jnp.int32)
        return cls(owners, ends[-1], jnp.where(experts < 0, most * size, places), size)

    def scatter(self, x: Float[Array, "rows depth"]) -> Float[Array, "tiles size depth"]:
        tiles = jnp.zeros((len(self.owners) * self.size, x.shape[1]), x.dtype)
        return tiles.at[self.places].set(x, mode="drop").reshape(-1, self.size, x.shape[1])

    def gather(self, tiles: Float[Array, "tiles size columns"]) -> Float[Array, "rows columns"]:
        """A row with no expert gets zeros. Unused tiles may hold anything."""
        return tiles.reshape(-1, tiles.shape[-1]).at[self.places].get(mode="fill", fill_value=0)
