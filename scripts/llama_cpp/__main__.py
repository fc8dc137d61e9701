"""Times specjax and llama.cpp on the same weights, threads and prompts. Run it on an idle machine."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from scripts.llama_cpp import measures, speculation
from scripts.llama_cpp.peer import Peer

# Start-up goes first: a child's peak memory includes that of the process that forked it.
SECTIONS: dict[str, Callable[[Peer, Path], Iterator[measures.Figure]]] = {
    "start": lambda peer, prompts: measures.start_up(3),
    "short": lambda peer, prompts: measures.short_context(peer, 9),
    "long": lambda peer, prompts: measures.long_context(peer, 3),
    "pass": lambda peer, prompts: measures.pass_cost(100),
    "speculation": lambda peer, prompts: speculation.spec_bench(peer, prompts, per_group=2),
    "edit": lambda peer, prompts: speculation.edit(),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.llama_cpp", description=__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin folder")
    parser.add_argument("--spec-bench", type=Path, help="Spec-Bench's question.jsonl, for speculation")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    arguments = parser.parse_args()
    peer = Peer(arguments.binaries)
    if not (arguments.binaries / "llama-bench").is_file():
        parser.error(f"{arguments.binaries} has no llama-bench")
    if "speculation" in arguments.only and not (arguments.spec_bench and arguments.spec_bench.is_file()):
        parser.error("speculation needs --spec-bench FILE; give it, or choose sections with --only")

    print(measures.Figure.HEADER)
    for section in (section for name, section in SECTIONS.items() if name in arguments.only):
        for figure in section(peer, arguments.spec_bench):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
