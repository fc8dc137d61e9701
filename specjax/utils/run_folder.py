"""The folder of a long run that can be stopped and resumed, such as an evaluation or a training run."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import filelock

from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.files import write_text


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Keeps a run from writing over a user's files, another process's work or a run with other settings.

    A folder belongs to a run if it holds the run's description: `{"version": ..., "run": {settings}}`.
    A new run needs a folder that is empty but for hidden files and logs.
    """

    folder: Path

    KIND: ClassVar[str]  # what messages call the run, such as "an evaluation"
    VERSION: ClassVar[int]  # the newest format of the folder
    DESCRIPTION: ClassVar[str]  # the description's path in the folder
    LOCK: ClassVar[str]  # the lock file's path in the folder
    REQUIRED_SETTINGS: ClassVar[frozenset[str]] = frozenset()  # A description without them is someone else's.
    # Some settings are digests, whose values would tell a user nothing. This gives the words to use instead.
    DIGESTS: ClassVar[Mapping[str, str]] = {}

    def is_ours(self, path: Path) -> bool:
        """Whether a run of this kind wrote the file, judging by its content."""
        raise NotImplementedError

    def what_is_left(self) -> str:
        """Tells the user which of the work has survived a failure."""
        raise NotImplementedError

    def description(self) -> dict[str, Any] | None:
        """Returns the stored description, or None for a new run. It refuses a folder that is in other use."""
        contents = self._contents()  # They are listed first, since another process may be starting the run.
        stored = json_object(path := self.folder / self.DESCRIPTION)
        if not (isinstance(run := stored.get("run"), dict) and run.keys() >= self.REQUIRED_SETTINGS):
            if contents:
                held = f" (it holds {contents[0].relative_to(self.folder)})" * self.folder.is_dir()
                raise SpecjaxError(
                    f"{self.folder} is in use{held}, and not by {self.KIND}; give --out a new folder"
                )
            return None
        if stored.get("version") not in range(1, self.VERSION + 1):
            raise SpecjaxError(
                f"{path} is of version {quoted(stored.get('version'))}, and the newest known here is "
                f"{self.VERSION}; upgrade specjax, or use another --out"
            )
        return stored

    def write_description(self, description: Mapping[str, Any]) -> None:
        self.write(self.DESCRIPTION, json.dumps(description, indent=2))

    def require_same(self, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Refuses to resume with settings other than the stored ones, and names the first that differs."""
        given = json.loads(json.dumps(given))  # A stored tuple has become a list.
        for key in sorted({**given, **stored}, key=self.DIGESTS.__contains__):
            if (before := stored.get(key)) != (now := given.get(key)):
                had = self.DIGESTS.get(key) or f"{key} {quoted(before)}, not {quoted(now)}"
                raise SpecjaxError(
                    f"the run in {self.folder} has {had}; repeat its command on the same files to resume it, "
                    "or use another --out"
                )

    def require_ours(self, name: str) -> Path:
        """Returns the path of a file that may be written: there is none yet, or a run wrote it."""
        path = self.folder / name
        if path.exists() and not (is_empty_file(path) or (path.is_file() and self.is_ours(path))):
            raise self._not_ours(path)
        return path

    @contextlib.contextmanager
    def locked(self, name: str | None = None, if_busy: str | None = None) -> Iterator[None]:
        """Holds a lock, by default the folder's. If it is taken, this raises `if_busy`, or else waits."""
        path = self.folder / (name or self.LOCK)
        if path.exists() and not is_empty_file(path):  # Taking a lock may empty its file.
            raise self._not_ours(path)
        with self.writing(path):
            try:
                held = filelock.FileLock(path).acquire(blocking=if_busy is None)
            except filelock.Timeout as error:
                raise SpecjaxError(str(if_busy)) from error
        with held:
            yield

    def write(self, name: str, text: str) -> None:
        with self.writing(path := self.require_ours(name)):
            write_text(path, text)

    @contextlib.contextmanager
    def writing(self, path: Path, other_error: type[Exception] = OSError) -> Iterator[None]:
        """Makes the file's folder, and turns a failure to write into a message that says how to go on."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except SpecjaxError:
            raise
        except (OSError, other_error) as error:
            raise SpecjaxError(
                f"cannot write {path} ({cause(error)}); {self.what_is_left()}. "
                "Make room or give access, and repeat the command to resume"
            ) from error

    def _not_ours(self, path: Path) -> SpecjaxError:
        return SpecjaxError(f"{path} was not written by {self.KIND}; move it, or use another --out")

    def _contents(self) -> list[Path]:
        """Lists what stands in the way of a new run. What a run leaves before its description does not."""
        if not self.folder.is_dir():
            return [self.folder] * self.folder.exists()
        own = set(filter(Path.is_dir, {self.folder, (self.folder / self.DESCRIPTION).parent}))
        found = {path for each in own for path in each.glob("[!.]*") if path.suffix != ".log"}
        lock = self.folder / self.LOCK
        return sorted(found - own - ({lock} if is_empty_file(lock) else set()))


def is_empty_file(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size


def json_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if the file is missing or holds anything else."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}


def cause(error: Exception) -> str:
    """Returns the system's words for an error, or else its message without TensorStore's appended trace."""
    return getattr(error, "strerror", None) or str(error).partition(" [source locations")[0][:300]
