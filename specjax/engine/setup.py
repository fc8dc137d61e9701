"""Turns the arguments of an `Engine` into what it runs: a decoder, its weights and the size of its caches."""

import dataclasses
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from specjax.calibration.results import Calibration, read_calibration
from specjax.core.decoder import STREAMED_WHOLE, Decoder
from specjax.core.state import Params
from specjax.engine.footprint import Footprint
from specjax.engine.plan import Plan, make_plan, settled, too_long
from specjax.engine.prefixes import Prefixes
from specjax.engine.preset import UNMEASURED
from specjax.engine.presets import choose_preset
from specjax.engine.request import Request, encode
from specjax.engine.reserve import SMALL_ARRAYS
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget, is_given
from specjax.engine.source import (
    Source,
    as_source,
    common_backend,
    load_sources,
    make_calibrator,
    with_dtype,
)
from specjax.engine.user_decoder import DecoderLike, UserDecoder
from specjax.kv.allocator import Allocator
from specjax.kv.capacity import Capacity
from specjax.kv.disk import BlockFolder, open_folder
from specjax.models.load import check_kv_dtype
from specjax.models.parallel import make_mesh
from specjax.models.transformer import Model
from specjax.networks.folder import open_drafter
from specjax.text.matcher import Matchers
from specjax.text.tokenizer import check_same_tokens
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_keys, scalar_types
from specjax.utils.progress import say
from specjax_kernels import Backend

PATHS = "calibration", "prompt_cache"  # the settings that may be given as a `Path`


@dataclasses.dataclass(frozen=True)
class Loaded:
    """Everything that an engine needs to compile and run."""

    decoder: Decoder
    params: Params
    capacity: Capacity
    prefill_chunk: int  # the most tokens in a pass of prefill
    allocator: Allocator
    prefixes: Prefixes | None  # None if requests do not share pages
    prompt_folder: BlockFolder | None


class Setup:
    """Prepares an engine in three stages, so that a mistake is found before any slow step.

    Construction reads only configs and tokenizers, and does not start JAX. `plan` looks at the devices and may
    download the weights. `load` reads the weights and calibrates the method. The arguments are `Engine`'s.
    """

    def __init__(
        self,
        model: str | Path | Source,
        *,
        draft_model: str | Path | Source | None = None,
        drafter: str | Path | None = None,
        decoder: DecoderLike | UserDecoder | None = None,
        **settings: Any,
    ) -> None:
        for argument, name in {"model": model, "draft_model": draft_model, "drafter": drafter}.items():
            if not isinstance(name, str | os.PathLike | Source) and (name is not None or argument == "model"):
                raise SpecjaxError(
                    f"{argument} must be a folder or a hub id, not a {type(name).__name__}; "
                    "`specjax.generate` takes loaded models and drafters"
                )
        check_keys(settings, scalar_types(Settings), "setting")
        settings |= {key: str(settings[key]) for key in PATHS if isinstance(settings.get(key), Path)}
        self._drafter = None if drafter is None else open_drafter(drafter)
        trained = self._drafter.config if self._drafter else None
        checked, target = Settings(**settings), functools.cache(lambda: as_source(model))
        self._own = (
            decoder if isinstance(decoder, UserDecoder | None) else UserDecoder(decoder, target().config)
        )
        self._preset = choose_preset(
            checked,
            draft_model is not None,
            trained.method if trained else None,
            self._own,
        )
        if trained is not None:
            drafts = trained.checked_drafts(checked.draft_length)
            if self._own is None and not self._preset.is_automatic:
                settings["draft_length"] = drafts
        self.method = self._preset.name
        self.settings = self._preset.settings(**settings)
        path = self.settings.calibration
        self._given = Calibration() if path is None else read_calibration(Path(path).expanduser())
        folder = self.settings.prompt_cache
        self._prompt_folder = None if folder is None else open_folder(folder, self.settings.prompt_cache_bytes)

        self.target = target()
        self.config, self.tokenizer = self.target.config, self.target.tokenizer
        self.matchers = Matchers(self.tokenizer, self.config.vocab_size, self.config.eos_ids)
        check_kv_dtype(self.settings.kv_dtype, self.config)
        self.sources = [self.target]
        if draft_model is not None and self._preset.needs.draft_model:
            self.sources.append(self.target if draft_model == model else as_source(draft_model))
            check_same_tokens(self.tokenizer, self.sources[1].tokenizer)
        if self._drafter is not None:
            self._drafter.check_shape(self.sources[-1].checkpoint)
        self._given.check_fits([source.config for source in self.sources], str(path))
        context = self.config.context_length
        if (self.settings.max_context or 0) > context:
            raise SpecjaxError(f"max_context is past the model's context; set it to {context} or less")

        self.max_context = self.settings.max_context or context  # Memory may hold less.
        # This call refuses a layer that the model does not have.
        self._preset.build(self.settings, UNMEASURED).scoring(self.config)
        self._check_windows()
        if self.config.window:  # The method may not choose to stream, either.
            self.settings = replace(self.settings, offload="never")

    def _check_windows(self) -> None:
        """Refuses the methods and settings that cannot honour a model's sliding window."""
        preset, settings, small = self._preset, self.settings, self.sources[-1].config
        preset.build(settings, UNMEASURED).check_target(self.config)
        if self.config.window and (settings.offload or preset.offload) != "never":
            raise SpecjaxError(
                f"a model with a sliding window cannot be offloaded, since {STREAMED_WHOLE}; set offload=never"
            )
        if self._prompt_folder and (window := self.config.shared_window) and window < self.max_context:
            raise SpecjaxError(
                "prompt_cache cannot hold a model whose KV is freed behind a sliding window; "
                f"leave it out, or set max_context to {window} or less"
            )
        if small.window and preset.verifies_sparsely(settings) and preset.scores_drafts(settings):
            raise SpecjaxError(
                "dustin chooses tokens by the draft model's attention over the whole prompt, "
                "and this one has a sliding window; use another draft model"
            )

    def encode(self, request: Request) -> list[int]:
        """Returns the prompt's token ids, after every check that needs neither the devices nor the weights."""
        context = self.max_context
        ids = encode(request, self.tokenizer, self.config.vocab_size, context)
        if ids is None or len(ids) >= context:
            count = f"at least {context}" if ids is None else len(ids)
            raise too_long(count, context, "raise max_context" * (context < self.config.context_length))
        if request.grammar:
            self.matchers.check(request.grammar)
        return ids

    @functools.cached_property
    def plan(self) -> Plan:
        """The store and the sizes of the caches on this machine."""
        settings, context = self.settings, self.max_context
        if self._prompt_folder and jax.process_count() > 1:
            raise SpecjaxError("prompt_cache works on one host only, since hosts could find different entries")
        preset = self._preset.with_long_copies(settings)
        rounding = preset.rounding(settings)
        footprint = Footprint(self.sources, self._drafter, self._own, rounding, Backend(), context)

        def measure(settings: Settings) -> MemoryBudget:
            return footprint.budget(settings, preset.build(settings, UNMEASURED))

        # A model that cannot fit even in 16 bits is refused before the download, which tells its true dtype.
        measure(replace(settings, dtype="bfloat16") if settings.dtype == "auto" else settings)
        for source in self.sources:
            source.check_weights()
        backend = common_backend(self.sources, settings, self._drafter)  # It may have to be built first.
        footprint = replace(footprint, backend=backend)
        settings, budget = settled(preset, with_dtype(settings, self.target, backend), measure, context)
        return make_plan(preset.for_device(settings, budget, footprint), settings, budget, context)

    @functools.cached_property
    def rounding(self) -> Rounding:
        return self.plan.preset.rounding(self.settings)

    @property
    def lossless(self) -> bool:
        """Whether the output is what plain decoding of the checkpoint's weights would give."""
        return self.plan.decoder.lossless and not self.rounding.target and self.settings.kv_dtype == "auto"

    def note(self, max_length: int) -> str | None:
        """Says why a request of up to `max_length` tokens will be slower than it could be, if it will."""
        shortest = min(source.config.context_length for source in self.sources)
        if max_length > shortest and not self.plan.settings.draft_window:
            return f"no drafts past the draft model's context of {shortest}"
        return self.plan.advice(max_length)

    def load(self) -> Loaded:
        """Reads the weights onto the devices, and measures what the method has to know of them."""
        if (context := self.plan.capacity.context) < self.max_context:
            say(
                f"the KV budget limits a request to {context:,} tokens of {self.max_context:,}, "
                f"answer included; {self.plan.remedy_for_context}"
            )
        own = self._own and self._own.placed(make_mesh(self.settings.tensor_parallel))
        params = load_sources(self.sources, self.plan.settings, self.rounding, self._drafter, own)
        plan = self.plan.calibrated(self._calibration(params))
        # On an accelerator, a plan that streams has made room for the widest pass that it can.
        is_planned = plan.budget.pass_token and not plan.decoder.store.is_resident
        usual = plan.capacity.widest if is_planned else params.target.backend.token_budget
        chunk = min(self.settings.prefill_chunk or usual, plan.capacity.widest, plan.capacity.context)
        prefixes = plan.prefixes([source.config for source in self.sources])
        return Loaded(
            plan.decoder, params, plan.capacity, chunk, plan.allocator(), prefixes, self._prompt_folder
        )

    def shrunk(self, loaded: Loaded, needed: int, free: int) -> Loaded:
        """Gives up pages for programs that have compiled to more than is free, or else says what to set."""
        plan, short = self.plan, needed - free + SMALL_ARRAYS
        budget, pages = plan.budget, plan.capacity.pages
        lost = -(-short // (plan.capacity.page_size * budget.target_token))
        longest = loaded.decoder.store.reservations(loaded.capacity, loaded.capacity.context)[0]
        if is_given(self.settings) or pages - lost < longest.pages:
            smaller = f"set device_kv_bytes={budget.device - short}, or " * (budget.device > short)
            raise SpecjaxError(
                f"not enough memory to run beside the KV: {needed / 1e9:.2f} GB needed, {free / 1e9:.2f} GB "
                f"free; {smaller}lower batch_size or prefill_chunk"
            )
        say(f"the programs need {needed / 1e9:.2f} GB, so the KV gives up {short / 1e9:.2f}; compiling again")
        capacity = replace(plan.capacity, pages=pages - lost)
        self.plan = replace(plan, budget=replace(budget, device=budget.device - short), capacity=capacity)
        plan = replace(self.plan, decoder=loaded.decoder, capacity=replace(loaded.capacity, pages=pages - lost))
        prefixes = plan.prefixes([source.config for source in self.sources])
        return replace(loaded, capacity=plan.capacity, allocator=plan.allocator(), prefixes=prefixes)

    def _calibration(self, params: Params) -> Calibration:
        """Takes what the method needs from the user's file, and finds or measures the rest."""
        preset, settings, given = self.plan.preset, self.plan.settings, self._given
        if not (fields := preset.to_calibrate(settings)):
            return given
        # A draft model is calibrated with the target only if its attention will guide the verifier.
        is_pair = len(self.sources) == 2 and preset.scores_drafts(settings)
        sources = self.sources[: 1 + is_pair]
        small = params.find(lambda each: isinstance(each, Model)) if is_pair else None
        calibrator = make_calibrator(sources, Params(params.target, small))
        for source, own, stored in zip(
            sources, calibrator.fingerprints, (given.target, given.draft), strict=False
        ):
            if stored not in (None, own):
                raise SpecjaxError(
                    f"{settings.calibration} was not made for {source.checkpoint.name}; "
                    "run `specjax calibrate` for these models"
                )
        return calibrator.complete(given.for_models(len(sources)), fields)
