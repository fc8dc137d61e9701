"""Measures this machine's accelerator, with random weights at Qwen3-8B shapes and no network.

It runs the doctor, times our attention beside cuDNN's and XLA's, times each method's rounds in the engine's
bursts, and times streamed history beside a full restore.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("", "pallas_kernels", "train")]
import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.shapes import cut, params_for, random_model, roomy_plan
from specjax.auto.tuner import HOPEFUL_EVERY
from specjax.cli.doctor import show
from specjax.core.prefill import empty_state
from specjax.core.state import Info
from specjax.diagnostics import kernels
from specjax.diagnostics.devices import diagnose
from specjax.engine.plan import Plan
from specjax.engine.presets import PRESETS
from specjax.engine.runner import BURST_SECONDS, MAX_BURST, trace_program, unstacked
from specjax.models.transformer import Model
from specjax.sampling.settings import Sampling, for_rows
from specjax.utils.free_memory import link_speed
from specjax_kernels import Backend, select_backend
from specjax_kernels.pages import from_stored, to_stored

RESULT_VERSION = 2
DRAFTS = 4  # Random weights would mislead a controller, and end a draft model's round at once.
SECTIONS = ("attention", "auto", "streaming", "rounds")


class Load(NamedTuple):
    batch: int
    context: int


@dataclasses.dataclass(frozen=True)
class Scale:
    contexts: tuple[int, ...]
    widths: tuple[int, ...]
    rotated_bytes: int  # of KV that the timed calls cycle through, so that no cache holds it
    models: tuple[str, str]
    layers: int | None
    long: Load
    short: tuple[Load, ...]
    streamed: tuple[Load, ...]
    chunk: int
    bursts: int  # of which the first third warm up
    auto_bursts: int  # enough to include one in which it tries a dropped drafter again


FULL = Scale(
    contexts=(4096, 32768, 131072),
    widths=(1, 4, 8, 16),
    rotated_bytes=2**31,
    models=("Qwen3-8B", "Qwen3-0.6B"),
    layers=None,
    long=Load(1, 32768),
    short=(Load(1, 1024), Load(16, 1024)),
    streamed=(Load(1, 16384), Load(4, 16384)),
    chunk=2048,
    bursts=15,
    auto_bursts=HOPEFUL_EVERY * 3 // 2,
)
SMALL = Scale(
    contexts=(512,),
    widths=(1, 4),
    rotated_bytes=2**22,
    models=("SmolLM2-360M", "SmolLM2-135M"),
    layers=1,
    long=Load(1, 1024),
    short=(Load(2, 128),),
    streamed=(Load(1, 512),),
    chunk=256,
    bursts=6,
    auto_bursts=6,
)


class Case(NamedTuple):
    method: str
    load: Load
    bursts: int
    settings: dict[str, Any]
    repetition_penalty: float = 1.0


def time_attention(backend: Backend, scale: Scale) -> Iterator[dict[str, Any]]:
    """The peers get the easier problem: contiguous keys and values, and no mask."""
    peers = ("cudnn", "xla") if backend.name == "gpu" else ("xla",)
    for context in scale.contexts:
        size = context * kernels.TOKEN_BYTES
        pools = kernels.random_pools(backend, context, min(32, scale.rotated_bytes // size))
        flat = (from_stored(pool.pages).swapaxes(1, 2).reshape(context, kernels.KV_HEADS, -1) for pool in pools)
        contiguous = [jnp.split(tokens, 2, axis=-1) for tokens in flat]
        for width in scale.widths:
            q, rows = kernels.one_request(context, width)
            calls = {"specjax": kernels.chained(lambda *given: backend.attend(*given).out, q, pools, rows)}
            calls |= {peer: kernels.chained(functools.partial(dense, peer), q, contiguous) for peer in peers}
            turns = [[kernels.seconds_per_call(call, repeats=1) for call in calls.values()] for _ in range(7)]
            times = {
                name: statistics.median(each) / len(pools) for name, *each in zip(calls, *turns, strict=True)
            }
            yield {
                "context": context,
                "queries": width,
                **{f"{name}_microseconds": 1e6 * seconds for name, seconds in times.items()},
                "gigabytes_per_second": size / times["specjax"] / 1e9,
            }


def dense(implementation: Any, q: jax.Array, keys_and_values: list[jax.Array]) -> jax.Array:
    return jax.nn.dot_product_attention(q.astype(jnp.bfloat16), *keys_and_values, implementation=implementation)


def midway(plan: Plan, params: specjax.Params, case: Case) -> specjax.State:
    """Requests that have the case's context behind them, with random KV in place of a long prefill."""
    capacity, allocator, context = plan.capacity, plan.allocator(), case.load.context
    state = jax.jit(empty_state)(plan.decoder, params, capacity)
    rows = (allocator.take(row, capacity.context) for row in range(capacity.batch))

    def fill(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 1 and params.drafter is not None:  # The draft model's count of cached tokens.
            return jnp.full_like(leaf, context)
        if leaf.ndim < 4:  # Not a pool, saved queries or history.
            return leaf
        noise = to_stored(jax.random.normal(jax.random.key(0), leaf.shape[-4:]), leaf.dtype)
        leaf.delete()  # There may be no room for both.
        return noise if leaf.ndim == 4 else jax.device_put(jnp.broadcast_to(noise, leaf.shape), leaf.sharding)

    return dataclasses.replace(
        state,
        tokens=jnp.broadcast_to(jnp.arange(capacity.context)[None] % 7, state.tokens.shape),
        lengths=state.lengths + context + 1,
        limits=state.limits + capacity.context,
        cached=state.cached + context,
        sampling=for_rows(Sampling(repetition_penalty=case.repetition_penalty), capacity.batch),
        page_tables=jax.tree.map(lambda *each: jnp.concatenate(each), *rows),
        kv=jax.tree.map(fill, state.kv),
        drafter=jax.tree.map(fill, state.drafter),
    )


def time_bursts(plan: Plan, params: specjax.Params, program: Any, case: Case) -> dict[str, Any]:
    """As the engine runs them: the clock sizes each burst and teaches the controller, and infos come back."""
    state, controller, rounds = jax.block_until_ready(midway(plan, params, case)), plan.controller(), 1
    elapsed = 0.0
    seen: list[Info] = []
    for index in range(case.bursts):
        draft_limits, start = controller.plan({}), time.perf_counter()
        state, stacked = program(params, state, np.int32(rounds), draft_limits)
        infos, seconds = unstacked(stacked), time.perf_counter() - start
        controller.record(infos, seconds)
        if index >= case.bursts // 3:
            elapsed, seen = elapsed + seconds, seen + infos
        rounds = min(max(1, int(BURST_SECONDS * len(infos) / seconds)), MAX_BURST)
    assert state.active.all(), "a row ended, so some burst was short"
    return {
        "milliseconds": 1e3 * elapsed / len(seen),  # Not a median, which would hide the rounds that probe.
        "drafts": float(np.mean([info.drafted for info in seen])),
        "tokens": float(np.mean([info.emitted for info in seen])),
        "kv_gigabytes": float(np.mean([info.kv_bytes_read.sum() for info in seen])) / 1e9,
        "host_gigabytes": float(np.mean([info.host_bytes_read.sum() for info in seen])) / 1e9,
    }


def time_cases(cases: Sequence[Case], models: Sequence[Model]) -> Iterator[dict[str, Any]]:
    """Figures for one round. The programs compile side by side, and all before any is timed."""
    ready = []
    with ThreadPoolExecutor() as pool:
        for method, load, bursts, settings, _ in cases:
            own = models[: 1 + PRESETS[method].needs.draft_model]
            room = bursts * MAX_BURST * (DRAFTS + 1)
            plan = roomy_plan(method, own, load.context + room, batch_size=load.batch, **settings)
            params = params_for(method, own)
            state = jax.jit(empty_state)(plan.decoder, params, plan.capacity)
            lowered = trace_program("burst", plan.decoder, params, state, chunk=0).lower()
            ready.append((plan, params, pool.submit(lowered.compile)))
            del state
    for case, (plan, params, program) in zip(cases, ready, strict=True):
        yield {
            "method": case.method,
            **case.load._asdict(),
            **time_bursts(plan, params, program.result(), case),
        }


def round_cases(scale: Scale) -> Iterator[Case]:
    for preset in PRESETS.values():
        if preset.is_automatic:  # Its rounds are those of the others.
            continue
        if preset.needs.trained and importlib.util.find_spec("flax") is None:
            print(f"Leaving out {preset.name}, which needs Flax.", file=sys.stderr)
            continue
        settings: dict[str, Any] = {"draft_length": DRAFTS}
        if preset.offload != "never":
            settings |= {"offload": "always", "offload_chunk": scale.chunk, "overlap": "never"}
        yield Case(preset.name, scale.long, scale.bursts, settings)


def auto_cases(scale: Scale) -> Iterator[Case]:
    """What `auto` costs where it cannot gain. Without a penalty a random model loops, and lookup is of use."""
    for load, method in itertools.product(scale.short, ("plain", "auto")):
        yield Case(method, load, scale.auto_bursts, {}, repetition_penalty=4.0)


def streaming_cases(scale: Scale) -> Iterator[Case]:
    """A round of `ngram`, with the baseline that restores each layer first and then streamed."""
    settings = {"draft_length": DRAFTS, "offload": "always", "offload_chunk": scale.chunk}
    for load, full_restore in itertools.product(scale.streamed, (True, False)):
        yield Case("ngram", load, scale.bursts, settings | {"full_restore": full_restore})


def compared(rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Every second row, beside the baseline that comes before it."""
    for baseline, row in zip(rows, rows, strict=True):
        before = baseline["milliseconds"]
        yield row | {"baseline_milliseconds": before, "round_speedup": before / row["milliseconds"]}


def measure(sections: Sequence[str], backend: Backend, scale: Scale) -> Iterator[tuple[str, dict[str, Any]]]:
    if "attention" in sections:
        yield from (("attention", row) for row in time_attention(backend, scale))
    makers = {"auto": auto_cases, "streaming": streaming_cases, "rounds": round_cases}
    cases = {section: list(make(scale)) for section, make in makers.items() if section in sections}
    if not cases:
        return
    models = [random_model(cut(name, scale.layers), backend) for name in scale.models]
    rows = time_cases([case for own in cases.values() for case in own], models)
    for section, own in cases.items():
        measured = itertools.islice(rows, len(own))
        yield from ((section, row) for row in (measured if section == "rounds" else compared(measured)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator_report.json"))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script on a CPU")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    if jax.default_backend() == "cpu" and not arguments.small:
        parser.error("JAX sees no accelerator; install the cuda or tpu extra, or pass --small")
    if not arguments.out.parent.is_dir():
        parser.error(f"the folder {arguments.out.parent} does not exist")
    scale, backend, start = SMALL if arguments.small else FULL, select_backend(), time.perf_counter()

    found = diagnose()
    show(found)
    report: dict[str, Any] = {
        "version": RESULT_VERSION,
        "models": scale.models,
        "doctor": dataclasses.asdict(found),
        "link_gigabytes_per_second": link_speed() / 1e9,
    }
    for section, row in measure(arguments.only, backend, scale):
        shown = (
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in row.items()
        )
        print(f"{section}:", *shown, flush=True)
        report.setdefault(section, []).append(row)
        # After every row, so that a run cut short keeps what it measured.
        partial = arguments.out.with_name(arguments.out.name + ".partial")
        partial.write_text(json.dumps(report | {"seconds": time.perf_counter() - start}, indent=1))
        partial.replace(arguments.out)
    print(f"Wrote {arguments.out} after {time.perf_counter() - start:.0f} s")
    sys.exit(not all(check.passed for check in found.checks))


if __name__ == "__main__":
    main()
