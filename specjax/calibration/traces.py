"""Records the attention of every head of the target, and of any draft model, while it answers a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.budget import SINKS
from specjax.attention.queries import LayerQueries
from specjax.calibration.answers import Seen, answers, read
from specjax.core.state import Params, State
from specjax.drafters import ModelDrafter
from specjax.kv.scores import Reach, each_heads_scores
from specjax.kv.tables import PageTable
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model
from specjax_kernels import Pool

ROUNDS, DRAFTS = 4, 4  # The answer is read as so many rounds, in which every draft is accepted.
ANSWER = ROUNDS * (DRAFTS + 1)
QUESTION = 48  # tokens at a prompt's end, which an answer may echo without retrieving anything
COPIED = 3  # tokens in a row that count as a copy


class Trace(NamedTuple):
    """Each round's attention to the tokens that were cached before it."""

    cached: Int[np.ndarray, " rounds"]
    history: Float[np.ndarray, "layers rounds heads context"]  # of the target's last kept token
    lookahead: Float[np.ndarray, "draft_layers rounds draft_heads context"] | None  # of a draft model
    needed: Float[np.ndarray, "rounds context"]  # of the verification, on average over layers and heads
    worth: Float[np.ndarray, " context"]  # 1 where the answer was copied from


@jax.jit(static_argnames="offsets")
def by_round(
    model: Model, pool: Pool, table: PageTable, queries: LayerQueries, cached: Array, offsets: range
) -> Float[Array, "rounds heads context"]:
    """Returns the attention of each round's queries at these offsets. Offset 0 is the last kept token."""
    places = (DRAFTS + 1) * np.arange(ROUNDS)[:, None] + np.array(offsets)
    reach = Reach(table.at(jnp.zeros(ROUNDS, jnp.int32)), cached, jnp.full(ROUNDS, len(offsets)))
    queries = LayerQueries(*(each[0, places] for each in queries))
    return each_heads_scores(model, pool, queries, reach, range(model.config.num_heads)).astype(jnp.bfloat16)


def traces(params: Params, prompts: Sequence[Sequence[int]]) -> list[Trace]:
    answered = answers(
        None if params.drafter is None else ModelDrafter(),
        params,
        prompts,
        ANSWER,
        "Finding the retrieval heads",
    )
    return [trace(params, *each) for each in answered]


def trace(params: Params, prompt: Sequence[int], state: State, inputs: TokenBatch) -> Trace:
    target = read(params.target, state.kv, state.page_tables.target, inputs)
    cached = len(prompt) + (DRAFTS + 1) * np.arange(ROUNDS, dtype=np.int32)

    def attention(model: Model, seen: Seen, offsets: range) -> np.ndarray:
        layers = sorted(seen.queries.items())
        return np.stack(
            [by_round(model, seen.kv.pools[at], seen.table, q, cached, offsets) for at, q in layers]
        )

    history = attention(params.target, target, range(1))
    needed = attention(params.target, target, range(1, DRAFTS + 2)).mean((0, 2), dtype=np.float32)
    # Any attention to distant tokens breaks ties, and decides alone if nothing was copied.
    worth = np.zeros(needed.shape[-1], np.float32)
    distant = slice(SINKS, len(prompt) - min(QUESTION, len(prompt) // 4))
    worth[distant] = np.where(copied(prompt, np.asarray(inputs.tokens)[1:].tolist()), 1.0, 1e-3)[distant]
    if params.drafter is None:
        return Trace(cached, history, None, needed, worth)
    draft = read(params.drafter, state.drafter.kv, state.page_tables.drafter, inputs)
    return Trace(cached, history, attention(params.drafter, draft, range(1, DRAFTS + 1)), needed, worth)


def copied(prompt: Sequence[int], output: Sequence[int]) -> Bool[np.ndarray, " prompt"]:
    """Marks the prompt's tokens that lie in a run which the output repeats."""
    runs = {tuple(output[at : at + COPIED]) for at in range(len(output) - COPIED + 1)}
    found = np.zeros(len(prompt), np.bool_)
    for at in range(len(prompt)):
        found[at : at + COPIED] |= tuple(prompt[at : at + COPIED]) in runs
    return found
