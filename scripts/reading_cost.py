"""The time and the memory that an evaluation takes to check and sample a data file, at two sizes."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

from specjax.engine.source import Source
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.problems import Reader

COPIES = 10, 100


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.reading_cost", description=__doc__)
    parser.add_argument("file", type=Path, help="JSONL, whose rows are repeated")
    rows = parser.parse_args().file.read_text().splitlines()
    target = Source("HuggingFaceTB/SmolLM2-135M-Instruct")

    def read(path: Path) -> float:
        start = time.perf_counter()
        list(Dataset.open(path.name, path.parent, Reader({}, {}), target, limit=16).problems(None))
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        for suffix, (opening, between, ending) in {".jsonl": ("", "\n", "\n"), ".json": "[,]"}.items():
            for copies in COPIES:
                path = Path(folder) / f"{copies}{suffix}"
                path.write_text(opening + between.join(rows * copies) + ending)
                seconds = read(path)
                tracemalloc.start()
                read(path)
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                print(
                    f"{suffix} of {path.stat().st_size / 1e6:.1f} MB: {seconds:.2f} s, peak {peak / 1e6:.1f} MB"
                )


if __name__ == "__main__":
    main()
