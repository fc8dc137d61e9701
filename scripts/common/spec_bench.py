"""Reads Spec-Bench's prompts."""

import json
from pathlib import Path

# MT-Bench's own eight categories make up the sixth group.
GROUPS = ("translation", "summarization", "qa", "math_reasoning", "rag")


def read_groups(questions: Path, per_group: int) -> dict[str, list[str]]:
    """Returns the first turns of some evenly spaced questions from each of the six groups."""
    groups: dict[str, list[str]] = {}
    for row in map(json.loads, questions.read_text().splitlines()):
        groups.setdefault(row["category"] if row["category"] in GROUPS else "chat", []).append(row["turns"][0])
    return {
        name: [each[at * len(each) // per_group] for at in range(per_group)] for name, each in groups.items()
    }
