"""What `auto` expects a round to cost. Shapes give a first guess, which the engine's clock corrects.

Unlike ASPIRE's `Costs` this is a roofline, since whether a few more tokens are free is the whole question.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.core.costs import Work
from specjax.kv.paged import bytes_per_token
from specjax.models.load import weight_bytes
from specjax.models.parallel import TensorParallel

MOST_DRAFTERS = 3  # besides lookup
# Operations in the time that it takes to read a byte: 5 to 11 on two EPYCs, and as published for an H100.
ON_A_CPU, ON_AN_ACCELERATOR = 8, 250
TYPICAL_WIDTH = 5


class Roofline(NamedTuple):
    """In units of one read of the target's weights."""

    weights: Any
    token: Any
    key: Any
    pair: Any
    slot: Any  # a token's place in a compiled pass, live or not

    @classmethod
    def predicted(cls, parallel: TensorParallel, weight_dtype: DTypeLike, kv_dtype: jnp.dtype) -> "Roofline":
        byte = 1 / weight_bytes(parallel, weight_dtype)
        operation = byte / (ON_A_CPU if jax.default_backend() == "cpu" else ON_AN_ACCELERATOR)
        token, pair = 2 * weight_bytes(parallel, jnp.int8) * operation, pair_operations(parallel) * operation
        return cls(1.0, token, bytes_per_token(parallel, kv_dtype) * byte, pair, token / 12)

    def of(self, work: Work) -> Any:
        """For a whole batch's work. Arithmetic hides behind the read of the weights, with a rounded corner."""
        roof = ((self.weights * work.passes) ** 3 + (self.token * work.tokens) ** 3 + 1e-12) ** (1 / 3)
        return roof + self.key * work.keys + self.pair * work.pairs

    def reading_kv_dominates(self, rows: int, keys: int) -> bool:
        """Over all else in a verification. Only then can drafting on a part of the KV pay."""
        return self.key * keys > self.of(Work(1.0, TYPICAL_WIDTH * rows, 0.0, TYPICAL_WIDTH * keys))


CORRECTIONS = (
    len(Roofline._fields) + MOST_DRAFTERS
)  # one for each price, then one for each drafter's whole cost


def pair_operations(parallel: TensorParallel) -> int:
    """For a query and a key on one device: two products, and half as much again for the softmax."""
    return 6 * parallel.config.num_layers * parallel.heads()[0].size * parallel.config.head_dim
