"""Whole generations as pure functions: prefill, then a loop of `step`."""

import functools
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from specjax.core.arguments import Requests, check_max_tokens, check_method, checked_requests
from specjax.core.batching import folding_vmap
from specjax.core.decoder import Decoder
from specjax.core.prefill import Admission, admit, empty_state, prefill_chunk
from specjax.core.restarts import with_restarts
from specjax.core.sharding import check_stepwise, data_parallel, row_axes, with_row_axes
from specjax.core.state import MAX_DRAFTS, Info, Params, State
from specjax.core.step import step
from specjax.kv.allocator import Allocator
from specjax.kv.capacity import Capacity
from specjax.kv.tables import PageTables
from specjax.models.checks import failing_if_broken
from specjax.sampling.settings import Sampling
from specjax.utils.arrays import is_known
from specjax.utils.errors import NonFiniteLogits, SpecjaxError
from specjax.utils.structs import pytree
from specjax.utils.tokens import read_tokens, write_tokens

NOT_FINITE = (
    "the model's logits are NaN or infinite: its weights are damaged, or its values overflow the dtype; "
    "check the checkpoint, or try dtype float32"
)
OutputLogprobs: TypeAlias = Float[Array, "batch max_tokens"] | None  # None unless they were asked for
Progress: TypeAlias = tuple[State, OutputLogprobs, Int[Array, "3 batch"]]  # with rounds, drafted and accepted


@pytree
class Generation:
    """What `generate` returns. A row's first `lengths` tokens are its output, with any that stopped it.

    `logprobs` are the target's own, from its raw logits: before any bias, penalty, temperature or filter.
    """

    tokens: Int[Array, "batch max_tokens"]  # -1 past the end
    lengths: Int[Array, " batch"]
    rounds: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    failed: Bool[Array, " batch"]  # rows that ended early, at logits that were NaN or infinite
    logprobs: OutputLogprobs = None  # 0 past the end


def equal_shares(
    decoder: Decoder, params: Params, batch: int, context: int, widest: int
) -> tuple[Capacity, PageTables]:
    """Returns the smallest capacity in which every row can fill its context, and each row's pages in it."""
    capacity = Capacity(batch, context, decoder.page_size, widest, drafts=decoder.max_drafts)
    capacity = replace(capacity, on_device=decoder.on_device(params))
    pages, host_chunks, *_ = decoder.store.reservations(capacity, context)[0]
    capacity = replace(capacity, pages=batch * pages, host_chunks=batch * host_chunks)
    if cache := decoder.paged_cache(params):
        capacity = replace(capacity, drafter_pages=batch * capacity.pages_for(context))
        capacity = capacity.compressed(cache.compression)
    allocator = Allocator(decoder.store, capacity)
    rows: list[Any] = [allocator.take(row, context) for row in range(batch)]
    return capacity, PageTables.stacked(rows)


def prefill(
    decoder: Decoder,
    params: Params,
    prompts: Int[ArrayLike, "batch width"],
    lengths: Int[ArrayLike, " batch"] | None = None,
    sampling: Sampling = Sampling(),
    *,
    max_tokens: int,
    attention_mask: Int[ArrayLike, "batch width"] | None = None,
) -> State:
    """Runs the prompts and samples each row's first token. The arguments are those of `generate`."""
    check_method(decoder, params)
    check_max_tokens(max_tokens)
    requests = checked_requests(prompts, lengths, attention_mask, sampling, params.target.config)
    check_stepwise(params, requests)
    return run_prompts(decoder, params, *admitted(decoder, params, requests, int(max_tokens)))[0]


def generate(
    decoder: Decoder,
    params: Params,
    prompts: Int[ArrayLike, "batch width"],
    lengths: Int[ArrayLike, " batch"] | None = None,
    sampling: Sampling = Sampling(),
    *,
    max_tokens: int,
    attention_mask: Int[ArrayLike, "batch width"] | None = None,
) -> Generation:
    """Generates for a batch of token ids. Compile it with `jax.jit(generate, static_argnames="max_tokens")`.

    On a mesh, the rows are divided among the devices. Under `vmap`, the mapped calls run as one batch.

    Args:
        decoder: The method.
        params: The weights.
        prompts: Token ids. Padding may hold anything, and is on the right unless there is a mask.
        lengths: Each prompt's length, by default the full width. A row of length 0 generates nothing.
        sampling: The sampling settings, which are greedy by default.
        max_tokens: The most tokens that a row generates. The model's context may end it sooner.
        attention_mask: In place of `lengths`, 1 for each token and 0 for padding, which may be on either side.

    Raises:
        SpecjaxError: For a bad argument, or if a row failed. Under `jit`, read `Generation.failed`.
    """
    check_method(decoder, params)
    check_max_tokens(max_tokens)
    requests = checked_requests(prompts, lengths, attention_mask, sampling, params.target.config)
    result = run_transformed(decoder, params, requests, int(max_tokens), sampling.logprobs is not None)
    result = with_row_axes(result, row_axes(prompts))
    if is_known(result.failed) and (failed := jax.device_get(result.failed)).any():
        raise NonFiniteLogits(f"in row {failed.argmax()}, {NOT_FINITE}")
    return result


# Meshes need `jit`. It is inlined, so a caller's own `jit` compiles the same program as without it.
@jax.jit(static_argnames=("max_tokens", "with_logprobs"), inline=True)
def run_transformed(
    decoder: Decoder, params: Params, requests: Requests, max_tokens: int, with_logprobs: bool
) -> Generation:
    """Runs `run_to_end` in the way that suits the caller's mesh and `vmap`."""
    run = functools.partial(run_to_end, decoder, max_tokens=max_tokens, with_logprobs=with_logprobs)
    # Tokens have no gradient, so `jax.grad` of a function that generates them need not enter the loop.
    return folding_vmap(data_parallel(run))(*lax.stop_gradient((params, requests)))


def recorded(logprobs: OutputLogprobs, before: State, info: Info) -> OutputLogprobs:
    """Adds the log-probabilities of the tokens that one pass emitted."""
    if logprobs is None or info.logprobs is None:
        return None
    return write_tokens(logprobs, before.lengths - before.prompt_lengths, info.logprobs.own, info.emitted)


def admitted(decoder: Decoder, params: Params, requests: Requests, max_tokens: int) -> tuple[State, int]:
    """Returns a new state that holds the requests, and the tokens of a row in each pass of prefill."""
    backend, config = params.target.backend, params.target.config
    prompts, lengths, settings = requests
    batch, width = prompts.shape
    context = min(width + max_tokens, config.context_length)
    chunk = min(width, max(backend.prefill_chunk, backend.token_budget // batch))
    if reason := backend.unsupported(config.head_dim, decoder.page_size):
        raise SpecjaxError(f"the {backend.name} kernels cannot read this store: {reason}; use a larger chunk")
    capacity, page_tables = equal_shares(
        decoder, params, batch, context, widest=max(chunk, decoder.max_drafts + 1)
    )
    state = empty_state(decoder, params, capacity)
    rows = jnp.arange(batch)
    tokens = jnp.pad(prompts, ((0, 0), (0, context - width)))
    limits = lengths + min(max_tokens, context)
    state = admit(
        state,
        rows,
        Admission(tokens, lengths, lengths, limits, jnp.full_like(lengths, MAX_DRAFTS), settings),
        page_tables,
    )
    return state, chunk


def run_prompts(
    decoder: Decoder, params: Params, state: State, chunk: int, logprobs: OutputLogprobs = None
) -> tuple[State, OutputLogprobs]:
    params, rows = replace(params, target=failing_if_broken(params.target)), jnp.arange(len(state.tokens))

    def one_chunk(carry: tuple[State, OutputLogprobs]) -> tuple[State, OutputLogprobs]:
        before, logprobs = carry
        after, info = prefill_chunk(decoder, params, before, rows, chunk)
        return after, recorded(logprobs, before, info)

    return lax.while_loop(lambda carry: (carry[0].unread > 0).any(), one_chunk, (state, logprobs))


def run_to_end(
    decoder: Decoder, params: Params, requests: Requests, max_tokens: int, with_logprobs: bool
) -> Generation:
    def one_round(carry: Progress) -> Progress:
        before, logprobs, totals = carry
        after, info = step(decoder, params, before)
        totals += jnp.stack([info.emitted.clip(max=1), info.drafted, info.accepted])
        return after, recorded(logprobs, before, info), totals

    def all_rounds(carry: Progress) -> Progress:
        started = *run_prompts(decoder, params, carry[0], chunk, carry[1]), carry[2]
        return lax.while_loop(lambda carry: carry[0].active.any(), one_round, started)

    batch = len(requests.lengths)
    logprobs = jnp.zeros((batch, max_tokens), jnp.float32) if with_logprobs else None
    state, chunk = admitted(decoder, params, requests, max_tokens)
    start = state, logprobs, jnp.zeros((3, batch), jnp.int32)
    state, logprobs, (rounds, drafted, accepted) = with_restarts(decoder, params, all_rounds, start)
    counts = state.lengths - state.prompt_lengths
    tokens = read_tokens(state.tokens, state.prompt_lengths, max_tokens)
    tokens = jnp.where(jnp.arange(max_tokens)[None] < counts[:, None], tokens, -1)
    return Generation(tokens, counts, rounds, drafted, accepted, state.failed, logprobs)
