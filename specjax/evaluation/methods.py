"""A method as an evaluation names it: `NAME`, or `NAME KEY=VALUE ...` for a variant."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from specjax.engine.presets import PRESETS, choose_preset
from specjax.engine.settings import Settings
from specjax.engine.source import Source
from specjax.evaluation.trials import TimedEngine
from specjax.models.parallel import make_mesh
from specjax.networks.folder import open_drafter
from specjax.utils.errors import SpecjaxError


@dataclasses.dataclass(frozen=True)
class Variant:
    draft_model: Source | None
    drafter: str | None
    settings: Mapping[str, Any]

    @classmethod
    def of(
        cls, name: str, shared: Mapping[str, Any], own: Mapping[str, Any], source: Callable[[str], Source]
    ) -> "Variant":
        """Refuses what no cell could run. A `shared` drafter goes only to the methods that can use it."""
        settings = {**shared, **own, "method": name}
        small, drafter = settings.pop("draft_model", None), settings.pop("drafter", None)
        if name in PRESETS and not (PRESETS[name].is_trained or PRESETS[name].is_automatic or "drafter" in own):
            drafter = None
        if name == "plain" and not own:  # It is what the others are held to.
            settings["int8"] = "none"
        if name == "auto" and "draft_length" not in own:
            settings.pop("draft_length", None)
        settings = {key: value for key, value in settings.items() if value is not None}
        trained_for = None if drafter is None else open_drafter(drafter).config.method
        preset = choose_preset(Settings(**settings), small is not None, trained_for)
        checked = preset.settings(**settings)
        make_mesh(checked.tensor_parallel)
        if "kv_budget" in own and not (preset.is_sparse or preset.is_automatic):
            raise SpecjaxError(f"method {name!r} does not use kv_budget; leave it out")
        return cls(source(small) if preset.uses_draft_model else None, drafter, settings)

    def maker(self, target: Source, batch_size: int, max_context: int) -> Callable[[], TimedEngine]:
        settings = {"max_context": max_context, **self.settings, "batch_size": batch_size}
        return functools.partial(
            TimedEngine, target, draft_model=self.draft_model, drafter=self.drafter, **settings
        )
