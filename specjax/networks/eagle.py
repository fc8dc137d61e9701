"""The network of EAGLE-3 (arXiv:2503.01840): one decoder layer, which runs once for each draft.

Its input at position `t` pairs a hidden state at `t` with the embedding of token `t + 1`, and its output
predicts token `t + 2`. That hidden state is the target's where there is one, and else its own last output.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.models.rope import Angles
from specjax.models.transformer import Heads, Hidden, Pass
from specjax.networks.block import Attention, GatedMLP
from specjax.networks.configs import EagleConfig
from specjax.networks.layers import Dense, Norm, norm_each
from specjax_kernels import Partial, attend_block, merge


class Chain(NamedTuple):
    """What one step of drafting hands to the next."""

    hidden: Float[Array, "batch 1 hidden"]
    kv: Float[Array, "batch kv_heads drafts 2*dim"]  # of this round's steps, which no cache keeps


class EagleLayer(nnx.Module):
    def __init__(self, config: EagleConfig, rngs: nnx.Rngs) -> None:
        hidden, eps = config.layers.hidden_size, config.layers.norm_eps
        self.input_layernorm, self.hidden_norm = Norm(hidden, eps), Norm(hidden, eps)
        self.self_attn = Attention(config.layers, rngs, inputs=2 * hidden)
        self.post_attention_layernorm, self.mlp = Norm(hidden, eps), GatedMLP(config.layers, rngs)

    def paired(self, on: Pass, embeddings: Hidden, hidden: Hidden) -> Float[Array, "*tokens 2*hidden"]:
        return jnp.concatenate([self.input_layernorm(on, embeddings), self.hidden_norm(on, hidden)], axis=-1)


class EagleNetwork(nnx.Module):
    def __init__(self, config: EagleConfig, rngs: nnx.Rngs) -> None:
        self.config, hidden, eps = config, config.layers.hidden_size, config.layers.norm_eps
        count, size = config.feature_count, config.target_hidden_size
        self.embed_tokens = nnx.data(
            Dense(hidden, config.layers.vocab_size, rngs) if config.has_embedding else None
        )
        self.input_norm = nnx.data(Norm(count * size, eps) if config.norm_before_fc else None)
        self.fc_norm = nnx.List([Norm(size, eps) for _ in range(count) if config.norms_each_feature])
        self.fc, self.midlayer = Dense(count * size, hidden, rngs), EagleLayer(config, rngs)
        self.norm, self.lm_head = Norm(hidden, eps), Dense(hidden, config.vocabulary, rngs)
        self.d2t = nnx.Variable(jnp.zeros(config.vocabulary, jnp.int32))

    @property
    def target_ids(self) -> Int[Array, " vocabulary"]:
        return jnp.arange(self.config.vocabulary) + self.d2t.get_value()

    def fuse(self, on: Pass, features: Float[Array, "*rows features"]) -> Float[Array, "*rows hidden"]:
        """Combines the target's hidden states from several layers into one vector for each token."""
        if self.input_norm is not None:
            features = self.input_norm(on, features)
        return self.fc(on, norm_each(on, self.fc_norm, features))

    def context(self, on: Pass, embeddings: Hidden, fused: Hidden, angles: Angles) -> tuple[Heads, Heads]:
        """Returns the keys and values to keep. With only one layer, they need no attention."""
        return self.midlayer.self_attn.keys_and_values(on, self.midlayer.paired(on, embeddings, fused), angles)

    def start(self, fused: Float[Array, "batch hidden"], drafts: int) -> Chain:
        shape = len(fused), self.config.layers.num_kv_heads, drafts, 2 * self.config.layers.head_dim
        return Chain(fused[:, None], jnp.zeros(shape, jnp.float32))

    def __call__(
        self,
        on: Pass,
        chain: Chain,
        step: Int[Array, ""],
        embeddings: Float[Array, "batch 1 hidden"],
        angles: Angles,
        attend_context: Callable[[Heads], Partial],
    ) -> tuple[Chain, Float[Array, "batch 1 vocabulary"]]:
        """Runs one step. `attend_context` covers the positions before the chain's first."""
        config, layer, attention = self.config, self.midlayer, self.midlayer.self_attn
        paired = layer.paired(on, embeddings, chain.hidden)
        q, own = attention.project(on, paired, angles)
        kv = lax.dynamic_update_slice_in_dim(chain.kv, own, step, axis=2)
        visible = (jnp.arange(kv.shape[2]) <= step)[None, None, None]

        x = jnp.split(paired, 2, axis=-1)[1] if config.norm_before_residual else chain.hidden
        x += attention.output(on, merge(attend_context(q), attend_block(q, kv, visible)))
        x += layer.mlp(on, layer.post_attention_layernorm(on, x))
        normed = self.norm(on, x)
        return Chain(normed if config.norm_output else x, kv), self.lm_head(on, normed)
