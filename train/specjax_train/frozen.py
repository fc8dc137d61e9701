"""Runs the frozen model on a packed batch. It writes its KV to pages, as it does when it decodes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kv.paged import PagedKV, Taps
from specjax.kv.tables import PageTable
from specjax.models.parallel import AXIS
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Hidden, Model
from specjax_kernels import PAGE_SIZE, from_stored
from specjax_train.batches import Batch

KV = Float[Array, "tokens kv_heads key_and_value"]


def packed(batch: Batch, length: int) -> TokenBatch:
    lengths = batch.lengths
    return TokenBatch(batch.tokens, jnp.zeros_like(lengths), lengths, lengths, length, batch.offsets)


def full_pass(
    model: Model, batch: Batch, length: int, layers: Sequence[int] = (), kv_layers: Sequence[int] = ()
) -> tuple[Hidden, list[Hidden], list[KV]]:
    """Returns the last layer's output, the inputs of some `layers` and the KV of others. Padding gets zeros."""
    inputs, pages = packed(batch, length), -(-batch.lengths // PAGE_SIZE)
    firsts, size = jnp.cumsum(pages, dtype=jnp.int32) - pages, len(batch.tokens) // PAGE_SIZE + len(pages)
    table = (firsts[:, None] + jnp.arange(-(-length // PAGE_SIZE))[None]).clip(max=size - 1)
    taps = Taps(hidden_states=tuple(layers), packed=True)
    kv, outputs = PagedKV.allocate(model, size, PAGE_SIZE).extend(model, PageTable.of(table), inputs, taps=taps)
    page, within = inputs.pack(firsts[:, None]) + inputs.positions // PAGE_SIZE, inputs.positions % PAGE_SIZE
    keys = [all_kv_heads(model, from_stored(kv.pools[layer].pages[page, :, within])) for layer in kv_layers]
    results = outputs.hidden, [outputs.hidden_states[layer][0] for layer in layers], keys
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(inputs.live, range(1, x.ndim)), x, 0), results)


def all_kv_heads(model: Model, own: Float[Array, "tokens own key_and_value"]) -> KV:
    """Gathers each KV head from a device that holds it."""
    if (parallel := model.parallel).devices == 1:
        return own
    shares, gathered = [parallel.heads(at)[1] for at in range(parallel.devices)], lax.all_gather(own, AXIS)
    holders = {head: (at, head - each.start) for at, each in enumerate(shares) for head in range(*each[:2])}
    return jnp.stack([gathered[at, :, place] for _, (at, place) in sorted(holders.items())], axis=1)
