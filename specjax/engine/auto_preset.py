"""The preset of `auto`, which also chooses the settings that its user has left open."""

import dataclasses
from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp

from specjax.auto.one_of import OneOf
from specjax.auto.pricing import self_drafting_can_pay, sparse_copy_can_pay
from specjax.auto.schedule import AutoLength
from specjax.calibration.results import Calibration
from specjax.core.costs import Roofline, Work
from specjax.core.decoder import Decoder
from specjax.drafters import ModelDrafter, NgramDrafter, QuantizedDrafter, TopTokenDrafter, TwoLevelDrafter
from specjax.engine.footprint import Footprint
from specjax.engine.preset import UNMEASURED, Preset, rounded_copy, streams, top_tokens
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget
from specjax.models.parallel import TensorParallel
from specjax.models.quantize import refuses_copy
from specjax.models.sizes import active_bytes
from specjax.utils.progress import say
from specjax_kernels import INT4, INT8, Quantization

# What `copy_speedup` assumes. The copy's drafts are accepted at these rates, by its bits.
ACCEPTANCE = {4: 0.9, 8: 0.97}
# A layer's fixed cost, as the bytes that the device could read meanwhile: about 40 and 30 microseconds.
LAYER_BYTES_ON_A_CPU, LAYER_BYTES_ON_AN_ACCELERATOR = 1e6, 9e7
FEW_ROWS = 2  # Even an engine with a large batch often runs no more.
LEAST_SPEEDUP = 1.2  # that is worth the copy's memory, and the time to round and compile it
MOST_SMALL_SHARE = 0.25  # A larger draft model's guesses cost nearly as much as the copy's own drafts.
MOST_ON_DEVICE = 0.25  # of a streamed request's KV: what its sparse drafts read, and its tail
COPY_KV = 1024  # the fewest tokens that its sparse drafts read, which add little to the copy's weights
LONG_COPY, MOST_ROWS_FOR_LONG_COPIES = 31, 4


def copy_speedup(
    parallel: TensorParallel, dtype: jnp.dtype, kv_dtype: jnp.dtype, copy: Quantization, rows: int
) -> float:
    """Predicts the gain from drafting with a rounded copy, at a short context and the best number of drafts."""
    on_a_cpu = jax.default_backend() == "cpu"
    fixed = parallel.config.num_layers * (LAYER_BYTES_ON_A_CPU if on_a_cpu else LAYER_BYTES_ON_AN_ACCELERATOR)

    def pass_time(weights: jnp.dtype | Quantization, tokens: int) -> float:
        reads = Roofline.predicted(parallel, weights, kv_dtype).time(Work(passes=1.0, tokens=rows * tokens))
        return fixed + float(reads) * active_bytes(parallel, weights)

    def speedup(drafts: int) -> float:
        tokens = sum(ACCEPTANCE[copy.bits] ** kept for kept in range(drafts + 1))
        return tokens * pass_time(dtype, 1) / (drafts * pass_time(copy, 1) + pass_time(dtype, drafts + 1))

    return max(map(speedup, range(1, AutoLength.max_drafts + 1)))


@dataclasses.dataclass(frozen=True)
class AutoPreset(Preset):
    copy: Quantization | None = None  # of the target, if that is one of the choices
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
                drafters.append(top_tokens(settings))
            return Decoder(OneOf(tuple(drafters)), AutoLength())

        return cls("auto", parts)

    def for_device(self, settings: Settings, budget: MemoryBudget, footprint: Footprint) -> "AutoPreset":
        if not (copy := self.wanted_copy(settings, budget, footprint.backend.name)):
            return self
        preset = self.with_copy(copy, footprint.small_share(settings, copy))
        decoders = (each.build(settings, UNMEASURED) for each in (self, preset))
        # The copy gets only what the KV leaves, so it shortens no request.
        if footprint.cost_of_copy(settings, copy, *decoders) <= budget.spare:
            return preset
        if Rounding.asked(settings):
            say("the KV leaves no room for a rounded copy; lower batch_size, max_context or kv_tokens")
        return self

    def with_copy(self, copy: Quantization, small_share: float = 1.0) -> "AutoPreset":
        """Adds a rounded copy of the target, for sparse drafts and, unless history streams, as the last choice.

        A draft model whose weights are a `small_share` of the copy's bytes may draft together with it.
        """

        def parts(settings: Settings, calibration: Calibration) -> Decoder:
            decoder = self.parts(settings, calibration)
            assert isinstance(decoder.drafter, OneOf)
            drafters, dense = list(decoder.drafter.drafters), rounded_copy(settings, None)
            best: QuantizedDrafter | TopTokenDrafter = dense
            if drafters and isinstance(sparse := drafters[-1], TopTokenDrafter):
                is_free = settings.kv_budget is None and not streams(settings)
                best = drafters[-1] = replace(
                    sparse, **vars(dense), tokens=COPY_KV if is_free else sparse.tokens
                )
            if streams(settings):
                return replace(decoder, drafter=OneOf(tuple(drafters)))
            is_small = small_share <= MOST_SMALL_SHARE and not self.verifies_sparsely(settings)
            if is_small and drafters and type(drafters[0]) is ModelDrafter:
                upper = replace(best, min_confidence=0.0, lookup=None, guesses=1)
                drafters[0] = TwoLevelDrafter(**vars(drafters[0]), copy=upper)
            return replace(decoder, drafter=OneOf((*drafters, dense)))

        return replace(self, parts=parts, copy=copy)

    def with_long_copies(self, settings: Settings) -> "AutoPreset":
        """Allows tens of drafts in a round, for copies or streamed history, where arithmetic is to spare."""
        is_roomy = jax.default_backend() != "cpu" and settings.batch_size <= MOST_ROWS_FOR_LONG_COPIES
        if not is_roomy:
            return self
        return replace(self, parts=lambda *given: replace(self.parts(*given), schedule=AutoLength(LONG_COPY)))

    def wanted_copy(self, settings: Settings, budget: MemoryBudget, backend: str) -> Quantization | None:
        """Returns how to round a copy of the target, if the settings allow one and it should pay."""
        asked = Rounding.asked(settings)
        copy = INT4 if asked is None else asked.copy
        if (
            copy is None
            or (budget.target and refuses_copy(budget.target[0].config, copy))
            or settings.self_draft == "never"
            or (streams(settings) and settings.self_draft != "always")
        ):
            return None
        if asked and (settings.self_draft == "always" or not self.needs.draft_model):
            return copy  # The user's `drafter` can only have meant the copy, or a self-drafter that reads it.
        # XLA widens rounded weights in every pass, and the TPU's kernel has yet to be compiled for one.
        if backend in ("reference", "tpu") or budget.target is None:
            return None
        rows = min(settings.batch_size, FEW_ROWS)
        return copy if copy_speedup(*budget.target, copy, rows) >= LEAST_SPEEDUP else None

    def rounding(self, settings: Settings) -> Rounding:
        """Unless told otherwise, rounds a draft model to int8 on a CPU, where that is measured to pay.

        It does not in float32, which a user asks for in order to rule out rounding.
        """
        rounding = Rounding.asked(settings)
        if rounding is None:
            on_a_cpu = jax.default_backend() == "cpu" and settings.dtype != "float32"
            rounding = Rounding(draft_model=INT8 if on_a_cpu else None)
        return Rounding(rounding.target, rounding.draft_model if self.needs.draft_model else None, self.copy)

    def for_memory(self, settings: Settings, budget: MemoryBudget, context: int) -> Settings:
        settings = replace(settings, offload=self.offloading(settings, budget, context))
        if settings.self_draft == "auto" and self.sparse_drafts_can_pay(settings, budget, context):
            settings = replace(settings, self_draft="always")
        return super().for_memory(settings, budget, context)

    def offloading(self, settings: Settings, budget: MemoryBudget, context: int) -> str:
        """Streams history only if a request could not fit alone, since queueing is faster than streaming."""
        if settings.offload is None and not budget.requests(context, settings.page_size):
            return "never" if self.build(settings, UNMEASURED).needs.resident_kv else "auto"
        return super().offloading(settings, budget, context)

    def sparse_drafts_can_pay(self, settings: Settings, budget: MemoryBudget, context: int) -> bool:
        """They are compiled in only if the longest requests could gain from them."""
        if budget.target is None:
            return False
        if streams(settings):
            return MOST_ON_DEVICE * context * budget.target_token <= budget.device
        (parallel, _, kv_dtype), rows = budget.target, settings.batch_size
        keys = min(rows * context, budget.device // budget.target_token)
        copy = self.wanted_copy(
            settings, budget, jax.default_backend() if settings.backend == "auto" else settings.backend
        )
        if copy and sparse_copy_can_pay(parallel, copy, kv_dtype, min(keys, FEW_ROWS * context)):
            return True
        return self_drafting_can_pay(*budget.target, rows, keys)
