"""The engine that users call. It adds tokenizing, text and stop strings to a core that knows only token ids."""

import queue
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from specjax.engine.core import EngineCore
from specjax.engine.frontend import Frontend
from specjax.engine.programs import FOR_GRAMMARS, FOR_PROMPT_LOGPROBS
from specjax.engine.prompts import (
    Prompt,
    as_request,
    as_requests,
    for_each_prompt,
    is_one_prompt,
    naming_prompt,
)
from specjax.engine.request import Request, core_request
from specjax.engine.request_state import Deliver, RequestState
from specjax.engine.reserve import shortfall
from specjax.engine.results import Completion, Stats, Update
from specjax.engine.rounding import with_arrays
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler
from specjax.engine.setup import Loaded, Setup
from specjax.engine.source import Source
from specjax.engine.user_decoder import DecoderLike, UserDecoder
from specjax.models.in_memory import Arrays
from specjax.text.stream import TextStream
from specjax.utils.errors import SpecjaxError


class Engine:
    """Generates for any number of requests, `batch_size` at a time. Threads may share one engine.

    Construction reads only configs and tokenizers and does not start JAX, so a process may still fork.
    Weights load at `warm_up`, or with the first request.

    Args:
        model: The target's hub id or folder.
        draft_model: A smaller model with the same tokenizer.
        drafter: A trained drafter or memory adaptor, as a hub id or folder.
        decoder: Your own `Decoder` in the place of a `method`, a pair of one and its weights, or a function
            that returns either. The function is called now, with the target's config if it takes an argument.
        **settings: `method`, `draft_length`, `dtype`, `batch_size` and the others in docs/cli.md.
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
        self.setup = Setup(model, draft_model=draft_model, drafter=drafter, decoder=decoder, **settings)
        self._frontend: Frontend | None = None
        self._unreported_compile_seconds = 0.0
        self._starting = threading.Lock()

    @property
    def frontend(self) -> Frontend:
        """Runs the requests from `make_request`. Its first use loads the weights and compiles."""
        return self._frontend or self._start()

    @property
    def core(self) -> EngineCore:
        """The batch, in token ids. While other threads use the engine, change it in `frontend.paused`."""
        return self.frontend.core

    def warm_up(self, *examples: Request) -> None:
        """Loads the weights and compiles, for any request without `structured_outputs` or `prompt_logprobs`.

        The programs for those two are compiled for the first request that needs them, here or when it is run.
        """
        runner = self.core.runner
        for each in examples:
            runner.compile(
                FOR_GRAMMARS * bool(each.grammar) + FOR_PROMPT_LOGPROBS * (each.prompt_logprobs is not None)
            )

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The request options that the model's generation_config.json recommends."""
        return self.setup.target.checkpoint.sampling_defaults()

    def update_weights(self, weights: Any) -> None:
        """Gives the target new weights, as `load_model` takes them. They are copied, in the engine's dtype.

        No KV of the old weights is read again. Requests in flight keep their output so far, and go on under
        the new weights. If this raises `SpecjaxError`, the old weights still serve.
        """
        config = self.setup.target.checkpoint.open_weights().config
        if (arrays := Arrays(weights, config)).config != config:
            raise SpecjaxError(
                "this model's head is tied to its embedding, but the two differ; leave out the head"
            )
        with self.frontend.paused() as core:
            core.free_kv()
            core.set_params(replace(core.params, target=with_arrays(core.params.target, arrays)))
            self.setup.target.unload()  # Or the source would keep the first weights on the device.

    def sleep(self) -> None:
        """Frees the KV and the output cache until `wake_up` or the next step. The weights stay."""
        if self._frontend is not None:
            with self._frontend.paused() as core:
                core.sleep()

    def wake_up(self) -> None:
        """Allocates the KV now, rather than at the next request."""
        with self.frontend.paused() as core:
            core.wake_up()

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Returns the ids that the model would be given. Raises `SpecjaxError` if the request cannot run."""
        request = as_request(prompt)
        ids = self.setup.encode(request)
        self.setup.plan.require_room(len(ids), request.max_tokens)
        return ids

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> Completion | list[Completion]:
        """Returns one prompt's completion, or a list in order for many. `options` set `Request` fields.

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
        tokenized = for_each_prompt(lambda request: (request, self.setup.encode(request)), requests)
        plan = self.setup.plan
        for_each_prompt(lambda each: plan.require_room(len(each[1]), each[0].max_tokens), tokenized)
        return self._run(tokenized)

    def make_request(
        self, request: Request, prompt: list[int], deliver: Deliver, index: int = 0
    ) -> RequestState:
        """Prepares a request for `frontend.add`, for a caller that steps the engine itself.

        `prompt` is what `tokenize` gave. The thread that steps calls `deliver` with each of the updates.
        """
        setup, core = self.setup, self.core
        max_length = min(len(prompt) + request.max_tokens, core.capacity.context)
        stats = Stats(
            method=setup.method,
            lossless=setup.lossless,
            backend=core.params.target.backend.name,
            prompt_tokens=len(prompt),
            compile_seconds=self._unreported_compile_seconds,
            rounded=setup.rounding.describe(setup.settings.kv_dtype),
            note=setup.note(max_length),
        )
        self.warm_up(request)
        matcher = setup.matchers.new(request.grammar) if request.grammar else None
        in_tokens = core_request(request, prompt, max_length, matcher)
        text = TextStream(
            setup.tokenizer,
            request.stop,
            prompt,
            include_stop=request.include_stop_str_in_output,
            skip_special_tokens=request.skip_special_tokens,
        )
        return RequestState(index, request, in_tokens, text, stats, deliver, core.tuners.explainers())

    def _start(self) -> Frontend:
        with self._starting:
            if self._frontend is None:
                loaded, runner = self._compiled(self.setup.load())
                core = EngineCore(runner, Scheduler(loaded.allocator, loaded.prefixes), loaded.prompt_folder)
                self._unreported_compile_seconds = runner.compile_seconds
                self._frontend = Frontend(core)
            return self._frontend

    def _compiled(self, loaded: Loaded) -> tuple[Loaded, Runner]:
        """Compiles, and on an accelerator checks the programs' real needs against the memory that is left."""
        runner = Runner(loaded.decoder, loaded.params, loaded.capacity, loaded.prefill_chunk)
        if memory := shortfall(
            [runner.burst_program, runner.prefill_program], self.setup.settings.tensor_parallel
        ):
            runner.reset()
            loaded, smaller = self._compiled(self.setup.shrunk(loaded, *memory))
            smaller.compile_seconds += runner.compile_seconds
            return loaded, smaller
        return loaded, runner

    def _run(self, requests: list[tuple[Request, list[int]]]) -> Iterator[Update]:
        frontend, outbox = self.frontend, queue.SimpleQueue[Update | None]()
        states = [self.make_request(*each, outbox.put, index) for index, each in enumerate(requests)]
        self._unreported_compile_seconds = 0.0
        try:
            frontend.add(states)
            unfinished, errors = len(states), list[SpecjaxError]()
            while unfinished:
                if (update := frontend.next_update(outbox)) is None:
                    raise RuntimeError(
                        "the batch was interrupted while another caller drove it; send the request again"
                    )
                unfinished -= bool(update.completion or update.error)
                if update.error:
                    errors.append(naming_prompt(update.error, update.index, len(states)))
                yield update
            if prompt_cache := frontend.core.prompt_cache:  # The caller may next start another engine on it.
                prompt_cache.folder.flush()
            if errors:  # Only now, so that the other requests' answers are not lost.
                raise errors[0]
        finally:
            frontend.abort(states)
