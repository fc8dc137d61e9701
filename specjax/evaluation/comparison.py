"""Gives the same problems to every method in turn, so that drift in hardware speed affects all alike."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax

from specjax.engine import Request
from specjax.evaluation.agreement import cut_at, first_difference, logit_gap
from specjax.evaluation.datasets import naming
from specjax.evaluation.problems import Problem
from specjax.evaluation.reasoning import answer_in
from specjax.evaluation.records import BASELINE, Record
from specjax.evaluation.trials import Answer, TimedEngine, Trial
from specjax.evaluation.turns import Turn, excerpt
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError

T = TypeVar("T")

FAILURES = SpecjaxError, MemoryError, jax.errors.JaxRuntimeError


class Run(NamedTuple):
    answered: list[tuple[Turn, Answer]]
    trial: Trial  # Unlike `answered`, this includes the copies of requests that filled a batch.
    compile_seconds: float


@dataclasses.dataclass
class Comparison:
    """Compares the methods at one batch size and context.

    Each engine is compiled when it is first needed. One that fails to compile is not tried again.
    """

    makers: Mapping[str, Callable[[], TimedEngine]]  # by method, with the baseline first
    tokenizer: Tokenizer
    batch_size: int
    is_steady: bool
    ready: dict[str, TimedEngine | str] = dataclasses.field(default_factory=dict)

    def run(self, problems: Sequence[Problem]) -> list[Record]:
        """Runs the problems with every method, and returns a record for each method."""
        turns = [Turn(problem, 0, problem.request) for problem in problems]
        prepared = {name: self._prepare(name, turns) for name in self.makers}
        runs = {
            name: each if isinstance(each, str) else self._answer(name, turns, each)
            for name, each in prepared.items()
        }
        return [
            {"method": name}
            | ({"error": run} if isinstance(run, str) else self._record(name, run, runs[BASELINE]))
            for name, run in runs.items()
        ]

    def _prepare(self, name: str, turns: Sequence[Turn]) -> float | str:
        """Compiles a method's engine, and returns the seconds that took or why the method cannot run.

        An engine that has no room for the requests is not compiled.
        """
        if name in self.ready:
            return ready if isinstance(ready := self.ready[name], str) else 0.0
        try:
            engine = self.makers[name]()
            engine.require_room(self._filled(turns))
        except FAILURES as error:
            return cause(error)
        try:
            stats, self.ready[name] = engine.get_ready(), engine
        except FAILURES as error:
            self.ready[name] = cause(error)
            return cause(error)
        return stats.compile_seconds

    def _filled(self, turns: Sequence[Turn]) -> list[Request]:
        """Returns the turns' requests, repeated if need be so that the batch has the size that is reported."""
        requests = itertools.cycle(turn.request for turn in turns)
        return list(itertools.islice(requests, max(len(turns), self.batch_size)))

    def _engine(self, name: str) -> TimedEngine:
        engine = self.ready[name]
        assert isinstance(engine, TimedEngine)
        return engine

    def _answer(self, name: str, wave: Sequence[Turn], compile_seconds: float) -> Run | str:
        engine, answered, trials = self._engine(name), list[tuple[Turn, Answer]](), list[Trial]()
        try:
            while wave:
                for turns in batched(wave, len(wave) if self.is_steady else self.batch_size):
                    engine.require_room(requests := self._filled(turns))
                    trials.append(engine.trial(requests, self.is_steady))
                    answered += zip(turns, trials[-1].answers, strict=False)
                latest = answered[-len(wave) :]
                wave = [turn.after(answer.completion.text) for turn, answer in latest if not turn.is_last]
                for turn in wave:  # A long answer may have left no room for the next turn.
                    with naming(f"{turn.problem.place}, turn {turn.number + 1}"):
                        engine.tokenize(turn.request)
        except FAILURES as error:
            return cause(error)
        return Run(answered, functools.reduce(Trial.then, trials), compile_seconds)

    def _record(self, name: str, own: Run, plain: Run | str) -> Record:
        trial, requests = own.trial, [self._describe(self._engine(name), *pair) for pair in own.answered]
        record = {
            "compile_seconds": own.compile_seconds,
            "lossless": trial.answers[0].completion.stats.lossless,
            "seconds": trial.seconds,
            "tokens": trial.tokens,
            "copies": len(trial.answers) - len(requests),
            "rounds": trial.rounds,
            "rows_decoded": trial.rows_decoded,
            "kv_bytes_held": trial.kv_bytes_held,
            "host_bytes_held": trial.host_bytes_held,
        }
        if isinstance(plain, Run):
            base = plain.trial.decode_tokens_per_second
            record["speedup"] = trial.decode_tokens_per_second / base if base else 1.0
            # Whichever method comes first prefills a prompt for all that share its prompt cache.
            is_shared = self._engine(name).engine.setup.settings.prompt_cache is not None
            if not (is_shared and trial.total("cached_tokens") != plain.trial.total("cached_tokens")):
                record["total_speedup"] = trial.total_tokens_per_second / plain.trial.total_tokens_per_second
            for request, (turn, answer), (plains_turn, plains) in zip(
                requests, own.answered, plain.answered, strict=True
            ):
                # Sampled outputs differ anyway, and so do later turns once the first has.
                if turn.request == plains_turn.request and turn.request.effective_temperature == 0:
                    request |= self._compare(
                        turn.request, plains.completion.token_ids, answer.completion.token_ids
                    )
        return record | {"requests": requests}

    def _describe(self, engine: TimedEngine, turn: Turn, answer: Answer) -> Record:
        completion, stats = answer.completion, dataclasses.asdict(answer.completion.stats)
        said = answer_in(completion.text, self.tokenizer, engine.tokenize(turn.request), completion.token_ids)
        return {
            "id": turn.problem.id,
            "turn": turn.number + 1,
            "prompt": excerpt(turn.request, self.tokenizer),
            "text": completion.text,
            "finish_reason": completion.finish_reason,
            **turn.problem.grading_at(turn.number).grade(completion.text, said),
            "ttft_seconds": answer.ttft_seconds,
            **{key: stats[key] for key in stats if key not in ("method", "lossless", "compile_seconds")},
        }

    def _compare(self, request: Request, plain: list[int], own: list[int]) -> Record:
        if (at := first_difference(plain, own)) is None:
            return {"agrees": True}
        if at == min(len(plain), len(own)):
            return {"agrees": False, "difference": cut_at(at)}
        engine, gap = self._engine(BASELINE), None
        with contextlib.suppress(*FAILURES):  # A streamed context may not fit the device at once.
            prompt = engine.tokenize(request)
            gap = logit_gap(engine.target, prompt + plain[:at], len(prompt), plain[at], own[at])
        tokens = {"plain": self.tokenizer.decode([plain[at]]), "token": self.tokenizer.decode([own[at]])}
        return {"agrees": False, "difference": {"position": at, **tokens, "logit_gap": gap}}


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def cause(error: Exception) -> str:
    return " ".join(str(error).split())[:500] or "out of memory"
