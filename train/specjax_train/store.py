"""A run's folder. It is also the drafter: `config.json` and `model.safetensors` are the best so far."""

import contextlib
import dataclasses
import json
import logging
import re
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

from specjax.models.json_files import Json, read_json, section
from specjax.models.weights import read_headers
from specjax.networks.layout import OURS
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.files import PARTIAL, parse, read_text, replacing, write_text
from specjax_train.steps import Learning

VERSION = 2  # of run.json, the log, the checkpoints, and the way in which rows become examples
CHECKPOINT = re.compile(r"[0-9]+(\.orbax-checkpoint-tmp(-[0-9]+)?)?")  # whole, or being written


class Best(NamedTuple):
    """The drafter in the folder. Its config says this, so that it outlives the checkpoints and the log."""

    step: int
    held_out_loss: float | None = None

    def replaces(self, kept: "Best") -> bool:
        if self.step == kept.step == 0:  # An untrained drafter may be left from another recipe.
            return True
        if self.held_out_loss is None or kept.held_out_loss is None:
            return self.step >= kept.step
        return self.held_out_loss < kept.held_out_loss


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
    def _lock(self) -> Path:
        return self.folder / "training" / "lock"

    @property
    def _config(self) -> Path:
        return self.folder / "config.json"

    @property
    def _weights(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def _log(self) -> Path:
        return self.folder / "log.jsonl"

    @property
    def _checkpoints(self) -> Path:
        return (self.folder / "training" / "checkpoints").absolute()

    def version(self) -> int:
        """That of a run which has learnt something, or else the newest. It refuses a folder in other use."""
        stored = self._stored_run()
        return stored["version"] if stored and self._has_learnt() else VERSION

    @contextlib.contextmanager
    def claimed(self, identity: Json) -> Iterator[None]:
        """For this run alone: a new one, or one with the same `identity`."""
        self._stored_run()
        with self.writing(self._lock):
            self._lock.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(self._lock).acquire(blocking=False)
            except filelock.Timeout as error:
                raise SpecjaxError(
                    f"another process is training in {self.folder}; wait, or use another --out"
                ) from error
        with lock:
            self.settle(identity)
            for left_by_a_kill in (*self.folder.iterdir(), *self._run.parent.iterdir()):
                if PARTIAL.fullmatch(left_by_a_kill.name):
                    left_by_a_kill.unlink()
            yield

    def settle(self, identity: Json) -> None:
        """Adds to what a resumed run must repeat. Until something has been learnt, anything may change."""
        run = section(self._stored_run(), "run")
        for key, value in json.loads(json.dumps(identity)).items():
            if (before := run.get(key, value)) != value and self._has_learnt():
                raise SpecjaxError(
                    f"the run in {self.folder} has {key} {before}, not {value}; repeat its command to resume "
                    "it, or use another --out"
                )
        text = json.dumps({"version": self.version(), "run": {**run, **identity}}, indent=2)
        with self.writing(self._run):
            write_text(self._run, text)

    def _stored_run(self) -> Json:
        """Only a `run.json` that we wrote shows that the files beside it are ours to replace."""
        stored = json_or_none(self._run) or {}
        if not (isinstance(run := stored.get("run"), dict) and {"method", "the model"} <= run.keys()):
            self._refuse_if_any(self._contents())
            return {}
        if stored.get("version") not in range(1, VERSION + 1):
            raise SpecjaxError(
                f"{self._run} is of version {quoted(stored.get('version'))}, and this specjax reads up to "
                f"{VERSION}; upgrade it, or use another --out"
            )
        if (config := json_or_none(self._config)) and OURS not in config:
            self._refuse_if_any([self._config])
        return stored

    def _contents(self) -> list[Path]:
        """Less what a run leaves that is stopped before it has written `run.json`."""
        if not self.folder.is_dir():
            return [self.folder] * self.folder.exists()
        found = set(self.folder.iterdir())
        if (training := self._run.parent).is_dir():
            found ^= {training, *(path for path in training.iterdir() if not PARTIAL.fullmatch(path.name))}
        if self._lock.is_file() and not self._lock.stat().st_size:
            found.remove(self._lock)
        return sorted(found)

    def _refuse_if_any(self, others: list[Path]) -> None:
        if others:
            held = f" (it holds {others[0].relative_to(self.folder)})" * self.folder.is_dir()
            raise SpecjaxError(
                f"{self.folder} is in use{held}, and not by a training run; give --out a new folder"
            )

    def _has_learnt(self) -> bool:
        return bool(self.last_step() or self.kept_step())

    def best(self) -> Best | None:
        """None unless the folder holds a whole drafter."""
        try:
            read_headers([self._weights])
            ours = section(read_json(self._config), OURS)
        except SpecjaxError:
            return None
        step, loss = (ours[name] if isinstance(ours.get(name), int | float) else None for name in Best._fields)
        return None if step is None else Best(step, loss)

    def kept_step(self) -> int:
        return best.step if (best := self.best()) else 0

    def last_step(self) -> int:
        """Orbax gives a checkpoint its name only once it is whole."""
        return max((int(path.name) for path in self._checkpoints.glob("*") if path.name.isdecimal()), default=0)

    def save(self, step: int, learning: Learning) -> None:
        path = self._checkpoints / str(step)
        # TensorStore reports a full disk as a ValueError.
        with self.writing(path, ValueError), quiet(), ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, by_name(learning), force=True)
        for other in set(self._checkpoints.iterdir()) - {path}:
            if CHECKPOINT.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)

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
        with self.writing(self._weights), replacing(self._weights) as partial:
            partial.write_bytes(safetensors.numpy.save(dict(tensors), {"format": "pt"}))
        figures = {name: value for name, value in best._asdict().items() if value is not None}
        with self.writing(self._config):
            write_text(self._config, json.dumps({**config, OURS: config[OURS] | figures}, indent=2) + "\n")

    def rewind_log(self, step: int) -> list[dict[str, Any]]:
        """Its rows up to that step. Later ones will be written again."""
        lines = read_text(self._log).split("\n") if step and self._log.exists() else []
        rows = [
            row for row in map(parse, lines) if isinstance(row, dict) and row.get("step") in range(step + 1)
        ]
        with self.writing(self._log):
            write_text(self._log, "".join(json.dumps(row) + "\n" for row in rows))
        return rows

    def log(self, row: Json) -> None:
        with self.writing(self._log), self._log.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)

    @contextlib.contextmanager
    def writing(self, path: Path, other_error: type[Exception] = OSError) -> Iterator[None]:
        try:
            yield
        except SpecjaxError:
            raise
        except (OSError, other_error) as error:
            raise SpecjaxError(
                f"cannot write {path} ({cause(error)}); {self.what_is_left()}. "
                "Make room, and repeat the command to resume"
            ) from error

    def what_is_left(self) -> str:
        step = self.last_step()
        return f"the checkpoint of step {step} is intact" if step else "no checkpoint had been made"


def json_or_none(path: Path) -> Json | None:
    try:
        return read_json(path)
    except SpecjaxError:
        return None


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

    def is_news(record: logging.LogRecord) -> bool:
        return "exception was never retrieved" not in record.getMessage()

    logger, hook = logging.getLogger("absl"), sys.unraisablehook
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    sys.unraisablehook = lambda lost: None if "Event loop is closed" in str(lost.exc_value) else hook(lost)
    logging.getLogger("asyncio").addFilter(is_news)
    try:
        yield
        sys.unraisablehook = hook  # After a failure these stay, since those writes end later.
        logging.getLogger("asyncio").removeFilter(is_news)
    finally:
        logger.setLevel(level)
