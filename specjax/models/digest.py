"""A hash that tells whether a model's files have changed."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specjax.models.hub import ModelFiles
from specjax.models.json_files import read_bytes
from specjax.models.weights import Header, read_headers, read_in_blocks

HASHING_THREADS = 8


def digest(files: ModelFiles, names: Sequence[str], weights: Sequence[Path]) -> str:
    """Hashes the named files that exist, and every value of every tensor, however they are sharded."""
    hashed = hashlib.sha256()
    for name in filter(files.has, names):
        hashed.update(name.encode() + hashlib.sha256(read_bytes(files.folder / name)).digest())
    headers = dict(sorted(read_headers(weights).items()))
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        for name, tensor in zip(headers, pool.map(_hash_tensor, headers.values()), strict=True):
            hashed.update(name.encode() + tensor)
    return hashed.hexdigest()[:16]


def _hash_tensor(header: Header) -> bytes:
    hashed = hashlib.sha256(f"{header.dtype} {header.shape}".encode())
    for block in read_in_blocks(header):
        hashed.update(block.tobytes())
    return hashed.digest()
