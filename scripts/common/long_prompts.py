"""Long prompts from books. Each is prefilled once, and every method then starts from a copy of its KV."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.common.states import cached_state, draft_cache, padded, with_draft_cache
from specjax import Decoder, MemoryDrafter, ModelDrafter, Params, Sampling, Span, State
from specjax.calibration.results import Calibration
from specjax.core.commit import observe
from specjax.core.generate import equal_shares
from specjax.core.prefill import prefill_chunk
from specjax.engine.presets import PRESETS
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.source import Source, load_sources, make_calibrator
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTable
from specjax.utils.tokens import read_tokens

SHORTEST, LONGEST, CONTEXT = 3800, 7680, 7936  # tokens
TAIL = 96  # Each method prefills up to so many tokens itself: the question, and the queries that it keeps.
SUMMARY = "Write a detailed summary of the passage above."

source = functools.cache(Source)


class Passage(NamedTuple):
    """A text, with the KV of a prompt that begins with it. Each array is one layer's pages, in order."""

    text: str
    ids: list[int]  # the tokens whose KV it has
    target_kv: PagedKV
    draft_kv: PagedKV | None


class Models:
    """A target and perhaps a draft model, and the means to start any method on them."""

    def __init__(self, *names: str, dtype: str = "bfloat16", rounding: Rounding = Rounding()) -> None:
        sources = [source(name) for name in names]
        self.params, self.tokenizer = (
            load_sources(sources, Settings(dtype=dtype), rounding),
            sources[0].tokenizer,
        )
        self.calibrator = make_calibrator(sources, self.params)

    def decoder(self, method: str, **settings: Any) -> Decoder:
        preset = PRESETS[method]
        given = preset.settings(**settings)
        return preset.build(given, self.calibrator.complete(Calibration(), preset.to_calibrate(given)))

    def prompt(self, text: str, question: str = SUMMARY) -> list[int]:
        return self.tokenizer.encode_chat([{"role": "user", "content": f"{text}\n\n{question}"}])

    def excerpts(self, books: Sequence[str], lengths: Sequence[int]) -> list[str]:
        """Takes separate passages from the books in turn. Each makes a prompt of about the given length."""
        texts = []
        for index, length in enumerate(lengths):
            text = books[index % len(books)][20_000 + 60_000 * (index // len(books)) :][:60_000]
            texts.append(self.tokenizer.decode(self.tokenizer.encode(text)[: length - len(self.prompt(""))]))
        return texts

    def prefill(self, text: str, left_out: int = TAIL // 2) -> Passage:
        """Runs all but the last tokens of a prompt that asks for a summary, so other questions can follow."""
        ids = self.prompt(text)
        ids, decoder = ids[: len(ids) - left_out], Decoder(ModelDrafter() if self.params.drafter else None)
        prefill = jax.jit(specjax.prefill, static_argnames="max_tokens")
        state = prefill(decoder, self.params, padded([ids], CONTEXT - 1), np.array([len(ids)]), max_tokens=1)
        tables, cache = state.page_tables, draft_cache(state)
        draft_kv = pages_of(cache.kv, tables.drafter) if cache else None
        return Passage(text, ids, pages_of(state.kv, tables.target), draft_kv)

    def start(
        self,
        decoder: Decoder,
        passages: Sequence[Passage],
        questions: Sequence[str],
        max_tokens: int,
        sampling: Sampling = Sampling(),
        params: Params | None = None,
    ) -> State:
        """Returns the state that `specjax.prefill` would. `params` may add a memory adaptor to the models."""
        params, cached = params or self.params, [len(each.ids) for each in passages]
        prompts = [self.prompt(each.text, question) for each, question in zip(passages, questions, strict=True)]
        assert all(ids[: len(each.ids)] == each.ids for ids, each in zip(prompts, passages, strict=True))
        capacity, tables = equal_shares(decoder, params, len(prompts), CONTEXT, TAIL)
        state = cached_state(decoder, params, capacity, tables, prompts, cached, max_tokens, sampling)
        state = replace(state, kv=filled(state.kv, tables.target, [each.target_kv for each in passages]))
        if isinstance(decoder.drafter, MemoryDrafter):  # Its cache is not the draft model's KV.
            state = observe_cached(decoder, params, state)
        elif decoder.paged_cache(params):  # A draft model with a window reads the prompt's two ends itself.
            drafts: Any = [each.draft_kv for each in passages]
            state = with_draft_cache(state, lambda own: replace(own, kv=filled(own.kv, tables.drafter, drafts)))
        finish = jax.jit(prefill_chunk, static_argnames="width", donate_argnames="state")
        state, _ = finish(decoder, params, state, np.arange(len(prompts)), TAIL)
        assert not state.unread.any(), "a question is longer than TAIL allows"
        return state


def pages_of(kv: PagedKV, table: PageTable) -> PagedKV:
    """Copies the first row's pages to the host, in order."""
    return jax.tree.map(lambda pool: np.asarray(pool)[np.asarray(table.pages[0])], kv)


def filled(kv: PagedKV, table: PageTable, rows: Sequence[PagedKV]) -> PagedKV:
    """Writes what `pages_of` returned into each row's pages, whose size may be another."""
    for pages, row in zip(table.pages, rows, strict=True):
        kv = jax.tree.map(functools.partial(put, pages), kv, row)
    return kv


@jax.jit(donate_argnames="pool")
def put(pages: jax.Array, pool: jax.Array, given: jax.Array) -> jax.Array:
    """It writes in place, so that the pool stays in the memory that the backend chose."""
    _, heads, *page = pool.shape
    return pool.at[pages].set(given.swapaxes(0, 1).reshape(heads, len(pages), *page).swapaxes(0, 1))


@jax.jit(donate_argnames="state")
def observe_cached(decoder: Decoder, params: Params, state: State) -> State:
    """Shows the drafter the tokens that are already in the target's cache, as prefill would have."""
    rows, chunk = jnp.arange(len(state.tokens)), params.target.backend.prefill_chunk

    def read(index: jax.Array, state: State) -> State:
        starts = jnp.minimum(index * chunk, state.cached)
        tokens, counts = read_tokens(state.tokens, starts, chunk), (state.cached - starts).clip(max=chunk)
        return observe(decoder, params, state, Span(rows, tokens, starts, counts, is_prompt=True))

    return jax.lax.fori_loop(0, -(-state.cached.max() // chunk), read, state)


def spread_lengths(count: int) -> list[int]:
    return np.linspace(SHORTEST, LONGEST, count).astype(int).tolist()
