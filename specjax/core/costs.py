"""What a pass of the target costs, after ASPIRE's model of step time (arXiv:2609.17943)."""

import dataclasses
from typing import NamedTuple

from jaxtyping import Array, ArrayLike, Float

from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part

Amount = Float[Array, "..."] | float


class Work(NamedTuple):
    """One request's part in some passes, in units of the whole target."""

    passes: Amount = 0.0  # reads of the weights, which a batch shares
    tokens: Amount = 0.0
    keys: Amount = 0.0  # tokens of KV read
    pairs: Amount = 0.0  # of a query and a key

    @classmethod
    def of_pass(cls, tokens: Amount, keys: Amount) -> "Work":
        return cls(1.0, tokens, keys, tokens * keys)

    def plus(self, other: "Work", times: Amount = 1.0) -> "Work":
        return Work(*(own + times * more for own, more in zip(self, other, strict=True)))


@part
class Costs:
    """Seconds for each pass, token run, token of KV read, and pair of a query and a key.

    `specjax calibrate` measures them. The defaults are predicted for an 8B model on an H100.
    """

    _: dataclasses.KW_ONLY
    per_pass: float = option(6e-3, 0, 1e6)
    per_token: float = option(2e-5, 0, 1e6)
    per_key: float = option(5e-8, 0, 1e6)
    per_pair: float = option(1e-9, 0, 1e6)

    def __post_init__(self) -> None:
        check_fields(self)

    def seconds(self, work: Work, rows: Amount = 1.0) -> Amount:
        """For a batch of so many like requests."""
        own = self.per_token * work.tokens + self.per_key * work.keys + self.per_pair * work.pairs
        return self.per_pass * work.passes + rows * own


def expected_speedup(acceptance: ArrayLike, drafts: ArrayLike, cost_ratio: ArrayLike) -> ArrayLike:
    """SparseSpec-L's efficiency formula (arXiv:2607.27735), for numbers or arrays.

    Args:
        acceptance: The share of all drafts that are accepted.
        drafts: Drafts a round.
        cost_ratio: A draft's time over a verification's, which is taken to equal a plain step's.
    """
    return (acceptance * drafts + 1) / (cost_ratio * drafts + 1)
