"""Times one engine on some requests."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from specjax.engine import Completion, Engine, Request, Stats
from specjax.engine.results import accepted_length
from specjax.engine.source import Source
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError

NOTHING_SHARED: dict[str, Any] = {"prefix_cache": False, "output_cache_tokens": 0}


class Answer(NamedTuple):
    completion: Completion
    ttft_seconds: float


@dataclasses.dataclass(frozen=True)
class Trial:
    answers: list[Answer]
    seconds: float
    rounds: int  # of the whole batch
    rows_decoded: int  # summed over those rounds
    kv_bytes_held: int  # the most that was held at once, on all devices
    host_bytes_held: int

    def then(self, later: "Trial") -> "Trial":
        held = max(self.kv_bytes_held, later.kv_bytes_held), max(self.host_bytes_held, later.host_bytes_held)
        decoding = self.rounds + later.rounds, self.rows_decoded + later.rows_decoded
        return Trial(self.answers + later.answers, self.seconds + later.seconds, *decoding, *held)

    @property
    def tokens(self) -> int:
        return sum(len(each.completion.token_ids) for each in self.answers)

    def total(self, counter: str) -> float:
        return sum(getattr(each.completion.stats, counter) for each in self.answers)

    @property
    def prefill_tokens_per_second(self) -> float:
        return self.total("prompt_tokens") / self.total("prefill_seconds")

    @property
    def decode_tokens_per_second(self) -> float:
        """The rate that one request sees, not that of the whole batch."""
        decoded = self.total("rounds") + self.total("accepted")
        return decoded / self.total("decode_seconds") if decoded else 0.0

    @property
    def total_tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def mean_accepted_length(self) -> float:
        return accepted_length(int(self.total("accepted")), int(self.total("rounds")))


class TimedEngine:
    """Times an `Engine`. It holds its KV only during a trial, so that any number can take turns on a device."""

    def __init__(self, model: str | Source, **settings: Any) -> None:
        """The arguments are `Engine`'s. Unless told otherwise, no request gains from an earlier one."""
        self.engine = Engine(model, **NOTHING_SHARED | settings)

    def tokenize(self, request: Request) -> list[int]:
        return self.engine.tokenize(request)

    def get_ready(self) -> Stats:
        """Compiles, and runs each program once."""
        stats = self.engine.generate(Request(prompt_token_ids=[0], max_tokens=4, ignore_eos=True)).stats
        self.engine.core.sleep()
        return stats

    @property
    def target(self) -> Model:
        return self.engine.core.params.target

    def require_room(self, requests: Sequence[Request]) -> None:
        """Refuses requests that would queue for KV, or end early for lack of it, since fewer rows would run."""
        plan, context = self.engine.setup.plan, self.engine.setup.max_context
        limits = [min(len(self.tokenize(each)) + each.max_tokens, context) for each in requests]
        limits, allocator = sorted(limits)[-plan.capacity.batch :], plan.allocator()
        for row, limit in enumerate(limits):
            if limit > plan.capacity.context or allocator.take(row, limit, limits[row + 1 :]) is None:
                raise SpecjaxError(
                    f"a batch of {len(limits)} at up to {limits[-1]:,} tokens does not fit: the KV budget "
                    f"holds {row} of its requests; lower the batch size or the context, or raise kv_tokens"
                )

    def trial(self, requests: Iterable[Request], steady: bool = False) -> Trial:
        """Reads a batch of prompts, and only then decodes.

        Under `steady` load, as many clients as there are rows each send a request when their last one ends.
        """
        core, plan, done = self.engine.core, self.engine.setup.plan, dict[int, tuple[Completion, float]]()
        core.prefill_first, before = not steady, core.stats()
        updates, held = self.engine.stream(list(requests)), (0, 0)
        core.wake_up()
        start = time.perf_counter()
        arrivals: list[float] = [start] * core.capacity.batch
        try:
            for update in updates:
                if update.error:
                    raise SpecjaxError(str(update.error))
                held = max(held, plan.bytes_in(core.stats().taken))
                if update.completion:
                    arrivals.append(time.perf_counter())
                    done[update.index] = update.completion, arrivals[-1]
        finally:
            core.sleep()
        after = core.stats()
        decoding = after.rounds - before.rounds, after.rows_decoded - before.rows_decoded
        return Trial(answers_in_order(done, arrivals, steady), arrivals[-1] - start, *decoding, *held)


def answers_in_order(
    done: dict[int, tuple[Completion, float]], arrivals: Sequence[float], steady: bool
) -> list[Answer]:
    """Returns the answers in request order, each with its time to first token.

    `done` holds each request's completion and the time of its end.
    """
    completions, ends = zip(*(done[index] for index in sorted(done)), strict=True)
    prefills = [each.stats.prefill_seconds for each in completions]
    if not steady:  # All arrive at once, and their prompts are read in turn.
        return list(map(Answer, completions, itertools.accumulate(prefills)))
    times = zip(completions, ends, arrivals, strict=False)
    waits = (end - each.stats.decode_seconds - arrival for each, end, arrival in times)
    return list(map(Answer, completions, map(max, prefills, waits)))
