"""Trains a memory adaptor by next-token cross-entropy, through its frozen draft model."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.config import ModelConfig
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Heads, Hidden, Model, unembed
from specjax.models.weights import EMBEDDING, Weights
from specjax.networks.configs import MemoryConfig
from specjax.networks.places import Places, visible
from specjax.networks.slots import Adaptor
from specjax.sampling.filters import top_token
from specjax.utils.errors import SpecjaxError
from specjax_kernels import Backend
from specjax_train.examples import Example
from specjax_train.precision import Differentiable, attend_masked
from specjax_train.recipes import MemoryRecipe
from specjax_train.task import Batch, Sums, Task

STRETCH = 64  # tokens whose queries share one set of keys
TOKENS_SCORED_AT_ONCE = 512
JUMPS = 3
DRAFTS = 5  # for the accepted length on held-out text


def stretches(config: MemoryConfig, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places of each stretch's queries and of the keys that they can reach, padded with -1."""
    slots = length + np.arange(-(-length // config.ratio))
    stands = np.concatenate([np.arange(length), config.sinks + (slots - length + 1) * config.ratio - 1])
    queries, keys = [], []
    for first in range(0, length, STRETCH):
        queries.append(np.flatnonzero((stands >= first) & (stands < min(first + STRETCH, length))))
        window = np.arange(max(config.sinks, first - config.window + 1), min(first + STRETCH, length))
        keys.append(
            np.concatenate([np.arange(min(config.sinks, length)), window, slots[stands[slots] < length]])
        )

    def padded(rows: list[np.ndarray]) -> np.ndarray:
        return np.stack([np.pad(row, (0, max(map(len, rows)) - len(row)), constant_values=-1) for row in rows])

    return padded(queries), padded(keys)


def hidden_states(
    adaptor: Adaptor,
    model: Model,
    inputs: TokenBatch,
    recompute: bool = False,
    skipped: Int[Array, "batch places"] | int = 0,
) -> Hidden:
    """Runs whole sequences with no cache, in stretches, so that no mask is as large as the length squared."""
    config, (batch, length) = adaptor.config, (len(inputs.counts), inputs.width)
    places, (queries, keys) = Places.of_batch(config, inputs), stretches(config, length)
    # Where each place's output lies among the stretches'. A slot past the end takes any.
    back = np.zeros(places.positions.shape[1], np.int32)
    back[queries[queries >= 0]] = np.flatnonzero(queries >= 0)

    def some(values: Array, chosen: np.ndarray) -> Array:
        return values[:, chosen.clip(0)].reshape(-1, chosen.shape[1], *values.shape[2:])

    def places_of(chosen: np.ndarray) -> Places:
        real = np.tile(chosen >= 0, (batch, 1))
        return Places(jnp.where(real, some(places.positions, chosen), -1), some(places.is_slot, chosen))

    def attend(cache: None, q: Heads, k: Heads, v: Heads) -> tuple[None, Heads]:
        tokens = some(jnp.concatenate([k, v], axis=-1), keys).swapaxes(1, 2).astype(model.dtype)
        out = attend_masked(some(q, queries), tokens, visible(config, places_of(queries), places_of(keys))).out
        return cache, out.reshape(batch, -1, *q.shape[2:])[:, back]

    return adaptor(model, inputs, attend, (None,) * config.num_layers, recompute, skipped)[1]


@dataclasses.dataclass(frozen=True)
class MemoryTask(Task):
    config: MemoryConfig
    recompute: bool
    anchors: int = 0  # places where the positions jump ahead
    jump: int = 0

    @classmethod
    def of(cls, recipe: MemoryRecipe, model: ModelConfig) -> "MemoryTask":
        if recipe.length <= recipe.sinks + recipe.window + recipe.ratio:
            raise SpecjaxError(
                "length leaves no token outside the sinks and the window; raise it well past them"
            )
        config = MemoryConfig.of(model, recipe.sinks, recipe.window, recipe.ratio)
        if recipe.reach is None:
            return cls(config, recipe.recompute)
        if not JUMPS * recipe.window < recipe.length <= recipe.reach <= model.context_length:
            raise SpecjaxError(
                f"reach must be from length to {model.context_length}, and length over {JUMPS} windows"
            )
        return cls(config, recipe.recompute, JUMPS, (recipe.reach - recipe.length) // JUMPS)

    def backend(self, decoding: Backend) -> Backend:
        return Differentiable()

    def sequences(self, examples: Sequence[Example], length: int) -> list[Example]:
        """Joins short examples, and leaves out those that are still too short to fill a memory slot."""
        packed: list[Example] = []
        for each in examples:
            if packed and len(packed[-1].tokens) + len(each.tokens) <= length:
                packed[-1] = packed[-1]._replace(tokens=np.append(packed[-1].tokens, each.tokens))
            else:
                packed.append(each)
        return [each for each in packed if len(each.tokens) > self.config.sinks + self.config.window]

    def copied(self, model: Weights, examples: Sequence[Example]) -> dict[str, np.ndarray]:
        config = self.config
        names = [f"{each}_proj.{kind}" for each in "kv" for kind in ["weight", *["bias"] * config.has_bias]]
        return {"slot_embedding": model.read(EMBEDDING).mean(0, dtype=np.float32)} | {
            f"layers.{layer}.{name}": model.read(f"model.layers.{layer}.self_attn.{name}")
            for layer in range(config.num_layers)
            for name in names
        }

    def measure(self, network: Adaptor, model: Model, batch: Batch) -> Sums:
        inputs = TokenBatch.of(batch.tokens, jnp.zeros_like(batch.lengths), batch.lengths, batch.lengths)
        since = Places.of_batch(self.config, inputs).positions[..., None] - batch.anchors[:, None]
        since = jnp.where(batch.anchors[:, None] > 0, since, -1)
        hidden = hidden_states(network, model, inputs, self.recompute, self.jump * (since >= 0).sum(-1))
        losses, hits = next_token_losses(model, hidden, jnp.roll(batch.tokens, -1, axis=1))
        counted = jnp.arange(inputs.width)[None] < batch.lengths[:, None] - 1
        # No real window has a jump in it.
        counted &= ~((since >= 0) & (since < self.config.window)).any(-1)[:, : counted.shape[1]]
        run = accepted = jnp.pad(hits & counted, ((0, 0), (0, DRAFTS))).astype(jnp.int32)
        for _ in range(DRAFTS - 1):
            run *= jnp.roll(run, -1, axis=1)
            accepted += run
        totals = jnp.where(counted, losses, 0.0), counted, accepted, counted
        return Sums(*(each.astype(jnp.float32).sum() for each in totals))


def next_token_losses(
    model: Model, hidden: Hidden, labels: Int[Array, "batch width"]
) -> tuple[Float[Array, "batch width"], Bool[Array, "batch width"]]:
    """Returns each label's loss and whether it is the top token. The logits are too large to keep."""

    @jax.checkpoint
    def score(one: tuple[Array, Array]) -> tuple[Array, Array]:
        logits = unembed(model, one[0][None], jnp.ones(1, jnp.bool_))[0]
        return jax.nn.logsumexp(logits) - logits[one[1]], top_token(logits) == one[1]

    flat = hidden.reshape(labels.size, -1), labels.ravel()
    losses, hits = lax.map(score, flat, batch_size=TOKENS_SCORED_AT_ONCE)
    return losses.reshape(labels.shape), hits.reshape(labels.shape)
