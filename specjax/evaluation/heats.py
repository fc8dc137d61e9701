"""A heat gives the same problems to every method in turn, so that drift in the machine touches all alike."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax

from specjax.engine import Request
from specjax.errors import SpecjaxError
from specjax.evaluation.agreement import first_difference, logit_gap
from specjax.evaluation.problems import Problem
from specjax.evaluation.trials import Answer, Entrant, Trial

Record: TypeAlias = dict[str, Any]

VERSION = 1  # of the records
BASELINE = "plain"
EXCERPT = 400  # characters at each end of a prompt
FAILURES = SpecjaxError, MemoryError, jax.errors.JaxRuntimeError


class Turn(NamedTuple):
    problem: Problem
    number: int
    request: Request


@dataclasses.dataclass
class Field:
    """The methods at one batch size and context. Each engine is made when first needed, or fails once."""

    makers: Mapping[str, Callable[[], Entrant]]  # the baseline's first
    decode: Callable[[Sequence[int]], str]
    ready: dict[str, Entrant | str] = dataclasses.field(default_factory=dict)

    def heat(self, problems: Sequence[Problem]) -> list[Record]:
        """A record for each method."""
        compiling = {name: self._prepare(name) for name in self.makers if name not in self.ready}
        results = {name: self._run(name, problems) for name in self.makers}
        return [
            {"method": name, "error": result}
            if isinstance(result, str)
            else {"method": name, "compile_seconds": compiling.get(name, 0.0)}
            | self._record(result, results.get(BASELINE))
            for name, result in results.items()
        ]

    def _prepare(self, name: str) -> float:
        try:
            engine = self.makers[name]()
            stats, self.ready[name] = engine.get_ready(), engine
        except FAILURES as error:
            self.ready[name] = cause(error)
            return 0.0
        return stats.compile_seconds

    def _run(self, name: str, problems: Sequence[Problem]) -> tuple[list[Turn], Trial] | str:
        if isinstance(ready := self.ready[name], str):
            return ready
        turns, trials = list[Turn](), list[Trial]()
        wave = [Turn(problem, 0, problem.request) for problem in problems]
        try:
            while wave:
                trials.append(ready.trial(turn.request for turn in wave))
                turns += wave
                wave = [
                    follow(*pair)
                    for pair in zip(wave, trials[-1].answers, strict=True)
                    if pair[0].number < len(pair[0].problem.later_turns)
                ]
        except FAILURES as error:
            return cause(error)
        return turns, functools.reduce(Trial.then, trials)

    def _record(self, own: tuple[list[Turn], Trial], plain: tuple[list[Turn], Trial] | str | None) -> Record:
        turns, trial = own
        requests = [self._describe(*pair) for pair in zip(turns, trial.answers, strict=True)]
        record = {
            "lossless": trial.answers[0].completion.stats.lossless,
            "seconds": trial.seconds,
            "kv_bytes_held": trial.kv_bytes_held,
            "host_bytes_held": trial.host_bytes_held,
        }
        if isinstance(plain, tuple):
            base = plain[1].decode_tokens_per_second
            record["speedup"] = trial.decode_tokens_per_second / base if base else 1.0
            record["total_speedup"] = trial.total_tokens_per_second / plain[1].total_tokens_per_second
            for request, turn, answer, plains_turn, plains in zip(
                requests, turns, trial.answers, plain[0], plain[1].answers, strict=True
            ):
                # Sampled outputs differ anyway, and so do later turns once the first has.
                if turn.request == plains_turn.request and turn.request.effective_temperature == 0:
                    request |= self._compare(
                        turn.request, plains.completion.token_ids, answer.completion.token_ids
                    )
        return record | {"requests": requests}

    def _describe(self, turn: Turn, answer: Answer) -> Record:
        problem, request, completion = turn.problem, turn.request, answer.completion
        prompt = request.prompt or (
            str(request.messages[-1]["content"])
            if request.messages
            else self.decode(request.prompt_token_ids or ())
        )
        stats = dataclasses.asdict(completion.stats)
        return {
            "id": problem.id,
            "turn": turn.number + 1,
            "groups": problem.groups,
            "prompt": prompt if len(prompt) <= 2 * EXCERPT else f"{prompt[:EXCERPT]} […] {prompt[-EXCERPT:]}",
            "text": completion.text,
            "finish_reason": completion.finish_reason,
            "score": problem.score(completion.text),
            "ttft_seconds": answer.ttft_seconds,
            **{key: stats[key] for key in stats if key not in ("method", "lossless", "compile_seconds")},
        }

    def _compare(self, request: Request, plain: list[int], own: list[int]) -> Record:
        if (at := first_difference(plain, own)) is None:
            return {"agrees": True}
        engine, gap = self.ready[BASELINE], None
        assert isinstance(engine, Entrant)
        with contextlib.suppress(*FAILURES):  # A streamed context may not fit the device at once.
            prompt = engine.tokenize(request)
            gap = logit_gap(engine.target, prompt + plain[:at], len(prompt), plain[at], own[at])
        tokens = {"plain": self.decode([plain[at]]), "token": self.decode([own[at]])}
        return {"agrees": False, "difference": {"position": at, **tokens, "logit_gap": gap}}


def follow(turn: Turn, answer: Answer) -> Turn:
    """The next turn, after the method's own answer."""
    request = turn.request
    messages = [
        *(request.messages or [{"role": "user", "content": request.prompt}]),
        {"role": "assistant", "content": answer.completion.text},
        {"role": "user", "content": turn.problem.later_turns[turn.number]},
    ]
    return Turn(turn.problem, turn.number + 1, replace(request, prompt=None, messages=messages))


def cause(error: Exception) -> str:
    return " ".join(str(error).split())[:500] or "out of memory"
