"""Lays a ragged block's live tokens end to end, so that a row of one token does not pay for a wide one."""

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from specjax.models.transformer import TokenBatch


class Packing:
    """Between `[batch, width, ...]` and `[room, 1, ...]`. Where that would save nothing, it does nothing."""

    def __init__(self, block: TokenBatch, room: int | None) -> None:
        """The block must have no more live tokens than `room`."""
        self.block, self._slots = block, None
        batch, width = block.tokens.shape
        if room is None or room >= batch * width:
            return
        ends, places = jnp.cumsum(block.counts), jnp.arange(room)
        firsts = ends - block.counts
        self._rows: Int[Array, " room"] = (places[:, None] >= ends[None]).sum(1).clip(max=batch - 1)
        self._offsets = (places - firsts[self._rows]).clip(max=width - 1)
        self._slots = (firsts[:, None] + jnp.arange(width)[None]).clip(max=room - 1)
        starts, live = block.starts[self._rows] + self._offsets, (places < ends[-1]).astype(jnp.int32)
        self.block = TokenBatch(self.pack(block.tokens), starts, live, block.prompt_lengths[self._rows])

    def pack(self, x: Shaped[Array, "batch width *rest"]) -> Shaped[Array, "room 1 *rest"]:
        return x if self._slots is None else x[self._rows, self._offsets][:, None]

    def unpack(self, x: Shaped[Array, "room 1 *rest"]) -> Shaped[Array, "batch width *rest"]:
        """Past a row's count it holds other rows' values."""
        return x if self._slots is None else x[self._slots, 0]
