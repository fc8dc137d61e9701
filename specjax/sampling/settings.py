"""From logits to the distribution that a request asked for. Drafters and the verifier share all of it."""

import dataclasses
import enum
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key

from specjax.sampling.seeds import row_seeds
from specjax.utils.arrays import Domain, as_array, check_values, checked_rows, describe
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import checked_pytree, pytree

Scores: TypeAlias = Float[Array, "batch width vocabulary"]

MOST_BIASES = 300

FINITE = Domain("finite numbers")
SHARES = Domain("numbers from 0 to 1", holds=lambda x: (x >= 0) & (x <= 1))
FLAGS = Domain("true or false", (jnp.bool_, jnp.integer))
BIASES = Domain("numbers under infinity", holds=lambda x: x < np.inf)  # Minus infinity bans a token.
DOMAINS = {
    "temperature": Domain("numbers from 0 up", holds=lambda x: x >= 0),
    "top_k": Domain("whole numbers of 32 bits", (jnp.integer,), lambda x: x == x.astype(np.int32)),
    "top_p": SHARES,
    "min_p": SHARES,
    "repetition_penalty": Domain("finite numbers above 0", holds=lambda x: (x > 0) & (x < np.inf)),
    "presence_penalty": FINITE,
    "frequency_penalty": FINITE,
    "ignore_eos": FLAGS,
    "coupled": FLAGS,
}


@checked_pytree
class Sampling:
    """Sampling settings, each one value or an array of one a row. Changing a value never recompiles.

    They apply in Transformers' order: bias, penalties, temperature, top-k, top-p, min-p.
    """

    _: dataclasses.KW_ONLY
    temperature: ArrayLike = 0.0  # 0 is greedy
    top_k: ArrayLike = 0  # 0 or less is off
    top_p: ArrayLike = 1.0
    min_p: ArrayLike = 0.0
    repetition_penalty: ArrayLike = 1.0
    presence_penalty: ArrayLike = 0.0  # This and the next count only the output.
    frequency_penalty: ArrayLike = 0.0
    logit_bias: Mapping[int, ArrayLike] | None = None  # by token id; other ids recompile
    seed: ArrayLike = 0  # An integer or a key. A single one is the first row's, and seeds the others.
    ignore_eos: ArrayLike = False
    coupled: ArrayLike = False  # A seed then gives plain decoding's tokens, whatever is drafted.

    def __post_init__(self) -> None:
        """Values are checked now, since `jit` will hide them. Dtypes and shapes wait for `for_rows`."""
        bias = {} if self.logit_bias is None else self.logit_bias
        if not isinstance(bias, Mapping):
            raise SpecjaxError(f"logit_bias must map token ids to numbers, not {describe(bias)}")
        if len(bias) > MOST_BIASES:
            raise SpecjaxError(f"logit_bias may hold {MOST_BIASES} tokens, not {len(bias)}")
        for token, value in bias.items():
            if not (isinstance(token, numbers.Integral) and 0 <= int(token) < 2**31):
                raise SpecjaxError(f"logit_bias takes token ids as its keys, not {describe(token)}")
            check_values("logit_bias", as_array(value), BIASES)
        for name, domain in DOMAINS.items():
            check_values(name, as_array(getattr(self, name)), domain)


@pytree
class RowSampling:
    """`Sampling` with one value for each row, in fixed dtypes."""

    temperature: Float[Array, " batch"]
    top_k: Int[Array, " batch"]
    top_p: Float[Array, " batch"]
    min_p: Float[Array, " batch"]
    repetition_penalty: Float[Array, " batch"]
    presence_penalty: Float[Array, " batch"]
    frequency_penalty: Float[Array, " batch"]
    biased_tokens: Int[Array, "batch most_biases"]
    biases: Float[Array, "batch most_biases"]
    seed: Int[Array, " batch"]
    ignore_eos: Bool[Array, " batch"]
    coupled: Bool[Array, " batch"]
    logprobs: Int[Array, " batch"]  # alternatives to report with each token's own; -1 for no report

    @property
    def has_penalties(self) -> Bool[Array, ""]:
        counted = (self.repetition_penalty != 1) | (self.presence_penalty != 0) | (self.frequency_penalty != 0)
        return counted.any() | (self.biases != 0).any()


def for_rows(sampling: Sampling, batch: int, xp: Any = jnp) -> RowSampling:
    """With NumPy for `xp`, nothing touches a device."""

    def spread(value: ArrayLike, dtype: type) -> Array:
        return xp.broadcast_to(xp.asarray(value, dtype), (batch,))

    def setting(name: str, dtype: type) -> Array:
        return spread(checked_rows(name, getattr(sampling, name), DOMAINS[name], batch), dtype)

    def padded(values: list[Any], dtype: type) -> Array:
        columns = [spread(value, dtype)[:, None] for value in values]
        return xp.concatenate([*columns, xp.zeros((batch, MOST_BIASES - len(values)), dtype)], axis=1)

    bias = sampling.logit_bias or {}
    return RowSampling(
        temperature=setting("temperature", xp.float32),
        top_k=setting("top_k", xp.int32),
        top_p=setting("top_p", xp.float32),
        min_p=setting("min_p", xp.float32),
        repetition_penalty=setting("repetition_penalty", xp.float32),
        presence_penalty=setting("presence_penalty", xp.float32),
        frequency_penalty=setting("frequency_penalty", xp.float32),
        biased_tokens=padded(list(bias), xp.int32),
        biases=padded([checked_rows("logit_bias", each, BIASES, batch) for each in bias.values()], xp.float32),
        seed=row_seeds(sampling.seed, batch, xp),
        ignore_eos=setting("ignore_eos", xp.bool_),
        coupled=setting("coupled", xp.bool_),
        logprobs=spread(-1, xp.int32),
    )


class Use(enum.IntEnum):
    """What a round draws at random. Draft `i` uses `DRAFT + i`, and `NEXT` goes by its token's position."""

    ACCEPT = 0
    NEXT = 1
    DRAFT = 2


USES_PER_ROUND = 128  # with contexts up to 2**25, a request's counter fits 32 bits


def round_keys(
    sampling: RowSampling, lengths: Int[Array, " batch"], use: int | Int[Array, " batch"]
) -> Key[Array, " batch"]:
    """Keys from a request's seed and progress alone. Every round starts at a new length, so none repeats.

    Threefry takes any two words as a key. Building it so compiles much faster than a chain of `fold_in`.
    """
    counter = lengths.astype(jnp.uint32) * USES_PER_ROUND + jnp.asarray(use, jnp.uint32)
    return jax.random.wrap_key_data(jnp.stack([sampling.seed, counter], axis=-1), impl="threefry2x32")


def keep_top(weights: Scores, enough: Callable[[Bool[Array, "..."]], Bool[Array, "batch width"]]) -> Scores:
    """Keeps the fewest top weights that are `enough`, and any that tie with the last.

    Bisects on the threshold's bits, which is far cheaper than sorting a vocabulary. Weights lie in [0, 1].
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)

    def raise_if_enough(step: Int[Array, ""], threshold: Int[Array, "batch width"]) -> Array:
        higher = threshold | (1 << (29 - step))
        return jnp.where(enough(bits >= higher[..., None]), higher, threshold)

    threshold = lax.fori_loop(0, 30, raise_if_enough, jnp.zeros(weights.shape[:-1], jnp.int32))
    return jnp.where(bits >= threshold[..., None], weights, 0.0)


def probabilities(logits: Scores, sampling: RowSampling) -> Scores:
    """The distribution after temperature and the filters. It is one-hot if greedy, or not `well_defined`."""
    temperature = sampling.temperature[:, None, None]
    gaps = logits - logits.max(-1, keepdims=True)
    weights = jnp.exp(gaps / jnp.clip(temperature, 1e-30, 1e30))

    def top_k(weights: Scores) -> Scores:
        k = jnp.where(sampling.top_k > 0, sampling.top_k, logits.shape[-1])
        return keep_top(weights, lambda kept: kept.sum(-1, dtype=jnp.int32) >= k[:, None])

    def top_p(weights: Scores) -> Scores:
        share = sampling.top_p[:, None]
        mass = jnp.where(share < 1, jnp.maximum(share * weights.sum(-1), 1.0), jnp.inf)
        return keep_top(weights, lambda kept: jnp.where(kept, weights, 0.0).sum(-1) >= mass)

    weights = lax.cond((sampling.top_k > 0).any(), top_k, lambda same: same, weights)
    weights = lax.cond((sampling.top_p < 1).any(), top_p, lambda same: same, weights)
    weights = jnp.where(weights >= sampling.min_p[:, None, None], weights, 0.0)  # The top weight is 1.
    greedy = jax.nn.one_hot(top_token(logits), logits.shape[-1], dtype=jnp.float32)
    is_sampled = (temperature > 0) & well_defined(logits)[..., None]
    return jnp.where(is_sampled, weights / weights.sum(-1, keepdims=True), greedy)


def top_token(logits: Float[Array, "*rows vocabulary"]) -> Int[Array, "*rows"]:
    """`argmax`, a block at a time: on a CPU only a plain maximum is vectorised."""
    size = math.gcd(logits.shape[-1], 128)
    blocks = logits.reshape(*logits.shape[:-1], -1, size)
    best = blocks.max(-1).argmax(-1)
    within = jnp.take_along_axis(blocks, best[..., None, None], axis=-2)[..., 0, :].argmax(-1)
    return (best * size + within).astype(jnp.int32)


def well_defined(logits: Float[Array, "*rows vocabulary"]) -> Bool[Array, "*rows"]:
    """Whether the logits give a distribution: none is NaN, and the highest is finite.

    On a CPU the vectorised maximum skips NaN, so a sum has to find it.
    """
    highest = jnp.take_along_axis(logits, top_token(logits)[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.isfinite(highest) & ~jnp.isnan(logits.sum(-1))


def draw(keys: Key[Array, " batch"], weights: Float[Array, "batch vocabulary"]) -> Int[Array, " batch"]:
    return jax.vmap(jax.random.categorical)(keys, jnp.log(weights)).astype(jnp.int32)


def sample(
    logits: Float[Array, "batch vocabulary"], sampling: RowSampling, keys: Key[Array, " batch"]
) -> tuple[Int[Array, " batch"], Float[Array, "batch vocabulary"]]:
    """A token for each row, and the distribution that it was drawn from."""

    def sampled() -> tuple[Array, Array]:
        probs = probabilities(logits[:, None], sampling)[:, 0]
        return draw(keys, probs), probs

    def greedy() -> tuple[Array, Array]:
        best = top_token(logits)
        return best, jax.nn.one_hot(best, logits.shape[-1], dtype=jnp.float32)

    return lax.cond((sampling.temperature > 0).any(), sampled, greedy)
