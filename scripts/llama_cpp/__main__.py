"""Times specjax and llama.cpp on the same weights, threads and prompts. Run it on an idle machine."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from scripts.llama_cpp import plain, speculation
from scripts.llama_cpp.figures import Figure, show
from scripts.llama_cpp.programs import LlamaCpp
from scripts.llama_cpp.start_up import start_up

# Start-up goes first: a child's peak memory includes that of the process that forked it.
SECTIONS: dict[str, Callable[[LlamaCpp, Path], Iterator[Figure]]] = {
    "start": lambda llama, prompts: start_up(3),
    "short": lambda llama, prompts: plain.short_context(llama, 9),
    "large": lambda llama, prompts: plain.large_model(llama, 9),
    "long": lambda llama, prompts: plain.long_context(llama, 3),
    "pass": lambda llama, prompts: plain.pass_cost(100),
    "speculation": lambda llama, prompts: speculation.spec_bench(llama, prompts, per_group=2),
    "edit": lambda llama, prompts: speculation.edit(),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.llama_cpp", description=__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin folder")
    parser.add_argument("--spec-bench", type=Path, help="Spec-Bench's question.jsonl, for speculation")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    arguments = parser.parse_args()
    llama = LlamaCpp(arguments.binaries)
    if not (arguments.binaries / "llama-bench").is_file():
        parser.error(f"{arguments.binaries} has no llama-bench")
    if "speculation" in arguments.only and not (arguments.spec_bench and arguments.spec_bench.is_file()):
        parser.error("speculation needs --spec-bench FILE; give it, or choose sections with --only")

    sections = (section for name, section in SECTIONS.items() if name in arguments.only)
    show(figure for section in sections for figure in section(llama, arguments.spec_bench))


if __name__ == "__main__":
    main()
