"""A folder in which the papers' experiments run as they are: tiny models and data under the real names."""

import json
import random
from pathlib import Path

import yaml

from specjax.cli.options import split_label
from tests.evaluation.scripted import write_rows
from tests.tiny import write_checkpoint
from tests.tiny_drafters import write_drafter

ROOT = Path(__file__).parents[2]
EXPERIMENTS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("configs/eval/*.yaml"))}
CONTEXT = 1100  # past every method's `kv_budget`
TASKS = "gov_report", "multi_news", "qasper", "qmsum"


def write_project(folder):
    """Models of one role have the same weights, so the experiments share programs and calibrations."""
    (folder / "configs").symlink_to(ROOT / "configs")
    for config in EXPERIMENTS.values():
        for role, layers in {"model": 2, "draft_model": 1}.items():
            if role in config:
                write_checkpoint(folder / config[role], num_hidden_layers=layers, max_position_embeddings=1280)
        for method, assignments in map(split_label, config["methods"]):
            if drafter := dict(each.split("=") for each in assignments).get("drafter"):
                model = folder / config["draft_model" if method == "memory" else "model"]
                write_drafter(folder / drafter, method, model, block_size=8)
    write_data(folder / "data")
    return folder


def write_data(folder):
    """Writes made-up rows with the fields and the paths that docs/evaluation.md gives for each data set."""
    words, choose = ["the", "river", "rose", "over", "a", "town", "and", "fell"], random.Random(0).choices

    def text():
        return " ".join(choose(words, k=CONTEXT // 2))

    for name in ("longbench/data", "longbench_v2", "pg19/test"):
        (folder / name).mkdir(parents=True)
    sums = [{"question": f"what is {n} + 1?", "answer": f"add one.\n#### {n + 1}"} for n in range(2)]
    write_rows(folder / "gsm8k/test.jsonl", sums)
    write_rows(
        folder / "spec_bench/question.jsonl",
        [
            {"question_id": 81, "category": "writing", "turns": ["write a poem.", "make it shorter."]},
            {"question_id": 161, "category": "translation", "turns": ["translate: guten tag"]},
        ],
    )
    for task in TASKS:
        row = {
            "dataset": task,
            "input": "what rose?",
            "answers": ["the river"],
            "length": 550,
            "language": "en",
        }
        rows = [row | {"_id": f"{task}{n}", "context": text(), "all_classes": None} for n in range(2)]
        write_rows(folder / f"longbench/data/{task}.jsonl", rows)
    row = {"question": "what rose?", "answer": "B", "length": "short", "domain": "qa", "sub_domain": "fiction"}
    row |= {f"choice_{letter}": word for letter, word in zip("ABCD", words, strict=False)}
    rows = [row | {"_id": each, "difficulty": each, "context": text()} for each in ("easy", "hard")]
    (folder / "longbench_v2/data.json").write_text(json.dumps(rows))
    for book in (1, 2):
        (folder / f"pg19/test/{book}.txt").write_text(text())
