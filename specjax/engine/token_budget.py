"""Shares the tokens of a prefill pass between the decoding rows and the prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specjax.engine.core_request import CoreRequest
from specjax_kernels import Backend

FULL_ENOUGH = 0.75  # of a wide pass; fewer tokens take less time in narrow ones


class TokenBudget(NamedTuple):
    """A pass is compiled for `wide` tokens and, where padding takes time, for `narrow` ones too."""

    narrow: int
    wide: int
    prompts: int  # the most in one pass

    @classmethod
    def of(cls, backend: Backend, batch: int, tokens: int) -> "TokenBudget":
        has_two = not backend.skips_dead_rows and tokens > 2 * backend.prefill_chunk
        narrow = backend.prefill_chunk if has_two else tokens
        return cls(narrow, tokens, min(batch, backend.packed_prompts))

    def can_decode(self, rows: int) -> bool:
        """Whether this many decoding rows would leave the prompts half of a pass."""
        return 2 * rows <= self.wide

    def has_room(self, decoding: int, prompts: Sequence[CoreRequest]) -> bool:
        return len(prompts) < self.prompts and decoding + sum(each.unread for each in prompts) < self.wide

    def share_out(self, decoding: int, prompts: Sequence[CoreRequest], tail: int) -> tuple[int, list[int]]:
        """Returns the pass's width, and each prompt's tokens in it. Earlier prompts are served first.

        `tail` is how many of the first one's tokens stay on the device.
        """
        ends = decoding + np.cumsum([each.unread for each in prompts])
        # Each pass brings all of a streamed row's history over the link, which costs more than padding.
        rereads = prompts[0].length - tail > self.wide and prompts[0].unread > self.narrow
        is_wide = ends[-1] >= FULL_ENOUGH * self.wide or 2 * decoding > self.narrow or rereads
        width = self.wide if is_wide else self.narrow
        return width, np.diff(ends.clip(max=width), prepend=decoding).tolist()
