"""The preset of `auto`, which also chooses the settings that its user has left open."""

import dataclasses
from dataclasses import replace
from typing import ClassVar

import jax

from specjax.auto.one_of import OneOf
from specjax.auto.pricing import self_drafting_can_pay
from specjax.auto.schedule import AutoLength
from specjax.calibration.results import Calibration
from specjax.core.decoder import Decoder
from specjax.drafters import ModelDrafter, NgramDrafter, TopTokenDrafter
from specjax.engine.preset import UNMEASURED, Preset, kv_budget
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget


@dataclasses.dataclass(frozen=True)
class AutoPreset(Preset):
    is_automatic: ClassVar[bool] = True

    @classmethod
    def around(cls, best: Preset) -> "AutoPreset":
        """Makes `auto` with the drafter of `best` as a choice.

        `best` is the method that uses all the given weights.
        """

        def parts(settings: Settings, calibration: Calibration) -> Decoder:
            own = best.parts(settings, calibration).drafter
            own = replace(own, lazy=True) if isinstance(own, ModelDrafter) else own
            drafters = [] if own is None or isinstance(own, NgramDrafter) else [own]
            if settings.self_draft == "always":
                drafters.append(TopTokenDrafter(**kv_budget(settings)))
            return Decoder(OneOf(tuple(drafters)), AutoLength())

        return cls("auto", parts)

    def for_devices(self, settings: Settings) -> Settings:
        """Rounds a draft model to int8 on a CPU, the only device with an int8 kernel of ours.

        It does not in float32, which a user asks for in order to rule out rounding.
        """
        if jax.default_backend() == "cpu" and settings.dtype != "float32":
            return replace(settings, int8=settings.int8 or "drafter")
        return settings

    def for_memory(self, settings: Settings, budget: MemoryBudget, context: int) -> Settings:
        """Streams history only if a request could not fit alone, since queueing is faster than streaming.

        Self-drafting is compiled in only if a full batch could gain from it.
        """
        fits = context * (budget.target_token + budget.drafter_token) <= budget.device
        if settings.offload is None and not (fits or self.build(settings, UNMEASURED).needs.resident_kv):
            settings = replace(settings, offload="auto")
        if settings.self_draft == "auto" and settings.offload in (None, "never") and budget.target:
            keys = min(settings.batch_size * context, budget.device // budget.target_token)
            if self_drafting_can_pay(*budget.target, settings.batch_size, keys):
                settings = replace(settings, self_draft="always")
        return super().for_memory(settings, budget, context)
