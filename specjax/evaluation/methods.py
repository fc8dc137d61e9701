"""A method as an evaluation names it: `NAME`, or `NAME KEY=VALUE ...` for a variant."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from specjax.engine.presets import PRESETS, choose_preset
from specjax.engine.settings import Settings
from specjax.engine.source import Source
from specjax.engine.user_decoder import UserDecoder
from specjax.evaluation.trials import TimedEngine
from specjax.models.parallel import make_mesh
from specjax.models.quantize import QUANTIZATIONS
from specjax.networks.folder import open_drafter
from specjax.utils.errors import SpecjaxError


@dataclasses.dataclass(frozen=True)
class Variant:
    draft_model: Source | None
    drafter: str | None
    settings: Mapping[str, Any]
    decoder: UserDecoder | None
    is_sparse: bool  # whether it drafts or verifies on `kv_budget` tokens

    @classmethod
    def of(
        cls,
        method: str | UserDecoder,
        shared: Mapping[str, Any],
        own: Mapping[str, Any],
        source: Callable[[str], Source],
    ) -> "Variant":
        """Joins the shared settings to the variant's own, and refuses those with which it cannot run."""
        user = method if isinstance(method, UserDecoder) else None
        settings = {**applicable(method, shared, own), **own, "method": None if user else method}
        settings = {key: value for key, value in settings.items() if value is not None}
        small, drafter = settings.pop("draft_model", None), settings.pop("drafter", None)
        trained_for = None if drafter is None else open_drafter(drafter).config.method
        preset = choose_preset(Settings(**settings), small is not None, trained_for, user)
        checked = preset.settings(**settings)
        make_mesh(checked.tensor_parallel)
        if "kv_budget" in own and not preset.uses_kv_budget(checked):
            raise SpecjaxError(f"method {preset.name!r} does not use kv_budget; leave it out")
        is_sparse = preset.is_sparse or preset.verifies_sparsely(checked)
        return cls(source(small) if preset.needs.draft_model else None, drafter, settings, user, is_sparse)

    def maker(self, target: Source, batch_size: int, max_context: int) -> Callable[[], TimedEngine]:
        settings = {"max_context": max_context, **self.settings, "batch_size": batch_size}
        return functools.partial(
            TimedEngine,
            target,
            draft_model=self.draft_model,
            drafter=self.drafter,
            decoder=self.decoder,
            **settings,
        )


def applicable(method: str | UserDecoder, shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the shared settings that are meant for other methods."""
    unused: list[str] = []
    preset = method.preset if isinstance(method, UserDecoder) else PRESETS.get(method)
    if preset and not (preset.needs.trained or preset.is_automatic):
        unused.append("drafter")
    if isinstance(method, UserDecoder):
        unused += method.unused_settings({**shared, **own}.get("verifier"))
        unused += method.unused_rounding(shared)
    elif method == "auto":
        unused.append("draft_length")
    elif method == "plain" and not own:  # The others are compared with it, so it stays exact.
        unused += [*QUANTIZATIONS, "kv_dtype", "verifier"]
    if any(own.get(key) in ("drafter", "all") for key in QUANTIZATIONS):
        unused += QUANTIZATIONS  # Its own precision replaces the shared one.
    return {key: value for key, value in shared.items() if key not in unused}
