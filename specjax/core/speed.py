"""The rule by which every schedule picks a draft length: the most expected tokens for the round's time.

The schedules differ only in where they get each draft's chance, and each round's time.
"""

from typing import TypeVar

import numpy as np
from jaxtyping import Array, ArrayLike

Values = TypeVar("Values", Array, np.ndarray)


def chances_kept(chances: Values) -> Values:
    """Returns the probability that each draft is kept, which needs all earlier drafts to be kept too.

    `chances` are the probabilities for each draft, given that the earlier ones were kept.
    """
    return chances.cumprod(-1)


def speeds(chances: Values, times: Values) -> Values:
    """Returns the expected tokens for each unit of time, in rounds of one draft, two drafts and so on."""
    return (1 + chances_kept(chances).cumsum(-1)) / times


def expected_speedup(acceptance: ArrayLike, drafts: ArrayLike, cost_ratio: ArrayLike) -> ArrayLike:
    """SparseSpec-L's efficiency formula (arXiv:2607.27735), for numbers or arrays.

    Args:
        acceptance: The share of all drafts that are accepted.
        drafts: Drafts a round.
        cost_ratio: A draft's time over a verification's, which is taken to equal a plain step's.
    """
    return (acceptance * drafts + 1) / (cost_ratio * drafts + 1)
