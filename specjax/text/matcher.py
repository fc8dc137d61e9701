"""Follows an output through a grammar with llguidance, and says which tokens may come next."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import UInt8

from specjax.text.grammar import cause_of
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import GrammarFailed, SpecjaxError

Bitmask: TypeAlias = UInt8[np.ndarray, " bytes"]  # Bit `t % 8` of byte `t // 8` allows token `t`.
KEPT_GRAMMARS = 64


def bitmask_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 8)


class Walk(NamedTuple):
    drafts: list[int]
    forced: list[bool]  # for each draft, whether the grammar chose it
    bitmasks: list[Bitmask]  # for the place of each draft, and for the next place if the output can reach it


class Matcher:
    """One request's place in its grammar."""

    def __init__(self, matcher: Any, vocabulary: int, eos_ids: Sequence[int]) -> None:
        self._matcher, self._vocabulary, self._eos_ids, self._followed = matcher, vocabulary, eos_ids, 0

    @property
    def error(self) -> GrammarFailed | None:
        """After an error llguidance allows only end-of-sequence, which must not pass for a whole answer."""
        if not self._matcher.is_error():
            return None
        return GrammarFailed(f"the grammar failed part of the way ({self._matcher.get_error()}); simplify it")

    def follow(self, output: Sequence[int]) -> None:
        """Moves to the end of the output. That is shorter than before if the request decodes it again."""
        if len(output) < self._followed:
            self._matcher.reset()
            self._followed = 0
        self._matcher.consume_tokens(output[self._followed :])
        self._followed = len(output)

    def bitmask(self) -> Bitmask:
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint8, bitmask_bytes(self._vocabulary))

    def walk(self, drafts: list[int], most: int) -> Walk:
        """Goes through a round's drafts and back, putting in forced tokens, up to `most` in all.

        Sampling stays exact, since no choice depends on the draft at its own place: a forced token stands there
        whatever was drawn, and an illegal draft stays, for the target to reject.
        """
        walk, matcher = Walk([], [], [self.bitmask()]), self._matcher
        while (place := len(walk.drafts)) < most and not matcher.is_stopped():
            forced = matcher.compute_ff_tokens()[:1]
            if forced and drafts[place : place + 1] != forced:
                drafts = walk.drafts + forced  # The later drafts followed another token.
            if place == len(drafts):
                break
            walk.drafts.append(token := drafts[place])
            walk.forced.append(bool(forced))
            is_legal = 0 <= token < self._vocabulary and walk.bitmasks[-1][token // 8] >> token % 8 & 1
            if not is_legal or token in self._eos_ids:
                break
            matcher.consume_token(token)
            walk.bitmasks.append(self.bitmask())
        matcher.rollback(len(walk.bitmasks) - 1)
        return walk


class Matchers:
    """Compiles grammars for one model, and keeps the latest. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos_ids = tokenizer, vocabulary, eos_ids
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)

    def check(self, grammar: str) -> None:
        """Raises if the grammar cannot be used. It stays compiled for `new`."""
        self._compiled(grammar)

    def new(self, grammar: str) -> Matcher:
        return Matcher(self._compiled(grammar).deep_copy(), self._vocabulary, self._eos_ids)

    @functools.cached_property
    def _tokens(self) -> Any:
        import llguidance

        name = self._tokenizer.name
        if not self._eos_ids:
            raise SpecjaxError(f"{name} has no end-of-sequence token, so a structured output could not end")
        try:
            return llguidance.LLTokenizer(self._tokenizer.to_json(), self._vocabulary, list(self._eos_ids))
        except ValueError as error:
            raise SpecjaxError(f"llguidance cannot use the tokenizer of {name}: {error}") from error

    def _compile(self, grammar: str) -> Any:
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        # Some faults show only in the first mask, and some only when a draft is taken back.
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed[list(self._eos_ids)] = 0
        trial = matcher.deep_copy()
        if allowed.any() and trial.consume_token(int(allowed.argmax())):
            trial.rollback(1)
        if trial.is_error():
            raise SpecjaxError(f"the schema or grammar cannot be used: {cause_of(trial.get_error())}")
        return matcher
