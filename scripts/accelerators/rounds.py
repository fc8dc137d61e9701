"""Times a method's rounds in the engine's bursts, with random weights, random KV and scripted acceptance."""

import functools
import os
import time
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scripts.accelerators.cells import Cell, longest_alike, plan_cell
from scripts.accelerators.jobs import DoesNotFit, Job, Measure, Row
from scripts.accelerators.methods import METHODS
from scripts.accelerators.scripted import Scripted
from scripts.accelerators.sizes import Sizes
from scripts.accelerators.weights import confident_model, model_shapes, random_like, shapes_of
from scripts.common.decoding import Decoding, Rounds
from scripts.common.random_models import BFLOAT16, trained_config, with_sharding
from scripts.common.states import admit_cached, cached_requests
from specjax import Params, Sampling, State
from specjax.core.prefill import Admission, empty_state
from specjax.engine.plan import Plan
from specjax.engine.source import as_params
from specjax.kv.history import History
from specjax.kv.tables import PageTables
from specjax.models.quantize import with_draft_weights
from specjax.networks.layers import for_decoding, variables
from specjax.networks.tensors import abstract_network
from specjax.utils.cards import first_card
from specjax.utils.verdicts import ZERO_COPY
from specjax_kernels import Backend, Pool
from specjax_kernels.pages import to_stored

FEW_TOKENS = 7  # In a text of so few, lookup always finds a match. In one of all, it finds none.


class Programs(NamedTuple):
    plan: Plan
    tables: PageTables
    decoder: Scripted
    empty: Future[jax.stages.Compiled]
    admit: Future[jax.stages.Compiled]
    burst: Future[tuple[jax.stages.Compiled, float]]  # with the seconds that XLA took
    trace_seconds: float


def round_job(cell: Cell, sizes: Sizes, backend: Backend) -> Job:
    def prepare(pool: Executor) -> Measure:
        if method.settings.get("zero_copy") == "always" and not may_read_in_place():
            return lambda: {"missing": "the trial of zero_copy has not passed on this device"}
        try:
            programs = compile_cell(longest_alike(cell, sizes), sizes.room, sizes.chunk, backend, pool)
        except DoesNotFit:
            if longest_alike(cell, sizes) == cell:
                raise
            programs = compile_cell(cell, sizes.room, sizes.chunk, backend, pool)
        return functools.partial(time_cell, cell, programs, bursts, backend)

    method = METHODS[cell.method]
    bursts = sizes.auto_bursts if method.preset == "auto" else sizes.bursts
    streams = "offload" in method.settings
    seconds = 12 if streams else 2 + bursts / 8
    key = {"model": cell.pair.target, "method": cell.method, **cell.size._asdict()}
    return Job(
        "rounds", key, prepare, seconds, compile_seconds=180 if streams or method.preset == "auto" else 60
    )


def may_read_in_place() -> bool:
    card = first_card(os.environ)
    return jax.default_backend() == "cpu" or (card is not None and ZERO_COPY.has_passed(card))


@functools.cache
def network_shapes(preset: str, model: str, backend: Backend) -> Any:
    if (config := trained_config(preset, [model_shapes(model, backend)])) is None:
        return None
    like = abstract_network(config)
    shapes = {name: each.get_value().shape for name, each in variables(like)}
    return shapes_of(for_decoding(like, lambda name: np.zeros(shapes[name], BFLOAT16), backend, BFLOAT16))


def param_shapes(cell: Cell, plan: Plan, backend: Backend) -> Params:
    target, *small = cell.shapes(backend)
    if copy := plan.preset.rounding(plan.settings).copy:
        target = jax.eval_shape(functools.partial(with_draft_weights, quantization=copy), target)
    return as_params(target, *small, network_shapes(plan.preset.name, cell.models[-1], backend))


def random_params(cell: Cell, plan: Plan, backend: Backend) -> Params:
    target, *small = map(confident_model, cell.shapes(backend))
    if copy := plan.preset.rounding(plan.settings).copy:
        target = with_draft_weights(target, copy)
    return as_params(target, *small, random_like(network_shapes(plan.preset.name, cell.models[-1], backend)))


def requests(cell: Cell, plan: Plan, tables: PageTables, alphabet: int) -> tuple[Admission, PageTables]:
    """Returns requests that have the cell's context behind them, so that they decode with no prefill."""
    (batch, context), capacity = cell.size, plan.capacity
    prompts = np.random.default_rng(0).integers(alphabet, size=(batch, context + 1)).tolist()
    sampling = Sampling(ignore_eos=True)
    return cached_requests(capacity, tables, prompts, [context] * batch, capacity.context, sampling)


@functools.lru_cache(maxsize=1)  # Cells that share their programs are neighbours.
def compile_cell(cell: Cell, room: int, chunk: int, backend: Backend, pool: Executor) -> Programs:
    start, method = time.perf_counter(), METHODS[cell.method]
    plan, tables = plan_cell(cell, room, chunk, backend)
    params = param_shapes(cell, plan, backend)
    alphabet = FEW_TOKENS if method.looks_up else params.target.config.vocab_size
    decoder = Scripted.of(plan.decoder, method.rates(plan.decoder.drafter), alphabet)
    empty = jax.jit(empty_state).lower(decoder, params, plan.capacity)
    state = with_history_on_host(shapes_of(empty.out_info))
    admit = admit_cached.lower(decoder, params, state, *requests(cell, plan, tables, alphabet))
    compiling = (
        pool.submit(admit.compile),
        pool.submit(timed_compile, decoder.trace_burst(params, state).lower()),
    )
    return Programs(plan, tables, decoder, pool.submit(empty.compile), *compiling, time.perf_counter() - start)


def with_history_on_host(state: State) -> State:
    """Mere shapes do not say in which memory an array lies."""
    host = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "one"), jax.P(), memory_kind="pinned_host")
    return jax.tree.map(
        lambda node: with_sharding(node, host) if isinstance(node, History) else node,
        state,
        is_leaf=lambda node: isinstance(node, History),
    )


def timed_compile(lowered: jax.stages.Lowered) -> tuple[jax.stages.Compiled, float]:
    start = time.perf_counter()
    return lowered.compile(), time.perf_counter() - start


@jax.jit(static_argnums=(0, 1))
def random_pages(shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    return jnp.broadcast_to(to_stored(jax.random.normal(jax.random.key(0), shape[-4:]), dtype), shape)


def with_random_kv(state: State) -> State:
    def fill(node: Any) -> Any:
        if not isinstance(node, Pool):
            return node
        shape, dtype, sharding = node.pages.shape, node.pages.dtype, node.pages.sharding
        node.pages.delete()  # There may be no room for both.
        return Pool(jax.device_put(random_pages(shape, dtype), sharding).block_until_ready())

    return jax.tree.map(fill, state, is_leaf=lambda node: isinstance(node, Pool))


def time_cell(cell: Cell, programs: Programs, bursts: int, backend: Backend) -> Row:
    """Returns means for one round. A median would hide the rounds in which `auto` tries a drafter."""
    plan, decoder, (burst, compile_seconds) = programs.plan, programs.decoder, programs.burst.result()
    params = random_params(cell, plan, backend)
    state = with_random_kv(programs.empty.result()(decoder, params, plan.capacity))
    given = requests(cell, plan, programs.tables, decoder.alphabet)
    decoding = Decoding(decoder, params, programs.admit.result()(decoder, params, state, *given), burst)
    timed = Rounds.joined([decoding.run_burst() for _ in range(bursts)][bursts // 3 :])
    if not decoding.state.active.all():
        raise RuntimeError("a row's logits were not finite" if decoding.state.failed.any() else "a row ended")
    rounds, tokens = timed.verifications, sum(map(decoder.expected_tokens, timed.infos))
    return {
        "milliseconds": 1e3 * timed.seconds * cell.size.batch / rounds,
        "scripted_tokens_per_second": tokens / timed.seconds,
        "scripted_rates": decoder.rates,
        "scripted_accepted_length": tokens / rounds,
        "counted_accepted_length": timed.total("emitted") / rounds,
        "drafts": timed.total("drafted") / rounds,
        "rounds": rounds / cell.size.batch,
        "kv_gigabytes": timed.total("kv_bytes_read") * cell.size.batch / rounds / 1e9,
        "host_gigabytes": timed.total("host_bytes_read") * cell.size.batch / rounds / 1e9,
        "lossless": decoder.lossless,
        "compiled_context": plan.capacity.context,
        "trace_seconds": programs.trace_seconds,
        "compile_seconds": compile_seconds,
    }
