"""What goes into the engine's core and what comes out of it. Both hold token ids, and no text."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from specjax.core.state import MAX_DRAFTS, Info
from specjax.engine.results import PromptLogprob
from specjax.sampling.settings import Sampling
from specjax.text.matcher import Matcher

FinishReason: TypeAlias = Literal["stop", "length", "error"]


@dataclasses.dataclass(eq=False)
class CoreRequest:
    """One request and its progress. The caller gives the first group of fields, and the core sets the rest."""

    prompt: list[int]
    max_length: int  # of the prompt and the output together
    sampling: Sampling = Sampling()
    _: dataclasses.KW_ONLY
    is_seeded: bool = False  # If not, the core draws a seed in the place of `sampling.seed`.
    logprobs: int | None = None  # how many alternatives to report with each token
    max_drafts: int = MAX_DRAFTS  # in one round
    cache_scope: str | None = None  # Only requests with the same scope share cached prefixes and outputs.
    share_output: bool = True  # If not, it neither reads the output cache nor enters it.
    matcher: Matcher | None = None  # of its grammar
    prompt_logprobs: int | None = None  # how many alternatives to report with each token of the prompt

    scores: list[PromptLogprob] = dataclasses.field(default_factory=list, init=False)  # from the second token
    first_admitted: float = dataclasses.field(default=0.0, init=False)  # by `time.perf_counter`
    output: list[int] = dataclasses.field(default_factory=list, init=False)
    cached_tokens: int = dataclasses.field(default=0, init=False)  # of the prompt, at the first admission
    preemptions: int = dataclasses.field(default=0, init=False)
    prefill_seconds: float = dataclasses.field(default=0.0, init=False)  # until the first token
    decode_start: float = dataclasses.field(default=0.0, init=False)  # by `time.perf_counter`
    unread: int = dataclasses.field(default=0, init=False)  # the tokens that its row has yet to prefill
    replays: bool = dataclasses.field(default=False, init=False)  # It resumes by decoding its output again.
    behind: int = dataclasses.field(default=0, init=False)  # the tokens of output that it has yet to replay
    # Under LongRoPE: the output that it had when it took the long factors, and the length at which it will.
    restarted_with: int = dataclasses.field(default=0, init=False)
    restarts_at: int | None = dataclasses.field(default=None, init=False)

    @property
    def limit(self) -> int:
        """The length at which its row ends."""
        return self.restarts_at or self.max_length

    @property
    def length(self) -> int:
        """The number of `tokens`."""
        return len(self.prompt) + len(self.output) - self.behind

    @property
    def tokens(self) -> list[int]:
        """The tokens that its row holds, or will hold when it is admitted."""
        return (self.prompt + self.output)[: self.length]

    @property
    def prefill_length(self) -> int:
        """The tokens that need KV before its row can decode. A round runs the newest token of output itself."""
        return max(len(self.prompt), self.length - 1)

    @property
    def needs_scores(self) -> bool:
        """Whether some of its `prompt_logprobs` are missing, so that it cannot skip a cached prefix."""
        return self.prompt_logprobs is not None and len(self.scores) < len(self.prompt) - 1

    def stops_at(self, token: int, eos_ids: Collection[int]) -> bool:
        """Whether its row ends at this token, as `commit` decides on the device."""
        if (stops := self.sampling.stop_token_ids) is not None and token in np.asarray(stops):
            return True
        return token in eos_ids and not self.sampling.ignore_eos

    def found(self, cached: int) -> None:
        """Notes that its new row already has the KV of this many tokens."""
        self.unread = self.prefill_length - cached
        if not self.preemptions:
            self.cached_tokens = cached

    def plan_restart(self, lengths: Sequence[int]) -> None:
        """Makes its row end at the first of these lengths that it has yet to pass through."""
        self.restarted_with = len(self.output)
        self.restarts_at = min((each for each in lengths if self.length < each < self.max_length), default=None)

    def rewind(self) -> None:
        """Prepares a request that has lost its row to be admitted again."""
        self.behind = len(self.output) - self.restarted_with if self.replays else 0

    def replay(self, tokens: list[int]) -> None:
        """Takes tokens that its row has made for the second time. If they differ, it stops replaying."""
        if tokens == self.output[-self.behind :][: len(tokens)]:
            self.behind -= len(tokens)
        else:
            self.replays = False


class CoreOutput(NamedTuple):
    """The tokens that one request gained from its prefill, which gives the first, or from one round."""

    request: CoreRequest
    tokens: list[int]
    # "stop" means that the last token is one that it `stops_at`, and "error" that the logits or its
    # grammar failed.
    finish_reason: FinishReason | None
    info: Info  # the counters and logprobs of the whole batch
    row: int  # the request's place in `info`


class CoreStats(NamedTuple):
    """The load on the core now, and three counters since it started."""

    running: int
    waiting: int
    taken: tuple[int, ...]  # the target's pages, the drafter's pages and the host's chunks that requests hold
    kv_usage: float  # the largest share that requests hold of any of those three pools
    rounds: int  # of the whole batch
    rows_decoded: int  # summed over those rounds
    preemptions: int
