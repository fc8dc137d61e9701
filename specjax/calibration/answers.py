"""Generates the target's greedy answers to prompts, and records the queries of a model that reads them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from specjax.attention.queries import Queries
from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter
from specjax.core.generate import prefill
from specjax.core.schedule import FixedLength
from specjax.core.state import Params, State
from specjax.core.step import step
from specjax.kv.paged import PagedKV, Taps
from specjax.kv.tables import PageTable
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Hidden, Model
from specjax.sampling.settings import Sampling
from specjax.utils.progress import track
from specjax.utils.tokens import read_tokens

MOST_PROMPTS, LONGEST_PROMPT = 16, 8192  # Each head's attention to all of their tokens is held in memory.


class Seen(NamedTuple):
    kv: PagedKV
    table: PageTable
    hidden: Hidden
    queries: Queries


def answers(
    drafter: Drafter | None, params: Params, prompts: Sequence[Sequence[int]], tokens: int, doing: str
) -> Iterator[tuple[list[int], State, TokenBatch]]:
    """Yields each prompt as it was run, the state after it, and a batch of its last token and its answer.

    The drafter makes no drafts, but keeps its own state.
    """
    context = min(model.config.context_length for model in (params.target, params.drafter) if model)
    cut = [without_middle(prompt, min(LONGEST_PROMPT, context - tokens)) for prompt in prompts[:MOST_PROMPTS]]
    width = max(map(len, cut))
    for prompt in track(cut, doing):
        padded, length = np.pad([prompt], ((0, 0), (0, width - len(prompt)))), np.array([len(prompt)])
        state, inputs = answer(Decoder(drafter, FixedLength(0)), params, padded, length, tokens)
        yield prompt, state, inputs


def without_middle(prompt: Sequence[int], longest: int) -> list[int]:
    cut = max(0, len(prompt) - longest)
    return [*prompt[: longest // 2], *prompt[longest // 2 + cut :]]


@jax.jit(static_argnames="tokens")
def answer(
    decoder: Decoder, params: Params, prompt: Int[Array, "1 width"], length: Int[Array, " 1"], tokens: int
) -> tuple[State, TokenBatch]:
    state = prefill(decoder, params, prompt, length, Sampling(ignore_eos=True), max_tokens=tokens)
    state = lax.while_loop(
        lambda state: state.active.any(), lambda state: step(decoder, params, state)[0], state
    )
    text = read_tokens(state.tokens, length - 1, tokens + 1)
    return state, TokenBatch.of(text, length - 1, jnp.full(1, tokens + 1), length)


@jax.jit(donate_argnames="kv")
def read(model: Model, kv: PagedKV, table: PageTable, inputs: TokenBatch) -> Seen:
    kv, outputs = kv.extend(model, table, inputs, taps=Taps(queries=tuple(range(model.config.num_layers))))
    return Seen(kv, table, outputs.hidden, outputs.queries)
