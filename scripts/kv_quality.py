"""Measures what int8 KV does to a real model's perplexity on books, and to its recall of needles in them."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from scripts.common.documents import LONGEST, Document, chat, document
from scripts.common.smollm2 import MEDIUM
from scripts.common.tables import print_header, print_row
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTable
from specjax.models.load import KV_DTYPES, load_model, with_kv_dtype
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model, unembed
from specjax.text.tokenizer import Tokenizer, load_tokenizer
from specjax.utils.files import read_text
from specjax_kernels import PAGE_SIZE

FRONT_MATTER = 20_000  # characters
QUESTION_ROOM = 2 * PAGE_SIZE  # tokens


class Scores(NamedTuple):
    """How each of `KV_DTYPES` predicts some tokens. The first is exact, and the others are compared with it."""

    losses: Float[np.ndarray, "kv_dtypes tokens"]
    divergences: Float[np.ndarray, "kv_dtypes tokens"]
    agrees: Bool[np.ndarray, "kv_dtypes tokens"]  # on the likeliest token
    is_right: Bool[np.ndarray, "kv_dtypes tokens"]

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(*(np.concatenate(field, axis=1) for field in zip(*parts, strict=True)))


@jax.jit(donate_argnames="caches")
def score_chunk(
    models: list[Model], caches: list[PagedKV], inputs: TokenBatch, following: Int[Array, " width"]
) -> tuple[list[PagedKV], tuple[Array, ...]]:
    table = PageTable.of(jnp.arange(caches[0].pools[0].num_pages)[None])
    passes = [kv.extend(model, table, inputs) for model, kv in zip(models, caches, strict=True)]
    logits = jnp.stack([unembed(models[0], outputs.hidden, inputs.live) for _, outputs in passes])
    log_p, likeliest = jax.nn.log_softmax(logits), logits.argmax(-1).astype(jnp.int32)
    losses = -log_p[:, jnp.arange(len(following)), following]
    divergences = (jnp.exp(log_p[:1]) * (log_p[:1] - log_p)).sum(-1)
    return [kv for kv, _ in passes], (
        losses,
        divergences,
        likeliest == likeliest[:1],
        likeliest == following[None],
    )


class Reader:
    """One model with a cache in each of `KV_DTYPES`. It reads a text only from where it leaves the last one."""

    def __init__(self, model: Model, context: int) -> None:
        self.models, self.cached = [with_kv_dtype(model, each) for each in KV_DTYPES], list[int]()
        self.caches = [PagedKV.allocate(each, -(-context // PAGE_SIZE), PAGE_SIZE) for each in self.models]

    def score(self, ids: list[int], first: int) -> Scores:
        """Scores `ids[first:]`, each token given all those before it."""
        shared, width, parts = (
            shared_length(self.cached, ids[: first - 1]),
            self.models[0].backend.prefill_chunk,
            [],
        )
        padded = np.pad(np.array(ids, np.int32), (0, width))
        for start in range(shared, len(ids) - 1, width):
            count, tokens = min(width, len(ids) - 1 - start), padded[start : start + width + 1]
            starts, counts, lengths = jnp.array([[start], [count], [len(ids)]], jnp.int32)
            inputs = TokenBatch.of(jnp.asarray(tokens[None, :-1]), starts, counts, lengths)
            self.caches, scores = score_chunk(self.models, self.caches, inputs, tokens[1:])
            parts.append(Scores(*(np.asarray(each)[:, max(0, first - 1 - start) : count] for each in scores)))
        self.cached = ids[:-1]
        return Scores.joined(parts)


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def measure(reader: Reader, tokenizer: Tokenizer, text: Document) -> tuple[Scores, list[Scores]]:
    """Scores a document, and each needle's number after the start of an answer that asks for it.

    Greedy decoding would write that number exactly if every one of its tokens is the likeliest.
    """
    ids = chat(tokenizer, text.text, "")
    first, end = (shared_length(ids, chat(tokenizer, other, "?")) for other in ("", text.text))
    prose, needles = reader.score(ids[:end], first), []
    for city, number in text.needles.items():
        prompt = chat(tokenizer, text.text, f"What is the special magic number for {city}?")
        opening = f"The special magic number for {city} is"
        begun, answer = (
            tokenizer.encode(each, special_tokens=False) for each in (opening, f"{opening} {number}")
        )
        needles.append(reader.score(prompt + answer, len(prompt) + len(begun)))
    return prose, needles


def report(prose: Scores, needles: Sequence[Scores]) -> None:
    print(f"{prose.losses.shape[1]:,} tokens of text and {len(needles)} needles. Losses and KL are in nats.\n")
    print_header(
        "`kv_dtype`", "Perplexity", "KL from exact", "Same top token", "Needles recalled", "Loss a needle"
    )
    for at, name in enumerate(KV_DTYPES):
        print_row(
            f"`{name}`",
            f"{math.exp(prose.losses[at].mean()):.3f}",
            f"{prose.divergences[at].mean():.5f}",
            f"{prose.agrees[at].mean():.1%}",
            f"{sum(each.is_right[at].all() for each in needles)} of {len(needles)}",
            f"{np.mean([each.losses[at].sum() for each in needles]):.3f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.kv_quality", description=__doc__)
    parser.add_argument("books", type=Path, nargs="+", help="text files")
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--tokens", type=int, default=7680, help="in each document, from 1,024 to about 20,000")
    parser.add_argument("--documents", type=int, default=1, help="from each book")
    arguments = parser.parse_args()
    books, end = [read_text(path) for path in arguments.books], FRONT_MATTER + arguments.documents * LONGEST
    if arguments.documents < 1 or min(map(len, books)) < end:
        parser.error(f"--documents must be 1 or more, and each book must have {end:,} characters")
    model, tokenizer = load_model(arguments.model), load_tokenizer(arguments.model)
    if not 1024 <= arguments.tokens <= (most := model.config.context_length - QUESTION_ROOM):
        parser.error(f"--tokens must be from 1024 to {most} for this model")

    reader, starts = Reader(model, arguments.tokens + QUESTION_ROOM), range(FRONT_MATTER, end, LONGEST)
    texts = (document(tokenizer, book, start, arguments.tokens) for book in books for start in starts)
    prose, needles = zip(*(measure(reader, tokenizer, text) for text in texts), strict=True)
    report(Scores.joined(prose), [needle for some in needles for needle in some])


if __name__ == "__main__":
    main()
