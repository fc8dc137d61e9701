"""Runs requests on all of a host's devices: an engine on each, or one engine if the model has to be split."""

import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from specjax.engine import Engine, Request
from specjax.engine.source import Source
from specjax.models.load import parse_backend, parse_dtype, read_model
from specjax.models.transformer import Model
from specjax.utils import hosts
from specjax_train.recipes import Recipe

BATCHES_AT_ONCE = 32  # The batch empties between two such lots, and only one lot's prompts are in memory.


class Replica(Source):
    """A source whose weights already lie on some device."""

    def __init__(self, source: Source, model: Model) -> None:
        self.checkpoint, self.config, self.tokenizer = source.checkpoint, source.config, source.tokenizer
        self._model = model

    def holds(self, *_: Any, **__: Any) -> bool:
        return True

    def load(self, *_: Any, **__: Any) -> Model:
        return self._model


def write_answers(
    requests: Iterator[tuple[str, Request]],
    count: int,
    source: Source,
    recipe: Recipe,
    keep: Callable[[str, list[int]], None],
) -> None:
    """Calls `keep`, from any thread, with each of the `count` requests' keys and its answer."""
    is_split = recipe.tensor_parallel > 1
    busy = min(recipe.devices or count, -(-count // recipe.writing_batch))
    devices = jax.local_devices()[: 1 if is_split else busy]
    batch, lock, stopping = min(recipe.writing_batch, count), threading.Lock(), threading.Event()
    lot = min(BATCHES_AT_ONCE * batch, -(-count // len(devices)))

    def serve(source: Source, devices: int = 1) -> None:
        settings: Any = {"dtype": recipe.dtype, "backend": recipe.backend, "tensor_parallel": devices}
        engine = Engine(source, method="plain", batch_size=batch, max_context=recipe.length, **settings)
        while True:
            with lock:
                keys, some = list(zip(*itertools.islice(requests, lot), strict=True)) or ((), ())
            if not keys:
                return
            for update in engine.stream(some):
                if stopping.is_set():
                    return
                if update.completion:
                    keep(keys[update.index], update.completion.token_ids)

    def serve_on(device: Any, model: Model) -> None:
        try:
            with hosts.alone(), jax.default_device(device):
                serve(Replica(source, model))
        except BaseException:
            stopping.set()
            raise

    if is_split:  # A source of its own, so that its weights are freed with the engine.
        serve(Source(recipe.model), recipe.devices or jax.device_count())
        return
    with hosts.alone():
        backend = parse_backend(recipe.backend, [source.config])
        model = read_model(source.checkpoint, parse_dtype(recipe.dtype), backend, 1)
    with ThreadPoolExecutor(len(devices)) as pool:
        try:
            list(pool.map(serve_on, devices, [jax.device_put(model, each) for each in devices]))
        finally:  # After Ctrl-C too.
            stopping.set()
