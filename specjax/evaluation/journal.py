"""An evaluation's folder. Each process appends whole batches to its own file, so a kill loses only one."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from specjax.evaluation.ownership import require_ours
from specjax.evaluation.records import VERSION, Key, Record
from specjax.models.json_files import Json, read_json
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.files import parse, write_text

RUN, SUMMARY, REPORT = "run.json", "summary.jsonl", "report.html"
RECORD_KEYS = {"time", "version", "trials", *Key._fields}
# The keys of a run that are digests, whose values would tell a user nothing.
DIGESTS = {
    "rows": "other rows of data",
    "models": "other weights or model files",
    "prompts": "other templates",
    "decoders": "other code or weights for a --method of your own",
}


@dataclasses.dataclass(frozen=True)
class Journal:
    folder: Path

    def description(self) -> Json | None:
        """What run.json holds, or None for a new run. It refuses a folder that is not an evaluation's."""
        visible = [path for path in self.folder.glob("[!.]*") if path.suffix != ".log"]
        if self.folder.is_file() or (visible and not (self.folder / RUN).exists()):
            raise SpecjaxError(f"{self.folder} is in use, and not by an evaluation; give --out a new folder")
        run, *_ = (require_ours(self.folder / name) for name in (RUN, SUMMARY, REPORT))
        if not run.exists():
            return None
        if (stored := read_json(run))["version"] > VERSION:
            raise SpecjaxError(f"{run} is of a version after {VERSION}; upgrade specjax, or use another --out")
        return stored

    def claim(self, description: Json, upgrade: Callable[[Json], Json]) -> Json:
        """Begins a run, or gives the stored description of one with the same settings."""
        description = json.loads(json.dumps(description))
        with self.exclusive():
            stored = self.description()
            kept = (
                description if stored is None else stored if stored["version"] == VERSION else upgrade(stored)
            )
            self._require_same(kept["run"], description["run"])
            if kept is not stored:
                self.write(RUN, json.dumps(kept, indent=2))
        return kept

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """So that shards agree on one run, and the last to write the report has read all their results."""
        lock = require_ours(self.folder / ".report.lock")
        with writing(lock):
            held = filelock.FileLock(lock).acquire()
        with held:
            yield

    @contextlib.contextmanager
    def writer(self, shard: str) -> Iterator[Callable[[Record], None]]:
        path = require_ours(self.folder / f"results{shard}.jsonl")
        with writing(path):
            try:
                held = filelock.FileLock(require_ours(self.folder / f".{path.stem}.lock")).acquire(
                    blocking=False
                )
            except filelock.Timeout as error:
                raise SpecjaxError(f"another process is writing {path}; give each its own --shard") from error

        def append(record: Record) -> None:
            with writing(path), path.open("a+b") as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    file.write(b"\n")  # A kill or a full disk cut the last line short.
                file.write(json.dumps({"time": time.time(), **record}, default=str).encode() + b"\n")

        with held:
            yield append

    def write(self, name: str, text: str) -> None:
        with writing(path := require_ours(self.folder / name)):
            write_text(path, text)

    def records(self) -> Iterator[Record]:
        """Of all shards, one at a time. A batch that ran twice counts once, by its later run."""
        latest: dict[Key, float] = {}
        for record in self._lines():
            latest[Key.of(record)] = max(record["time"], latest.get(Key.of(record), 0.0))
        return (record for record in self._lines() if record["time"] == latest.get(Key.of(record)))

    def _lines(self) -> Iterator[Record]:
        for path in sorted(filter(Path.is_file, self.folder.glob("results*.jsonl"))):
            with path.open(encoding="utf-8", errors="replace") as file:
                for record in map(parse, file):
                    if isinstance(record, dict) and record.keys() >= RECORD_KEYS:
                        yield record

    def _require_same(self, before: Json, now: Json) -> None:
        for key in sorted(before.keys() | now.keys(), key=lambda key: (key in DIGESTS, key)):
            if before.get(key) != now.get(key):
                had = DIGESTS.get(key) or f"{key} {quoted(before.get(key))}, not {quoted(now.get(key))}"
                raise SpecjaxError(
                    f"the run in {self.folder} has {had}; repeat its command on the same files to resume it, "
                    "or use another --out"
                )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise SpecjaxError(
            f"cannot write {path}: {error.strerror}; make room or access, and repeat the command to resume"
        ) from error
