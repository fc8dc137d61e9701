"""Measures this machine's accelerator, with random weights at Qwen3-8B shapes and no network.

It runs the doctor, times our attention beside cuDNN's and XLA's, times each method's two steps, and times
streamed history beside a full restore.
"""

import argparse
import dataclasses
import functools
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("", "pallas_kernels", "train")]
import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.shapes import cut, params_for, random_model, roomy_plan
from specjax.cli.doctor import show
from specjax.engine.plan import Plan
from specjax.evaluation import kernels
from specjax.evaluation.diagnosis import diagnose
from specjax.memory import link_speed
from specjax.models.transformer import Model
from specjax.presets import PRESETS
from specjax.prompts import empty_state
from specjax_kernels import Backend, select_backend
from specjax_kernels.pages import from_stored, to_stored

RESULT_VERSION = 1
SPARSE_DRAFTS = 4  # Random weights would mislead a controller.
SECTIONS = ("attention", "steps", "streaming")


@dataclasses.dataclass(frozen=True)
class Scale:
    contexts: tuple[int, ...]
    widths: tuple[int, ...]
    rotated_bytes: int  # of KV that the timed calls cycle through, so that no cache holds it
    models: tuple[str, str]
    layers: int | None
    step_context: int
    streamed_context: int
    chunk: int


FULL = Scale(
    (4096, 32768, 131072), (1, 2, 4, 8, 16), 2**31, ("Qwen3-8B", "Qwen3-0.6B"), None, 32768, 16384, 2048
)
SMALL = Scale((512,), (1, 4), 2**22, ("SmolLM2-360M", "SmolLM2-135M"), 1, 1024, 512, 256)


def time_attention(backend: Backend, scale: Scale) -> Iterator[dict[str, Any]]:
    """The peers get the easier problem: contiguous keys and values, and no mask."""
    peers = ("cudnn", "xla") if backend.name == "gpu" else ("xla",)
    for context in scale.contexts:
        size = context * kernels.TOKEN_BYTES
        pools = kernels.random_pools(backend, context, min(32, scale.rotated_bytes // size))
        flat = (from_stored(pool).swapaxes(1, 2).reshape(1, context, kernels.KV_HEADS, -1) for pool in pools)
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


def midway(plan: Plan, params: specjax.Params, context: int) -> specjax.State:
    """Requests that have `context` tokens behind them, with random KV in place of a long prefill."""
    capacity, allocator = plan.capacity, plan.allocator()
    state = jax.jit(empty_state)(plan.decoder, params, capacity)
    rows = (allocator.take(row, capacity.context) for row in range(capacity.batch))

    def fill(leaf: jax.Array) -> jax.Array:
        if leaf.ndim == 1 and params.drafter is not None:  # The draft model's count of cached tokens.
            return jnp.full_like(leaf, context)
        if leaf.ndim == 4:  # A pool, or saved queries.
            return to_stored(jax.random.normal(jax.random.key(0), leaf.shape), leaf.dtype)
        if leaf.ndim == 5:  # History, on the host.
            return jax.device_put(np.zeros(leaf.shape, leaf.dtype), leaf.sharding)
        return leaf

    return dataclasses.replace(
        state,
        tokens=jnp.broadcast_to(jnp.arange(capacity.context)[None] % 7, state.tokens.shape),
        lengths=state.lengths + context + 1,
        limits=state.limits + capacity.context,
        horizons=state.horizons + capacity.context,
        cached=state.cached + context,
        placement=jax.tree.map(lambda *each: jnp.concatenate(each), *rows),
        kv=jax.tree.map(fill, state.kv),
        drafter=jax.tree.map(fill, state.drafter),
    )


def time_rounds(method: str, models: Sequence[Model], context: int, **settings: Any) -> dict[str, Any]:
    """Each call is dispatched from Python and awaited, which the engine's bursts avoid."""
    draft, verify = (jax.jit(function, donate_argnames="state") for function in (specjax.draft, specjax.verify))

    def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        start = time.perf_counter()
        return jax.block_until_ready(function(*arguments)), 1e3 * (time.perf_counter() - start)

    models = models[: 1 + PRESETS[method].uses_draft_model]
    plan, params = roomy_plan(method, models, context + 256, **settings), params_for(method, models)
    decoder, state, rounds = plan.decoder, midway(plan, params, context), []
    for _ in range(15):
        (state, proposal), drafting = timed(draft, decoder, params, state)
        # Random weights end an n-gram's matches at once. Verify a full draft all the same.
        proposal = dataclasses.replace(proposal, counts=jnp.full_like(proposal.counts, decoder.max_drafts))
        (state, info), verifying = timed(verify, decoder, params, state, proposal)
        rounds.append((drafting, verifying))
    drafting, verifying = map(statistics.median, zip(*rounds[2:], strict=True))
    return {"method": method, "context": context, "drafts": decoder.max_drafts} | {
        "kv_gigabytes": float(info.kv_bytes_read.sum()) / 1e9,
        "host_gigabytes": float(info.host_bytes_read.sum()) / 1e9,
        "draft_milliseconds": drafting,
        "verify_milliseconds": verifying,
    }


def time_steps(models: Sequence[Model], scale: Scale) -> Iterator[dict[str, Any]]:
    for preset in PRESETS.values():
        if preset.is_automatic:  # Its rounds are those of the others.
            continue
        if preset.is_trained and importlib.util.find_spec("flax") is None:
            print(f"Leaving out {preset.name}, which needs Flax.", file=sys.stderr)
            continue
        streaming = {} if preset.offload == "never" else {"offload": "always", "offload_chunk": scale.chunk}
        length = SPARSE_DRAFTS if preset.is_sparse else None
        yield time_rounds(
            preset.name, models, scale.step_context, overlap="never", draft_length=length, **streaming
        )


def time_streaming(models: Sequence[Model], scale: Scale) -> Iterator[dict[str, Any]]:
    """One verification of 3 drafts, streamed and with the baseline that restores each layer first."""
    streamed, restored = (
        time_rounds(
            "ngram",
            models,
            scale.streamed_context,
            draft_length=3,
            offload="always",
            offload_chunk=scale.chunk,
            full_restore=full_restore,
        )
        for full_restore in (False, True)
    )
    yield {
        "context": scale.streamed_context,
        "host_gigabytes": streamed["host_gigabytes"],
        "link_gigabytes_per_second": link_speed() / 1e9,
        "streamed_milliseconds": streamed["verify_milliseconds"],
        "full_restore_milliseconds": restored["verify_milliseconds"],
        "speedup": restored["verify_milliseconds"] / streamed["verify_milliseconds"],
    }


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
    }
    models = functools.cache(lambda: [random_model(cut(name, scale.layers), backend) for name in scale.models])
    sections = {
        "attention": lambda: time_attention(backend, scale),
        "steps": lambda: time_steps(models(), scale),
        "streaming": lambda: time_streaming(models(), scale),
    }
    for section in arguments.only:
        for row in sections[section]():
            print(
                *(
                    f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
                    for key, value in row.items()
                )
            )
            report.setdefault(section, []).append(row)
            # After every row, so that a run cut short keeps what it measured.
            partial = arguments.out.with_name(arguments.out.name + ".partial")
            partial.write_text(json.dumps(report | {"seconds": time.perf_counter() - start}, indent=1))
            partial.replace(arguments.out)
    print(f"Wrote {arguments.out} after {time.perf_counter() - start:.0f} s")
    sys.exit(not all(check.passed for check in found.checks))


if __name__ == "__main__":
    main()
