"""The tokens that one pass of a model runs."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from specjax.utils.structs import pytree, static
from specjax_kernels import Rows


@pytree
class TokenBatch:
    """A flat run of tokens. Each row has `count` of them from its `offset`, at positions from its `start`.

    A row with one token thus pays for one, whatever the others hold. Without `offsets`, row `i` begins at
    `i * width`, and packing is a mere reshape.
    """

    tokens: Int[Array, " tokens"]
    starts: Int[Array, " batch"]
    counts: Int[Array, " batch"]
    prompt_lengths: Int[Array, " batch"]  # Dynamic RoPE depends on them.
    width: int = static()  # the most tokens that one row may have
    offsets: Int[Array, " batch"] | None = None
    decoding: int = static(default=0)  # The last so many rows have at most one token each.
    # The most tokens that each row will ever run on this KV, if more than its prompt. LongRoPE depends on it.
    final_lengths: Int[Array, " batch"] | None = None

    @classmethod
    def of(
        cls,
        tokens: Int[Array, "batch width"],
        starts: Int[Array, " batch"],
        counts: Int[Array, " batch"],
        prompt_lengths: Int[Array, " batch"],
        max_tokens: int | None = None,
    ) -> "TokenBatch":
        """Takes the first `count` tokens of each row. The counts must not add up to more than `max_tokens`."""
        width = tokens.shape[1]
        if max_tokens is None or max_tokens >= tokens.size:
            return cls(tokens.reshape(-1), starts, counts, prompt_lengths, width)
        offsets = jnp.cumsum(counts, dtype=jnp.int32) - counts
        empty = cls(jnp.zeros(max_tokens, jnp.int32), starts, counts, prompt_lengths, width, offsets)
        return cls(empty.pack(tokens), starts, counts, prompt_lengths, width, offsets)

    @property
    def firsts(self) -> Int[Array, " batch"]:
        """Where each row begins in the run."""
        return jnp.arange(len(self.counts)) * self.width if self.offsets is None else self.offsets

    @property
    def positions(self) -> Int[Array, " tokens"]:
        return self.pack(self._layout.positions)

    @property
    def live(self) -> Bool[Array, " tokens"]:
        """Which entries of the run are some row's tokens. The others are padding."""
        if self.offsets is None:
            return self.pack(self._layout.live)
        return jnp.arange(len(self.tokens)) < self.counts.sum()

    def rows(self, table: Int[Array, "batch table_width"]) -> Rows:
        """Describes the batch to the kernels. Each row sees its earlier tokens, and its own."""
        lengths = self.starts + self.counts
        return Rows(table, lengths, self.starts, self.counts, self.width, self.offsets, self.decoding)

    def pack(self, x: Shaped[Array, "batch #width *rest"]) -> Shaped[Array, "tokens *rest"]:
        whole = jnp.broadcast_to(x, (len(x), self.width, *x.shape[2:]))
        return self._layout.pack(whole, len(self.tokens))

    def unpack(self, x: Shaped[Array, "tokens *rest"]) -> Shaped[Array, "batch width *rest"]:
        """Gives packed values a row each. Past a row's count, the values are meaningless."""
        return self._layout.unpack(x)

    def last(self, x: Shaped[Array, "tokens *rest"]) -> Shaped[Array, "batch *rest"]:
        """Picks the value at each row's last token."""
        return jnp.take(x, self.firsts + (self.counts - 1).clip(0), axis=0, mode="clip")

    @property
    def _layout(self) -> Rows:
        return self.rows(jnp.zeros((len(self.counts), 0), jnp.int32))
