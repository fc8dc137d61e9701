"""A run's folder. It is also the drafter: `config.json` and `model.safetensors` are the best so far."""

import contextlib
import dataclasses
import json
import logging
import math
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from specjax.errors import SpecjaxError
from specjax.files import parse, read_text, replacing, write_text
from specjax.models.json_files import Json, read_json, section
from specjax.networks.layout import OURS
from specjax_train.steps import Learning

VERSION = 1  # of run.json, the log and the checkpoints


class Best(NamedTuple):
    """The drafter in the folder. Its config says this, so that it outlives the checkpoints and the log."""

    step: int = 0
    held_out_loss: float = math.inf


@dataclasses.dataclass(frozen=True)
class Store:
    folder: Path

    @property
    def responses(self) -> Path:
        return self.folder / "training" / "responses.jsonl"

    @property
    def plot(self) -> Path:
        return self.folder / "progress.png"

    @property
    def _run(self) -> Path:
        return self.folder / "training" / "run.json"

    @property
    def _log(self) -> Path:
        return self.folder / "log.jsonl"

    @property
    def _checkpoints(self) -> Path:
        return (self.folder / "training" / "checkpoints").absolute()

    @contextlib.contextmanager
    def claimed(self, identity: Json) -> Iterator[None]:
        """For this run alone: a new one, or one with the same `identity`."""
        others = set(self.folder.iterdir()) - {self._run.parent} if self.folder.is_dir() else set()
        if self.folder.is_file() or (others and not self._run.exists()):
            held = f" (it holds {min(others).name})" if others else ""
            raise SpecjaxError(
                f"{self.folder} is in use{held}, and not by a training run; give --out a new folder"
            )
        self._run.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._run.with_name("lock")).acquire(blocking=False)
        except filelock.Timeout as error:
            raise SpecjaxError(
                f"another process is training in {self.folder}; wait, or use another --out"
            ) from error
        with lock:
            self.settle(identity)
            for left_by_a_kill in self.folder.glob(".*.partial"):
                left_by_a_kill.unlink()
            yield

    def settle(self, identity: Json) -> None:
        """Adds to what a resumed run must repeat. Until something has been learnt, anything may change."""
        stored = read_json(self._run) if self._run.exists() else {}
        if self.last_step() or self.best().step:
            self._check_is_same(stored, identity)
        run = {**section(stored, "run"), **identity}
        write_text(self._run, json.dumps({"version": VERSION, "run": run}, indent=2))

    def best(self) -> Best:
        if not all((self.folder / name).exists() for name in ("config.json", "model.safetensors")):
            return Best()
        ours = section(read_json(self.folder / "config.json"), OURS)
        return Best(**{name: ours[name] for name in Best._fields if isinstance(ours.get(name), int | float)})

    def _check_is_same(self, stored: Json, identity: Json) -> None:
        if stored.get("version") != VERSION:
            raise SpecjaxError(
                f"{self._run} is not of version {VERSION}; upgrade specjax, or use another --out"
            )
        for key, value in json.loads(json.dumps(identity)).items():
            if (before := section(stored, "run").get(key, value)) != value:
                raise SpecjaxError(
                    f"the run in {self.folder} has {key} {before}, not {value}; repeat its command to resume "
                    "it, or use another --out"
                )

    def last_step(self) -> int:
        """Orbax gives a checkpoint its name only once it is whole."""
        return max((int(path.name) for path in self._checkpoints.glob("*") if path.name.isdecimal()), default=0)

    def save(self, step: int, learning: Learning) -> None:
        with self.writing("a checkpoint"), quiet(), ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(self._checkpoints / str(step), by_name(learning), force=True)
        for older in set(self._checkpoints.iterdir()) - {self._checkpoints / str(step)}:
            shutil.rmtree(older, ignore_errors=True)

    def restore(self, like: Learning) -> Learning:
        """The last checkpoint. `like` may be mere shapes."""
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
        with self.writing("the drafter"):
            with replacing(self.folder / "model.safetensors") as partial:
                partial.write_bytes(safetensors.numpy.save(dict(tensors), {"format": "pt"}))
            config = {**config, OURS: {**config[OURS], **best._asdict()}}
            write_text(self.folder / "config.json", json.dumps(config, indent=2) + "\n")

    def rewind_log(self, step: int) -> list[dict[str, Any]]:
        """Its rows up to that step. Later ones will be written again."""
        lines = read_text(self._log).split("\n") if step and self._log.exists() else []
        rows = [
            row for row in map(parse, lines) if isinstance(row, dict) and row.get("step") in range(step + 1)
        ]
        with self.writing("the log"):
            write_text(self._log, "".join(json.dumps(row) + "\n" for row in rows))
        return rows

    def log(self, row: Json) -> None:
        with self.writing("the log"), self._log.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)

    @contextlib.contextmanager
    def writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except SpecjaxError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise SpecjaxError(
                f"cannot write {what} in {self.folder} ({cause(error)}); {self.what_is_left()}. "
                "Make room, and repeat the command to resume"
            ) from error

    def what_is_left(self) -> str:
        step = self.last_step()
        return f"the checkpoint of step {step} is intact" if step else "no checkpoint had been made"


def by_name(learning: Learning) -> dict[str, Any]:
    """A flat dictionary, so that a checkpoint depends on no library's classes."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(learning):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        named[name.removesuffix(".value")] = leaf
    return named


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition(" [source locations")[0][:300]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Orbax logs tracebacks for errors that it then raises, and its other writes outlive their event loop."""
    logger, hook = logging.getLogger("absl"), sys.unraisablehook
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda lost: None if "Event loop is closed" in str(lost.exc_value) else hook(lost)
    try:
        yield
        sys.unraisablehook = hook  # After a failure it stays, since those writes end later.
    finally:
        logger.setLevel(level)
