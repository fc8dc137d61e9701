"""Memory slots, as in "Strong Drafts Need Compact Memories" (arXiv:2608.30252).

After the sinks, every `ratio` tokens are followed by a slot: an extra token that runs through the frozen model,
but whose keys and values come from the adaptor.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.models.rope import Angles, rotate
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import (
    Heads,
    Hidden,
    Layer,
    Live,
    Model,
    Pass,
    Projected,
    embed,
    run_layers,
)
from specjax.networks.configs import MemoryConfig
from specjax.networks.layers import Dense, zeros
from specjax.networks.places import Places
from specjax_kernels import RmsNorm

Cache = TypeVar("Cache")


class SlotProjections(nnx.Module):
    def __init__(self, config: MemoryConfig, rngs: nnx.Rngs) -> None:
        self.k_proj = Dense(config.hidden_size, config.kv_size, rngs, config.has_bias)
        self.v_proj = Dense(config.hidden_size, config.kv_size, rngs, config.has_bias)

    def __call__(self, model: Model, layer: Layer, x: Hidden, live: Live) -> tuple[Heads, Heads]:
        """Returns the slots' keys and values for this device's heads, before RoPE.

        The norms are the frozen model's.
        """
        config, on = model.config, Pass(model.backend, live)
        x = on.backend.rms_norm(x, RmsNorm(layer.attention_norm, config.norm_eps))
        k, v = (
            model.parallel.own_kv_heads(projection(on, x).reshape(*live.shape, -1, config.head_dim))
            for projection in (self.k_proj, self.v_proj)
        )
        return k if layer.k_norm is None else on.backend.rms_norm(k, RmsNorm(layer.k_norm, config.norm_eps)), v


class Adaptor(nnx.Module):
    def __init__(self, config: MemoryConfig, rngs: nnx.Rngs) -> None:
        self.config, self.slot_embedding = config, zeros(config.hidden_size)
        self.layers = nnx.List([SlotProjections(config, rngs) for _ in range(config.num_layers)])

    def __call__(
        self,
        model: Model,
        inputs: TokenBatch,
        attend: Callable[[Cache, Heads, Heads, Heads], tuple[Cache, Heads]],
        caches: tuple[Cache, ...],
        recompute: bool = False,
        skipped: Int[Array, "batch places"] | int = 0,
    ) -> tuple[tuple[Cache, ...], Float[Array, "batch width hidden"]]:
        """Runs the frozen model on `Places.of_batch`, and returns the hidden states of the tokens alone.

        Each layer has a cache of its own for `attend`. `skipped` moves the places' RoPE positions on.
        Call it inside `model.parallel.per_device`.
        """
        places, width = Places.of_batch(self.config, inputs), inputs.width
        live = places.positions >= 0
        # A slot takes the position of the token after it.
        positions = places.positions + places.is_slot.astype(jnp.int32) + skipped
        slots = jnp.broadcast_to(
            self.slot_embedding.get_value(), (*live[:, width:].shape, model.config.hidden_size)
        )
        x = jnp.concatenate([embed(model, inputs.unpack(inputs.tokens)), slots], axis=1)

        def with_slots(
            _: None, own: tuple[Layer, SlotProjections, Cache], new: Projected, angles: Angles
        ) -> tuple[None, Cache, Heads]:
            layer, adapted, cache = own
            slot_k, slot_v = adapted(model, layer, new.x[:, width:], live[:, width:])
            slot_k = rotate(slot_k, *(each[:, width:] for each in angles))
            k, v = (
                jnp.concatenate([old[:, :width], more], axis=1)
                for old, more in ((new.k, slot_k), (new.v, slot_v))
            )
            return None, *attend(cache, new.q, k, v)

        def traced_once(one_layer: Callable[..., Any]) -> Callable[..., Any]:
            return jax.jit(jax.checkpoint(one_layer) if recompute else one_layer)

        each = zip(model.layers, self.layers, caches, strict=True)
        _, updated, states = run_layers(
            model, x, positions, inputs.prompt_lengths[:, None], live, with_slots, None, each, traced_once
        )
        return tuple(updated), states[-1][:, :width]
