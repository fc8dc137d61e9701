"""Text in, text out."""

import functools
import os
import queue
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, overload

from specjax.calibration.results import Calibration, read_calibration
from specjax.core.state import Params
from specjax.engine.plan import Plan, plan_here, too_long
from specjax.engine.presets import UNMEASURED, choose_preset
from specjax.engine.prompts import (
    Prompt,
    as_request,
    as_requests,
    for_each_prompt,
    is_one_prompt,
    naming_prompt,
)
from specjax.engine.request import Request, encode
from specjax.engine.request_state import Deliver, RequestState
from specjax.engine.results import Completion, Stats, Update
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler
from specjax.engine.settings import Settings
from specjax.engine.source import Source, as_source, load_sources, make_calibrator
from specjax.networks.folder import open_drafter
from specjax.text.stream import TextStream
from specjax.text.tokenizer import check_same_tokens
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_keys, scalar_types
from specjax.utils.progress import stderr_console


class Engine:
    """Generates for any number of requests, `batch_size` at a time. Threads may share one engine.

    Construction reads only configs and tokenizers and does not start JAX, so a process may still fork.
    Weights load at `warm_up`, or with the first request.

    Args:
        model: The target's hub id or folder.
        draft_model: A smaller model with the same tokenizer.
        drafter: A trained drafter or memory adaptor, as a hub id or folder.
        **settings: `method`, `draft_length`, `dtype`, `batch_size` and the others in docs/cli.md.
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
        self._settings = self._preset.settings(**settings)
        path = self._settings.calibration
        self._given = Calibration() if path is None else read_calibration(Path(path).expanduser())

        self._target = as_source(model)
        self._sources = [self._target]
        if draft_model is not None and self._preset.uses_draft_model:
            self._sources.append(self._target if draft_model == model else as_source(draft_model))
            check_same_tokens(self._target.tokenizer, self._sources[1].tokenizer)
        if self._drafter is not None:
            self._drafter.check_shape(self._sources[-1].checkpoint)
        self._given.check_fits([source.config for source in self._sources], str(path))
        context = self._target.config.context_length
        if (self._settings.max_context or 0) > context:
            raise SpecjaxError(f"max_context is past the model's context; set it to {context} or less")

        self._context = self._settings.max_context or context  # Memory may hold less.
        # It refuses a layer that is not there.
        self._preset.build(self._settings, UNMEASURED).query_layers(self._target.config)
        self._scheduler: Scheduler | None = None
        self._unreported_compile_seconds = 0.0
        self._starting = threading.Lock()

    def warm_up(self) -> None:
        """Loads the weights and compiles. Nothing compiles afterwards, whatever the requests."""
        self._start()

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the model would be given. Raises `SpecjaxError` if the request cannot run."""
        request = as_request(prompt)
        ids = self._encode(request)
        self._plan.require_room(len(ids), request.max_tokens)
        return ids

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> Completion | list[Completion]:
        """One prompt's completion, or a list in order for many. `options` set `Request` fields.

        A prompt is text, a `Request`, or a chat: one message, or a list of them.
        """
        done = {
            update.index: update.completion for update in self.stream(prompts, **options) if update.completion
        }
        return done[0] if is_one_prompt(prompts) else [done[index] for index in range(len(done))]

    def stream(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> Iterator[Update]:
        """Yields text as it is made. Every request is checked first. Closing the iterator cancels the rest.

        A request that fails gets an update with the `error`, which is raised once the others have ended.
        """
        if not (requests := as_requests(prompts, **options)):
            return iter(())
        tokenized = for_each_prompt(lambda request: (request, self._encode(request)), requests)
        plan = self._plan
        for_each_prompt(lambda each: plan.require_room(len(each[1]), each[0].max_tokens), tokenized)
        return self._run(tokenized)

    def _encode(self, request: Request) -> list[int]:
        """What can be checked without the plan, for which the weights may have to be downloaded."""
        context, config = self._context, self._target.config
        ids = encode(request, self._target.tokenizer, config.vocab_size, context)
        if ids is None or len(ids) >= context:
            count = f"at least {context}" if ids is None else len(ids)
            raise too_long(count, context, "raise max_context" * (context < config.context_length))
        return ids

    @functools.cached_property
    def _plan(self) -> Plan:
        return plan_here(self._preset, self._settings, self._sources, self._drafter, self._context)

    def _start(self) -> Scheduler:
        with self._starting:
            if self._scheduler is None:
                if (context := self._plan.capacity.context) < self._context:
                    stderr_console().print(
                        f"specjax: the KV budget limits a request to {context:,} tokens of {self._context:,}, "
                        f"answer included; {self._plan.remedy_for_context}"
                    )
                params = load_sources(self._sources, self._plan.settings, self._drafter)
                plan = self._plan.calibrated(self._calibration(params))
                chunk = self._settings.prefill_chunk or params.target.backend.prefill_chunk
                chunk = min(chunk, plan.capacity.widest)
                runner = Runner(plan.decoder, params, plan.capacity, min(chunk, plan.capacity.context))
                prefixes = plan.prefixes([source.config for source in self._sources])
                self._unreported_compile_seconds = runner.compile_seconds
                self._scheduler = Scheduler(runner, plan.allocator(), prefixes)
            return self._scheduler

    def _calibration(self, params: Params) -> Calibration:
        """What the method needs: from the user's file, or else found or measured."""
        if not (parts := self._preset.needs(self._settings)):
            return self._given
        calibrator = make_calibrator(self._sources, params)
        models = zip(
            self._sources, calibrator.fingerprints, (self._given.target, self._given.draft), strict=False
        )
        for source, own, stored in models:
            if stored not in (None, own):
                raise SpecjaxError(
                    f"{self._settings.calibration} was not made for {source.checkpoint.name}; "
                    "run `specjax calibrate` for these models"
                )
        return calibrator.complete(self._given, parts)

    def _job(self, index: int, request: Request, prompt: list[int], deliver: Deliver) -> RequestState:
        limit = min(len(prompt) + request.max_tokens, self._plan.capacity.context)
        shortest = min(source.config.context_length for source in self._sources)
        past_drafter = f"no drafts past the draft model's context of {shortest}" if limit > shortest else None
        stats = Stats(
            method=self._preset.name,
            lossless=self._plan.decoder.lossless and not self._settings.rounded[0],
            backend=self._start().runner.params.target.backend.name,
            prompt_tokens=len(prompt),
            compile_seconds=self._unreported_compile_seconds,
            note=past_drafter or self._plan.advice(limit),
        )
        text = TextStream(self._target.tokenizer, request.stop, prompt)
        eos_ids, explainers = self._target.config.eos_ids, self._start().tuners.explainers()
        return RequestState(index, request, prompt, limit, eos_ids, text, stats, deliver, explainers)

    def _run(self, requests: list[tuple[Request, list[int]]]) -> Iterator[Update]:
        scheduler, outbox = self._start(), queue.SimpleQueue[Update | None]()
        jobs = [self._job(index, *request, outbox.put) for index, request in enumerate(requests)]
        self._unreported_compile_seconds = 0.0
        try:
            scheduler.waiting.extend(jobs)
            unfinished, errors = len(jobs), list[SpecjaxError]()
            while unfinished:
                if (update := scheduler.next_update(outbox)) is None:
                    raise RuntimeError(
                        "the batch was interrupted while another caller drove it; send the request again"
                    )
                unfinished -= bool(update.completion or update.error)
                if update.error:
                    errors.append(naming_prompt(update.error, update.index, len(jobs)))
                yield update
            if errors:  # Only now, so that the others are not lost.
                raise errors[0]
        finally:
            for job in jobs:
                job.abort()


def streams_history(engine: Engine) -> bool:
    return not engine._plan.decoder.store.is_resident
