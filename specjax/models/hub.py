"""Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from specjax.models.downloads import SECONDS_IF_CACHED, Repository
from specjax.utils.errors import SpecjaxError, quoted

_HUB_ID = re.compile(r"(?!.*(--|\.\.))\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_LONGEST_PATH = 1024


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder. For a hub model it is the cached snapshot of one commit, filled on demand."""

    name: str
    folder: Path
    repository: Repository | None = None

    @property
    def source(self) -> str | Path:
        """The argument to give `find_model` to find more of the same model's files."""
        return self.name if self.repository else self.folder

    def has(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)  # noqa: PTH113 (Path raises on too long a name)

    def fetch(self, files: Sequence[str], *, progress: bool = False) -> None:
        """Downloads those of `files` that the model has and the folder lacks, wholly or in part."""
        if self.repository is None:
            return
        for file in filter(self.has, files):
            self.repository.complete(file, self.folder.name)
        if not (wanted := self.to_fetch(files)):
            return
        if progress and not hub.utils.are_progress_bars_disabled():
            print(f"Downloading {self.name}", file=sys.stderr)
        for file in wanted:
            self.repository.download(file, self.folder.name, progress=progress)

    def to_fetch(self, files: Sequence[str]) -> list[str]:
        """Returns those of `files` that are neither on disk nor known to be absent."""
        if (repository := self.repository) is None:
            return []
        return [
            file
            for file in files
            if not self.has(file) and repository.exists(file, self.folder.name) is not False
        ]


def find_model(
    source: str | Path, *required: str, optional: Sequence[str] = (), if_reachable: bool = False
) -> ModelFiles:
    """Resolves a folder or hub id. Cached files cost no request.

    The first of the `required` files that the model has is then on disk, with the `optional` ones. With
    `if_reachable`, a model whose weights are cached does without them while the hub is out of reach.
    """
    if not isinstance(source, str | os.PathLike):
        raise SpecjaxError(
            f"A model is named by its folder or hub id, not given as a {type(source).__name__}; "
            "pass a string or a path."
        )
    name, path = os.fsdecode(source), os.path.expanduser(source)  # noqa: PTH111 (Path raises on ~typo)
    if os.path.isdir(path):  # noqa: PTH112 (Path raises on too long a name)
        files = ModelFiles(name, Path(path))
    elif os.path.isfile(path):  # noqa: PTH113
        raise SpecjaxError(f"{name} is a file; pass the folder that holds config.json and the safetensors.")
    elif not (isinstance(source, str) and _HUB_ID.fullmatch(name)):
        raise SpecjaxError(
            f"There is no folder {quoted(name)}; pass a model's folder, or a hub id as owner/name."
        )
    elif Path(name).parent.is_dir() and Repository(name).cached_commit() is None:
        raise SpecjaxError(
            f"There is no folder {name!r}; check the path, or for a hub id run `hf download {name}` first."
        )
    else:
        files = _find_on_hub(Repository(name), required, optional, if_reachable)
    if not any(map(files.has, required)):
        missing = " or ".join(required)
        raise SpecjaxError(f"{name} has no {missing}; use a model saved in the Hugging Face format.")
    return files


def fetch_data_file(name: str) -> Path:
    """Returns the local path of a hub data set's file, which is named as `owner/name/path`.

    The file is downloaded if need be. A cached one costs no request.
    """
    *parts, file = name.split("/", 2)
    if (
        not _HUB_ID.fullmatch("/".join(parts))
        or len(file) > _LONGEST_PATH
        or {"", ".", ".."} & {*file.split("/")}
    ):
        raise SpecjaxError(f"a hub file is named as hf://datasets/owner/name/path, not with {quoted(name)}")
    repository = Repository("/".join(parts), "dataset")
    commit = repository.cached_commit()
    if commit is None or not (repository.snapshot(commit) / file).is_file():
        commit = repository.download(file, commit or "main", progress=True)
    if commit is None:
        raise SpecjaxError(
            f"The hub has no {quoted(file)} of the data set {repository.name} (HTTP 404); "
            "check the name, or pass a local file."
        )
    repository.complete(file, commit)
    return repository.snapshot(commit) / file


def _find_on_hub(
    repository: Repository, required: Sequence[str], optional: Sequence[str], if_reachable: bool
) -> ModelFiles:
    # Staying with the cached commit means that config, tokenizer and weights are of one version.
    commit = repository.cached_commit() or _first_download(repository, required)
    files = ModelFiles(repository.name, repository.snapshot(commit), repository)

    def outstanding() -> list[str]:
        preferred = next((required[:at] for at, file in enumerate(required) if files.has(file)), required)
        return files.to_fetch([*optional, *preferred])

    files.fetch([*filter(files.has, [*required, *optional])])  # These may have been cut short.
    if not (wanted := outstanding()):
        return files
    # Another program's cache may not record which files a model lacks, and must still work offline.
    may_be_whole = (
        any(map(files.has, required))
        and (if_reachable or not any(repository.exists(file, commit) for file in wanted))
        and (hub.is_offline_mode() or any(files.folder.glob("*.safetensors")))
    )
    try:
        # A 404 says that a file is absent only if the hub serves this commit's other files.
        known = repository.cached_file(commit) or required[0]
        if repository.commit_of(known, commit, SECONDS_IF_CACHED if may_be_whole else None) is None:
            raise repository.not_served()
    except SpecjaxError:
        if may_be_whole:
            return files
        raise
    files.fetch(optional)
    for file in required:
        files.fetch([file])
        if files.has(file):
            repository.record_absent(outstanding(), commit)
            break
    return files


def _first_download(repository: Repository, required: Sequence[str]) -> str:
    """Downloads the first of these files that the main branch has, and returns the commit to stay with."""
    no_folder = f"There is no folder {repository.name!r}."  # The name may have been meant as a path.
    try:
        for file in dict.fromkeys([*required, "config.json"]):
            if commit := repository.download(file, "main"):
                return commit
    except SpecjaxError as error:
        raise SpecjaxError(f"{no_folder} {error}") from error
    raise SpecjaxError(
        f"{no_folder} On the hub it has no {' or '.join(required)} (HTTP 404); "
        "check the spelling, and use a model saved in the Hugging Face format."
    )
