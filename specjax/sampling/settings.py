"""The sampling settings that a request can ask for."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from specjax.sampling.seeds import row_seeds
from specjax.utils.arrays import Domain, as_array, check_values, checked, checked_rows, describe
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import checked_pytree, pytree

MOST_BIASES = 300
MOST_STOP_IDS = 32

FINITE = Domain("finite numbers")
SHARES = Domain("numbers from 0 to 1", holds=lambda x: (x >= 0) & (x <= 1))
FLAGS = Domain("true or false", (jnp.bool_, jnp.integer))
BIASES = Domain("numbers under infinity", holds=lambda x: x < np.inf)  # Minus infinity bans a token.
STOP_IDS = Domain.integers(-1, 2**31 - 1, "token ids, or -1 as padding,")
ASKED = Domain("true, false, None or 0", (jnp.bool_, jnp.integer), lambda x: (x == 0) | (x.dtype == bool))
DOMAINS = {
    "temperature": Domain("numbers from 0 up", holds=lambda x: x >= 0),
    "top_k": Domain("whole numbers of 32 bits", (jnp.integer,), lambda x: x == x.astype(np.int32)),
    "top_p": SHARES,
    "min_p": SHARES,
    "repetition_penalty": Domain("finite numbers above 0", holds=lambda x: (x > 0) & (x < np.inf)),
    "presence_penalty": FINITE,
    "frequency_penalty": FINITE,
    "ignore_eos": FLAGS,
    "min_tokens": Domain.integers(0, 2**31 - 1),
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
    min_tokens: ArrayLike = 0  # Until the output has so many, end-of-sequence and the stop ids have no chance.
    coupled: ArrayLike = False  # A seed then gives plain decoding's tokens, whatever is drafted.
    # They end a row as end-of-sequence does, even with `ignore_eos`. One list, or one a row padded with -1.
    stop_token_ids: ArrayLike | Sequence[Any] | None = None
    # True, or 0 as in a `Request`, fills `Generation.logprobs`. It is for the whole batch, and recompiles.
    logprobs: ArrayLike | None = None

    def __post_init__(self) -> None:
        """Checks the values now, since `jit` will hide them. `for_rows` checks dtypes and shapes later."""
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
        check_values("stop_token_ids", as_array(self.stop_token_ids), STOP_IDS)
        if self.logprobs is not None and checked("logprobs", self.logprobs, ASKED).ndim:
            raise SpecjaxError(f"logprobs is one value for the whole batch, not {describe(self.logprobs)}")
        if self.logprobs is False or self.logprobs is np.False_:  # `jit` hides a value, but not a None.
            object.__setattr__(self, "logprobs", None)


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
    min_tokens: Int[Array, " batch"]
    coupled: Bool[Array, " batch"]
    stop_token_ids: Int[Array, "batch most_stop_ids"]  # padded with -1
    logprobs: Int[Array, " batch"]  # alternatives to report with each token's own; -1 for no report

    @property
    def has_penalties(self) -> Bool[Array, ""]:
        counted = (self.repetition_penalty != 1) | (self.presence_penalty != 0) | (self.frequency_penalty != 0)
        return counted.any() | (self.biases != 0).any()


def for_rows(sampling: Sampling, batch: int, xp: Any = jnp) -> RowSampling:
    """Broadcasts the settings to one value for each row. With NumPy for `xp`, nothing touches a device."""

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
        min_tokens=setting("min_tokens", xp.int32),
        coupled=setting("coupled", xp.bool_),
        stop_token_ids=stop_ids_for_rows(sampling.stop_token_ids, batch, xp),
        logprobs=spread(-1 if sampling.logprobs is None else 0, xp.int32),
    )


def stop_ids_for_rows(given: Any, batch: int, xp: Any) -> Int[Array, "batch most_stop_ids"]:
    is_empty = given is None or as_array(given).size == 0
    ids = xp.atleast_2d(xp.asarray(-1 if is_empty else checked("stop_token_ids", given, STOP_IDS), xp.int32))
    if ids.ndim > 2 or len(ids) not in (1, batch) or ids.shape[1] > MOST_STOP_IDS:
        raise SpecjaxError(
            f"stop_token_ids must be up to {MOST_STOP_IDS} ids, or so many for each of {batch} rows, "
            f"not {describe(as_array(given))}"
        )
    padded = xp.pad(ids, ((0, 0), (0, MOST_STOP_IDS - ids.shape[1])), constant_values=-1)
    return xp.broadcast_to(padded, (batch, MOST_STOP_IDS))
