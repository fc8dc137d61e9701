"""An evaluation's folder. Each process appends whole batches to its own file, so a kill loses only one."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from specjax.evaluation import ownership
from specjax.evaluation.records import VERSION, Key, Record
from specjax.evaluation.table_files import TABLE_PATHS
from specjax.models.json_files import Json
from specjax.utils.files import parse
from specjax.utils.run_folder import RunFolder

SUMMARY, REPORT = "summary.jsonl", "report.html"
RECORD_KEYS = {"time", "version", "trials", *Key._fields}


class Journal(RunFolder):
    """The folder that all shards of an evaluation share.

    They take its lock to agree on one description, and to write the report.
    """

    KIND, VERSION, DESCRIPTION, LOCK = "an evaluation", VERSION, "run.json", ".report.lock"
    DIGESTS: ClassVar[Mapping[str, str]] = {
        "rows": "other rows of data",
        "models": "other weights or model files",
        "prompts": "other templates",
        "decoders": "other code or weights for a --method of your own",
    }

    def is_ours(self, path: Path) -> bool:
        return ownership.is_ours(path)

    def what_is_left(self) -> str:
        return "the results so far are intact"

    def description(self) -> dict[str, Any] | None:
        """Returns the stored description.

        It raises now, not after hours, if the report could not be written.
        """
        stored = super().description()
        for name in (SUMMARY, REPORT, *TABLE_PATHS):
            self.require_ours(name)
        return stored

    def begin(self, settings: Json, upgrade: Callable[[Json], Json]) -> Json:
        """Starts a run with these settings or joins the one that has them, and returns its description."""
        with self.locked():
            if (stored := self.description()) is None:
                kept = json.loads(json.dumps({"version": VERSION, "run": settings}))
            else:
                kept = stored if stored["version"] == VERSION else upgrade(stored)
            self.require_same(kept["run"], settings)
            if kept is not stored:
                self.write_description(kept)
        return kept

    @contextlib.contextmanager
    def writer(self, shard: str) -> Iterator[Callable[[Record], None]]:
        """Gives a function that appends a record to the shard's file, which no other process may then use."""
        path = self.require_ours(f"results{shard}.jsonl")

        def append(record: Record) -> None:
            with self.writing(path), path.open("a+b") as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    file.write(b"\n")  # A kill or a full disk cut the last line short.
                file.write(json.dumps({"time": time.time(), **record}, default=str).encode() + b"\n")

        with self.locked(f".{path.stem}.lock", f"another process is writing {path}; give each its own --shard"):
            yield append

    def remove(self, name: str) -> None:
        if (path := self.require_ours(name)).exists():
            with self.writing(path):
                path.unlink()

    def records(self) -> Iterator[Record]:
        """Yields the records of all shards. Of a batch that ran twice, only the later record counts."""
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
