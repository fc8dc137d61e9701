"""Bounds the memory that an engine's programs need on an accelerator besides the weights and the state.

XLA knows the figure only once it has compiled for a pool of some size, and a deep model compiles slowly. So the
bound comes from shapes, and scripts/compile_check.py holds it against compiled programs.
"""

from collections.abc import Sequence
from typing import Any

import jax

from specjax.core.decoder import Decoder
from specjax.core.state import Params, networks_in
from specjax.kv.capacity import Capacity
from specjax.kv.readers import COHORT
from specjax.kv.sizes import bytes_per_token
from specjax.kv.streamed import StreamedKV
from specjax.models.parallel import TensorParallel
from specjax.models.transformer import Model
from specjax.utils.free_memory import free_bytes
from specjax_kernels import Backend

FLOAT = 4  # bytes; activations are float32
# How many arrays of each kind may be alive at once, with room to spare.
ACTIVATIONS, LOGITS, SCORES, BY_POSITION, BUFFERS = 2, 12, 4, 16, 6
SMALL_ARRAYS = 256 << 20  # and the kernels' partial results and workspaces, which do not grow with a pass
FRAGMENTS = 0.01  # of the free memory, for gaps between the pools
UNCHECKED = 0.1  # of the free memory, on a backend whose programs the bound is not held against


def temporary_bytes(decoder: Decoder, params: Params, capacity: Capacity, chunk: int) -> int:
    """Bounds the temporaries on one device of a round, and of a prefill pass of `chunk` tokens.

    The `params` may be mere shapes. Of the capacity, only the batch and the context count.
    """
    target, verified = params.target, capacity.batch * (decoder.max_drafts + 1)
    logits, positions = verified * target.config.vocab_size, capacity.batch * capacity.context
    values = LOGITS * logits + (BY_POSITION + score_values(decoder, target)) * positions
    activations = (chunk + verified) * activation_bytes(decoder, params)
    return SMALL_ARRAYS + activations + FLOAT * values + streaming_bytes(decoder, target, capacity)


def activation_bytes(decoder: Decoder, params: Params) -> int:
    """Bounds the temporaries for each token of a pass."""
    models = [params.target, *(each for each in networks_in(params.drafter) if isinstance(each, Model))]
    tapped = len(decoder.taps(params, with_scores=False).hidden_states) * params.target.config.hidden_size
    return FLOAT * ACTIVATIONS * (max(layer_values(each.parallel) for each in models) + tapped)


def layer_values(parallel: TensorParallel) -> int:
    """Returns the values that one layer makes for a token: residuals, heads and the MLP's two halves."""
    config, (queries, keys) = parallel.config, parallel.heads()
    mlp = parallel.mlp().size
    if config.experts:  # Each chosen expert has a copy of the token, in tiles that may be half empty.
        mlp = max(mlp, 2 * config.experts.chosen * (config.hidden_size + parallel.expert().size))
    return 2 * (config.hidden_size + (queries.size + keys.size) * config.head_dim + mlp)


def score_values(decoder: Decoder, target: Model) -> int:
    """Returns the values that scoring takes for each position of a row."""
    config, (queries, keys) = target.config, target.parallel.heads()
    # A kernel writes every query's weights, unless they would outgrow the layer's keys. XLA may put off
    # reducing them until the pass ends, so all the layers' count.
    most, by_query = (
        keys.size * config.head_dim * target.kv_dtype.itemsize / FLOAT,
        queries.size * (decoder.max_drafts + 1),
    )
    values = sum(
        SCORES * keys.size / scoring.block + min(by_query / scoring.block, most)
        for _, scoring in decoder.scoring(config)
    )
    if decoder.query_layers(config):
        values += SCORES * queries.size
    return int(values)


def streaming_bytes(decoder: Decoder, target: Model, capacity: Capacity) -> int:
    """Returns the buffers into which one layer's history is fetched."""
    if not isinstance(store := decoder.store, StreamedKV):
        return 0
    restored = 2 * capacity.batch * capacity.context if store.restore else 0
    tokens = BUFFERS * COHORT * store.chunk // 2 + restored
    return tokens * bytes_per_token(target.parallel, target.kv_dtype) // target.config.num_layers


def reserved_bytes(temporaries: int, target: Model, backend: Backend, free: int) -> int:
    """Returns how many of the `free` bytes that the weights and the parts' state leave the KV may not have."""
    # While it compiles, XLA times each matmul on operands of its own, and the largest is the output head.
    head = target.parallel.vocabulary().size * target.config.hidden_size * target.dtype.itemsize
    share = FRAGMENTS if backend.name.startswith("gpu") else UNCHECKED
    return max(temporaries, head + SMALL_ARRAYS) + int(share * max(0, free))


def shortfall(programs: Sequence[jax.stages.Compiled], devices: int) -> tuple[int, int] | None:
    """Returns the bytes that XLA says the largest program needs and those that are free, if they are too few.

    The programs' arguments must be on the devices already.
    """
    if jax.default_backend() == "cpu":
        return None
    sizes: list[Any] = [size for each in programs if (size := each.memory_analysis())]
    needs = [each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes for each in sizes]
    needed, free = max(needs, default=0), free_bytes(devices)
    return (needed, free) if needed > free else None
