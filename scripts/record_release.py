"""Records what a release stores and what its manual shows, for tests/release to hold later commits to.

    python -m scripts.record_release COMMIT

The commands run on that commit's code, with the tiny models of tests/tiny.py, and write tests/release/COMMIT.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from tests.release.commands import CALIBRATE, EVALUATE, TRAIN, TRAINED, USES, write_models

ROOT = Path(__file__).parents[1]
WORDS = ["apple", "brook", "cedar", "dune", "elm"]
# Some prompts repeat and some rows are chats, so that a change in how rows are read or held out would show.
PROMPTS = [
    *({"prompt": f"{index % 3} {word}"} for index, word in enumerate(WORDS * 4)),
    {"question": "2 + 2", "answer": 4},
    {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]},
    {"instruction": "name a tree", "output": "elm"},
]
QUESTIONS = [
    {"id": "own", "prompt": "name a tree", "answer": "e", "category": "trees"},
    {"question_id": 81, "category": "writing", "turns": ["hello", "more"]},
    *({"question": f"{index} + 1", "answer": f"#### {index + 1}"} for index in range(4)),
]
RECIPE = {"version": 1, "model": "target", "length": 40, "response_tokens": 20, "held_out": 4}
RECIPE |= {"steps": 40, "evaluate_every": 20, "batch_size": 4, "micro_batch": 4, "learning_rate": 0.01}
RECIPE |= {"dtype": "float32"}
BLOCK = {"anchors": 8, "block_size": 4, "cross_entropy": 0.9, "mlp_size": 16, "vocabulary": 62}
MAMBA = {"pattern": "mamba attention mlp", "mamba_heads": 2, "mamba_head_dim": 8, "mamba_groups": 2}
YAML_FILES = {
    "hspec.yaml": RECIPE | BLOCK | MAMBA | {"markov_rank": 4, "window": 9},
    "dflash.yaml": RECIPE | BLOCK | {"depth": 1},
    "memory.yaml": RECIPE | {"model": "small", "sinks": 2, "window": 4, "ratio": 2},
    "config.yaml": {"version": 1, "model": "target", "dtype": "float32", "max_tokens": 20, "stop": ["@@"]},
}
KILL_AFTER_CHECKPOINT = """
import os, signal, sys
from specjax.cli import main
from specjax_train.store import Store

log = Store.log
Store.log = lambda self, row: os.kill(os.getpid(), signal.SIGKILL) if row["step"] == 23 else log(self, row)
main(sys.argv[1:])
"""


def record(code: Path, out: Path) -> None:
    """`code` is a checkout of the release."""
    environment = os.environ | {"PYTHONPATH": f"{code}:{code}/train:{code}/pallas_kernels"}
    environment["SPECJAX_CACHE"] = str(code / "cache")

    def specjax(command: str, program: tuple[str, str] = ("-m", "specjax"), status: int = 0) -> str:
        arguments = [sys.executable, *program, *shlex.split(command)]
        done = subprocess.run(arguments, cwd=out, env=environment, stdout=subprocess.PIPE, text=True)
        if done.returncode != status:
            sys.exit(f"`specjax {command}` ended with status {done.returncode}")
        return done.stdout

    models = write_models(out)
    write_inputs(out)
    for method in TRAINED:
        specjax(TRAIN.format(method=method, out=f"drafters/{method}"))
    expected: dict[str, Any] = {"log": rows_of((out / "drafters/hspec/log.jsonl").read_text())}
    for path in out.glob("drafters/*/*"):
        if path.name not in ("config.json", "model.safetensors"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    specjax(TRAIN.format(method="hspec", out="training"), ("-c", KILL_AFTER_CHECKPOINT), status=-9)
    for marker in out.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax notes the folder's path here, and never reads it.

    specjax(CALIBRATE)
    for name, command in USES.items():
        (row,) = rows_of(specjax(command))
        expected[name] = {"token_ids": row["token_ids"], "accepted": row["stats"]["accepted"]}

    specjax(EVALUATE.format(out="finished_evaluation"))
    first, second, *_ = (out / "finished_evaluation/results.jsonl").read_text().splitlines(keepends=True)
    (out / "evaluation").mkdir()
    shutil.copy(out / "finished_evaluation/run.json", out / "evaluation")
    (out / "evaluation/results.jsonl").write_text(first + second[: len(second) // 2])  # as a kill leaves it

    (out / "doctor.json").write_text(specjax("doctor --json"))
    (out / "expected.json").write_text(json.dumps(expected) + "\n")
    (out / "examples.md").write_text(examples(code))
    shutil.copytree(code / "configs", out / "configs")
    for folder in models:
        shutil.rmtree(folder)


def write_inputs(out: Path) -> None:
    for name, rows in {"prompts.jsonl": PROMPTS, "questions.jsonl": QUESTIONS}.items():
        (out / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, values in YAML_FILES.items():
        (out / name).write_text(yaml.safe_dump(values, sort_keys=False))


def rows_of(text: str) -> list[Any]:
    return [json.loads(line) for line in text.splitlines()]


def examples(code: Path) -> str:
    """Each page's blocks of code and of input, under the page's name."""
    pages = []
    for page in [code / "README.md", *sorted(code.glob("docs/*.md"))]:
        if blocks := re.findall(
            r"^```(?:python|sh|json)\n.*?^```\n", page.read_text(), re.DOTALL | re.MULTILINE
        ):
            pages.append("\n".join([f"## {page.name}\n", *blocks]))
    return "\n".join(pages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    with tempfile.TemporaryDirectory() as scratch:
        code, out = Path(scratch, "code"), Path(scratch, "out")
        code.mkdir()
        out.mkdir()
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
        record(code, out)
        shutil.copytree(out, ROOT / "tests/release" / commit)


if __name__ == "__main__":
    main()
