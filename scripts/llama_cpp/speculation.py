"""SmolLM2-1.7B in 16 bits under the default method: with the 135M drafter, and with none."""

import inspect
import json
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import specjax
from scripts.llama_cpp.measures import ATTENTION_FLAGS, LARGE, SMALL, Figure, paired, ready
from scripts.llama_cpp.peer import Peer
from specjax.engine.source import Source

# MT-Bench's own eight categories make up the sixth group.
GROUPS = ("translation", "summarization", "qa", "math_reasoning", "rag")
LENGTHS = [(2, 0), (3, 0), (5, 0), (7, 0.5)]  # the peer's most drafts, and its least probability
EDITS = (
    (textwrap.dedent, "margin", "common"),
    (textwrap.indent, "prefix", "lead"),
    (statistics.median, "data", "values"),
)


def spec_bench(peer: Peer, questions: Path, per_group: int, output: int = 128) -> Iterator[Figure]:
    groups: dict[str, list[str]] = {}
    for row in map(json.loads, questions.read_text().splitlines()):
        groups.setdefault(row["category"] if row["category"] in GROUPS else "chat", []).append(row["turns"][0])
    prompts = [each[at * len(each) // per_group] for at in range(per_group) for each in groups.values()]
    target = Source(LARGE)
    plain, auto = ready(target, method="plain"), ready(target, draft_model=SMALL)

    def theirs(kind: str, flags: str, prompt: str, output: int) -> float:
        text = target.tokenizer.chat_template.render([{"role": "user", "content": prompt}])
        return peer.speculate(LARGE, peer.quantized(SMALL, kind), flags, text, output)

    def best(candidates: Sequence[tuple[str, str]]) -> tuple[str, str]:
        """The peer is tuned on some of the very prompts that it is timed on. Ours has its defaults."""
        short = [groups[name][0] for name in ("chat", "qa", "math_reasoning")]
        speeds = {each: [theirs(each[0], each[1], text, 32) for text in short] for each in candidates}
        return max(speeds, key=lambda each: statistics.harmonic_mean(speeds[each]))

    kind, flags = best([("Q8_0", f"--spec-draft-n-max {n} --spec-draft-p-min {p}") for n, p in LENGTHS])
    kind, flags = best([(kind, f"{flags} {attention}") for attention in ATTENTION_FLAGS])
    kind, flags = best([(each, flags) for each in ("Q8_0", "Q4_0")])
    runs, peers = [], []
    for prompt in prompts:
        request = [specjax.Request(prompt, max_tokens=output)]
        runs.append((plain.trial(request), auto.trial(request)))
        peers.append(theirs(kind, flags, prompt, output))
    baseline, ours = ([run[side].decode_tokens_per_second for run in runs] for side in (0, 1))
    accepted = f"accepted length {statistics.median(run[1].mean_accepted_length for run in runs):.2f}"
    by_group = np.divide(ours, baseline).reshape(per_group, -1).mean(0)
    each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in zip(groups, by_group, strict=True))
    yield paired("1.7B with 135M, over our plain", ours, baseline, "tok/s", f"{accepted}; {each}")
    yield paired("1.7B with 135M, over llama.cpp's", ours, peers, "tok/s", f"{kind} {flags}")


def edit() -> Iterator[Figure]:
    """Renames a variable in functions of Python's own library."""
    target = Source(LARGE)
    plain, auto, runs = ready(target, method="plain"), ready(target), []
    for function, old, new in EDITS:
        task = f"Rename `{old}` to `{new}` in this function, and print the whole function again."
        request = [specjax.Request(f"{task}\n\n```python\n{inspect.getsource(function)}```", max_tokens=192)]
        runs.append((plain.trial(request), auto.trial(request)))
    baseline, ours = ([run[side].decode_tokens_per_second for run in runs] for side in (0, 1))
    accepted = f"accepted length {statistics.median(run[1].mean_accepted_length for run in runs):.2f}"
    yield paired("1.7B edits with no draft model, over our plain", ours, baseline, "tok/s", accepted)
