"""What a user gets back."""

import dataclasses
from typing import Literal

from specjax.utils.errors import SpecjaxError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """One request's counters. Prefill gives the first token, and `rounds` counts the passes after it."""

    method: str
    lossless: bool
    backend: str
    prompt_tokens: int
    cached_tokens: int = 0  # of those, the ones whose KV an earlier request had left
    preemptions: int = 0  # times that it gave up its pages, and was resumed later
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    acceptance_histogram: tuple[int, ...] = ()  # the rounds that accepted no draft, one, two...
    kv_bytes_read: int = 0
    host_bytes_read: int = 0
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    rounded: str | None = None  # whose weights are int4 or int8, and whether the target's KV is
    choice: str | None = None  # what `auto` drafted with, and why
    note: str | None = None  # why the method could not work in full, or that the context cut the answer

    @property
    def mean_accepted_length(self) -> float:
        return accepted_length(self.accepted, self.rounds)


def accepted_length(accepted: int, rounds: int) -> float:
    """The mean number of tokens that a round gave, the target's own included."""
    return 1 + accepted / max(rounds, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logprob:
    """A token's log-probability under the target, before any bias, penalty, temperature or filter."""

    token_id: int
    logprob: float
    top: dict[int, float]  # by token id, the likeliest first


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptLogprob(Logprob):
    rank: int  # 1 for the likeliest token


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished request's output. `token_ids` ends with the token that stopped it, if one did.

    `text` omits that token and any stop string, unless the request has `include_stop_str_in_output`.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    stats: Stats
    logprobs: list[Logprob] | None = None  # if asked for, one for each of `token_ids`
    prompt_logprobs: list[PromptLogprob | None] | None = None  # if asked for; the first token has None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """New text for the request at `index`. Its last update carries the completion, or an error."""

    index: int
    text: str
    completion: Completion | None = None
    token_ids: list[int] = dataclasses.field(default_factory=list)  # since its last update
    logprobs: list[Logprob] | None = None  # if asked for, of the tokens since its last update
    text_offsets: list[int] | None = None  # the character of the whole text at which each of those starts
    error: SpecjaxError | None = None  # why this request alone failed
