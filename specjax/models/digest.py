"""Hashes that tell whether a model has changed: one of its files, and one of its weights as they run."""

import hashlib
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.models.hub import ModelFiles
from specjax.models.json_files import read_bytes
from specjax.models.weights import Header, read_headers, read_in_blocks

HASHING_THREADS = 8
_hashed_arrays: dict[int, bytes] = {}  # by the `id` of each living `jax.Array`, which cannot change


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


def loaded_digest(weights: Any) -> str:
    """Hashes every value in a pytree of weights, and its static fields, such as a config, dtypes and a backend.

    An array on a device is read only once, however many models share it.
    """
    leaves, structure = jax.tree.flatten(weights)
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return hashlib.sha256(str(structure).encode() + b"".join(pool.map(_hash_leaf, leaves))).hexdigest()


def _hash_leaf(leaf: Any) -> bytes:
    if not isinstance(leaf, jax.Array):
        return _hash_values(np.asarray(leaf))
    if id(leaf) not in _hashed_arrays:
        weakref.finalize(leaf, _hashed_arrays.pop, id(leaf), None)
        _hashed_arrays[id(leaf)] = _hash_values(host_view(leaf))
    return _hashed_arrays[id(leaf)]


def host_view(array: jax.Array | np.ndarray) -> np.ndarray:
    """Reads an array through an alias, since an array keeps any copy that is fetched through it."""
    if isinstance(array, np.ndarray):
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return np.asarray(jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards))


def _hash_values(array: np.ndarray) -> bytes:
    hashed = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.digest()
