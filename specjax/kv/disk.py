"""Blocks of KV as files, in a bounded folder that only its owner can read and that processes may share.

An entry is a header and then its arrays' bytes. The reader knows their shapes, so it parses nothing.
"""

import contextlib
import errno
import itertools
import os
import secrets
import shutil
import stat
import struct
import time
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.progress import say
from specjax_kernels.cache import Cache

VERSION = 1  # of the header, and of the arrays' layout
MAGIC = b"specjax kv"
HEADER = struct.Struct("<12sI32sQI4x")  # the magic, the version, the key's digest, the size and the CRC-32
ENTRY = r"\d{5}-[0-9a-f]{64}\.kv"
ALIGNMENT = 64  # bytes, at which JAX on a CPU takes an array without a copy
READ_AHEAD = 2  # entries
MOST_UNWRITTEN_BYTES = 1 << 30  # Past this a caller waits for the disk.
LEAST_FREE_BYTES = 1 << 30  # that are left on the disk for everything else
RETRY_SECONDS = 60  # after a write has failed


class Key(NamedTuple):
    place: int  # in its prompt. A block is of no use without those before it.
    digest: bytes

    @property
    def name(self) -> str:
        return f"{self.place:05}-{self.digest.hex()}.kv"


class Unwritten(NamedTuple):
    done: Future[None]
    size: int


class BlockFolder:
    """Reads ahead and writes behind, on threads of its own, which finish their work before Python exits.

    No failure of the disk is raised: an entry is then missing. Only `flush` may be called by several threads.

    A prompt's entries all get the time of its last use, and of equal times the later place is evicted first.
    """

    def __init__(self, parent: Path, most_bytes: int) -> None:
        # Even the names are private, since they would let others test guesses at a prompt.
        self.path, self.most_bytes = parent.absolute() / f"specjax-{os.geteuid()}", most_bytes
        self._writer = ThreadPoolExecutor(1, "specjax-kv-writer")
        self._readers = ThreadPoolExecutor(READ_AHEAD, "specjax-kv-reader")
        self._unwritten = dict[Key, Unwritten]()  # the oldest first
        self._failed_at: float | None = None

    @property
    def takes_writes(self) -> bool:
        return self._failed_at is None or time.monotonic() > self._failed_at + RETRY_SECONDS

    def has(self, key: Key) -> bool:
        """Whether there is an entry, or soon will be. It may yet prove to be damaged."""
        unwritten = self._unwritten.get(key)
        return bool(unwritten and not unwritten.done.done()) or os.access(self.path / key.name, os.R_OK)

    def read(self, keys: Sequence[Key], size: int) -> Iterator[np.ndarray]:
        """Yields each entry's `size` bytes, up to the first entry that is missing or damaged."""
        reads = (self._readers.submit(self._read, key, size, self._unwritten.get(key)) for key in keys)
        ahead = deque(itertools.islice(reads, READ_AHEAD))
        while ahead and (data := ahead.popleft().result()) is not None:
            ahead.extend(itertools.islice(reads, 1))
            yield data

    def write(self, key: Key, arrays: Sequence[np.ndarray], used: int) -> None:
        """Stores the arrays' bytes, one after another. `used` is by `time.time_ns`."""
        self._unwritten.pop(key, None)
        done = self._writer.submit(self._write, key, arrays, used)
        self._unwritten[key] = Unwritten(done, sum(each.nbytes for each in arrays))
        for oldest, each in list(self._unwritten.items()):
            if each.done.done() or sum(size for _, size in self._unwritten.values()) > MOST_UNWRITTEN_BYTES:
                self._unwritten.pop(oldest).done.result()

    def mark_used(self, keys: Sequence[Key], used: int) -> None:
        def mark_all() -> None:
            for path in (self.path / key.name for key in keys):
                mark(path, max(used, last_use(path)))

        self._writer.submit(mark_all)

    def discard(self, keys: Sequence[Key]) -> None:
        def unlink() -> None:
            with contextlib.suppress(OSError):
                self._check_private()
                for key in reversed(keys):
                    (self.path / key.name).unlink(missing_ok=True)

        self._writer.submit(unlink)

    def flush(self) -> None:
        """Waits until everything that was asked for so far has been done."""
        self._writer.submit(lambda: None).result()

    def _read(self, key: Key, size: int, unwritten: Unwritten | None) -> np.ndarray | None:
        if unwritten is not None:
            unwritten.done.result()
        with contextlib.suppress(OSError):
            self._check_private()
            with (self.path / key.name).open("rb") as file:
                room = np.empty(size + ALIGNMENT, np.uint8)
                data, found = room[-room.ctypes.data % ALIGNMENT :][:size], file.read(HEADER.size)
                if file.readinto(data.data) == size and found == header(key, [data]):
                    return data
        return None

    def _write(self, key: Key, arrays: Sequence[np.ndarray], used: int) -> None:
        """Does not wait for the disk to sync, since the checksum catches what a power cut leaves."""
        parts = [np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in arrays]
        path, partial = self.path / key.name, self.path / f".specjax-{secrets.token_hex(8)}.partial"
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            self._check_private()
            if shutil.disk_usage(self.path).free < LEAST_FREE_BYTES + sum(map(len, parts)):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines([header(key, parts), *(each.data for each in parts)])
            mark(partial, max(used, last_use(path)))
            with contextlib.suppress(FileNotFoundError):  # Another process has already evicted it.
                partial.replace(path)
            Cache(self.path, ENTRY, self.most_bytes).evict(self.most_bytes)
        except OSError as error:
            if self._failed_at is None:
                say(f"cannot store prompts in {self.path}: {error.strerror}; going on without")
            self._failed_at = time.monotonic()
            with contextlib.suppress(OSError):
                partial.unlink()

    def _check_private(self) -> None:
        """Refuses a folder in which someone else could have put entries, which no checksum would show."""
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it is a link, or belongs to another user")
        if found.st_mode & 0o077:  # A copy of the folder may have lost its mode.
            self.path.chmod(stat.S_IMODE(found.st_mode) & 0o700)


def open_folder(name: str, most_bytes: int) -> BlockFolder:
    """Refuses a path that can never be a folder. Nothing is created before the first entry."""
    try:
        path = Path(name).expanduser()
    except RuntimeError as error:
        raise SpecjaxError(f"prompt_cache is {quoted(name)}, but there is no such home folder") from error
    if file := next(filter(os.path.isfile, (path, *path.parents)), None):
        raise SpecjaxError(f"prompt_cache must be a folder, but {file} is a file")
    return BlockFolder(path, most_bytes)


def header(key: Key, parts: Sequence[np.ndarray]) -> bytes:
    checksum = 0
    for each in parts:
        checksum = zlib.crc32(each.data, checksum)
    return HEADER.pack(MAGIC, VERSION, key.digest, sum(map(len, parts)), checksum)


def mark(path: Path, used: int) -> None:
    with contextlib.suppress(OSError):  # It may be missing, or the folder read-only.
        os.utime(path, ns=(used, used))


def last_use(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return 0
