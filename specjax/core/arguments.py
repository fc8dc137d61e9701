"""Checks the arguments of the public functions, as far as they are known."""

import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.core.decoder import Decoder
from specjax.core.sharding import first_row, replicated
from specjax.core.state import Params, Proposal, State, networks_in
from specjax.models.checks import check_leaves
from specjax.models.config import ModelConfig
from specjax.models.transformer import Model
from specjax.sampling.seeds import row_seeds
from specjax.sampling.settings import RowSampling, Sampling, for_rows
from specjax.utils.arrays import Domain, as_array, check_values, checked, checked_rows, describe, is_known
from specjax.utils.errors import SpecjaxError

MASK = Domain("0 for padding and 1 for a token", (jnp.bool_, jnp.integer), lambda x: (x == 0) | (x == 1))


class Requests(NamedTuple):
    """A batch of prompts, padded on the right, with their settings. Every array's first axis is the row."""

    tokens: Int[Array, "batch width"]
    lengths: Int[Array, " batch"]
    sampling: RowSampling


def check_method(decoder: object, params: object) -> None:
    if not (isinstance(decoder, Decoder) and isinstance(params, Params)):
        raise SpecjaxError("the first two arguments must be a Decoder and a Params, such as Params(model)")
    if not isinstance(params.target, Model):
        raise SpecjaxError(f"params.target must be a Model from load_model, not {describe(params.target)}")
    decoder.check_target(params.target.config)
    for model in networks_in(params):
        if isinstance(model, Model):
            check_leaves(model)


def check_round(decoder: object, params: object, state: object) -> None:
    check_method(decoder, params)
    if not isinstance(state, State):
        raise SpecjaxError(f"state must be a State from prefill, not {describe(state)}")


def check_max_tokens(max_tokens: Any) -> None:
    if not is_known(max_tokens):
        raise SpecjaxError('max_tokens must be static; under jit, use static_argnames="max_tokens"')
    if not isinstance(max_tokens, numbers.Integral) or max_tokens < 1:
        raise SpecjaxError(f"max_tokens must be a positive int, not {describe(max_tokens)}")


def token_ids(config: ModelConfig) -> Domain:
    return Domain.integers(0, config.vocab_size - 1, "token ids")


def checked_requests(
    prompts: Any, lengths: Any, attention_mask: Any, sampling: Any, config: ModelConfig
) -> Requests:
    """Checks the arguments of `generate` that describe its rows, and gives each row its own settings."""
    given = replicated((prompts, lengths, attention_mask, sampling))
    prompts, lengths, attention_mask, sampling = given
    tokens, lengths = checked_prompts(prompts, lengths, attention_mask, config)
    settings = checked_sampling(sampling, len(tokens), config)
    if (first := first_row(given, sampling.seed, len(tokens))) is not None:
        settings = replace(settings, seed=row_seeds(sampling.seed, len(tokens), jnp, first))
    return Requests(tokens, lengths, settings)


def checked_prompts(
    prompts: Any, lengths: Any, attention_mask: Any, config: ModelConfig
) -> tuple[Int[Array, "batch width"], Int[Array, " batch"]]:
    ids, domain = as_array(prompts), token_ids(config)
    if not domain.has_dtype(ids):
        raise SpecjaxError(f"prompts takes {domain.wording}, in rows of one width, not {describe(prompts)}")
    if ids.ndim != 2 or ids.size == 0:
        raise SpecjaxError(f"prompts must have shape [batch, width], neither 0, not {list(ids.shape)}")
    if isinstance(lengths, Sampling):
        raise SpecjaxError("the fourth argument is lengths; pass a Sampling as sampling=")
    if attention_mask is not None:
        if lengths is not None:
            raise SpecjaxError("give lengths or attention_mask, not both; the mask already holds the lengths")
        ids, lengths = padded_on_the_right(ids, checked("attention_mask", attention_mask, MASK))
    batch, width = ids.shape
    counts = checked_rows("lengths", width if lengths is None else lengths, Domain.integers(0, width), batch)
    ends = jax.device_get(counts) if is_known(counts) else None
    if width > config.context_length or (ends is not None and ends.max() == config.context_length):
        raise SpecjaxError(f"prompts of {width} tokens leave no room in a context of {config.context_length}")
    if is_known(ids) and ends is not None:
        live = np.arange(width) < ends.reshape(-1, 1)  # Padding may hold anything.
        check_values("prompts", np.where(live, jax.device_get(ids), 0), domain)
    return jnp.asarray(ids, jnp.int32), jnp.full(batch, counts, jnp.int32).clip(0, width)


def padded_on_the_right(ids: Any, mask: Any) -> tuple[Any, Any]:
    """Moves each row's unmasked tokens to its front, and counts them. Known values stay known, for checking."""
    if mask.shape != ids.shape:
        raise SpecjaxError(
            f"attention_mask must have the prompts' shape, {list(ids.shape)}, not {list(mask.shape)}"
        )
    xp: Any = np if is_known(ids) and is_known(mask) else jnp
    live = xp.asarray(mask).astype(bool)
    order = xp.argsort(~live, axis=1, stable=True)
    return xp.take_along_axis(xp.asarray(ids), order, axis=1), live.sum(axis=1)


def checked_mask(
    allowed: Any, proposal: Proposal, params: Params
) -> Bool[Array, "batch width vocabulary"] | None:
    if allowed is None:
        return None
    batch, drafts = proposal.tokens.shape
    mask, shape = as_array(allowed), (batch, drafts + 1, params.target.config.vocab_size)
    if mask.dtype != np.bool_ or mask.shape != shape:
        raise SpecjaxError(f"allowed must be booleans of shape {list(shape)}, not {describe(allowed)}")
    return jnp.asarray(mask)


def checked_sampling(sampling: object, batch: int, config: ModelConfig) -> RowSampling:
    if not isinstance(sampling, Sampling):
        raise SpecjaxError(f"sampling must be a Sampling, not {describe(sampling)}")
    rows = for_rows(sampling, batch)
    check_values("logit_bias", np.array(list(sampling.logit_bias or ()), np.int64), token_ids(config))
    stops = Domain.integers(-1, config.vocab_size - 1, "token ids, or -1 as padding,")
    check_values("stop_token_ids", as_array(sampling.stop_token_ids), stops)
    return rows
