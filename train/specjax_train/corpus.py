"""Tokenised sequences on disk. Only an index of 32 bytes for each is ever in memory."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Bool, Int

from specjax.utils.files import replacing

VERSION = "1"
TOKEN = np.dtype("<i4")
ENTRY = np.dtype([("offset", "<i8"), ("length", "<i4"), ("start", "<i4"), ("group", "<i8"), ("prompt", "<u8")])


class Example(NamedTuple):
    tokens: Int[np.ndarray, " length"]
    start: int  # where the answer begins
    group: int  # Turns of one conversation repeat each other, so they are held out together.

    @property
    def is_unanswered(self) -> bool:
        return self.start == len(self.tokens)

    @property
    def prompt(self) -> int:
        """A hash by which two examples count as having the same prompt. For plain text, it covers all."""
        tokens = self.tokens[: self.start] if self.start > 1 else self.tokens
        return int.from_bytes(hashlib.sha256(tokens.astype(TOKEN).tobytes()).digest()[:8], "little")


class Examples:
    """Examples whose sizes are known without reading them."""

    lengths: Int[np.ndarray, " examples"]
    starts: Int[np.ndarray, " examples"]

    def __getitem__(self, at: int) -> Example:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))


@dataclasses.dataclass
class Corpus(Examples):
    path: Path  # of the tokens; the index lies beside them
    index: np.ndarray  # of `ENTRY`
    digest: str  # of all that was written
    notes: Sequence[str] = ()  # what became of the rows that it was made from

    def __post_init__(self) -> None:
        self.lengths, self.starts = self.index["length"], self.index["start"]

    def __getitem__(self, at: int) -> Example:
        offset, length, start, group, _ = self.index[at].tolist()
        return Example(np.fromfile(self.path, TOKEN, length, offset=offset * TOKEN.itemsize), start, group)

    def select(self, chosen: Bool[np.ndarray, " examples"]) -> "Corpus":
        return dataclasses.replace(self, index=self.index[chosen])


def write_corpus(path: Path, examples: Iterable[Example], notes: Iterable[str] = ()) -> Corpus:
    """Writes the examples as they come. The `notes` are read only after the last of them."""
    hashed = hashlib.sha256()

    def entries(file: Any) -> Iterator[tuple[int, ...]]:
        for each in examples:
            tokens, offset = each.tokens.astype(TOKEN).tobytes(), file.tell() // TOKEN.itemsize
            hashed.update(np.array([len(each.tokens), each.start], TOKEN).tobytes() + tokens)
            file.write(tokens)
            yield offset, len(each.tokens), each.start, each.group, each.prompt

    with replacing(path) as partial, partial.open("wb") as file:
        index = np.fromiter(entries(file), ENTRY)
    corpus = Corpus(path, index, hashed.hexdigest()[:16], list(notes))
    about = {"version": VERSION, "digest": corpus.digest, "notes": json.dumps(corpus.notes)}
    with replacing(index_path(path)) as partial:
        partial.write_bytes(safetensors.numpy.save({"index": index.view(np.uint8)}, about))
    return corpus


def open_corpus(path: Path) -> Corpus | None:
    """Returns None unless a whole corpus of this version is there. It can always be made again."""
    try:
        with safetensors.safe_open(index_path(path), "numpy") as file:
            index, about = file.get_tensor("index").view(ENTRY), file.metadata()
        is_whole = path.stat().st_size == index["length"].sum() * TOKEN.itemsize
        corpus = Corpus(path, index, about["digest"], json.loads(about["notes"]))
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
        return None
    return corpus if is_whole and about.get("version") == VERSION else None


def index_path(path: Path) -> Path:
    return path.with_suffix(".index")
