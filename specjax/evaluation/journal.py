"""An evaluation's folder. Each process appends whole heats to a file of its own, so a kill loses only one."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from specjax.errors import SpecjaxError
from specjax.evaluation.grid import Key
from specjax.evaluation.heats import VERSION, Record
from specjax.files import parse, write_text
from specjax.models.json_files import Json, read_json, section


@dataclasses.dataclass(frozen=True)
class Journal:
    folder: Path

    @property
    def _run(self) -> Path:
        return self.folder / "run.json"

    @contextlib.contextmanager
    def writer(self, identity: Json, about: Json, shard: str) -> Iterator[Callable[[Record], None]]:
        """For a new run, or one with the same `identity`."""
        self._claim(json.loads(json.dumps(identity)), about)
        path = self.folder / f"results{shard}.jsonl"
        try:
            lock = filelock.FileLock(self.folder / f".{path.stem}.lock").acquire(blocking=False)
        except filelock.Timeout as error:
            raise SpecjaxError(f"another process is writing {path}; give each its own --shard") from error
        with lock, path.open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")  # A kill cut the last line short.

            def append(record: Record) -> None:
                file.write(json.dumps({"time": time.time(), **record}, default=str).encode() + b"\n")
                file.flush()

            yield append

    def publishing(self) -> filelock.BaseFileLock:
        """So that the shard which writes the report last has read all that the others had."""
        return filelock.FileLock(self.folder / ".report.lock")

    def description(self) -> Json:
        if (stored := read_json(self._run)).get("version") != VERSION:
            raise SpecjaxError(
                f"{self._run} is not of version {VERSION}; upgrade specjax, or use another --out"
            )
        return stored

    def records(self) -> Iterator[Record]:
        """Of all shards, one at a time. A heat that ran twice counts once, by its later run."""
        latest: dict[Key, float] = {}
        for record in self._lines():
            latest[Key.of(record)] = max(record["time"], latest.get(Key.of(record), 0.0))
        return (record for record in self._lines() if record["time"] == latest.get(Key.of(record)))

    def _lines(self) -> Iterator[Record]:
        for path in sorted(self.folder.glob("results*.jsonl")):
            with path.open(encoding="utf-8", errors="replace") as file:
                for record in map(parse, file):
                    if isinstance(record, dict) and record.keys() >= {"time", "trials", *Key._fields}:
                        yield record

    def _claim(self, identity: Json, about: Json) -> None:
        visible = [path for path in self.folder.glob("[!.]*") if path.suffix != ".log"]
        if self.folder.is_file() or (visible and not self._run.exists()):
            raise SpecjaxError(f"{self.folder} is in use, and not by an evaluation; give --out a new folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        if next(self._lines(), None) is None:
            write_text(self._run, json.dumps({"version": VERSION, "run": identity, "about": about}, indent=2))
        before = section(self.description(), "run")
        for key in before.keys() | identity.keys():
            if before.get(key) != identity.get(key):
                raise SpecjaxError(
                    f"the run in {self.folder} has {key} {before.get(key)}, not {identity.get(key)}; "
                    "repeat its command to resume it, or use another --out"
                )
