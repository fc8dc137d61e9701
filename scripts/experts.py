"""Times a random mixture of experts against a dense model of the same active size."""

import argparse
import dataclasses
import functools

import numpy as np

import specjax
from scripts.common.phases import time_phases
from scripts.common.random_models import model_config, random_model
from scripts.common.timing import Ratio, interleave
from specjax.models.config import Experts
from specjax.models.load import parse_backend

PROMPT, TOKENS, LAYERS = 256, 64, 12
EXPERTS = Experts(count=32, chosen=2, size=768)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.experts", description=__doc__)
    parser.add_argument("--pairs", type=int, default=9)
    pairs, backend = parser.parse_args().pairs, parse_backend("auto")
    # The vocabulary is small, so that the head does not hide the layers.
    dense = dataclasses.replace(
        model_config("Qwen3-0.6B", LAYERS), vocab_size=8192, intermediate_size=EXPERTS.chosen * EXPERTS.size
    )

    def times(model: specjax.Model, turn: int) -> tuple[float, float]:
        # A greedy loop of tokens would keep its experts cached.
        return time_phases(model, specjax.Sampling(temperature=1.0, seed=turn), PROMPT, TOKENS, turn)

    configs = {"dense": dense, "experts": dataclasses.replace(dense, experts=EXPERTS)}
    sides = {name: functools.partial(times, random_model(each, backend)) for name, each in configs.items()}
    theirs, ours = (np.array(each) for each in interleave(sides, range(1 + pairs), warm_up=1).values())
    for at, phase in enumerate(["prefills", "decodes"]):
        print(f"The mixture {phase} at {Ratio.of(theirs[:, at], ours[:, at])} of the dense model's speed.")


if __name__ == "__main__":
    main()
