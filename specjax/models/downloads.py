"""Downloads a hub repository's files into the Hugging Face cache, and finds those that are there.

Files are asked for by name, since a mirror may serve them and no listing.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name

from specjax.models.damage import is_beginning, looks_damaged
from specjax.utils.errors import SpecjaxError

SECONDS_IF_CACHED = 3.0


@dataclass(frozen=True)
class Repository:
    name: str
    kind: Literal["model", "dataset"] = "model"

    @property
    def _cache(self) -> Path:
        return Path(hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type=self.kind))

    def snapshot(self, commit: str) -> Path:
        return self._cache / "snapshots" / commit

    def cached_commit(self) -> str | None:
        """Returns the commit that the main branch was at when any program last downloaded from it."""
        with contextlib.suppress(OSError, ValueError):
            commit = (self._cache / "refs" / "main").read_text()
            if commit.isalnum() and self.cached_file(commit):
                return commit
        return None

    def cached_file(self, commit: str) -> str | None:
        """Returns the name of any one file that was downloaded at this commit."""
        folder = self.snapshot(commit)
        return min(
            (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()), default=None
        )

    def exists(self, file: str, commit: str) -> bool | None:
        """Whether the repository has this file, or None if the cache does not record that."""
        found = hub.try_to_load_from_cache(self.name, file, revision=commit, repo_type=self.kind)
        if found is not None:
            return isinstance(found, str)
        try:
            listing = hub.get_cached_repo_tree(self.name, revision=commit, repo_type=self.kind)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return any(entry.path == file for entry in listing)

    def record_absent(self, files: Iterable[str], commit: str) -> None:
        """Records in the cache that the repository lacks these files.

        The hub's client keeps this record too, but only if a 404 carries the hub's own headers.
        """
        for file in files:
            with contextlib.suppress(OSError):  # A read-only cache only costs a request next time.
                (marker := self._cache / ".no_exist" / commit / file).parent.mkdir(parents=True, exist_ok=True)
                marker.touch()

    def commit_of(self, file: str, revision: str, timeout: float | None = None) -> str | None:
        """Returns the commit at which the hub serves this file, or None if there is no such file."""
        with self._explaining(file):
            url = hub.hf_hub_url(self.name, file, repo_type=self.kind, revision=revision)
            try:
                found = hub.get_hf_file_metadata(url, timeout=timeout or hub.constants.HF_HUB_ETAG_TIMEOUT)
            except errors.HfHubHTTPError as error:
                about_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
                if about_more or error.response.status_code != 404:
                    raise
                return None
            if found.commit_hash is None or revision not in ("main", found.commit_hash):
                raise errors.FileMetadataError("the hub does not serve it at the commit of the other files")
            return found.commit_hash

    def download(self, file: str, revision: str, *, progress: bool = False) -> str | None:
        """Puts the file in its commit's snapshot and returns that commit, or None if there is no such file."""
        # A download retries for minutes on a dead network, where this request gives up in seconds.
        if self.commit_of(file, revision) is None:
            return None
        with (
            self._explaining(file),
            contextlib.nullcontext() if progress else hub.utils.disable_progress_bars(),
        ):
            path = hub.hf_hub_download(self.name, file, repo_type=self.kind, revision=revision)
        return Path(path).parents[file.count("/")].name

    def complete(self, file: str, commit: str) -> None:
        """Downloads a cached file again if it was cut short. One that somebody has edited stays as it is."""
        path = self.snapshot(commit) / file
        # Without the hub, or room to write, the file's reader is left to say what is wrong with it.
        with contextlib.suppress(OSError, SpecjaxError):
            if not (path.is_file() and looks_damaged(path)):
                return
            with self._explaining(file):
                url = hub.hf_hub_url(self.name, file, repo_type=self.kind, revision=commit)
                if (hub.get_hf_file_metadata(url, timeout=SECONDS_IF_CACHED).size or 0) <= path.stat().st_size:
                    return
                with tempfile.TemporaryDirectory(dir=self._cache) as scratch:
                    whole = hub.hf_hub_download(
                        self.name, file, repo_type=self.kind, revision=commit, cache_dir=scratch
                    )
                    if is_beginning(path, Path(whole)):
                        Path(whole).resolve().replace(path.resolve())

    def not_served(self) -> SpecjaxError:
        return SpecjaxError(
            f"The hub does not serve the cached commit of {self.name}; delete {self._cache} to start afresh."
        )

    @contextlib.contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The client raises its own, its HTTP library's and the system's errors.
            raise self._explain(file, error) from error

    def _explain(self, file: str, error: BaseException) -> SpecjaxError:
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        if isinstance(error, errors.GatedRepoError):
            return SpecjaxError(
                f"{self.name} is gated; accept its terms on its Hugging Face page, then run `hf auth login`."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return self.not_served()
        if isinstance(error, errors.RepositoryNotFoundError):
            what = "not a hub model" if self.kind == "model" else "not a hub data set"
            return SpecjaxError(
                f"{self.name} is {what} that you can read (HTTP {error.response.status_code}); "
                "check the spelling, or run `hf auth login` if it is private."
            )
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            cause = f"HTTP {status}"
            remedy = "check the spelling, or run `hf auth login`" if status in (401, 403) else "try again later"
        elif isinstance(error, errors.OfflineModeIsEnabled):
            cause, remedy = "HF_HUB_OFFLINE is set", "unset it, or pass a local copy"
        elif (
            isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError)
        ):
            cause, remedy = f"{error.strerror} in {hub.constants.HF_HUB_CACHE}", "fix that, or set HF_HOME"
        else:
            cause = str(error).partition("\n")[0][:200] or type(error).__name__
            remedy = "check the network connection, or pass a local copy"
        return SpecjaxError(f"Cannot download {file} of {self.name} ({cause}); {remedy}.")
