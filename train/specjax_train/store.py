"""Manages a training run's folder, which also loads as the drafter of the best step so far."""

import contextlib
import json
import logging
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from specjax.models.json_files import Json, read_json, section
from specjax.models.weights import read_headers
from specjax.networks.layout import OURS
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import PARTIAL, parse, read_text, replacing
from specjax.utils.run_folder import RunFolder, cause, json_object
from specjax_train.steps import Learning

VERSION = 2  # of run.json, the log, the checkpoints, and the way in which rows become examples
CONFIG, WEIGHTS, LOG = "config.json", "model.safetensors", "log.jsonl"
LONGEST_WAIT = 2**31 - 1  # milliseconds: 24 days
CHECKPOINT = re.compile(r"[0-9]+(\.orbax-checkpoint-tmp(-[0-9]+)?)?")  # whole, or being written
SEQUENCES = re.compile(r"(prompts|answered)-[0-9a-f]{16}\.(tokens|index)")


class Best(NamedTuple):
    """The step of the drafter in the folder. It is kept in the config, which outlives checkpoints and logs."""

    step: int
    held_out_loss: float | None = None

    def replaces(self, kept: "Best") -> bool:
        if self.step == kept.step == 0:  # An untrained drafter may be left from another recipe.
            return True
        if self.held_out_loss is None or kept.held_out_loss is None:
            return self.step >= kept.step
        return self.held_out_loss < kept.held_out_loss


class Store(RunFolder):
    KIND, VERSION, DESCRIPTION, LOCK = "a training run", VERSION, "training/run.json", "training/lock"
    REQUIRED_SETTINGS = frozenset({"method", "the model"})

    @property
    def responses(self) -> Path:
        return self.folder / "training" / "responses.jsonl"

    @property
    def sequences(self) -> Path:
        return self.folder / "training" / "sequences"

    @property
    def events(self) -> Path:
        return self.folder / "training" / "tensorboard"

    @property
    def is_written_here(self) -> bool:
        """Whether this is the first host. All hosts see the folder, but the others only read it."""
        return jax.process_index() == 0

    @property
    def plot(self) -> Path:
        return self.folder / "progress.png"

    @property
    def _checkpoints(self) -> Path:
        return (self.folder / "training" / "checkpoints").absolute()

    def is_ours(self, path: Path) -> bool:
        """Whether a file belongs to this run, and not to another model that a user saved over the drafter.

        A damaged config still counts as the run's.
        """
        return path.name != CONFIG or not (config := json_object(path)) or OURS in config

    def description(self) -> dict[str, Any] | None:
        stored = super().description()
        self.require_ours(CONFIG)
        return stored

    def recipe(self) -> dict[str, Any]:
        """Returns the settings of a run that has learnt something, or else none."""
        return dict(section(self.description() or {}, "run")) if self._has_learnt() else {}

    def version(self) -> int:
        """Returns the format of a run that has learnt something, or else the newest format."""
        stored = self.description()
        return stored["version"] if stored and self._has_learnt() else VERSION

    @contextlib.contextmanager
    def opened(self, settings: Json) -> Iterator[None]:
        """Starts a run with these settings or resumes the one that has them, and keeps other processes out."""
        self.description()
        wait_for_all("opening the run")
        if not self.is_written_here:
            wait_for_all("describing the run")
            yield
            return
        with self.locked(if_busy=f"another process is training in {self.folder}; wait, or use another --out"):
            self.add_settings(settings)
            for folder in (self.folder, self._checkpoints.parent, self.sequences):
                for left_by_a_kill in folder.glob(".*"):
                    if PARTIAL.fullmatch(left_by_a_kill.name):
                        left_by_a_kill.unlink()
            wait_for_all("describing the run")
            yield

    def add_settings(self, settings: Json) -> None:
        """Records settings that a resumed run must repeat. Until something has been learnt, any may change."""
        stored = dict(section(self.description() or {}, "run"))
        if self._has_learnt():
            repeated = (stored.keys() & settings.keys()) - {"steps", "epochs"}
            self.require_same(stored, stored | {key: settings[key] for key in repeated})
        self.write_description({"version": self.version(), "run": {**stored, **settings}})

    def drop_sequences(self, but: str) -> None:
        """Deletes those that were made from other data, and any rows that a kill left waiting."""
        for path in self.sequences.glob("*-*"):
            if path.name.startswith("rows-"):
                shutil.rmtree(path, ignore_errors=True)
            elif SEQUENCES.fullmatch(path.name) and but not in path.name:
                path.unlink()

    def _has_learnt(self) -> bool:
        return bool(self.last_step() or self.kept_step())

    def best(self) -> Best | None:
        """Returns the step and loss of the drafter in the folder, or None if it holds no whole drafter."""
        try:
            read_headers([self.folder / WEIGHTS])
            ours = section(read_json(self.folder / CONFIG), OURS)
        except SpecjaxError:
            return None
        step, loss = (ours[name] if isinstance(ours.get(name), int | float) else None for name in Best._fields)
        return None if step is None else Best(step, loss)

    def kept_step(self) -> int:
        return best.step if (best := self.best()) else 0

    def last_step(self) -> int:
        """Returns the last checkpoint's step, or 0. Orbax names a checkpoint only once it is whole."""
        return max((int(path.name) for path in self._checkpoints.glob("*") if path.name.isdecimal()), default=0)

    def save(self, step: int, learning: Learning) -> None:
        path = self._checkpoints / str(step)
        # TensorStore reports a full disk as a ValueError.
        with self.writing(path, ValueError), quiet(), ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, by_name(learning), force=True)
        for other in set(self._checkpoints.iterdir()) - {path}:
            if self.is_written_here and CHECKPOINT.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)

    def restore(self, like: Learning) -> Learning:
        """Reads the last checkpoint into the structure of `like`, which may hold mere shapes."""
        path = self._checkpoints / str(self.last_step())
        try:
            with quiet(), ocp.StandardCheckpointer() as checkpointer:
                tree = checkpointer.restore(path, by_name(like))
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise SpecjaxError(
                f"cannot read the checkpoint {path} ({cause(error)}); delete it to start again"
            ) from error
        return jax.tree.unflatten(jax.tree.structure(like), map(tree.get, by_name(like)))

    def export(self, config: Json, tensors: Mapping[str, np.ndarray], best: Best) -> None:
        with self.writing(path := self.folder / WEIGHTS), replacing(path) as partial:
            partial.write_bytes(safetensors.numpy.save(dict(tensors), {"format": "pt"}))
        figures = {name: value for name, value in best._asdict().items() if value is not None}
        self.write(CONFIG, json.dumps({**config, OURS: config[OURS] | figures}, indent=2) + "\n")

    def rewind_log(self, step: int) -> list[dict[str, Any]]:
        """Cuts the log after that step, since the later steps will run again, and returns its rows."""
        lines = read_text(self.folder / LOG).split("\n") if step and (self.folder / LOG).exists() else []
        rows = [
            row for row in map(parse, lines) if isinstance(row, dict) and row.get("step") in range(step + 1)
        ]
        wait_for_all("reading the log")
        if self.is_written_here:
            self.write(LOG, "".join(json.dumps(row) + "\n" for row in rows))
        return rows

    def log(self, row: Json) -> None:
        with self.writing(path := self.folder / LOG), path.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)

    def what_is_left(self) -> str:
        step = self.last_step()
        return f"the checkpoint of step {step} is intact" if step else "no checkpoint had been made"


def wait_for_all(what: str) -> None:
    """Waits for every host, for as long as it takes. A collective on the devices would time out."""
    if jax.process_count() > 1:
        ocp.multihost.get_barrier_sync_fn()(key=f"specjax: {what}", timeout_ms=LONGEST_WAIT)


def by_name(learning: Learning) -> dict[str, Any]:
    """Flattens the state into a dictionary, so that a checkpoint depends on no library's classes."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(learning):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        named[name.removesuffix(".value")] = leaf
    return named


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences Orbax's redundant error reports.

    Orbax logs tracebacks for errors that it then raises, and after a failure its other writes outlive their
    event loop.
    """

    def is_news(record: logging.LogRecord) -> bool:
        return "exception was never retrieved" not in record.getMessage()

    logger, hook = logging.getLogger("absl"), sys.unraisablehook
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda lost: None if "Event loop is closed" in str(lost.exc_value) else hook(lost)
    logging.getLogger("asyncio").addFilter(is_news)
    try:
        yield
        sys.unraisablehook = hook  # After a failure both filters stay, since Orbax's writes end later.
        logging.getLogger("asyncio").removeFilter(is_news)
    finally:
        logger.setLevel(level)
