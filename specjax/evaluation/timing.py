"""Times engines on the same requests, interleaved so that drift in the machine touches all alike."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from specjax.engine import Engine, Request, Stats
from specjax.engine.results import accepted_length


@dataclasses.dataclass(frozen=True)
class Trial:
    """One pass of an engine over the requests. Prefill and decode speeds are per request."""

    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    total_tokens_per_second: float  # all output tokens over the wall clock, prefill included
    mean_accepted_length: float
    kv_bytes_per_token: float


@dataclasses.dataclass(frozen=True)
class Result(Trial):
    """Medians over the trials. `speedup` is the median of paired decode ratios to the first method."""

    method: str
    lossless: bool
    speedup: float


def run_trial(engine: Engine, requests: Sequence[Request]) -> Trial:
    start = time.perf_counter()
    stats = [completion.stats for completion in engine.generate(requests)]
    seconds = time.perf_counter() - start

    def total(counter: str) -> int:
        return sum(getattr(each, counter) for each in stats)

    decoded = total("rounds") + total("accepted")
    return Trial(
        prefill_tokens_per_second=total("prompt_tokens") / total("prefill_seconds"),
        decode_tokens_per_second=decoded / total("decode_seconds") if decoded else 0.0,
        total_tokens_per_second=(decoded + len(stats)) / seconds,
        mean_accepted_length=accepted_length(total("accepted"), total("rounds")),
        kv_bytes_per_token=total("kv_bytes_read") / max(decoded, 1),
    )


def warm_up(engine: Engine) -> Stats:
    """Compiles, and runs each program once."""
    return engine.generate(Request(prompt_token_ids=[0], max_tokens=4, ignore_eos=True)).stats


def compare(
    engines: Mapping[str, Engine], requests: Sequence[Request], repeats: int, on_trial: Callable[[], None]
) -> list[Result]:
    trials: dict[str, list[Trial]] = {method: [] for method in engines}
    lossless = {method: warm_up(engine).lossless for method, engine in engines.items()}
    for _ in range(repeats):
        for method, engine in engines.items():
            trials[method].append(run_trial(engine, requests))
            on_trial()
    baseline = [trial.decode_tokens_per_second for trial in next(iter(trials.values()))]

    def summarize(method: str, runs: list[Trial]) -> Result:
        medians = map(statistics.median, zip(*map(dataclasses.astuple, runs), strict=True))
        pairs = zip(runs, baseline, strict=True)
        speedup = statistics.median(run.decode_tokens_per_second / base if base else 1.0 for run, base in pairs)
        return Result(*medians, method=method, lossless=lossless[method], speedup=speedup)  # type: ignore[misc]

    return [summarize(method, runs) for method, runs in trials.items()]
