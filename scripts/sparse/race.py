"""Methods take short turns at the same requests, so that drift in the machine touches all alike."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

import jax
import numpy as np

import specjax
from scripts.sparse.bench import Bench, Passage
from specjax import Decoder, Info, State
from specjax.engine.results import accepted_length

TURN = 16  # tokens a row
step = jax.jit(specjax.step, donate_argnames="state")


@dataclasses.dataclass
class Run:
    infos: list[Info] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    outputs: list[list[int]] = dataclasses.field(default_factory=list)

    def total(self, counter: str) -> float:
        return sum(float(getattr(info, counter).sum()) for info in self.infos)

    @property
    def rounds(self) -> int:
        return sum(int(np.count_nonzero(info.emitted)) for info in self.infos)

    @property
    def accepted_length(self) -> float:
        return accepted_length(int(self.total("emitted")) - self.rounds, self.rounds)

    @property
    def speed(self) -> float:
        return self.total("emitted") / self.seconds

    @property
    def kv_bytes_a_token(self) -> float:
        return self.total("kv_bytes_read") / self.total("emitted")


def pooled(runs: Sequence[Run]) -> Run:
    infos, outputs = ([each for run in runs for each in getattr(run, name)] for name in ("infos", "outputs"))
    return Run(infos, sum(run.seconds for run in runs), outputs)


def race(
    bench: Bench,
    decoders: Mapping[str, Decoder],
    passages: Sequence[Passage],
    questions: Sequence[str],
    max_tokens: int,
) -> dict[str, Run]:
    states = {name: bench.start(each, passages, questions, max_tokens) for name, each in decoders.items()}
    for name, state in states.items():  # With no row active, a step compiles and changes nothing.
        limits = np.asarray(state.limits).copy()
        idle, _ = step(decoders[name], bench.params, dataclasses.replace(state, limits=state.limits * 0))
        states[name] = jax.block_until_ready(dataclasses.replace(idle, limits=idle.limits + limits))

    runs = {name: Run() for name in decoders}
    for goal in range(TURN, max_tokens + TURN, TURN):
        for name, run in runs.items():
            while run.total("emitted") < goal * len(passages) and states[name].active.any():
                start = time.perf_counter()
                states[name], info = jax.block_until_ready(step(decoders[name], bench.params, states[name]))
                run.seconds += time.perf_counter() - start
                run.infos.append(jax.device_get(info))
    for name, run in runs.items():
        run.outputs = outputs(states[name])
    return runs


def outputs(state: State) -> list[list[int]]:
    rows = zip(*jax.device_get((state.tokens, state.prompt_lengths, state.lengths)), strict=True)
    return [tokens[start:end].tolist() for tokens, start, end in rows]


def ratios(races: Sequence[Mapping[str, Run]], name: str, peer: str) -> str:
    each = [runs[name].speed / runs[peer].speed for runs in races]
    return f"{np.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"


def show(races: Sequence[Mapping[str, Run]]) -> None:
    print("| Method | Drafts | Accepted length | KV bytes of plain's | Tokens/s | Speed-up | Plain's tokens |")
    runs = {name: pooled([each[name] for each in races]) for name in races[0]}
    for name, run in runs.items():
        same = sum(own == plain for own, plain in zip(run.outputs, runs["plain"].outputs, strict=True))
        print(
            f"| {name} | {run.total('drafted') / run.rounds:.2f} | {run.accepted_length:.2f} "
            f"| {run.kv_bytes_a_token / runs['plain'].kv_bytes_a_token:.3f} | {run.speed:.1f} "
            f"| {ratios(races, name, 'plain')} | {same} of {len(run.outputs)} |",
            flush=True,
        )
