"""Tells, without a request, whether a file in the Hugging Face cache may not be what was downloaded."""

import hashlib
from pathlib import Path

from safetensors import SafetensorError, safe_open


def looks_damaged(path: Path) -> bool:
    """Tells whether a cached file differs from the hash that names its blob.

    Weights are too large to hash at each start, so they are only opened.
    """
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, framework="numpy"):
                return False
        except SafetensorError:
            return True
    name = path.readlink().name if path.is_symlink() else ""
    if len(name) not in (40, 64):
        return False
    # Git hashes a small file, with a header, and Git LFS a large one.
    empty = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if len(name) == 40 else hashlib.sha256()
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: empty).hexdigest() != name


def is_beginning(part: Path, whole: Path) -> bool:
    with part.open("rb") as ours, whole.open("rb") as theirs:
        return all(block == theirs.read(len(block)) for block in iter(lambda: ours.read(1 << 20), b""))
