"""Turns the arguments of an `Engine` into what it runs: a decoder, its weights and the size of its caches."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from specjax.calibration.results import Calibration, read_calibration
from specjax.core.decoder import Decoder
from specjax.core.state import Params
from specjax.engine.plan import Plan, plan_here, too_long
from specjax.engine.prefixes import Prefixes
from specjax.engine.presets import UNMEASURED, choose_preset
from specjax.engine.request import Request, encode
from specjax.engine.settings import Settings
from specjax.engine.source import Source, as_source, load_sources, make_calibrator
from specjax.kv.allocator import Allocator
from specjax.kv.capacity import Capacity
from specjax.networks.folder import open_drafter
from specjax.text.tokenizer import check_same_tokens
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_keys, scalar_types
from specjax.utils.progress import stderr_console


@dataclasses.dataclass(frozen=True)
class Loaded:
    """Everything that an engine needs to compile and run."""

    decoder: Decoder
    params: Params
    capacity: Capacity
    prefill_chunk: int  # the most tokens of a prompt in one pass
    allocator: Allocator
    prefixes: Prefixes | None  # None if requests do not share pages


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
        **settings: Any,
    ) -> None:
        for argument, name in {"model": model, "draft_model": draft_model, "drafter": drafter}.items():
            if not isinstance(name, str | os.PathLike | Source) and (name is not None or argument == "model"):
                raise SpecjaxError(
                    f"{argument} must be a folder or a hub id, not a {type(name).__name__}; "
                    "`specjax.generate` takes loaded models and drafters"
                )
        check_keys(settings, scalar_types(Settings), "setting")
        if isinstance(settings.get("calibration"), Path):
            settings["calibration"] = str(settings["calibration"])
        self._drafter = None if drafter is None else open_drafter(drafter)
        trained = self._drafter.config if self._drafter else None
        self._preset = choose_preset(
            Settings(**settings), draft_model is not None, trained.method if trained else None
        )
        if trained is not None and not self._preset.is_automatic:
            settings["draft_length"] = trained.checked_drafts(settings.get("draft_length"))
        self.method = self._preset.name
        self.settings = self._preset.settings(**settings)
        path = self.settings.calibration
        self._given = Calibration() if path is None else read_calibration(Path(path).expanduser())

        self.target = as_source(model)
        self.config, self.tokenizer = self.target.config, self.target.tokenizer
        self.sources = [self.target]
        if draft_model is not None and self._preset.uses_draft_model:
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
        self._preset.build(self.settings, UNMEASURED).query_layers(self.config)

    def encode(self, request: Request) -> list[int]:
        """Returns the prompt's token ids, after every check that needs neither the devices nor the weights."""
        context = self.max_context
        ids = encode(request, self.tokenizer, self.config.vocab_size, context)
        if ids is None or len(ids) >= context:
            count = f"at least {context}" if ids is None else len(ids)
            raise too_long(count, context, "raise max_context" * (context < self.config.context_length))
        return ids

    @functools.cached_property
    def plan(self) -> Plan:
        """The store and the sizes of the caches on this machine."""
        return plan_here(self._preset, self.settings, self.sources, self._drafter, self.max_context)

    @property
    def lossless(self) -> bool:
        """Whether the output is what plain decoding of the checkpoint's weights would give."""
        return self.plan.decoder.lossless and not self.settings.rounded[0]

    def note(self, max_length: int) -> str | None:
        """Says why a request of up to `max_length` tokens will be slower than it could be, if it will."""
        shortest = min(source.config.context_length for source in self.sources)
        if max_length > shortest:
            return f"no drafts past the draft model's context of {shortest}"
        return self.plan.advice(max_length)

    def load(self) -> Loaded:
        """Reads the weights onto the devices, and measures what the method has to know of them."""
        if (context := self.plan.capacity.context) < self.max_context:
            stderr_console().print(
                f"specjax: the KV budget limits a request to {context:,} tokens of {self.max_context:,}, "
                f"answer included; {self.plan.remedy_for_context}"
            )
        params = load_sources(self.sources, self.plan.settings, self._drafter)
        plan = self.plan.calibrated(self._calibration(params))
        chunk = self.settings.prefill_chunk or params.target.backend.prefill_chunk
        chunk = min(chunk, plan.capacity.widest, plan.capacity.context)
        prefixes = plan.prefixes([source.config for source in self.sources])
        return Loaded(plan.decoder, params, plan.capacity, chunk, plan.allocator(), prefixes)

    def _calibration(self, params: Params) -> Calibration:
        """Takes what the method needs from the user's file, and finds or measures the rest."""
        if not (parts := self._preset.needs(self.settings)):
            return self._given
        calibrator = make_calibrator(self.sources, params)
        stored_for = (self._given.target, self._given.draft)
        for source, own, stored in zip(self.sources, calibrator.fingerprints, stored_for, strict=False):
            if stored not in (None, own):
                raise SpecjaxError(
                    f"{self.settings.calibration} was not made for {source.checkpoint.name}; "
                    "run `specjax calibrate` for these models"
                )
        return calibrator.complete(self._given, parts)
