"""Finds the layer whose attention picks the best pages to draft on."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.attention.queries import LayerQueries
from specjax.attention.views import SomePages
from specjax.calibration.answers import Seen, answers, read
from specjax.core.state import Params
from specjax.drafters.top_pages import TopPageDrafter, page_scores
from specjax.kv.paged import PagedKV
from specjax.kv.scores import Reach, layer_scores
from specjax.kv.tables import PageTable
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model, unembed

ANSWER = 48
DRAFTER = TopPageDrafter(tokens=4, share=0.1)


def find_refresh_layer(model: Model, prompts: Sequence[Sequence[int]]) -> int:
    """Returns the layer whose choice of pages gives the highest acceptance rate on these prompts.

    Each token of an answer is drafted on the pages that the layer's query for the token before would have
    chosen.
    """
    tokens, rates = min(ANSWER, model.config.context_length // 4), []
    for _, state, inputs in answers(DRAFTER, Params(model), prompts, tokens, "Finding the refresh layer"):
        seen = read(model, state.kv, state.page_tables.target, inputs)
        layers = sorted(seen.queries.items())
        choices = [
            scores_by_token(model, seen.kv.layers([at]), seen.table, queries, inputs) for at, queries in layers
        ]
        for scores in choices:
            seen, rate = acceptance(model, seen, inputs, scores)
            rates.append(float(rate))
    return int(np.reshape(rates, (-1, model.config.num_layers)).mean(0).argmax())


def one_row_a_token(table: PageTable, inputs: TokenBatch) -> tuple[PageTable, TokenBatch]:
    count = inputs.width - 1
    starts, ones = inputs.starts + 1 + jnp.arange(count), jnp.ones(count, jnp.int32)
    return table.at(jnp.zeros(count, jnp.int32)), TokenBatch.of(
        inputs.tokens[1:, None], starts, ones, inputs.prompt_lengths.repeat(count)
    )


@jax.jit
def scores_by_token(
    model: Model, kv: PagedKV, table: PageTable, queries: LayerQueries, inputs: TokenBatch
) -> Float[Array, "tokens pages"]:
    table, rows = one_row_a_token(table, inputs)
    before = LayerQueries(*(each[0, :-1, None] for each in queries))
    scores = layer_scores(model, kv.pools[0], before, Reach(table, rows.starts, rows.counts), jnp.max)
    return page_scores(model, scores, kv.page_size)


@jax.jit(donate_argnames="seen")
def acceptance(
    model: Model, seen: Seen, inputs: TokenBatch, scores: Float[Array, "tokens pages"]
) -> tuple[Seen, Float[Array, ""]]:
    """Measures the chance that a draft sampled on the best-scored pages is accepted.

    That chance is the mean overlap of the sparse and the dense distributions.
    """
    (table, rows), page_size = one_row_a_token(seen.table, inputs), seen.kv.page_size
    pages = DRAFTER.choose_pages(model.backend, scores, rows.starts + 1, page_size)
    kv, sparse = seen.kv.extend(
        model, table, rows, SomePages(pages, rows.counts > 0, page_size, dense_layer=None)
    )
    both = (jax.nn.softmax(unembed(model, each, rows.live)) for each in (sparse.hidden, seen.hidden[1:]))
    return seen._replace(kv=kv), jnp.minimum(*both).sum(-1).mean()
