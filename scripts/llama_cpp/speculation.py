"""Times SmolLM2-1.7B in 16 bits under `self`, and under `auto` with and without the 135M drafter."""

import functools
import inspect
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import specjax
from scripts.common.smollm2 import LARGE, SMALL
from scripts.common.spec_bench import read_groups
from scripts.common.timing import interleave
from scripts.llama_cpp.figures import Figure, paired
from scripts.llama_cpp.plain import ready
from scripts.llama_cpp.programs import ATTENTION_FLAGS, LlamaCpp
from specjax.engine.source import Source
from specjax.evaluation.trials import TimedEngine

OURS: dict[str, dict[str, str]] = {
    "plain": {"method": "plain"},
    "self": {"method": "self"},
    "auto": {},
    "auto with 135M": {"draft_model": SMALL},
}
# llama.cpp's choices. Its drafter may be the target itself, rounded.
DRAFT_MODELS = (SMALL, "Q8_0"), (SMALL, "Q4_0"), (LARGE, "Q4_0")
LENGTHS = [f"--spec-draft-n-max {n} --spec-draft-p-min {p}" for n, p in ((2, 0), (3, 0), (5, 0), (7, 0.5))]
SPECULATORS = "--spec-type draft-simple", "--spec-type ngram-mod,draft-simple"
EDITS = (
    (textwrap.dedent, "margin", "common"),
    (textwrap.indent, "prefix", "lead"),
    (statistics.median, "data", "values"),
)


class Flags(NamedTuple):
    draft_model: str
    kind: str
    length: str
    speculators: str
    attention: str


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
    groups, target = read_groups(questions, per_group), Source(LARGE)
    prompts = [each[at] for at in range(per_group) for each in groups.values()]
    flags = best_flags(llama, target, [groups[name][0] for name in ("chat", "qa", "math_reasoning")])
    sides = {name: functools.partial(run, ready(target, **each), output) for name, each in OURS.items()}
    runs = interleave(sides | {"theirs": functools.partial(theirs, llama, target, flags, output)}, prompts)
    others, baseline = speeds(runs.pop("theirs")), speeds(runs.pop("plain"))
    for name, ours in runs.items():
        by_group = np.divide(speeds(ours), baseline).reshape(per_group, -1).mean(0)
        each = ", ".join(f"{group} {ratio:.2f}" for group, ratio in zip(groups, by_group, strict=True))
        yield paired(
            f"1.7B {name}, over our plain", speeds(ours), baseline, "tok/s", f"{accepted(ours)}; {each}"
        )
    name, ours = runs.popitem()
    yield paired(f"1.7B {name}, over llama.cpp's best", speeds(ours), others, "tok/s", " ".join(flags))


def theirs(llama: LlamaCpp, target: Source, flags: Flags, output: int, prompt: str) -> Run:
    text = target.tokenizer.chat_template.render([{"role": "user", "content": prompt}])
    drafter, options = llama.quantized(flags.draft_model, flags.kind), " ".join(flags[2:])
    return Run(llama.speculate(LARGE, drafter, options, text, output))


def best_flags(llama: LlamaCpp, target: Source, prompts: Sequence[str]) -> Flags:
    """Tunes llama.cpp, a choice at a time, on some of the very prompts that it is timed on."""
    best = Flags(*DRAFT_MODELS[0], LENGTHS[0], SPECULATORS[0], ATTENTION_FLAGS[0])
    speed = functools.cache(
        lambda flags: statistics.harmonic_mean(
            speeds([theirs(llama, target, flags, 32, each) for each in prompts])
        )
    )
    best = max((best._replace(length=each) for each in LENGTHS), key=speed)
    best = max((best._replace(draft_model=name, kind=kind) for name, kind in DRAFT_MODELS), key=speed)
    best = max((best._replace(speculators=each) for each in SPECULATORS), key=speed)
    return max((best._replace(attention=each) for each in ATTENTION_FLAGS), key=speed)


def edit() -> Iterator[Figure]:
    """Asks the model to rename a variable in functions of Python's own library."""
    target, task = Source(LARGE), "Rename `{}` to `{}` in this function, and print the whole function again."
    prompts = [f"{task.format(*names)}\n\n```python\n{inspect.getsource(code)}```" for code, *names in EDITS]
    sides = {method: functools.partial(run, ready(target, method=method), 192) for method in ("plain", "auto")}
    plain, auto = interleave(sides, prompts).values()
    measure = "1.7B edits with no draft model, over our plain"
    yield paired(measure, speeds(auto), speeds(plain), "tok/s", accepted(auto))
