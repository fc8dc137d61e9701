"""Trains a memory adaptor through its frozen draft model, on the text or on that model with its full KV."""

import dataclasses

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
from specjax_train.batches import Batch, Layout
from specjax_train.corpus import Corpus, Example, Examples
from specjax_train.frozen import full_pass
from specjax_train.precision import Differentiable, attend_masked
from specjax_train.recipes import MemoryRecipe
from specjax_train.task import Sums, Task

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


class Joined(Examples):
    """Neighbouring examples, joined into sequences of up to `most` tokens. Those under `least` are left out."""

    def __init__(self, examples: Examples, least: int, most: int) -> None:
        firsts, size = [], most
        for at, length in enumerate(examples.lengths.tolist()):
            if (size := size + length) > most:
                firsts.append(at)
                size = length
        bounds = np.array([*firsts, len(examples)])
        lengths = np.diff(np.append(0, np.cumsum(examples.lengths, dtype=np.int64))[bounds])
        kept = lengths >= least
        self._examples, self._firsts, self._ends = examples, bounds[:-1][kept], bounds[1:][kept]
        self.lengths, self.starts = lengths[kept], examples.starts[self._firsts]

    def __getitem__(self, at: int) -> Example:
        first, *others = map(self._examples.__getitem__, range(self._firsts[at], self._ends[at]))
        return first._replace(tokens=np.concatenate([each.tokens for each in (first, *others)]))


@dataclasses.dataclass(frozen=True)
class MemoryTask(Task):
    config: MemoryConfig
    recompute: bool
    length: int = 0
    distills: bool = False
    anchors: int = 0  # places where the positions jump ahead
    jump: int = 0

    @classmethod
    def of(cls, recipe: MemoryRecipe, model: ModelConfig, config: MemoryConfig | None = None) -> "MemoryTask":
        if recipe.tensor_parallel > 1:
            raise SpecjaxError(
                "memory trains through its draft model, which cannot be split; leave tensor_parallel out"
            )
        if model.experts:
            raise SpecjaxError(
                "memory trains through its draft model, and experts have no backward pass; use a dense one"
            )
        config = config or MemoryConfig.of(model, recipe.sinks, recipe.window, recipe.ratio)
        if reason := config.misfit(model):
            raise SpecjaxError(f"memory cannot be trained for this draft model: {reason}; use another")
        if recipe.length <= config.sinks + config.window + config.ratio:
            raise SpecjaxError(
                "length leaves no token outside the sinks and the window; raise it well past them"
            )
        task = cls(config, recipe.recompute, recipe.length, recipe.loss == "distill")
        if recipe.reach is None:
            return task
        if not JUMPS * config.window < recipe.length <= recipe.reach <= model.context_length:
            raise SpecjaxError(
                f"reach must be from length to {model.context_length}, and length over {JUMPS} windows"
            )
        return dataclasses.replace(task, anchors=JUMPS, jump=(recipe.reach - recipe.length) // JUMPS)

    def backend(self, decoding: Backend) -> Backend:
        return Differentiable()

    def layout(self, recipe: MemoryRecipe, width: int, backend: Backend) -> Layout:
        """Each sequence's jumps are one group, and all groups one part."""
        return Layout(width * self.length, width, self.anchors, JUMPS, width, self.length)

    def sequences(self, examples: Corpus, length: int) -> Examples:
        """Joins short examples, and leaves out those that are still too short to fill a memory slot."""
        return Joined(examples, self.config.sinks + self.config.window + 1, length)

    def copied(self, model: Weights, examples: Examples | None) -> dict[str, np.ndarray]:
        config = self.config
        names = [f"{each}_proj.{kind}" for each in "kv" for kind in ["weight", *["bias"] * config.has_bias]]
        return {"slot_embedding": model.read(EMBEDDING).mean(0, dtype=np.float32)} | {
            f"layers.{layer}.{name}": model.read(f"model.layers.{layer}.self_attn.{name}")
            for layer in range(config.num_layers)
            for name in names
        }

    def states(self, model: Model, batch: Batch) -> Hidden | None:
        """Returns the model's last hidden states with its full KV, at positions that do not jump."""
        if not self.distills:
            return None
        return full_pass(model, batch, self.length)[0]

    def inputs(self, model: Model, batch: Batch, states: Hidden | None) -> tuple[Model, Hidden | None]:
        return model, states

    def measure(
        self, network: Adaptor, context: None, given: tuple[Model, Hidden | None], batch: Batch, anchors: Array
    ) -> Sums:
        (model, full), places = given, batch.offsets[:, None] + jnp.arange(self.length)[None]
        tokens = jnp.take(batch.tokens, places, mode="clip")
        inputs = TokenBatch.of(tokens, jnp.zeros_like(batch.lengths), batch.lengths, batch.lengths)
        since = Places.of_batch(self.config, inputs).positions[..., None] - (anchors - places[:, :1])[:, None]
        since = jnp.where(anchors[:, None] > 0, since, -1)
        hidden = hidden_states(network, model, inputs, self.recompute, self.jump * (since >= 0).sum(-1))
        labels = jnp.roll(tokens, -1, axis=1) if full is None else jnp.take(full, places, axis=0, mode="clip")
        losses, hits = token_losses(model, hidden, labels)
        counted = jnp.arange(inputs.width)[None] < batch.lengths[:, None] - 1
        # No real window has a jump in it.
        counted &= ~((since >= 0) & (since < self.config.window)).any(-1)[:, : counted.shape[1]]
        run = accepted = jnp.pad(hits & counted, ((0, 0), (0, DRAFTS))).astype(jnp.int32)
        for _ in range(DRAFTS - 1):
            run *= jnp.roll(run, -1, axis=1)
            accepted += run
        totals = jnp.where(counted, losses, 0.0), counted, accepted, counted
        return Sums(*(each.astype(jnp.float32).sum() for each in totals))


def token_losses(
    model: Model, hidden: Hidden, labels: Int[Array, "batch width"] | Hidden
) -> tuple[Float[Array, "batch width"], Bool[Array, "batch width"]]:
    """Returns each place's loss, and whether its top token is the label's. The logits are too large to keep.

    The loss is cross-entropy for a token, and KL divergence for a teacher's hidden state.
    """

    def log_probs(x: Array) -> Array:
        return jax.nn.log_softmax(unembed(model, x[None].astype(jnp.float32), jnp.ones(1, jnp.bool_))[0])

    @jax.checkpoint
    def score(one: tuple[Array, Array]) -> tuple[Array, Array]:
        own, label = log_probs(one[0]), one[1]
        if not label.ndim:
            return -own[label], top_token(own) == label
        taught = log_probs(label)
        return (jnp.exp(taught) * (taught - own)).sum(), top_token(own) == top_token(taught)

    flat = lax.collapse(hidden, 0, 2), lax.collapse(labels, 0, 2)
    losses, hits = lax.map(score, flat, batch_size=TOKENS_SCORED_AT_ONCE)
    return losses.reshape(hidden.shape[:2]), hits.reshape(hidden.shape[:2])
