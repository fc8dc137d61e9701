"""Plots a run's log."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from specjax.models.json_files import Json
from specjax.utils.files import replacing

POINTS = 200  # Training losses are averaged down to this many.


def plot(rows: Sequence[Json], path: Path) -> None:
    def series(key: str) -> np.ndarray:
        return np.array([(row["step"], row[key]) for row in rows if key in row]).reshape(-1, 2)

    figure, held_out = Figure(figsize=(10, 3.8), layout="constrained"), series("held_out_loss")
    left = figure.add_subplot(1, 2 if len(held_out) else 1, 1, title="Loss", xlabel="step")
    if len(losses := series("loss")):
        means = np.array([each.mean(0) for each in np.array_split(losses, min(POINTS, len(losses)))])
        left.plot(*means.T, color="0.6", linewidth=1, label="training")
    if len(held_out):
        left.plot(*held_out.T, marker="o", label="held out")
        left.legend()
        right = figure.add_subplot(1, 2, 2, title="Held-out accepted length")
        right.plot(*series("held_out_accepted_length").T, marker="o")
        right.set(xlabel="step", ylabel="tokens a round")
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
