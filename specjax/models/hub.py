"""Finding a model's files: in a folder, in the Hugging Face cache, or by downloading them."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from specjax.errors import SpecjaxError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder. For a hub model it is the cached snapshot of one commit, filled on demand."""

    name: str
    folder: Path
    from_hub: bool = False

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def fetch(self, files: Sequence[str], *, progress: bool = False) -> None:
        """Download those of `files` that the model has and the folder lacks."""
        if not self.from_hub:
            return
        if wanted := [file for file in files if not self.has(file) and not self._known_absent(file)]:
            _download(self.name, wanted, commit=self.folder.name, progress=progress)

    def _known_absent(self, file: str) -> bool:
        """Whether an earlier download, by any program, recorded that the model has no such file."""
        commit = self.folder.name
        try:
            return all(entry.path != file for entry in hub.get_cached_repo_tree(self.name, revision=commit))
        except hub.errors.CachedRepoTreeNotFoundError:
            return hub.try_to_load_from_cache(self.name, file, revision=commit) is hub._CACHED_NO_EXIST


def find_model(source: str | Path, *required: str, optional: Sequence[str] = ()) -> ModelFiles:
    """Resolve a folder or hub id. Cached files cost no request.

    The first of the `required` files that the model has is then on disk, with the `optional` ones.
    """
    name, folder = str(source), Path(os.path.expanduser(source))  # noqa: PTH111 (Path raises on ~typo)
    if name and folder.is_dir():
        files = ModelFiles(name, folder)
    elif folder.is_file():
        raise SpecjaxError(f"{name} is a file; pass the folder that holds config.json and the safetensors.")
    elif isinstance(source, str) and _HUB_ID.fullmatch(source) and "--" not in name and ".." not in name:
        files = _find_on_hub(source, required, optional)
    else:
        raise SpecjaxError(f"There is no folder {name!r}; pass a model's folder, or a hub id as owner/name.")
    if not any(map(files.has, required)):
        missing = " or ".join(required)
        raise SpecjaxError(f"{name} has no {missing}; use a model saved in the Hugging Face format.")
    return files


def fetch_data_file(name: str) -> Path:
    """One file of a hub data set, named as `owner/name/path`. A cached one costs no request."""
    *parts, file = name.split("/", 2)
    if not (_HUB_ID.fullmatch(repo := "/".join(parts)) and file):
        raise SpecjaxError(f"a hub file is named as hf://datasets/owner/name/path, not with {name!r}")
    if isinstance(cached := hub.try_to_load_from_cache(repo, file, repo_type="dataset"), str):
        return Path(cached)
    try:
        hub.HfApi().dataset_info(repo, timeout=_CONNECT_SECONDS)
        return Path(hub.hf_hub_download(repo, file, repo_type="dataset"))
    except Exception as error:  # The client raises its own, its HTTP library's and the system's errors.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise SpecjaxError(
            f"Cannot download {file} of the data set {repo} ({reason}); check the name, or pass a local file."
        ) from error


def _find_on_hub(repo: str, required: Sequence[str], optional: Sequence[str]) -> ModelFiles:
    # Staying with the cached commit means that config, tokenizer and weights are of one version.
    cached = (hub.try_to_load_from_cache(repo, file) for file in (*required, "config.json"))
    found = next((path for path in cached if isinstance(path, str)), None)
    folder = _download(repo, [required[0], *optional], commit=None) if found is None else Path(found).parent
    files = ModelFiles(repo, folder, from_hub=True)
    try:
        for file in required:
            files.fetch([file, *optional])
            if files.has(file):
                break
    except SpecjaxError:
        # Older caches do not record which files a model lacks, and must still work offline.
        if not any(map(files.has, required)):
            raise
    return files


def _download(repo: str, files: Sequence[str], *, commit: str | None, progress: bool = False) -> Path:
    try:
        # A download waits and retries for minutes on a dead network. This request gives up in seconds.
        hub.HfApi().model_info(repo, timeout=_CONNECT_SECONDS)
        if progress and not hub.utils.are_progress_bars_disabled():
            print(f"Downloading {repo}", file=sys.stderr)
        with nullcontext() if progress else hub.utils.disable_progress_bars():
            return Path(hub.snapshot_download(repo, revision=commit, allow_patterns=list(files)))
    except Exception as error:  # The client raises its own, its HTTP library's and the system's errors.
        raise SpecjaxError(_explain(repo, error)) from error


def _explain(repo: str, error: Exception) -> str:
    errors = hub.errors
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not fully downloaded and HF_HUB_OFFLINE is set; unset it, or pass a model's folder."
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated; accept its terms on its Hugging Face page, then run `hf auth login`."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403, 404):
            return (
                f"{repo} is neither a folder nor a hub model that you can read (HTTP {status}); "
                "check the spelling, or run `hf auth login` if it is private."
            )
        return f"The Hugging Face Hub answered HTTP {status} for {repo}; try again later."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return (
            f"Cannot save {repo} in {hub.constants.HF_HUB_CACHE} ({error.strerror}); fix that or set HF_HOME."
        )
    reason = str(error).partition("\n")[0] or type(error).__name__
    return f"Cannot download {repo} ({reason}); check the network connection, or pass a model's folder."
