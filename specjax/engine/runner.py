"""The decoder's state on the device, and the three programs that change it."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from specjax.decoder import Decoder
from specjax.kv.paged import Capacity
from specjax.prompts import admit, empty_state, prefill_chunk
from specjax.rounds import step
from specjax.sampling import RowSampling, Sampling
from specjax.state import Info, Params, State

MAX_BURST = 16


def burst(decoder: Decoder, params: Params, state: State, rounds: Int[Array, ""]) -> tuple[State, Info]:
    """Up to `rounds` steps with their infos stacked. It ends when a row does, so the row can be refilled."""
    one_step = jax.jit(step)  # Shares one trace between the shapes and the loop.
    shapes = one_step.eval_shape(decoder, params, state)[1]
    infos = jax.tree.map(lambda info: jnp.zeros((MAX_BURST, *info.shape), info.dtype), shapes)

    def unfinished(carry: tuple[Array, State, Info]) -> Array:
        return (carry[0] < rounds) & (carry[1].active == state.active).all()

    def one_round(carry: tuple[Array, State, Info]) -> tuple[Array, State, Info]:
        index, before, infos = carry
        after, info = one_step(decoder, params, before)
        return index + 1, after, jax.tree.map(lambda all, one: all.at[index].set(one), infos, info)

    return lax.while_loop(unfinished, one_round, (jnp.int32(0), state, infos))[1:]


class Runner:
    """Compiles everything at construction. A compiled program refuses new shapes, so none compiles later."""

    def __init__(self, decoder: Decoder, params: Params, capacity: Capacity, chunk: int) -> None:
        self.params, self.capacity, self.chunk = params, capacity, chunk
        start = time.perf_counter()
        self._empty_state = functools.partial(jax.jit(empty_state), decoder, params, capacity)
        self.state: State = self._empty_state()
        row, rounds = np.zeros(1, np.int32), np.int32(1)
        programs: list[tuple[Any, ...]] = [
            (functools.partial(prefill_chunk, decoder, width=chunk), 1, params, self.state, row),
            (functools.partial(burst, decoder), 1, params, self.state, rounds),
            (admit, 0, self.state, row, *self._request([], 0, Sampling(), [])),
        ]
        # XLA compiles one program while Python traces the next.
        with ThreadPoolExecutor() as pool:
            compiling = [
                pool.submit(jax.jit(function, donate_argnums=state).lower(*arguments).compile)
                for function, state, *arguments in programs
            ]
        self.prefill_program, self.burst_program, self.admit_program = (each.result() for each in compiling)
        self.compile_seconds = time.perf_counter() - start

    def admit(
        self, row: int, prompt: Sequence[int], limit: int, sampling: Sampling, pages: list[int]
    ) -> None:
        request = self._request(prompt, limit, sampling, pages)
        self.state = self.admit_program(self.state, np.array([row], np.int32), *request)

    def reset(self) -> None:
        del self.state  # Two pools may not fit.
        self.state = self._empty_state()

    def idle(self, row: int) -> None:
        self.admit(row, [], 0, Sampling(), [])

    def prefill(self, row: int) -> Info:
        self.state, info = self.prefill_program(self.params, self.state, np.array([row], np.int32))
        return jax.device_get(info)

    def decode(self, rounds: int) -> list[Info]:
        self.state, stacked = self.burst_program(self.params, self.state, np.int32(min(rounds, MAX_BURST)))
        leaves, structure = jax.tree.flatten(jax.device_get(stacked))
        infos = (jax.tree.unflatten(structure, one) for one in zip(*leaves, strict=True))
        return [info for info in infos if info.emitted.any()]

    def _request(
        self, prompt: Sequence[int], limit: int, sampling: Sampling, pages: list[int]
    ) -> tuple[Any, ...]:
        """The arguments of `admit` for one row, built on the host."""
        tokens = np.zeros((1, self.capacity.context), np.int32)
        table = np.zeros((1, self.capacity.table_width), np.int32)
        tokens[0, : len(prompt)], table[0, : len(pages)] = prompt, pages
        like = self.state.sampling
        settings = {
            name: np.array([value], getattr(like, name).dtype) for name, value in vars(sampling).items()
        }
        lengths, limits = np.array([[len(prompt)], [limit]], np.int32)
        return tokens, lengths, limits, RowSampling(**settings), table  # type: ignore[arg-type]
