"""Times one engine on some requests."""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from specjax.engine import Completion, Engine, Request, Stats
from specjax.engine.results import accepted_length
from specjax.engine.source import Source
from specjax.models.transformer import Model


class Answer(NamedTuple):
    completion: Completion
    ttft_seconds: float


@dataclasses.dataclass(frozen=True)
class Trial:
    answers: list[Answer]
    seconds: float
    kv_bytes_held: int  # the most that was reserved at once, on all devices
    host_bytes_held: int

    def then(self, later: "Trial") -> "Trial":
        held = max(self.kv_bytes_held, later.kv_bytes_held), max(self.host_bytes_held, later.host_bytes_held)
        return Trial(self.answers + later.answers, self.seconds + later.seconds, *held)

    def total(self, counter: str) -> float:
        return sum(getattr(each.completion.stats, counter) for each in self.answers)

    @property
    def prefill_tokens_per_second(self) -> float:
        return self.total("prompt_tokens") / self.total("prefill_seconds")

    @property
    def decode_tokens_per_second(self) -> float:
        """For each request."""
        decoded = self.total("rounds") + self.total("accepted")
        return decoded / self.total("decode_seconds") if decoded else 0.0

    @property
    def total_tokens_per_second(self) -> float:
        return sum(len(each.completion.token_ids) for each in self.answers) / self.seconds

    @property
    def mean_accepted_length(self) -> float:
        return accepted_length(int(self.total("accepted")), int(self.total("rounds")))


class Entrant(Engine):
    """An engine that holds its KV only while it is timed, so that any number can take turns on one device."""

    def __init__(self, model: str | Source, *, prefix_cache: bool = False, **settings: Any) -> None:
        """Unless told otherwise, every prompt pays for its whole prefill."""
        super().__init__(model, prefix_cache=prefix_cache, **settings)

    def get_ready(self) -> Stats:
        """Compiles, and runs each program once."""
        stats = self.generate(Request(prompt_token_ids=[0], max_tokens=4, ignore_eos=True)).stats
        self._start().set_aside()
        return stats

    @property
    def target(self) -> Model:
        return self._start().runner.params.target

    def trial(self, requests: Iterable[Request]) -> Trial:
        """As many clients as there are rows each send a request when their last one ends."""
        scheduler, done = self._start(), dict[int, tuple[Completion, float]]()
        updates, held = self.stream(list(requests)), (0, 0)
        scheduler.runner.wait_for_state()
        start = time.perf_counter()
        arrivals: list[float] = [start] * scheduler.runner.capacity.batch
        try:
            for update in updates:
                held = max(held, self._plan.bytes_in(scheduler.allocator.taken))
                if update.completion:
                    arrivals.append(time.perf_counter())
                    done[update.index] = update.completion, arrivals[-1]
        finally:
            scheduler.set_aside()
        return Trial(answers_in_order(done, arrivals), arrivals[-1] - start, *held)


def answers_in_order(done: dict[int, tuple[Completion, float]], arrivals: Sequence[float]) -> list[Answer]:
    return [
        Answer(
            completion,
            max(completion.stats.prefill_seconds, ended - completion.stats.decode_seconds - arrivals[index]),
        )
        for index, (completion, ended) in sorted(done.items())
    ]
