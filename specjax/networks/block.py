"""The network of H-Spec (arXiv:2609.24197) and of DFlash (arXiv:2602.06036): one pass drafts a block.

The block is an anchor, the newest token, and then masks. Row `j` of its output predicts the token `j` places
after the anchor. Like the transformer it knows no cache: its caller supplies attention over the context.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.models.config import ModelConfig
from specjax.models.rope import Angles, rotate, rotation
from specjax.models.transformer import Heads, Hidden, Pass
from specjax.networks.configs import BlockConfig
from specjax.networks.layers import Dense, Norm, norm_each, zeros
from specjax.networks.mamba import Mamba, MambaState
from specjax_kernels import Partial, attend_block, merge

# From an attention sub-layer's number and its queries to their attention over the tokens before the anchor.
AttendContext: TypeAlias = Callable[[int, Heads], Partial]


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs, inputs: int | None = None) -> None:
        hidden, self.dim, bias = config.hidden_size, config.head_dim, config.qkv_bias
        inputs = inputs or hidden
        self.q_proj = Dense(inputs, config.num_heads * self.dim, rngs, bias)
        self.k_proj = Dense(inputs, config.num_kv_heads * self.dim, rngs, bias)
        self.v_proj = Dense(inputs, config.num_kv_heads * self.dim, rngs, bias)
        self.o_proj = Dense(config.num_heads * self.dim, hidden, rngs, bias)
        self.q_norm = nnx.data(Norm(self.dim, config.norm_eps) if config.qk_norm else None)
        self.k_norm = nnx.data(Norm(self.dim, config.norm_eps) if config.qk_norm else None)

    def keys_and_values(self, on: Pass, x: Hidden, angles: Angles) -> tuple[Heads, Heads]:
        return rotate(self._heads(on, x, self.k_proj, self.k_norm), *angles), self._heads(on, x, self.v_proj)

    def project(
        self, on: Pass, x: Hidden, angles: Angles
    ) -> tuple[Heads, Float[Array, "batch kv_heads width 2*dim"]]:
        """Returns the queries, and the keys and values as `attend_block` takes them."""
        q = rotate(self._heads(on, x, self.q_proj, self.q_norm), *angles)
        return q, jnp.concatenate(self.keys_and_values(on, x, angles), axis=-1).swapaxes(1, 2)

    def output(self, on: Pass, attended: Partial) -> Hidden:
        return self.o_proj(on, attended.out.reshape(*attended.out.shape[:2], -1))

    def __call__(
        self, on: Pass, x: Hidden, angles: Angles, is_causal: bool, attend_context: Callable[[Heads], Partial]
    ) -> Hidden:
        (q, own), width = self.project(on, x, angles), x.shape[1]
        visible = jnp.tri(width, k=0 if is_causal else width, dtype=jnp.bool_)[None, None]
        return self.output(on, merge(attend_context(q), attend_block(q, own, visible)))

    def _heads(self, on: Pass, x: Hidden, projection: Dense, norm: Norm | None = None) -> Heads:
        heads = projection(on, x).reshape(*x.shape[:-1], -1, self.dim)
        return heads if norm is None else norm(on, heads)


class GatedMLP(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = Dense(hidden, inner, rngs), Dense(hidden, inner, rngs)
        self.down_proj = Dense(inner, hidden, rngs)

    def __call__(self, on: Pass, x: Hidden) -> Hidden:
        return self.down_proj(on, jax.nn.silu(self.gate_proj(on, x)) * self.up_proj(on, x))


class SubLayer(nnx.Module):
    """One residual branch with its norm, under the names that checkpoints give them."""

    def __init__(self, kind: str, config: BlockConfig, rngs: nnx.Rngs) -> None:
        layers, self.kind = config.layers, kind
        norm = Norm(layers.hidden_size, layers.norm_eps)
        if kind == "mlp":
            self.mlp_norm, self.mlp = norm, GatedMLP(layers, rngs)
        elif kind == "attention":
            self.input_layernorm, self.self_attn = norm, Attention(layers, rngs)
        else:
            assert config.mamba is not None
            self.ssm_norm, self.ssm = norm, Mamba(layers.hidden_size, config.mamba, rngs)


class MarkovHead(nnx.Module):
    """A low-rank bias on each row's logits from the token before it (DSpark, arXiv:2607.05147)."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.markov_w1 = Dense(config.markov_rank, config.layers.vocab_size, rngs)
        self.markov_w2 = Dense(config.markov_rank, config.vocabulary, rngs)

    def __call__(self, on: Pass, previous: Int[Array, "*rows"]) -> Float[Array, "*rows vocabulary"]:
        return self.markov_w2(on, self.markov_w1.rows(on, previous))


class ConfidenceHead(nnx.Module):
    """The logit of each draft's chance to be accepted (DSpark, arXiv:2607.05147)."""

    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.proj = Dense(config.layers.hidden_size + config.markov_rank, 1, rngs, bias=True)


class BlockNetwork(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config, hidden, eps = config, config.layers.hidden_size, config.layers.norm_eps
        self.fc_norm = nnx.List([Norm(hidden, eps) for _ in config.fusion_layers if config.norms_each_feature])
        self.fc, self.hidden_norm = Dense(len(config.fusion_layers) * hidden, hidden, rngs), Norm(hidden, eps)
        self.seed_projs = nnx.List[Dense]()
        if mamba := config.mamba:
            for _ in range(config.pattern.count("mamba") if mamba.seed_mode == "per_layer" else 1):
                self.seed_projs.append(Dense(hidden, mamba.inner * mamba.state, rngs))
        self.layers = nnx.List([SubLayer(kind, config, rngs) for kind in config.pattern])
        self.markov_head = nnx.data(MarkovHead(config, rngs) if config.markov_rank else None)
        self.norm = Norm(hidden, eps)
        # These three come from the target, and are not trained.
        if not config.shares_head:
            self.lm_head = Dense(hidden, config.vocabulary, rngs)
        self.mask_embedding = zeros(hidden)
        self.d2t = nnx.Variable(jnp.zeros(config.vocabulary, jnp.int32))
        if config.trains_confidence:
            self.confidence_head = ConfidenceHead(config, rngs)

    @property
    def target_ids(self) -> Int[Array, " vocabulary"]:
        return jnp.arange(self.config.vocabulary) + self.d2t.get_value()

    def fuse(self, on: Pass, features: Float[Array, "*rows features"]) -> Float[Array, "*rows hidden"]:
        """Combines the target's hidden states from several layers into one vector for each token."""
        return self.hidden_norm(on, self.fc(on, norm_each(on, self.fc_norm, features)))

    def context(self, on: Pass, fused: Hidden, angles: Angles) -> list[tuple[Heads, Heads]]:
        """Returns the keys and values that DFlash keeps, for each attention sub-layer."""
        attending = (layer.self_attn for layer in self.layers if layer.kind == "attention")
        return [attention.keys_and_values(on, fused, angles) for attention in attending]

    def angles(
        self, starts: Int[Array, " blocks"], width: int, prompt_lengths: Int[Array, " blocks"]
    ) -> Angles:
        layers = self.config.layers
        return rotation(
            layers.rope, layers.head_dim, starts[:, None] + jnp.arange(width)[None], prompt_lengths[:, None]
        )

    def states(
        self,
        on: Pass,
        anchors: Float[Array, "blocks hidden"],
        seeds: Float[Array, "blocks hidden"] | None,
        angles: Angles,
        attend: AttendContext,
    ) -> Float[Array, "blocks drafts hidden"]:
        """Returns what the head reads, from the anchors' embeddings. `angles` sets the block's width.

        `seeds` are the fused states of the tokens just before the anchors.
        """
        blocks, width, _ = angles[0].shape
        masks = jnp.broadcast_to(self.mask_embedding.get_value(), (blocks, width - 1, anchors.shape[-1]))
        x = jnp.concatenate([anchors[:, None], masks], axis=1) * self.config.embedding_scale
        starts, sights = iter(self._mamba_starts(on, seeds)), enumerate(self.config.sights)
        for layer in self.layers:
            if layer.kind == "mlp":
                x += layer.mlp(on, layer.mlp_norm(on, x))
            elif layer.kind == "mamba":
                x += layer.ssm(on, layer.ssm_norm(on, x), next(starts))
            else:
                index, sight = next(sights)
                context = jax.tree_util.Partial(attend, index)
                x += layer.self_attn(on, layer.input_layernorm(on, x), angles, sight.is_causal, context)
        return self.norm(on, x[:, 1:])

    def biased(
        self, on: Pass, logits: Float[Array, "*rows vocabulary"], previous: Int[Array, "*rows"]
    ) -> Float[Array, "*rows vocabulary"]:
        return logits if self.markov_head is None else logits + self.markov_head(on, previous)

    def confidence(
        self, on: Pass, states: Float[Array, "*rows hidden"], previous: Int[Array, "*rows"]
    ) -> Float[Array, "*rows"]:
        """No gradient goes from the head to the rest of the network."""
        codes = [] if self.markov_head is None else [self.markov_head.markov_w1.rows(on, previous)]
        return self.confidence_head.proj(on, lax.stop_gradient(jnp.concatenate([states, *codes], -1)))[..., 0]

    def _mamba_starts(self, on: Pass, seeds: Float[Array, "blocks hidden"] | None) -> list[MambaState]:
        if (mamba := self.config.mamba) is None or seeds is None:
            return []
        shape, count = (
            (len(seeds), mamba.heads, mamba.head_dim, mamba.state),
            self.config.pattern.count("mamba"),
        )
        starts = [projection(on, seeds).reshape(shape) for projection in self.seed_projs]
        later = jnp.zeros_like(starts[0]) if mamba.seed_mode == "once" else starts[0]
        return starts + [later] * (count - len(starts))
