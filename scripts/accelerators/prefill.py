"""Times an engine from the arrival of a long prompt to its first token."""

import time

import numpy as np

from scripts.accelerators.jobs import DoesNotFit, Job, Row, planning, unprepared
from scripts.accelerators.weights import RandomSource
from specjax import Engine
from specjax.engine.core import EngineCore
from specjax.engine.core_request import CoreRequest


def prefill_job(model: str, prompts: tuple[int, ...]) -> Job:
    return unprepared("prefill", {"model": model}, lambda: time_prefill(model, prompts), seconds=90)


def time_prefill(model: str, prompts: tuple[int, ...]) -> Row:
    """A prompt that is too long for the card has no time."""
    context = max(prompts) + 1
    engine = Engine(
        RandomSource(model), method="plain", dtype="bfloat16", max_context=context, prefix_cache=False
    )
    with planning():
        room = engine.setup.plan.capacity.context
    if not (fitting := [length for length in prompts if length < room]):
        raise DoesNotFit(f"the plan holds a context of {room:,}")
    first_token_seconds(engine.core, min(fitting) // 4)  # A program's first run is slower.
    seconds = {length: first_token_seconds(engine.core, length) for length in fitting}
    return {"prompts": [{"tokens": length, "seconds": seconds.get(length)} for length in prompts]}


def first_token_seconds(core: EngineCore, length: int) -> float:
    prompt = np.random.default_rng(0).integers(core.params.target.config.vocab_size, size=length).tolist()
    request, start = CoreRequest(prompt, length + 1), time.perf_counter()
    core.add(request)
    while core.waiting or core.running:
        if any(output.finish_reason == "error" for output in core.step()):
            raise RuntimeError("the logits were not finite")
    return time.perf_counter() - start
