"""Compares lm-eval's multiple-choice log-likelihoods from a float32 server with its Transformers backend's."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import numpy as np
import openai

TOLERANCE = 1e-3


def task(rows: list[dict[str, str]]) -> dict[str, Any]:
    """Each question's choices are the last lines of work of its own answer and the next three."""
    steps = [row["answer"].splitlines()[-2] for row in rows]
    questions = [
        {"question": row["question"], "choices": steps[at : at + 4]} for at, row in enumerate(rows[:-3])
    ]
    return {
        "task": "last_step",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(questions)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }


def scores(backend: str, options: dict[str, Any], rows: list[dict[str, str]]) -> np.ndarray:
    """Returns each choice's log-likelihood, and whether it is the greedy answer."""
    results = lm_eval.simple_evaluate(backend, options, tasks=[task(rows)], device="cpu", bootstrap_iters=0)
    return np.array([each["filtered_resps"] for each in results["samples"]["last_step"]], float)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.clients.scoring", description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="its test.jsonl")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--questions", type=int, default=25)
    arguments = parser.parse_args()
    rows = list(map(json.loads, arguments.gsm8k.read_text().splitlines()[: arguments.questions + 3]))
    model = openai.OpenAI(base_url=arguments.url, api_key="none").models.list().data[0].id
    served = {"model": model, "base_url": f"{arguments.url}/completions", "tokenizer_backend": "remote"}
    ours, theirs = (
        scores("local-completions", served, rows),
        scores("hf", {"pretrained": model, "dtype": "float32"}, rows),
    )
    worst = np.abs(ours - theirs).max()
    print(f"{ours[..., 0].size} log-likelihoods differ by at most {worst:.1e}")
    sys.exit(not worst < TOLERANCE)


if __name__ == "__main__":
    main()
