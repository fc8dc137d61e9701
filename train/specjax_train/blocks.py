"""Trains H-Spec and DFlash to match the target, on blocks drawn from each sequence."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kv.paged import PagedKV, Taps
from specjax.kv.tables import PageTable
from specjax.models.config import ModelConfig
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Heads, Hidden, Model, Pass, embed
from specjax.models.weights import EMBEDDING, HEAD, Weights
from specjax.networks.block import BlockNetwork
from specjax.networks.configs import BlockConfig, MambaConfig, Sight
from specjax.sampling.acceptance import leading_run
from specjax.sampling.filters import top_token
from specjax.utils.errors import SpecjaxError
from specjax_kernels import PAGE_SIZE, Partial, RmsNorm, from_stored
from specjax_train.examples import Example
from specjax_train.precision import Differentiable, attend_masked
from specjax_train.recipes import BlockRecipe, DFlashRecipe, HSpecRecipe
from specjax_train.task import Batch, Sums, Task

ANCHORS_AT_ONCE = 256  # Past this many, groups run in turn and are recomputed for the backward pass.
UNTRAINED_NORM = 1e-4  # of an embedding that the target never learnt


class Lesson(NamedTuple):
    """What the target gives for some sequences. It is computed at each step, and never stored."""

    embeddings: Hidden
    features: Float[Array, "batch length features"]
    context: list[Float[Array, "batch kv_heads length key_and_value"]]  # for each attention sub-layer
    logits: Float[Array, "batch length vocabulary"]  # over the drafter's vocabulary


def teach(network: BlockNetwork, target: Model, batch: Batch) -> Lesson:
    """Runs the target on a batch. It writes its KV to pages, as it does when it decodes."""
    config, (rows, length) = network.config, batch.tokens.shape
    inputs = TokenBatch.of(batch.tokens, jnp.zeros_like(batch.lengths), batch.lengths, batch.lengths)
    table = jnp.arange(rows * -(-length // PAGE_SIZE)).reshape(rows, -1)
    kv, outputs = PagedKV.allocate(target, table.size, PAGE_SIZE).extend(
        target, PageTable.of(table), inputs, taps=Taps(hidden_states=config.fusion_layers)
    )
    features = jnp.concatenate([outputs.hidden_states[layer] for layer in config.fusion_layers], axis=-1)
    hidden, live = inputs.unpack(outputs.hidden), inputs.unpack(inputs.live)
    on = Pass(Differentiable(), live)
    if config.kv_layers is None:
        angles = network.angles(inputs.starts, length, inputs.prompt_lengths)
        own = network.context(on, network.fuse(on, features), angles)
        context = [jnp.concatenate(pair, axis=-1).swapaxes(1, 2).astype(target.dtype) for pair in own]
    else:
        pages = (from_stored(kv.pools[layer].pages)[table].swapaxes(1, 2) for layer in config.kv_layers)
        context = [each.reshape(rows, each.shape[1], -1, each.shape[-1])[:, :, :length] for each in pages]
    # Past a row's length, its pages may hold anything.
    context = [jnp.where(live[:, None, :, None], each, 0) for each in context]
    logits = network.lm_head(on, on.backend.rms_norm(hidden, RmsNorm(target.norm, target.config.norm_eps)))
    return Lesson(embed(target, batch.tokens), features, context, logits)


def at(values: Array, positions: Int[Array, "batch *places"]) -> Array:
    return jax.vmap(lambda row, places: jnp.take(row, places, axis=0, mode="clip"))(values, positions)


def block_logits(
    network: BlockNetwork, lesson: Lesson, batch: Batch
) -> Float[Array, "batch anchors drafts own"]:
    """Returns the drafter's logits for the block at each anchor.

    A block sees only what lies before its anchor, and the Markov head is given the true tokens.
    """
    config, anchors = network.config, batch.anchors
    on, positions = (
        Pass(Differentiable(), jnp.ones((), jnp.bool_)),
        jnp.arange(batch.tokens.shape[1])[None, None],
    )

    def attend(index: int, q: Heads) -> Partial:
        ends = anchors.repeat(config.block_size, axis=1)[..., None]
        window = config.sights[index].window or positions.size
        visible = (positions < ends) & (positions >= ends - window)
        attended = attend_masked(
            q.reshape(len(anchors), -1, *q.shape[2:]), lesson.context[index], visible[:, None]
        )
        return Partial(attended.out.reshape(q.shape), attended.logsumexp.reshape(q.shape[:-1]))

    def flat(values: Array) -> Array:
        return values.reshape(anchors.size, *values.shape[2:])

    seeds = network.fuse(on, flat(at(lesson.features, (anchors - 1).clip(0)))) if config.mamba else None
    angles = network.angles(flat(anchors), config.block_size, batch.lengths.repeat(anchors.shape[1]))
    logits = network(on, flat(at(lesson.embeddings, anchors)), seeds, angles, attend)
    previous = at(batch.tokens, anchors[..., None] + jnp.arange(config.drafts)[None, None])
    return network.biased(on, logits.reshape(*previous.shape, -1), previous)


@dataclasses.dataclass(frozen=True)
class BlockTask(Task):
    config: BlockConfig
    anchors: int
    cross_entropy: float
    decay: float
    copies_norms: bool  # the target has norms on its queries and keys, and the drafter reads its keys

    @classmethod
    def of(cls, recipe: BlockRecipe, model: ModelConfig) -> "BlockTask":
        config = block_config(recipe, model)
        if reason := config.misfit(model):
            raise SpecjaxError(f"the recipe does not fit {recipe.model}: {reason}; correct it")
        copies_norms = model.qk_norm and config.kv_layers is not None
        return cls(config, min(recipe.anchors, recipe.length), recipe.cross_entropy, recipe.decay, copies_norms)

    def is_trained(self, path: tuple[Any, ...], variable: nnx.Variable) -> bool:
        is_copied_norm = self.copies_norms and not {"q_norm", "k_norm"}.isdisjoint(path)
        return path[0] not in ("lm_head", "mask_embedding", "d2t") and not is_copied_norm

    def copied(self, model: Weights, examples: Sequence[Example]) -> dict[str, np.ndarray]:
        config, random = self.config, np.random.default_rng(0)
        answers = np.concatenate([each.tokens[each.start :] for each in examples])
        counts = np.bincount(answers, minlength=config.layers.vocab_size)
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

    def measure(self, network: BlockNetwork, model: Model, batch: Batch) -> Sums:
        lesson = teach(network, model, batch)
        if (groups := -(-self.anchors // ANCHORS_AT_ONCE)) == 1:
            return self._score(network, lesson, batch)
        anchors = jnp.pad(batch.anchors, ((0, 0), (0, -self.anchors % groups)))
        score = jax.checkpoint(lambda some: self._score(network, lesson, batch._replace(anchors=some)))
        return jax.tree.map(jnp.sum, lax.map(score, anchors.reshape(len(anchors), groups, -1).swapaxes(0, 1)))

    def _score(self, network: BlockNetwork, lesson: Lesson, batch: Batch) -> Sums:
        offsets = jnp.arange(self.config.drafts)[None, None]
        before = batch.anchors[..., None] + offsets  # The target's logits here are for a row's own position.
        real = batch.anchors > 0
        counted = real[..., None] & (before + 1 < batch.lengths[:, None, None])
        logits, labels = block_logits(network, lesson, batch), at(top_token(lesson.logits), before)
        log_q, p = jax.nn.log_softmax(logits), at(jax.nn.softmax(lesson.logits), before)
        cross_entropy = -jnp.take_along_axis(log_q, labels[..., None], axis=-1)[..., 0]
        distance = 1 - jnp.minimum(p, jnp.exp(log_q)).sum(-1)
        losses = self.cross_entropy * cross_entropy + (1 - self.cross_entropy) * distance
        losses *= jnp.exp(-offsets.astype(jnp.float32) / self.decay)

        hits = counted & (network.target_ids[top_token(logits)] == at(batch.tokens, before + 1))
        totals = jnp.where(counted, losses, 0.0), counted, leading_run(hits.reshape(real.size, -1)), real
        return Sums(*(each.astype(jnp.float32).sum() for each in totals))


def kv_layers(recipe: HSpecRecipe, model: ModelConfig, default: Sequence[int]) -> tuple[int, ...]:
    """Returns the layers whose KV H-Spec reads. It rotates its queries, so they must rotate their keys."""
    rotating = [layer for layer in range(model.num_layers) if layer not in model.no_rope_layers]
    nearest = (min(rotating, key=lambda each: abs(each - layer), default=layer) for layer in default)
    layers = tuple(recipe.kv_layers or nearest)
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
    )
    return BlockConfig(
        layers=layers,
        pattern=pattern,
        sights=(Sight(recipe.window, is_causal=recipe.window is not None),) * attending,
        block_size=recipe.block_size,
        vocabulary=min(recipe.vocabulary, model.vocab_size),
        mask_token=model.vocab_size - 1 if recipe.mask_token is None else recipe.mask_token,
        fusion_layers=tuple(recipe.fusion_layers or dict.fromkeys(spread)),
        **extras,
    )
