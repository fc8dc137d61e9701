"""Times each method's rounds in the engine's bursts, with random weights and random KV."""

import dataclasses
import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scripts.accelerators.sizes import Batch, Sizes
from scripts.common.decoding import Decoding, Rounds
from scripts.common.random_models import params_for, roomy_plan
from scripts.common.states import cached_state
from specjax import Model, Params, Sampling, State
from specjax.core.prefill import empty_state
from specjax.engine.plan import Plan
from specjax.engine.presets import PRESETS
from specjax.engine.programs import MAX_BURST, trace_program
from specjax.kv.tables import PageTables
from specjax_kernels.pages import to_stored

DRAFTS = 4  # The length is fixed, since random weights would end a draft model's round at once.


class Case(NamedTuple):
    method: str
    size: Batch
    bursts: int
    settings: dict[str, Any]
    repetition_penalty: float = 1.0


def round_cases(sizes: Sizes) -> Iterator[Case]:
    for preset in PRESETS.values():
        if preset.is_automatic:  # Its rounds are those of the others.
            continue
        if preset.needs.trained and importlib.util.find_spec("flax") is None:
            print(f"Leaving out {preset.name}, which needs Flax.", file=sys.stderr)
            continue
        settings: dict[str, Any] = {"draft_length": DRAFTS}
        if preset.offload != "never":
            settings |= {"offload": "always", "offload_chunk": sizes.chunk, "overlap": "never"}
        yield Case(preset.name, sizes.long, sizes.bursts, settings)


def auto_cases(sizes: Sizes) -> Iterator[Case]:
    """Shows what `auto` costs where it cannot gain. The penalty keeps the model from repeating itself."""
    for size, method in itertools.product(sizes.short, ("plain", "auto")):
        yield Case(method, size, sizes.auto_bursts, {}, repetition_penalty=4.0)


def streaming_cases(sizes: Sizes) -> Iterator[Case]:
    """Runs `ngram` twice: first with the baseline that restores a layer's whole history, and then streamed."""
    settings = {"draft_length": DRAFTS, "offload": "always", "offload_chunk": sizes.chunk}
    for size, full_restore in itertools.product(sizes.streamed, (True, False)):
        yield Case("ngram", size, sizes.bursts, settings | {"full_restore": full_restore})


def random_state(plan: Plan, params: Params, case: Case) -> State:
    """Returns requests that have the case's context behind them, with random KV in place of a long prefill."""
    capacity, allocator, (batch, context) = plan.capacity, plan.allocator(), case.size
    rows: list[Any] = [allocator.take(row, capacity.context) for row in range(batch)]
    prompts, tables = [[place % 7 for place in range(context + 1)]] * batch, PageTables.stacked(rows)
    sampling = Sampling(repetition_penalty=case.repetition_penalty)
    state = cached_state(
        plan.decoder, params, capacity, tables, prompts, [context] * batch, capacity.context, sampling
    )

    def fill(leaf: jax.Array) -> jax.Array:
        if leaf.ndim < 4:  # It is not a pool, saved queries or history.
            return leaf
        noise = to_stored(jax.random.normal(jax.random.key(0), leaf.shape[-4:]), leaf.dtype)
        leaf.delete()  # There may be no room for both.
        return noise if leaf.ndim == 4 else jax.device_put(jnp.broadcast_to(noise, leaf.shape), leaf.sharding)

    return dataclasses.replace(
        state, kv=jax.tree.map(fill, state.kv), drafter=jax.tree.map(fill, state.drafter)
    )


def time_bursts(plan: Plan, params: Params, program: Any, case: Case) -> dict[str, float]:
    """Returns means for one round. A median would hide the rounds in which `auto` tries a drafter."""
    decoding = Decoding(plan.decoder, params, random_state(plan, params, case), program)
    timed = Rounds.joined([decoding.run_burst() for _ in range(case.bursts)][case.bursts // 3 :])
    assert decoding.state.active.all(), "a row ended, so some burst was short"
    rounds = len(timed.infos)
    return {
        "milliseconds": 1e3 * timed.seconds / rounds,
        "drafts": timed.total("drafted") / rounds / case.size.batch,
        "tokens": timed.total("emitted") / rounds / case.size.batch,
        "kv_gigabytes": timed.total("kv_bytes_read") / rounds / 1e9,
        "host_gigabytes": timed.total("host_bytes_read") / rounds / 1e9,
    }


def time_cases(cases: Sequence[Case], models: Sequence[Model]) -> Iterator[dict[str, Any]]:
    """Yields a row of the report for each case. The programs compile side by side, before any is timed."""
    ready = []
    with ThreadPoolExecutor() as pool:
        for method, size, bursts, settings, _ in cases:
            own = models[: 1 + PRESETS[method].needs.draft_model]
            room = bursts * MAX_BURST * (DRAFTS + 1)
            plan = roomy_plan(method, own, size.context + room, batch_size=size.batch, **settings)
            params = params_for(method, own)
            state = jax.jit(empty_state)(plan.decoder, params, plan.capacity)
            lowered = trace_program("burst", plan.decoder, params, state, chunk=0).lower()
            ready.append((plan, params, pool.submit(lowered.compile)))
            del state
    for case, (plan, params, program) in zip(cases, ready, strict=True):
        yield {
            "method": case.method,
            **case.size._asdict(),
            **time_bursts(plan, params, program.result(), case),
        }
