"""Whole generations as pure functions: prefill, then a loop of `step`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from specjax.decoder import Decoder
from specjax.errors import SpecjaxError
from specjax.kv.allocator import Allocator
from specjax.kv.placement import Capacity, Placement
from specjax.prompts import admit, empty_state, prefill_chunk
from specjax.rounds import step
from specjax.sampling import Sampling, for_rows
from specjax.state import Params, State, read_tokens
from specjax.structs import pytree

NOT_FINITE = (
    "the model's logits are NaN or infinite: its weights are damaged, or its values overflow the dtype; "
    "check the checkpoint, or try dtype float32"
)


@pytree
class Generation:
    """Each row's output is its first `length` tokens, a final end-of-sequence included. The rest are -1."""

    tokens: Int[Array, "batch max_tokens"]
    lengths: Int[Array, " batch"]
    rounds: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    failed: Bool[Array, " batch"]  # rows that ended early, at logits that were NaN or infinite


def equal_shares(
    decoder: Decoder, params: Params, batch: int, context: int, widest: int
) -> tuple[Capacity, Placement]:
    """The least room in which every row can fill its context."""
    capacity = Capacity(batch, context, decoder.page_size, widest, drafts=decoder.max_drafts)
    pages, host_chunks, _ = decoder.store.claims(capacity, context)[0]
    capacity = replace(
        capacity,
        pages=batch * pages,
        drafter_pages=batch * capacity.pages_for(context),
        host_chunks=batch * host_chunks,
    )
    if decoder.drafter is not None:
        capacity = capacity.compressed(decoder.drafter.compression(params))
    allocator = Allocator(decoder.store, capacity)
    rows = (allocator.take(row, context) for row in range(batch))
    return capacity, jax.tree.map(lambda *each: np.concatenate(each), *rows)


def prefill(
    decoder: Decoder,
    params: Params,
    prompts: Int[ArrayLike, "batch width"],
    lengths: Int[ArrayLike, " batch"] | None = None,
    sampling: Sampling = Sampling(),
    *,
    max_tokens: int,
) -> State:
    """Runs the prompts and samples each row's first token. The arguments are those of `generate`."""
    if not (isinstance(decoder, Decoder) and isinstance(params, Params)):
        raise SpecjaxError("the first two arguments must be a Decoder and a Params, such as Params(model)")
    prompts = jnp.asarray(prompts, jnp.int32)
    backend, context_length = params.target.backend, params.target.config.context_length
    if prompts.ndim != 2 or prompts.size == 0:
        raise SpecjaxError(f"prompts must have shape [batch, width], neither 0, not {list(prompts.shape)}")
    batch, width = prompts.shape
    if width > context_length or (lengths is None and width == context_length):
        raise SpecjaxError(f"prompts of {width} tokens leave no room in a context of {context_length}")
    if isinstance(max_tokens, jax.core.Tracer) or max_tokens < 1:
        raise SpecjaxError('max_tokens must be a positive int; under jit, use static_argnames="max_tokens"')
    lengths = jnp.full(batch, width if lengths is None else lengths, jnp.int32).clip(0, width)

    context, chunk = min(width + max_tokens, context_length), min(width, backend.prefill_chunk)
    if reason := backend.unsupported(params.target.config.head_dim, decoder.page_size):
        raise SpecjaxError(f"the {backend.name} kernels cannot read this store: {reason}; use a larger chunk")
    capacity, placement = equal_shares(
        decoder, params, batch, context, widest=max(chunk, decoder.max_drafts + 1)
    )
    state = empty_state(decoder, params, capacity)
    rows = jnp.arange(batch)
    tokens = jnp.pad(prompts, ((0, 0), (0, context - width)))
    limits = jnp.minimum(lengths + max_tokens, context)
    state = admit(state, rows, tokens, lengths, limits, for_rows(sampling, batch), placement)
    return lax.while_loop(
        lambda state: (state.cached < state.prompt_lengths).any(),
        lambda state: prefill_chunk(decoder, params, state, rows, chunk)[0],
        state,
    )


def generate(
    decoder: Decoder,
    params: Params,
    prompts: Int[ArrayLike, "batch width"],
    lengths: Int[ArrayLike, " batch"] | None = None,
    sampling: Sampling = Sampling(),
    *,
    max_tokens: int,
) -> Generation:
    """Generates for a batch of token ids. Compile it with `jax.jit(generate, static_argnames="max_tokens")`.

    Args:
        decoder: The method.
        params: The weights.
        prompts: Token ids, padded on the right with anything.
        lengths: Each prompt's length, by default the full width. A row of length 0 generates nothing.
        sampling: Greedy by default.
        max_tokens: The most tokens that a row generates. The model's context may end it sooner.

    Raises:
        SpecjaxError: For a bad argument, or if a row failed. Under `jit`, read `Generation.failed`.
    """

    def one_round(carry: tuple[State, Array, Array, Array]) -> tuple[State, Array, Array, Array]:
        before, rounds, drafted, accepted = carry
        after, info = step(decoder, params, before)
        return after, rounds + info.emitted.clip(max=1), drafted + info.drafted, accepted + info.accepted

    state = prefill(decoder, params, prompts, lengths, sampling, max_tokens=max_tokens)
    zeros = jnp.zeros_like(state.lengths)
    state, rounds, drafted, accepted = lax.while_loop(
        lambda carry: carry[0].active.any(), one_round, (state, zeros, zeros, zeros)
    )
    if not isinstance(state.failed, jax.core.Tracer) and state.failed.any():
        raise SpecjaxError(f"in row {state.failed.argmax()}, {NOT_FINITE}")
    counts = state.lengths - state.prompt_lengths
    tokens = read_tokens(state.tokens, state.prompt_lengths, max_tokens)
    tokens = jnp.where(jnp.arange(max_tokens)[None] < counts[:, None], tokens, -1)
    return Generation(tokens, counts, rounds, drafted, accepted, state.failed)
