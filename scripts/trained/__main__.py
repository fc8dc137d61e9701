"""Measures block drafters for SmolLM2-135M, and memory adaptors with 135M drafting for 360M."""

import argparse
from pathlib import Path

from scripts.trained import blocks, memory, questions


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.trained", description=__doc__)
    sections = parser.add_subparsers(required=True)
    first, second = sections.add_parser("blocks"), sections.add_parser("memory")
    first.add_argument("--gsm8k", type=Path, required=True, help="its test.jsonl")
    first.add_argument("--spec-bench", type=Path, required=True, help="its question.jsonl")
    first.add_argument("--drafts", type=int, nargs="+", default=[7, 3])
    second.add_argument("--book", type=Path, required=True, help="a text file that the adaptor has not seen")
    for section, run, prompts in ((first, blocks.measure, 20), (second, memory.measure, 3)):
        section.add_argument("drafters", type=Path, nargs="+")
        section.add_argument("--prompts", type=int, default=prompts)
        section.add_argument("--max-tokens", type=int, default=128)
        section.set_defaults(run=run)
    third = sections.add_parser("questions", description=questions.__doc__)
    third.add_argument("books", type=Path, nargs="+")
    third.add_argument("--length", type=int, default=2048, help="tokens in a chat; at most the recipe's length")
    third.set_defaults(run=questions.write)
    arguments = parser.parse_args()
    if "max_tokens" in arguments and arguments.max_tokens < memory.TURN:
        parser.error(f"--max-tokens must be {memory.TURN} or more")
    arguments.run(arguments)


if __name__ == "__main__":
    main()
