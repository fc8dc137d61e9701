"""Finds the layer whose attention picks the best pages to draft on."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.attention.queries import LayerQueries
from specjax.attention.views import SomePages
from specjax.calibration.answers import Seen, answers, read
from specjax.core.state import Params
from specjax.drafters.top_pages import TopPageDrafter, page_scores
from specjax.kv import paged
from specjax.kv.scores import Reach
from specjax.models.transformer import Model, TokenBatch, unembed
from specjax_kernels import Pool

ANSWER = 48
DRAFTER = TopPageDrafter(tokens=4, share=0.1)


def find_refresh_layer(model: Model, prompts: Sequence[Sequence[int]]) -> int:
    """Each token of an answer is drafted on the pages that a layer's query before it would have chosen."""
    tokens, rates = min(ANSWER, model.config.context_length // 4), []
    for _, state, block in answers(DRAFTER, Params(model), prompts, tokens, "Finding the refresh layer"):
        seen = read(model, state.kv, state.page_tables.table, block)
        layers = sorted(seen.queries.items())
        choices = [scores_by_token(model, seen.pools[at], seen.table, queries, block) for at, queries in layers]
        for scores in choices:
            seen, rate = acceptance(model, seen, block, scores)
            rates.append(float(rate))
    return int(np.reshape(rates, (-1, model.config.num_layers)).mean(0).argmax())


def one_row_a_token(table: Int[Array, "1 table_width"], block: TokenBatch) -> tuple[Array, TokenBatch]:
    count = block.tokens.shape[1] - 1
    starts, ones = block.starts + 1 + jnp.arange(count), jnp.ones(count, jnp.int32)
    return table.repeat(count, axis=0), TokenBatch(
        block.tokens[0, 1:, None], starts, ones, block.prompt_lengths.repeat(count)
    )


@jax.jit
def scores_by_token(
    model: Model, pool: Pool, table: Int[Array, "1 table_width"], queries: LayerQueries, block: TokenBatch
) -> Float[Array, "tokens pages"]:
    table, rows = one_row_a_token(table, block)
    before = LayerQueries(*(each[0, :-1, None] for each in queries))
    return page_scores(model, (pool,), {0: before}, Reach(table, rows.starts, rows.counts))[0]


@jax.jit(donate_argnames="seen")
def acceptance(
    model: Model, seen: Seen, block: TokenBatch, scores: Float[Array, "tokens pages"]
) -> tuple[Seen, Float[Array, ""]]:
    """The mean overlap of the sparse and the dense distribution, which is a sampled draft's chance."""
    (table, rows), page_size = one_row_a_token(seen.table, block), seen.pools[0].shape[2]
    pages = DRAFTER.choose_pages(model.backend, scores, rows.starts + 1, page_size)
    reading = paged.Reading(SomePages(pages, rows.counts > 0, page_size, dense_layer=None))
    pools, sparse, *_ = paged.extend(model, seen.pools, table, rows, reading)
    both = (jax.nn.softmax(unembed(model, each, rows.live)) for each in (sparse, seen.hidden[0, 1:, None]))
    return seen._replace(pools=pools), jnp.minimum(*both).sum(-1).mean()
