"""Times SmolLM2-1.7B in 16 bits under the default method: with the 135M drafter, and with none."""

import functools
import inspect
import json
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import specjax
from scripts.common.smollm2 import LARGE, SMALL
from scripts.common.timing import interleave
from scripts.llama_cpp.figures import Figure, paired
from scripts.llama_cpp.plain import ready
from scripts.llama_cpp.programs import ATTENTION_FLAGS, LlamaCpp
from specjax.engine.source import Source
from specjax.evaluation.trials import TimedEngine

# MT-Bench's own eight categories make up the sixth group.
GROUPS = ("translation", "summarization", "qa", "math_reasoning", "rag")
LENGTHS = [(2, 0), (3, 0), (5, 0), (7, 0.5)]  # llama.cpp's most drafts, and its least probability
EDITS = (
    (textwrap.dedent, "margin", "common"),
    (textwrap.indent, "prefix", "lead"),
    (statistics.median, "data", "values"),
)


class Run(NamedTuple):
    tokens_per_second: float
    accepted_length: float = 1.0


def run(engine: TimedEngine, max_tokens: int, prompt: str) -> Run:
    trial = engine.trial([specjax.Request(prompt, max_tokens=max_tokens)])
    return Run(trial.decode_tokens_per_second, trial.mean_accepted_length)


def speeds(runs: Sequence[Run]) -> list[float]:
    return [each.tokens_per_second for each in runs]


def accepted(runs: Sequence[Run]) -> str:
    return f"accepted length {statistics.median(each.accepted_length for each in runs):.2f}"


def spec_bench(llama: LlamaCpp, questions: Path, per_group: int, output: int = 128) -> Iterator[Figure]:
    groups: dict[str, list[str]] = {}
    for row in map(json.loads, questions.read_text().splitlines()):
        groups.setdefault(row["category"] if row["category"] in GROUPS else "chat", []).append(row["turns"][0])
    prompts = [each[at * len(each) // per_group] for at in range(per_group) for each in groups.values()]
    target = Source(LARGE)
    plain, auto = ready(target, method="plain"), ready(target, draft_model=SMALL)

    def theirs(kind: str, flags: str, prompt: str, output: int) -> Run:
        text = target.tokenizer.chat_template.render([{"role": "user", "content": prompt}])
        return Run(llama.speculate(LARGE, llama.quantized(SMALL, kind), flags, text, output))

    def best(candidates: Sequence[tuple[str, str]]) -> tuple[str, str]:
        """llama.cpp is tuned on some of the very prompts that it is timed on. Ours has its defaults."""
        short = [groups[name][0] for name in ("chat", "qa", "math_reasoning")]
        tried = interleave({each: functools.partial(theirs, *each, output=32) for each in candidates}, short)
        return max(tried, key=lambda each: statistics.harmonic_mean(speeds(tried[each])))

    kind, flags = best([("Q8_0", f"--spec-draft-n-max {n} --spec-draft-p-min {p}") for n, p in LENGTHS])
    kind, flags = best([(kind, f"{flags} {attention}") for attention in ATTENTION_FLAGS])
    kind, flags = best([(each, flags) for each in ("Q8_0", "Q4_0")])
    sides = {
        "plain": functools.partial(run, plain, output),
        "auto": functools.partial(run, auto, output),
        "theirs": functools.partial(theirs, kind, flags, output=output),
    }
    runs = interleave(sides, prompts)
    baseline, ours, others = map(speeds, runs.values())
    by_group = np.divide(ours, baseline).reshape(per_group, -1).mean(0)
    each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in zip(groups, by_group, strict=True))
    yield paired("1.7B with 135M, over our plain", ours, baseline, "tok/s", f"{accepted(runs['auto'])}; {each}")
    yield paired("1.7B with 135M, over llama.cpp's", ours, others, "tok/s", f"{kind} {flags}")


def edit() -> Iterator[Figure]:
    """Asks the model to rename a variable in functions of Python's own library."""
    target, task = Source(LARGE), "Rename `{}` to `{}` in this function, and print the whole function again."
    prompts = [f"{task.format(*names)}\n\n```python\n{inspect.getsource(code)}```" for code, *names in EDITS]
    sides = {method: functools.partial(run, ready(target, method=method), 192) for method in ("plain", "auto")}
    plain, auto = interleave(sides, prompts).values()
    measure = "1.7B edits with no draft model, over our plain"
    yield paired(measure, speeds(auto), speeds(plain), "tok/s", accepted(auto))
