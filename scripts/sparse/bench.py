"""Models, prompts and states. A prompt is prefilled once, and every method starts from a copy of its KV."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

import specjax
from specjax import Decoder, Sampling, State
from specjax.calibration.results import Calibration
from specjax.core.generate import equal_shares
from specjax.core.prefill import admit, empty_state, prefill_chunk
from specjax.engine.presets import PRESETS
from specjax.engine.settings import Settings
from specjax.engine.source import Source, load_sources, make_calibrator
from specjax.kv.paged import Pools
from specjax.sampling.settings import for_rows

SHORTEST, LONGEST, CONTEXT = 3800, 7680, 7936
TAIL = 96  # tokens that each method prefills for itself: the question, and the queries that it keeps
SUMMARY = "Write a detailed summary of the passage above."

source = functools.cache(lambda size: Source(f"HuggingFaceTB/SmolLM2-{size}-Instruct"))


class Passage(NamedTuple):
    text: str
    prefilled: int
    kv: list[list[np.ndarray]]  # for each model and layer, [heads, CONTEXT, key and value]


class Bench:
    def __init__(self, *sizes: str, dtype: str = "bfloat16") -> None:
        sources = [source(size) for size in sizes]
        self.params, self.tokenizer = load_sources(sources, Settings(dtype=dtype)), sources[0].tokenizer
        self.calibrator = make_calibrator(sources, self.params)

    def decoder(self, method: str, **settings: Any) -> Decoder:
        preset = PRESETS[method]
        given = preset.settings(**settings)
        return preset.build(given, self.calibrator.complete(Calibration(), preset.to_calibrate(given)))

    def prompt(self, text: str, question: str) -> list[int]:
        return self.tokenizer.encode_chat([{"role": "user", "content": f"{text}\n\n{question}"}])

    def excerpts(self, books: Sequence[str], lengths: Sequence[int]) -> list[str]:
        """From each book in turn, and apart. Each makes a summary prompt of about its length."""
        texts = []
        for index, length in enumerate(lengths):
            text = books[index % len(books)][20_000 + 60_000 * (index // len(books)) :][:60_000]
            texts.append(
                self.tokenizer.decode(self.tokenizer.encode(text)[: length - len(self.prompt("", SUMMARY))])
            )
        return texts

    def prefill(self, text: str) -> Passage:
        ids = self.prompt(text, SUMMARY)
        ids, decoder = ids[: len(ids) - TAIL // 2], Decoder(self.params.drafter and specjax.ModelDrafter())
        prefill = jax.jit(specjax.prefill, static_argnames="max_tokens")
        state = prefill(decoder, self.params, padded([ids])[:, :-1], np.array([len(ids)]), max_tokens=1)
        tables = np.asarray(state.page_tables.table[0]), np.asarray(state.page_tables.drafter_table[0])
        models = zip([state.kv, *([state.drafter.kv] if state.drafter else [])], tables, strict=False)
        kv = [[np.concatenate(np.asarray(pool)[table], axis=1) for pool in pools] for pools, table in models]
        return Passage(text, len(ids), kv)

    def start(
        self,
        decoder: Decoder,
        passages: Sequence[Passage],
        questions: Sequence[str],
        max_tokens: int,
    ) -> State:
        """As `specjax.prefill` would leave it."""
        prompts = [self.prompt(each.text, question) for each, question in zip(passages, questions, strict=True)]
        lengths, rows = np.array([len(prompt) for prompt in prompts], np.int32), np.arange(len(prompts))
        capacity, page_tables = equal_shares(decoder, self.params, len(prompts), CONTEXT, TAIL)
        state = jax.jit(empty_state)(decoder, self.params, capacity)
        request: Any = padded(prompts), lengths, lengths + max_tokens, for_rows(Sampling(), len(rows))
        state = jax.jit(admit, donate_argnums=0)(state, rows, *request, page_tables)

        def filled(model: int, pools: Pools, table: Any) -> Pools:
            for passage, pages in zip(passages, table, strict=True):
                pools = tuple(put(pool, pages, kv) for pool, kv in zip(pools, passage.kv[model], strict=True))
            return pools

        cached = np.array([each.prefilled for each in passages], np.int32)
        state = replace(state, kv=filled(0, state.kv, page_tables.table), cached=jax.numpy.array(cached))
        if isinstance(decoder.drafter, specjax.ModelDrafter):
            state = replace(
                state, drafter=replace(state.drafter, kv=filled(1, state.drafter.kv, page_tables.drafter_table))
            )
        state, _ = jax.jit(prefill_chunk, static_argnums=4, donate_argnums=2)(
            decoder, self.params, state, rows, TAIL
        )
        assert (state.cached == lengths).all(), "a question is longer than TAIL allows"
        return state


@jax.jit(donate_argnames="pool")
def put(pool: jax.Array, pages: np.ndarray, kv: np.ndarray) -> jax.Array:
    """In place, so that the pool is still the memory that the backend chose."""
    return pool.at[pages].set(kv.reshape(len(kv), len(pages), -1, kv.shape[-1]).swapaxes(0, 1))


def padded(prompts: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array([[*prompt, *[0] * (CONTEXT - len(prompt))] for prompt in prompts], np.int32)


def spread(count: int) -> list[int]:
    return np.linspace(SHORTEST, LONGEST, count).astype(int).tolist()
