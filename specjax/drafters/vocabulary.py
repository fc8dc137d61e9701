"""Gives a drafting model a second, smaller head over its likely tokens, after FR-Spec (arXiv:2502.14856)."""

import numbers
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel, even_share
from specjax.models.quantize import quantize_piece
from specjax.models.shards import place
from specjax.models.transformer import LikelyHead, Linear, Model, embed
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError, quoted
from specjax_kernels import Quantization

LEAST_DRAFT_VOCABULARY = 16
LAST_TOKENS = 512  # Special tokens lie at either end of a vocabulary, and up to 420 ids of padding follow them.


def with_draft_vocabulary(model: Model, tokens: int) -> Model:
    """Adds a head over `tokens` likely tokens, which is all that most of the model's drafts then read.

    They are the lowest ids, since BPE numbers its tokens roughly by frequency, and the highest few. The head is
    rounded as the model's drafts are, so call this after `with_draft_weights`, and outside `jit`.
    """
    if not isinstance(model, Model) or isinstance(model.norm, jax.core.Tracer):
        raise SpecjaxError(
            f"with_draft_vocabulary takes a model from load_model, outside jit, not {describe(model)}"
        )
    if not isinstance(tokens, numbers.Integral) or tokens < LEAST_DRAFT_VOCABULARY:
        raise SpecjaxError(
            f"a draft vocabulary needs {LEAST_DRAFT_VOCABULARY} tokens or more, not {quoted(tokens)}"
        )
    parallel, whole, last = model.parallel, model.config.vocab_size, min(LAST_TOKENS, tokens // 8)
    if tokens >= whole:
        return replace(model, likely_head=None)
    rows = np.asarray(head_rows(model, np.r_[: tokens - last, whole - last : whole].astype(np.int32)))

    def own(device: int) -> Linear:
        """The likely tokens are shared out anew, or the first device would hold them all."""
        start, stop, size = even_share(tokens, parallel.devices, device)
        block = np.pad(rows[start:stop], ((0, size - (stop - start)), (0, 0)))
        return Linear(model.backend.pack(block.astype(model.dtype)))

    linear = place(parallel, own)
    if isinstance(rounding := model.for_drafts().weight_dtype, Quantization):
        linear = quantize_piece(parallel, model.backend, rounding, linear)
    return replace(model, likely_head=LikelyHead(linear, tokens - last, last))


@jax.jit
def head_rows(model: Model, ids: Int[Array, " ids"]) -> Float[Array, "ids hidden"]:
    table = replace(model, embedding=model.output_head)
    return model.parallel.per_device(embed, (SHARDED, REPLICATED), REPLICATED)(table, ids)


def likely_head_bytes(parallel: TensorParallel, tokens: int | None, dtype: jnp.dtype | Quantization) -> int:
    """Returns the memory that `with_draft_vocabulary` takes on each device."""
    if tokens is None or tokens >= parallel.config.vocab_size:
        return 0
    return int(even_share(tokens, parallel.devices, 0).size * parallel.config.hidden_size * dtype.itemsize)
