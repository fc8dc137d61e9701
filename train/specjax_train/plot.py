"""A picture of a run's log."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from specjax.files import replacing
from specjax.models.json_files import Json

POINTS = 200  # Training losses are averaged down to this many.


def plot(rows: Sequence[Json], path: Path) -> None:
    def series(key: str) -> np.ndarray:
        return np.array([(row["step"], row[key]) for row in rows if key in row]).reshape(-1, 2)

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    if len(losses := series("loss")):
        means = np.array([each.mean(0) for each in np.array_split(losses, min(POINTS, len(losses)))])
        left.plot(*means.T, color="0.6", linewidth=1, label="training")
    left.plot(*series("held_out_loss").T, marker="o", label="held out")
    left.set(title="Loss", xlabel="step")
    left.legend()
    right.plot(*series("held_out_accepted_length").T, marker="o")
    right.set(title="Held-out accepted length", xlabel="step", ylabel="tokens a round")
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=110)
