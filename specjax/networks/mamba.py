"""The Mamba-2 mixer (Dao and Gu, arXiv:2405.21060), over one short block from a given state."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from specjax.models.transformer import Pass
from specjax.networks.configs import MambaConfig
from specjax.networks.layers import Dense, Norm, ones, spread, zeros

MambaState = Float[Array, "blocks heads dim state"]
GATED_NORM_EPS = 1e-5


def parallel_scan(
    x: Float[Array, "blocks width heads dim"],
    steps: Float[Array, "blocks width heads"],
    rates: Float[Array, "blocks width heads"],
    b: Float[Array, "blocks width heads state"],
    c: Float[Array, "blocks width heads state"],
    start: MambaState,
) -> Float[Array, "blocks width heads dim"]:
    """Computes the state-space recurrence for every position `t` at once.

    The recurrence is `S[t] = exp(-step[t] rate) S[t-1] + step[t] x[t] b[t]'` and `y[t] = S[t] c[t]`. This is
    the scan's dual form: a masked matrix over the block, which never builds the later states.
    """
    causal = jnp.tri(x.shape[1], dtype=jnp.bool_)[None, :, :, None]
    faded = jnp.cumsum(steps * rates, axis=1)
    # Masked before the exponential, which would overflow above the diagonal.
    decay = jnp.exp(jnp.where(causal, faded[:, None] - faded[:, :, None], -jnp.inf))
    weights = decay * (c[:, :, None] * b[:, None]).sum(-1) * steps[:, None]
    within = jnp.einsum("btsh,bshd->bthd", weights, x, precision=lax.Precision.HIGHEST)
    reads = c * jnp.exp(-faded)[..., None]
    return within + jnp.einsum("bthn,bhdn->bthd", reads, start, precision=lax.Precision.HIGHEST)


class CausalConvolution(nnx.Module):
    """Convolves each channel by itself, with zeros before the start of the block."""

    def __init__(self, channels: int, taps: int, rngs: nnx.Rngs) -> None:
        bound = taps**-0.5
        self.weight = nnx.Param(jax.random.uniform(rngs(), (channels, 1, taps), jnp.float32, -bound, bound))
        self.bias = zeros(channels)

    def __call__(self, x: Float[Array, "blocks width channels"]) -> Float[Array, "blocks width channels"]:
        taps, width = self.weight.get_value().transpose(2, 1, 0), x.shape[1]
        padded = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0)))
        return sum(
            (padded[:, at : at + width] * tap[None] for at, tap in enumerate(taps)), spread(self.bias, x)
        )


class Mamba(nnx.Module):
    def __init__(self, hidden: int, config: MambaConfig, rngs: nnx.Rngs) -> None:
        self.config, convolved = config, config.inner + 2 * config.groups * config.state
        self.in_proj = Dense(hidden, config.inner + convolved + config.heads, rngs)
        self.conv1d = CausalConvolution(convolved, config.taps, rngs)
        self.A_log = nnx.Param(jnp.log(jnp.arange(1, config.heads + 1, dtype=jnp.float32)))
        self.D, self.dt_bias = ones(config.heads), zeros(config.heads)
        self.norm = Norm(config.inner, GATED_NORM_EPS)
        self.out_proj = Dense(config.inner, hidden, rngs)

    def __call__(
        self, on: Pass, hidden: Float[Array, "blocks width hidden"], start: MambaState
    ) -> Float[Array, "blocks width hidden"]:
        config, rows = self.config, hidden.shape[:2]
        projected = self.in_proj(on, hidden)
        gate, mixed, steps = jnp.split(projected, [config.inner, projected.shape[-1] - config.heads], axis=-1)
        x, grouped = jnp.split(jax.nn.silu(self.conv1d(mixed)), [config.inner], axis=-1)
        x = x.reshape(*rows, config.heads, config.head_dim)
        grouped = grouped.reshape(*rows, 2, config.groups, config.state)
        b, c = jnp.unstack(grouped.repeat(config.heads // config.groups, axis=3), axis=2)

        steps = jax.nn.softplus(steps + spread(self.dt_bias, steps))
        y = parallel_scan(x, steps, jnp.exp(spread(self.A_log, steps)), b, c, start)
        y += x * spread(self.D, steps)[..., None]
        return self.out_proj(on, self.norm(on, y.reshape(gate.shape) * jax.nn.silu(gate)))
