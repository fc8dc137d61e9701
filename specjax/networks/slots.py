"""Memory slots, as in "Strong Drafts Need Compact Memories" (arXiv:2608.30252).

After the sinks, every `ratio` tokens are followed by a slot: an extra token that runs through the frozen model,
but whose keys and values come from the adaptor.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from specjax.models.rope import rotate, rotation
from specjax.models.transformer import (
    Heads,
    Hidden,
    Layer,
    Live,
    Model,
    Pass,
    TokenBatch,
    after_attention,
    before_attention,
    computed_once,
    embed,
    rms_norm,
)
from specjax.networks.configs import MemoryConfig
from specjax.networks.layers import Dense, zeros
from specjax.networks.places import Places

Carry = TypeVar("Carry")


class SlotProjections(nnx.Module):
    def __init__(self, config: MemoryConfig, rngs: nnx.Rngs) -> None:
        self.k_proj = Dense(config.hidden_size, config.kv_size, rngs, config.has_bias)
        self.v_proj = Dense(config.hidden_size, config.kv_size, rngs, config.has_bias)

    def __call__(self, model: Model, layer: Layer, x: Hidden, live: Live) -> tuple[Heads, Heads]:
        """This device's heads, before RoPE. The norms are the frozen model's."""
        config, on = model.config, Pass(model.backend, live)
        x = rms_norm(on.backend, x, layer.attention_norm, config.norm_eps)
        k, v = (
            model.parallel.own_kv_heads(projection(on, x).reshape(*live.shape, -1, config.head_dim))
            for projection in (self.k_proj, self.v_proj)
        )
        return k if layer.k_norm is None else rms_norm(on.backend, k, layer.k_norm, config.norm_eps), v


class Adaptor(nnx.Module):
    def __init__(self, config: MemoryConfig, rngs: nnx.Rngs) -> None:
        self.config, self.slot_embedding = config, zeros(config.hidden_size)
        self.layers = nnx.List([SlotProjections(config, rngs) for _ in range(config.num_layers)])

    def __call__(
        self,
        model: Model,
        block: TokenBatch,
        attend: Callable[[Carry, Heads, Heads, Heads], tuple[Carry, Heads]],
        caches: tuple[Carry, ...],
        recompute: bool = False,
        skipped: Int[Array, "batch places"] | int = 0,
    ) -> tuple[tuple[Carry, ...], Hidden]:
        """Runs the frozen model on `Places.of_block`, and returns the hidden states of the tokens alone.

        Each layer has a cache of its own for `attend`. `skipped` moves the places' RoPE positions on.
        Call it inside `model.parallel.per_device`.
        """
        config, places, width = model.config, Places.of_block(self.config, block), block.tokens.shape[1]
        live = places.positions >= 0
        # A slot takes the position of the token after it.
        positions = places.positions + places.is_slot.astype(jnp.int32) + skipped
        angles = computed_once(
            lambda: rotation(config.rope, config.head_dim, positions, block.prompt_lengths), live.any()
        )
        slots = jnp.broadcast_to(self.slot_embedding.get_value(), (*live[:, width:].shape, config.hidden_size))
        x = jnp.concatenate([embed(model, block.tokens), slots], axis=1)

        def one_layer(layer: Layer, adapted: SlotProjections, cache: Carry, x: Hidden) -> tuple[Carry, Hidden]:
            q, k, v = before_attention(model.parallel, model.backend, layer, x, angles, live)
            slot_k, slot_v = adapted(model, layer, x[:, width:], live[:, width:])
            slot_k = rotate(slot_k, *(each[:, width:] for each in angles))
            k, v = (jnp.concatenate([own[:, :width], new], axis=1) for own, new in ((k, slot_k), (v, slot_v)))
            cache, attended = attend(cache, q, k, v)
            return cache, after_attention(model.parallel, model.backend, layer, x, attended, live)

        run, updated = jax.jit(jax.checkpoint(one_layer) if recompute else one_layer), []  # One trace for all.
        for layer, adapted, cache in zip(model.layers, self.layers, caches, strict=True):
            cache, x = run(layer, adapted, cache, x)
            updated.append(cache)
        return tuple(updated), x[:, :width]
