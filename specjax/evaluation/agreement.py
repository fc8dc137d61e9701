"""Finds where an output first differs from `plain`'s, and how far from a tie the target was there."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTable
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model, unembed
from specjax.utils.tokens import read_tokens
from specjax_kernels import PAGE_SIZE


def first_difference(plain: Sequence[int], other: Sequence[int]) -> int | None:
    """Returns the index of the first token that differs, or None.

    An output that was cut differs where it ends.
    """
    return next((at for at, pair in enumerate(itertools.zip_longest(plain, other)) if pair[0] != pair[1]), None)


def cut_at(position: int) -> dict[str, Any]:
    """Describes the difference between two outputs that are the same until one of them ends."""
    return {"position": position, "plain": "", "token": "", "logit_gap": None, "cut": True}


def logit_gap(target: Model, before: Sequence[int], prompt_length: int, plain: int, other: int) -> float:
    """Returns how far the logit of `plain`'s token exceeds the other's, in a dense pass over `before`."""
    tokens = np.zeros((1, 1 << len(before).bit_length()), np.int32)  # Few sizes, so few programs.
    tokens[0, : len(before)] = before
    logits = np.asarray(
        next_logits(target, tokens, np.array([len(before)], np.int32), np.array([prompt_length], np.int32))
    )
    return float(logits[plain] - logits[other])


@jax.jit
def next_logits(
    model: Model, tokens: Int[Array, "1 context"], length: Int[Array, "1"], prompt_length: Int[Array, "1"]
) -> Float[Array, " vocabulary"]:
    width, pages = min(model.backend.prefill_chunk, tokens.size), -(-tokens.size // PAGE_SIZE)
    table = PageTable.of(jnp.arange(pages)[None])

    def read(index: Array, carry: tuple[PagedKV, Array]) -> tuple[PagedKV, Array]:
        starts = index[None] * width
        inputs = TokenBatch.of(
            read_tokens(tokens, starts, width), starts, (length - starts).clip(max=width), prompt_length
        )
        kv, outputs = carry[0].extend(model, table, replace(inputs, final_lengths=length))
        return kv, inputs.last(outputs.hidden)

    start = PagedKV.allocate(model, pages, PAGE_SIZE), jnp.zeros((1, model.config.hidden_size), jnp.float32)
    _, last = lax.fori_loop(0, -(-length[0] // width), read, start)
    return unembed(model, last, jnp.ones(1, jnp.bool_))[0]
