"""Tries XLA's flags that put loops inside CUDA graphs, and remembers on which card they worked.

With them a loop's condition stays on the device. XLA leaves them off, and a fault there can abort the process,
so the trial runs in a process of its own: this module's.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.diagnostics.kernels import HEAD_DIM, HEADS, TOLERANCE, one_request, random_pools, relative_error
from specjax.models.load import parse_backend
from specjax.utils.cards import Card
from specjax.utils.verdicts import Trial
from specjax_kernels import Backend, Pool, Rows

# The plus adds to XLA's own list, which differs between versions.
FLAGS = "--xla_gpu_enable_command_buffer=+WHILE", "--xla_gpu_graph_min_graph_size=2"
TRIAL = Trial("graphs", FLAGS)


def are_open(flags: str) -> bool:
    """Whether these `XLA_FLAGS` leave CUDA graphs to us. Any that start with no dash are a file's name."""
    is_inline = flags.lstrip().startswith("--") or not flags.strip()
    return is_inline and "command_buffer" not in flags and "xla_gpu_graph" not in flags


def with_flags(flags: str) -> str:
    return " ".join([flags.strip(), *FLAGS]).strip()


def try_flags(card: Card, environment: Mapping[str, str]) -> str:
    """Runs the trial, records its outcome and describes it. Call it before this process takes the card."""
    flags = " ".join(each for each in environment.get("XLA_FLAGS", "").split() if each not in FLAGS)
    if not are_open(flags):
        return "left to your XLA_FLAGS"
    return TRIAL.run(__name__, card, {**environment, "XLA_FLAGS": with_flags(flags)})


def rounds(
    loop: Callable[..., Any],
    backend: Backend,
    count: Int[Array, ""] | int,
    q: Float[Array, "tokens heads dim"],
    pool: Pool,
    rows: Rows,
    weight: Float[Array, "depth depth"],
) -> Float[Array, "tokens heads dim"]:
    """Has the form of a burst: a loop around loops of no turn, one or two, around attention and a matmul."""

    def layer(_: Any, q: Array) -> Array:
        attended = backend.attend(q, pool, rows).out.reshape(len(q), -1)
        return jnp.roll(q, 1, axis=1) + backend.matmul(attended, weight, jnp.ones(len(q), jnp.bool_)).reshape(
            q.shape
        )

    return loop(0, count, lambda index, q: loop(0, index % 3, layer, q), q)


def on_the_host(start: int, stop: int, body: Callable[[int, Array], Array], carry: Array) -> Array:
    for index in range(start, stop):
        carry = body(index, carry)
    return carry


def errors(backend: Backend) -> Iterator[float]:
    """Compares the compiled loops with the host's. Later calls have new buffers, so XLA updates the graph."""
    (q, rows), (pool,), size = one_request(256, 4), random_pools(backend, 256, 1), HEADS * HEAD_DIM
    weight = jax.random.normal(jax.random.key(2), (size, size), jnp.bfloat16) / 16
    compiled, held = jax.jit(functools.partial(rounds, lax.fori_loop, backend)), [q]
    for count in (3, 0, 5, 2):
        expected = rounds(on_the_host, backend, count, held[-1], pool, rows, weight)
        held.append(compiled(count, held[-1], pool, rows, weight))
        yield relative_error(held[-1], expected)


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        sys.exit(f"JAX is running on a {jax.default_backend()}")
    if not all(error < TOLERANCE for error in errors(parse_backend("auto"))):
        sys.exit("a loop gave a wrong result")
