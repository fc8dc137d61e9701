"""Measures the memory and the decoding speed of a quantized checkpoint against the model that it came from."""

import argparse
import functools

import jax
import numpy as np

import specjax
from scripts.common.phases import time_phases
from scripts.common.smollm2 import LARGE
from scripts.common.timing import Ratio, interleave

PROMPT, TOKENS = 32, 32


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.quantized", description=__doc__)
    parser.add_argument("quantized", help="such as a folder from scripts/record_quantized.py --w4a16")
    parser.add_argument("--plain", default=LARGE)
    parser.add_argument("--pairs", type=int, default=9)
    args = parser.parse_args()
    models = [specjax.load_model(each, dtype="bfloat16") for each in (args.plain, args.quantized)]
    plain, packed = (sum(leaf.nbytes for leaf in jax.tree.leaves(each)) for each in models)
    print(
        f"Its weights take {packed / 1e9:.2f} GB, {packed / plain:.1%} of the 16-bit model's {plain / 1e9:.2f}."
    )
    sampling = specjax.Sampling(ignore_eos=True)
    sides = {
        at: functools.partial(time_phases, model, sampling, PROMPT, TOKENS) for at, model in enumerate(models)
    }
    theirs, ours = (np.array(each) for each in interleave(sides, range(1 + args.pairs), warm_up=1).values())
    for at, (phase, tokens) in enumerate({"prefills": PROMPT, "decodes": TOKENS}.items()):
        slow, fast = (tokens / np.median(each[:, at]) for each in (theirs, ours))
        print(
            f"It {phase} at {Ratio.of(theirs[:, at], ours[:, at])} times the speed: "
            f"{fast:.1f} tokens a second against {slow:.1f}."
        )


if __name__ == "__main__":
    main()
