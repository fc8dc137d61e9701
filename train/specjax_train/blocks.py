"""Trains H-Spec and DFlash to match the target, on blocks drawn from each sequence."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.models.config import ModelConfig
from specjax.models.rope import Rope
from specjax.models.transformer import Heads, Hidden, Model, Pass, embed
from specjax.models.weights import EMBEDDING, HEAD, Weights
from specjax.networks.block import BlockNetwork
from specjax.networks.configs import BlockConfig, MambaConfig, Sight
from specjax.sampling.acceptance import leading_run
from specjax.sampling.filters import top_token
from specjax.utils.errors import SpecjaxError
from specjax_kernels import Backend, Partial, RmsNorm
from specjax_train.batches import Batch, Layout
from specjax_train.corpus import Examples
from specjax_train.frozen import KV, full_pass, packed
from specjax_train.precision import Differentiable, attend_masked
from specjax_train.recipes import BlockRecipe, DFlashRecipe, HSpecRecipe
from specjax_train.task import Sums, Task

ANCHORS_AT_ONCE = 256
GROUP = 32  # anchors that share one span of keys
LEAST_SPREAD = 256  # tokens
DT_BIAS = -3.0
UNTRAINED_NORM = 1e-4  # of an embedding that the target never learnt

Context: TypeAlias = list[KV]  # for each attention sub-layer


class States(NamedTuple):
    """What the target computes for each token of a batch."""

    features: Float[Array, "tokens features"]
    last: Float[Array, "tokens hidden"]  # what its output head reads
    kv: Context  # of the layers that H-Spec reads


class Inputs(NamedTuple):
    states: States
    embeddings: Hidden


def every_row() -> Pass:
    return Pass(Differentiable(), jnp.ones((), jnp.bool_))


def at(values: Array, places: Int[Array, "*places"]) -> Array:
    return jnp.take(values, places, axis=0, mode="clip")


def sequence_of(batch: Batch, anchors: Int[Array, "groups anchors"]) -> tuple[Int[Array, "groups 1"], ...]:
    """Returns where each group's sequence begins in the run, and its length."""
    sequences = (anchors[:, :1] >= (batch.offsets + batch.lengths)[None]).sum(1, keepdims=True)
    return at(batch.offsets, sequences), at(batch.lengths, sequences)


def block_states(
    network: BlockNetwork,
    context: Context,
    inputs: Inputs,
    batch: Batch,
    anchors: Int[Array, "groups anchors"],
    spread: int,
    length: int,
) -> Float[Array, "groups anchors drafts hidden"]:
    """Returns what the drafter's head reads for the block at each anchor, which sees only what lies before."""
    config, on = network.config, every_row()
    offsets, lengths = sequence_of(batch, anchors)

    def attend(index: int, q: Heads) -> Partial:
        """Reads only the keys that some anchor of a group has within its window."""
        window = config.sights[index].window or length
        places = jnp.maximum(offsets, anchors[:, :1] - window) + jnp.arange(min(length, window + spread))[None]
        back = anchors.repeat(config.block_size, axis=1)[..., None] - places[:, None]
        keys, visible = at(context[index], places).swapaxes(1, 2), (back > 0) & (back <= window)
        attended = attend_masked(q.reshape(len(anchors), -1, *q.shape[2:]), keys, visible[:, None])
        return Partial(attended.out.reshape(q.shape), attended.logsumexp.reshape(q.shape[:-1]))

    flat, features = anchors.ravel(), inputs.states.features
    seeds = network.fuse(on, at(features, (flat - 1).clip(0)).astype(jnp.float32)) if config.mamba else None
    angles = network.angles((anchors - offsets).ravel(), config.block_size, lengths.repeat(anchors.shape[1]))
    states = network.states(on, at(inputs.embeddings, flat), seeds, angles, attend)
    return states.reshape(*anchors.shape, *states.shape[1:])


@dataclasses.dataclass(frozen=True)
class BlockTask(Task):
    config: BlockConfig
    length: int
    anchors: int  # drawn from each sequence
    cross_entropy: float
    decay: float
    copies_norms: bool  # the target has norms on its queries and keys, and the drafter reads its keys
    dtype: str
    confidence: float = 0.0  # the weight of that head's loss

    @classmethod
    def of(cls, recipe: BlockRecipe, model: ModelConfig, config: BlockConfig | None = None) -> "BlockTask":
        confidence = recipe.confidence if isinstance(recipe, HSpecRecipe) else 0.0
        config = dataclasses.replace(config or block_config(recipe, model), trains_confidence=confidence > 0)
        if config.shares_head or len(set(config.sights)) > 1 or config.sights[0].slides:
            raise SpecjaxError(
                "init cannot be a drafter in z-lab's layout, or one whose layers have different windows"
            )
        if reason := config.misfit(model):
            raise SpecjaxError(f"the recipe does not fit {recipe.model}: {reason}; correct it")
        copies_norms = model.qk_norm and config.layers.qk_norm and config.kv_layers is not None
        anchors = min(recipe.anchors, recipe.length)
        return cls(
            config,
            recipe.length,
            anchors,
            recipe.cross_entropy,
            recipe.decay,
            copies_norms,
            recipe.dtype,
            confidence,
        )

    @property
    def spread(self) -> int:
        """Twice the tokens over which a full group of a long sequence lies, on average."""
        return min(self.length, max(LEAST_SPREAD, 2 * GROUP * self.length // self.anchors))

    def layout(self, recipe: BlockRecipe, width: int, backend: Backend) -> Layout:
        each = -(-self.anchors // GROUP)  # groups for a sequence, of sizes as equal as can be
        group, sequences = -(-self.anchors // each), min(recipe.batch_size, 2 * backend.packed_prompts * width)
        groups = max(1, min(ANCHORS_AT_ONCE // group, each * sequences))
        return Layout(width * self.length, sequences, self.anchors, group, groups, self.spread)

    def is_trained(self, path: tuple[Any, ...], variable: nnx.Variable) -> bool:
        is_copied_norm = self.copies_norms and not {"q_norm", "k_norm"}.isdisjoint(path)
        return path[0] not in ("lm_head", "mask_embedding", "d2t") and not is_copied_norm

    def copied(self, model: Weights, examples: Examples) -> dict[str, np.ndarray]:
        config, random = self.config, np.random.default_rng(0)
        counts = np.zeros(config.layers.vocab_size, np.int64)
        for example in examples:
            np.add.at(counts, example.tokens[example.start :], 1)
        ids = np.sort(np.argsort(-counts, kind="stable")[: config.vocabulary])
        embedding = model.read(EMBEDDING).astype(np.float32)
        mask = embedding[config.mask_token]
        if np.linalg.norm(mask) < UNTRAINED_NORM:
            mask = (embedding.std() * random.standard_normal(mask.shape)).astype(model.dtype(EMBEDDING))
        values = {
            "lm_head.weight": model.read_rows(HEAD, ids),
            "mask_embedding": mask,
            "d2t": ids - np.arange(len(ids)),
        }
        if mamba := config.mamba:  # Slow heads, so that the seed lasts until the drafts.
            for index in (index for index, kind in enumerate(config.pattern) if kind == "mamba"):
                values[f"layers.{index}.ssm.dt_bias"] = np.full(mamba.heads, DT_BIAS)
        if config.markov_rank:
            # Similar tokens start with similar vectors, and the bias starts at zero.
            codes = (embedding - embedding.mean(0)) @ random.standard_normal(
                (len(mask), config.markov_rank), np.float32
            )
            values["markov_head.markov_w1.weight"] = 0.5 * codes / codes.std()
            values["markov_head.markov_w2.weight"] = np.zeros((config.vocabulary, config.markov_rank))
        attending = [index for index, kind in enumerate(config.pattern) if kind == "attention"]
        parts = [
            f"{each}_proj.{kind}" for each in "qkv" for kind in ["weight", *["bias"] * config.layers.qkv_bias]
        ]
        for own, theirs in zip(attending, config.kv_layers or (), strict=False):
            for name in [*parts, *["q_norm.weight", "k_norm.weight"] * self.copies_norms]:
                values[f"layers.{own}.self_attn.{name}"] = model.read(f"model.layers.{theirs}.self_attn.{name}")
        return values

    def states(self, model: Model, batch: Batch) -> States:
        config, norm = self.config, RmsNorm(model.norm, model.config.norm_eps)
        last, features, kv = full_pass(model, batch, self.length, config.fusion_layers, config.kv_layers or ())
        return States(jnp.concatenate(features, axis=-1), Differentiable().rms_norm(last, norm), kv)

    def context(self, network: BlockNetwork, batch: Batch, states: States) -> Context | None:
        """Returns DFlash's own keys and values."""
        if self.config.kv_layers is not None:
            return None
        run = packed(batch, self.length)
        on = Pass(Differentiable(), run.live[:, None])
        angles = network.angles(run.positions, 1, run.pack(batch.lengths[:, None]))
        own = network.context(on, network.fuse(on, states.features[:, None].astype(jnp.float32)), angles)
        return [jnp.concatenate(pair, axis=-1)[:, 0] for pair in own]

    def inputs(self, model: Model, batch: Batch, states: States) -> Inputs:
        return Inputs(states, embed(model, batch.tokens))

    def logits(
        self, network: BlockNetwork, context: Context | None, inputs: Inputs, batch: Batch, anchors: Array
    ) -> tuple[Float[Array, "groups anchors drafts own"], Float[Array, "groups anchors drafts"] | None]:
        """Also returns the confidence head's, if there is one. The heads are given the true tokens."""
        context, on = [each.astype(self.dtype) for each in context or inputs.states.kv], every_row()
        states = block_states(network, context, inputs, batch, anchors, self.spread, self.length)
        previous = at(batch.tokens, anchors[..., None] + jnp.arange(self.config.drafts)[None, None])
        confidence = network.confidence(on, states, previous) if self.confidence else None
        return network.biased(on, network.lm_head(on, states), previous), confidence

    def measure(
        self, network: BlockNetwork, context: Context | None, inputs: Inputs, batch: Batch, anchors: Array
    ) -> Sums:
        offsets, real = jnp.arange(self.config.drafts)[None, None], anchors > 0
        before = anchors[..., None] + offsets  # The target's logits here are for a row's own position.
        counted = real[..., None] & (before + 1 < jnp.add(*sequence_of(batch, anchors))[..., None])
        last = at(inputs.states.last, before).astype(jnp.float32)
        targets = lax.stop_gradient(network.lm_head(every_row(), last))
        (logits, confidence), labels = self.logits(network, context, inputs, batch, anchors), top_token(targets)
        log_q, p = jax.nn.log_softmax(logits), jax.nn.softmax(targets)
        cross_entropy = -jnp.take_along_axis(log_q, labels[..., None], axis=-1)[..., 0]
        distance = 1 - jnp.minimum(p, jnp.exp(log_q)).sum(-1)
        losses = self.cross_entropy * cross_entropy + (1 - self.cross_entropy) * distance
        if confidence is not None:
            chances = lax.stop_gradient(1 - distance)
            losses += self.confidence * optax.sigmoid_binary_cross_entropy(confidence, chances)
        losses *= jnp.exp(-offsets.astype(jnp.float32) / self.decay)

        hits = counted & (network.target_ids[top_token(logits)] == at(batch.tokens, before + 1))
        totals = jnp.where(counted, losses, 0.0), counted, leading_run(hits.reshape(real.size, -1)), real
        return Sums(*(each.astype(jnp.float32).sum() for each in totals))


def at_depth(layer: int | str, model: ModelConfig) -> int:
    return layer if isinstance(layer, int) else round(model.num_layers * int(layer.removesuffix("%")) / 100)


def kv_layers(recipe: HSpecRecipe, model: ModelConfig, default: Sequence[int]) -> tuple[int, ...]:
    """Returns the layers whose KV H-Spec reads. It rotates its queries, so they must rotate their keys."""
    rotating = [layer for layer in range(model.num_layers) if layer not in model.no_rope_layers]

    def nearest(layer: int) -> int:
        return min(rotating, key=lambda each: abs(each - layer), default=layer)

    named = (
        each if isinstance(each, int) else nearest(at_depth(each, model)) for each in recipe.kv_layers or ()
    )
    layers = tuple(named) or tuple(map(nearest, default))
    if unrotated := set(layers) & set(model.no_rope_layers):
        raise SpecjaxError(
            f"layer {min(unrotated)} of {recipe.model} has no RoPE, which H-Spec needs; change kv_layers"
        )
    return layers


def block_config(recipe: BlockRecipe, model: ModelConfig) -> BlockConfig:
    """Sizes the drafter for a target. The default layers are the paper's for a target of 36 layers."""
    spread = np.linspace(1, max(1, model.num_layers - 2), 5).astype(int).clip(max=model.num_layers - 1).tolist()
    extras: dict[str, Any] = {}
    if isinstance(recipe, HSpecRecipe):
        pattern = tuple(recipe.pattern.replace(",", " ").split())
        attending = pattern.count("attention")
        extras = {
            "kv_layers": kv_layers(recipe, model, (spread[:1] * attending + spread)[-attending:]),
            "mamba": MambaConfig(
                recipe.mamba_heads, recipe.mamba_head_dim, recipe.mamba_state, recipe.mamba_groups
            ),
            "markov_rank": recipe.markov_rank,
        }
    else:
        assert isinstance(recipe, DFlashRecipe)
        pattern, attending = ("attention", "mlp") * recipe.depth, recipe.depth
    layers = dataclasses.replace(
        model,
        num_layers=attending,
        intermediate_size=recipe.mlp_size or model.intermediate_size,
        qk_norm=True,
        no_rope_layers=(),
        window=None,
        rope=model.rope if model.rope.suits_drafters else Rope(model.rope.theta),
    )
    fused = tuple(at_depth(each, model) for each in recipe.fusion_layers or ())
    return BlockConfig(
        layers=layers,
        pattern=pattern,
        sights=(Sight(recipe.window, is_causal=recipe.window is not None),) * attending,
        block_size=recipe.block_size,
        vocabulary=min(recipe.vocabulary, model.vocab_size),
        mask_token=model.vocab_size - 1 if recipe.mask_token is None else recipe.mask_token,
        fusion_layers=fused or tuple(dict.fromkeys(spread)),
        **extras,
    )
