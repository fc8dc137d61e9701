"""A calibration, and its file format."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specjax.attention.heads import HeadIds, as_head_ids, check_heads
from specjax.core.costs import Costs
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_fields, check_keys, option
from specjax.utils.files import read_text, write_text

VERSION = 2
# Every measured calibration begins like this, even one that was then cut short or indented.
_OPENING = re.compile(rb'\s*\{\s*"version":\s*[12],\s*"target":\s*"[0-9a-f]{12}"')


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retrieval:
    """The heads on which a sparse verifier scores tokens, and the share of its budget that the drafts fill."""

    target_heads: HeadIds
    draft_heads: HeadIds
    split: float = option(0.5, 0, 1)
    recovery: float | None = option(None, 0, 1)  # the share of attention kept, on the calibration's prompts

    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("target_heads", "draft_heads"):
            object.__setattr__(self, name, as_head_ids(getattr(self, name)))
        if not self.target_heads:
            raise SpecjaxError("target_heads is empty")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Calibration:
    """What has been measured of some models.

    `target` and `draft` are their fingerprints, and a field that was not measured is None.
    """

    target: str | None = None
    draft: str | None = None
    costs: Costs | None = None
    refresh_layer: int | None = option(None, 0)
    retrieval: Retrieval | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def for_models(self, count: int) -> "Calibration":
        """Keeps the retrieval heads that serve the target alone, or the target and a draft model."""
        if self.retrieval is None:
            return self
        if count == 1:
            return dataclasses.replace(self, retrieval=dataclasses.replace(self.retrieval, draft_heads=()))
        was_measured_alone = self.target is not None and self.draft is None and not self.retrieval.draft_heads
        return dataclasses.replace(self, retrieval=None) if was_measured_alone else self

    def check_fits(self, configs: Sequence[ModelConfig], name: str) -> None:
        """Checks that the target, and the draft model if there is one, have its layers and heads."""
        try:
            if (self.refresh_layer or 0) >= configs[0].num_layers:
                raise SpecjaxError(f"the model has no layer {self.refresh_layer}; calibrate for it")
            if found := self.retrieval:
                for heads, config in zip((found.target_heads, found.draft_heads), configs, strict=False):
                    check_heads(heads, config)
        except SpecjaxError as error:
            raise SpecjaxError(f"{name}: {error}") from error

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **dataclasses.asdict(self)}) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Calibration":
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SpecjaxError(f"not valid JSON ({error})") from error
        if not isinstance(values, dict) or "version" not in values:
            raise SpecjaxError("not a calibration, since it has no version")
        if (version := values.pop("version")) not in (1, VERSION):
            raise SpecjaxError(
                f"this specjax reads calibration versions 1 and {VERSION}, not {quoted(version)}"
            )
        if version == 1 and isinstance(values.get("costs"), dict):
            values["costs"] |= {"overlap": 1}
        for name, kind in (("costs", Costs), ("retrieval", Retrieval)):
            if values.get(name) is not None:
                values[name] = build(kind, values[name], name)
        return build(cls, values, "calibration")


def build(kind: Any, values: Any, name: str) -> Any:
    """Makes a dataclass from a JSON object. Only a field whose default is None may be left out."""
    if not isinstance(values, dict):
        raise SpecjaxError(f"{name} must be a JSON object")
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    check_keys(values, defaults, f"{name} field")
    if missing := [key for key, default in defaults.items() if default is not None and key not in values]:
        raise SpecjaxError(f"{name} lacks {', '.join(missing)}")
    return kind(**values)


def read_calibration(path: Path) -> Calibration:
    text = read_text(path)
    try:
        return Calibration.from_json(text)
    except SpecjaxError as error:
        raise SpecjaxError(f"{path}: {error}; make another with `specjax calibrate --out`") from error


def check_destination(path: Path) -> None:
    """Refuses a path that cannot be written, or that holds anything but an earlier calibration."""
    folder = path.resolve().parent
    if (path.exists() and not path.is_file()) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SpecjaxError(f"cannot write {path}; give --out a file in a writable folder that exists")
    if path.exists():
        with path.open("rb") as file:
            opening = file.read(256)
        if opening and not _OPENING.match(opening):
            raise SpecjaxError(f"{path} exists, and `specjax calibrate` did not write it; choose another --out")


def write_calibration(path: Path, calibration: Calibration) -> None:
    check_destination(path)
    try:
        write_text(path, calibration.to_json())
    except OSError as error:
        raise SpecjaxError(f"cannot write {path} ({error.strerror}); fix that, and calibrate again") from error
