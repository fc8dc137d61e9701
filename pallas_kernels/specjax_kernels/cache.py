"""A bounded folder of files that can be made again. Several processes may use it at once."""

import contextlib
import dataclasses
import hashlib
import os
import re
import secrets
from pathlib import Path

BLOCK = 4096  # The least room that a file takes, so that a bound on bytes bounds their number too.
PARTIAL = r"\.specjax-[0-9a-f]{16}\.partial"  # What a killed writer leaves.


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Cache:
    """Its entries are the files whose names match `pattern`. It neither counts nor deletes any other."""

    folder: Path
    pattern: str
    most_bytes: int

    def read(self, name: str) -> bytes:
        """An entry, which is empty if it cannot be read. The caller checks it for damage."""
        data = b""
        with contextlib.suppress(OSError):
            data = (self.folder / name).read_bytes()
            os.utime(self.folder / name)  # Many file systems do not record access times.
        return data

    def write(self, name: str, data: bytes) -> Path:
        """Writes or replaces an entry atomically, after making room for it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.evict(self.most_bytes - max(BLOCK, len(data)))
        partial = self.folder / f".specjax-{secrets.token_hex(8)}.partial"
        try:
            partial.write_bytes(data)
            return partial.replace(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def evict(self, room: int) -> None:
        """Keeps the most recently used entries that fit, and of those used together the first by name."""
        is_entry, entries = re.compile(f"{self.pattern}|{PARTIAL}").fullmatch, []
        for file in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
                if is_entry(file.name) and file.is_file(follow_symlinks=False):
                    entries.append((-file.stat().st_mtime_ns, file.name, file.stat().st_size))
        for _, name, size in sorted(entries):
            if (room := room - max(BLOCK, size)) < 0:
                (self.folder / name).unlink(missing_ok=True)
