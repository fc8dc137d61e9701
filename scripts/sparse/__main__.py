"""Measures the sparse methods on SmolLM2, with prompts of 3,800 to 7,680 tokens."""

import argparse
from pathlib import Path

from scripts.sparse import drafting, verifying
from specjax.utils.files import read_text

SECTIONS = {
    "exactness": drafting.exactness,
    "drafting": drafting.each_alone,
    "batch": drafting.in_a_batch,
    "needles": verifying.needles,
    "speed": verifying.speed,
}

parser = argparse.ArgumentParser(prog="python -m scripts.sparse", description=__doc__)
parser.add_argument("books", type=Path, nargs="+", help="text files of 400 kB or more")
parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
arguments = parser.parse_args()
books = [read_text(path) for path in arguments.books]
for section in arguments.only:
    print(f"\n## {section}", flush=True)
    SECTIONS[section](books)
