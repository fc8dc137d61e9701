"""Imports the decoder that `--method MODULE:NAME` names. No other file of specjax runs code by its name."""

import contextlib
import dataclasses
import hashlib
import importlib
import re
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

from specjax.engine.user_decoder import UserDecoder
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError, printable, quoted
from specjax.utils.fields import check_keys

PACKAGE = Path(__file__).parents[1]
OWN_PACKAGES = ("specjax", "specjax_kernels", "specjax_train")


def names_code(method: object) -> bool:
    """Whether a method is written as MODULE:NAME."""
    return isinstance(method, str) and bool(re.fullmatch(r".+:\w+", method))


@dataclasses.dataclass
class Importer:
    """Imports each file once and calls each function once, however many methods name it."""

    _files: dict[Path, types.ModuleType] = dataclasses.field(default_factory=dict)
    _folders: set[Path] = dataclasses.field(default_factory=set)
    _decoders: dict[str, UserDecoder] = dataclasses.field(default_factory=dict)

    def decoder(self, method: str, config: ModelConfig) -> UserDecoder:
        """Imports the decoder that `method` names.

        This runs code, so `method` must come from the command line.
        """
        if method not in self._decoders:
            place, _, name = method.rpartition(":")
            file = Path(place).expanduser().resolve() if place.endswith(".py") else None
            folder = Path.cwd() if file is None else file.parent
            self._forget_namesakes(folder)
            with searching_first(folder), reporting_errors(method):
                module = import_module(place) if file is None else self._import_file(file)
                if not hasattr(module, name):
                    if (
                        file is None
                        and (own := folder / f"{place}.py").is_file()
                        and vars(module).get("__file__") != str(own)
                    ):
                        raise SpecjaxError(f"{place} is also the name of a library; write {own.name}:{name}")
                    check_keys([name], [each for each in vars(module) if each[0] != "_"], f"name in {place},")
                decoder = self._decoders[method] = UserDecoder(getattr(module, name), config, method)
            decoder.code = b"".join(each.read_bytes() for each in code_files(module, folder))
        return self._decoders[method]

    def _forget_namesakes(self, folder: Path) -> None:
        """Unloads modules from other methods' folders that would hide this folder's files of the same names."""
        for name, module in sys.modules.copy().items():
            top = name.partition(".")[0]
            has_own = (folder / f"{top}.py").is_file() or (folder / top).is_dir()
            if has_own and any(is_neighbour(name, module, other) for other in self._folders - {folder}):
                del sys.modules[name]
        self._folders.add(folder)

    def _import_file(self, file: Path) -> types.ModuleType:
        """Imports a file under a name of its own, so that a file such as `random.py` replaces no library."""
        if not file.is_file():
            raise SpecjaxError(f"there is no file {file}; check the path in --method")
        if file not in self._files:
            module = types.ModuleType(f"_method_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
            module.__file__, sys.modules[module.__name__] = str(file), module
            exec(compile(file.read_bytes(), file, "exec"), vars(module))
            self._files[file] = module
        return self._files[file]


def import_module(name: str) -> types.ModuleType:
    remedy = "name one that is installed or in the current folder, or give the path of a .py file"
    if not all(part.isidentifier() for part in name.split(".")):
        raise SpecjaxError(f"{quoted(name)} is not the name of a module; {remedy}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):  # Otherwise one of its own imports failed.
            raise SpecjaxError(f"there is no module {quoted(name)}; {remedy}") from error
        raise


@contextlib.contextmanager
def searching_first(folder: Path) -> Iterator[None]:
    """Puts `folder` first on `sys.path`, so that the user's code can import the files beside it.

    Afterwards the folder moves to the end of the path, where it hides no library.
    """
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


@contextlib.contextmanager
def reporting_errors(method: str) -> Iterator[None]:
    """Prints the traceback of an error in the user's code, and then names its place and cause in a line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [index for index, frame in enumerate(frames) if is_users(frame.filename)]
        if isinstance(error, SpecjaxError) and not theirs:
            raise
        where, cause = method, f"{type(error).__name__}: {error}"
        if theirs:
            own = frames[theirs[0] :]
            print("Traceback (most recent call last):", file=sys.stderr)
            print(printable("".join(traceback.format_list(own))), end="", file=sys.stderr)
            last = next(frame for frame in reversed(own) if frame.filename == own[0].filename)
            where = f"{last.filename}, line {last.lineno}"
        raise SpecjaxError(f"{where}: {cause}") from error


def is_users(filename: str) -> bool:
    """Whether a traceback's frame is in the user's code, rather than in specjax or Python's importer."""
    machinery = filename.startswith("<frozen") or filename in (importlib.__file__, contextlib.__file__)
    return not (machinery or Path(filename).is_relative_to(PACKAGE))


def code_files(module: types.ModuleType, folder: Path) -> list[Path]:
    """Returns the files of the modules that have been imported from the user's package or from their folder."""
    package, modules = module.__name__.partition(".")[0], sorted(sys.modules.copy().items())
    return [
        file
        for name, each in modules
        if (file := file_of(each)) and (name.partition(".")[0] == package or is_neighbour(name, each, folder))
    ]


def is_neighbour(name: str, module: object, folder: Path) -> bool:
    """Whether a module was imported from this folder."""
    top, file = name.partition(".")[0], file_of(module)
    if file is None or top in OWN_PACKAGES:
        return False
    return file == folder / f"{top}.py" or file.is_relative_to(folder / top)


def file_of(module: object) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) and Path(file).is_file() else None
