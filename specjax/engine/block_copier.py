"""Moves blocks of a row's KV between the runner's state and the host."""

import math
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Int

from specjax.core.state import Params, State
from specjax.engine.programs import state_layout
from specjax.engine.runner import Runner
from specjax.kv.allocator import one_row
from specjax.kv.blocks import Block
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTable

BLOCK_TOKENS = 256
Whose: TypeAlias = Literal["target", "drafter"]


class BlockCopier:
    """Copies the target's pages, or those in the drafter's slot. It compiles at construction.

    On the host a block is a list of arrays `[devices, tokens, bytes]`, one for each leaf of each pool. It moves
    in pieces of `width` tokens, which is less than a block only where a ring of pages has little room.
    """

    def __init__(self, runner: Runner, whose: Whose) -> None:
        self._runner, self._slot = runner, "kv" if whose == "target" else "drafter"
        self._devices, store = runner.params.target.parallel.devices, runner.decoder.store
        self._pages = runner.capacity.pages if whose == "target" else runner.capacity.drafter_pages
        self.width = BLOCK_TOKENS
        if whose == "target" and not store.is_resident:
            self.width = 2 ** int(math.log2(min(BLOCK_TOKENS, runner.capacity.widest, store.chunk_size)))

        table = getattr(one_row(store, runner.capacity), whose)
        arguments = runner.params, runner.state, table, np.int32(0)
        read = jax.jit(self._read).trace(*arguments)
        self._leaves, self._structure = jax.tree.flatten(read.out_info)
        self._token_bytes = [
            each.size * each.dtype.itemsize // self._devices // self.width for each in self._leaves
        ]
        self.block_bytes = self._devices * BLOCK_TOKENS * sum(self._token_bytes)
        write = jax.jit(self._write, donate_argnums=1, out_shardings=state_layout(runner.params, runner.state))
        self.read_program = read.lower().compile()
        self.write_program = write.lower(*arguments, read.out_info, np.zeros(2, np.int32)).compile()

    def read(self, table: PageTable, start: int) -> list[np.ndarray]:
        """Returns the piece from `start` on, for the table's one row."""
        piece = self.read_program(self._runner.params, self._runner.state, table, np.int32(start))
        leaves = jax.device_get(jax.tree.leaves(piece))
        return [each.view(np.uint8).reshape(self._devices, self.width, -1) for each in leaves]

    def write(self, table: PageTable, start: int, data: np.ndarray, wanted: range) -> None:
        """Writes the `wanted` positions of the block from `start` on, given its arrays' bytes in a row."""
        runner, ends = self._runner, self._devices * BLOCK_TOKENS * np.cumsum(self._token_bytes)
        arrays = [each.reshape(self._devices, BLOCK_TOKENS, -1) for each in np.split(data, ends[:-1])]
        for offset in range(0, BLOCK_TOKENS, self.width):
            first = start + offset
            kept = np.array([max(first, wanted.start), min(first + self.width, wanted.stop)], np.int32)
            if kept[0] < kept[1]:
                leaves = (
                    each[:, offset : offset + self.width].view(like.dtype).reshape(like.shape)
                    for each, like in zip(arrays, self._leaves, strict=True)
                )
                piece = jax.tree.unflatten(self._structure, leaves)
                runner.state = self.write_program(
                    runner.params, runner.state, table, np.int32(first), piece, kept
                )
        runner.state.cached.block_until_ready()  # Otherwise blocks would pile up on the device.

    def _is_paged(self, node: Any) -> bool:
        """A drafter may keep other KV in the same form, such as a ring for each row."""
        shape = self._devices * self._pages, self._runner.capacity.page_size
        return isinstance(node, PagedKV) and (node.pools[0].num_pages, node.page_size) == shape

    def _read(self, params: Params, state: State, table: PageTable, start: Int[Array, ""]) -> list[Block]:
        caches = filter(self._is_paged, jax.tree.leaves(getattr(state, self._slot), self._is_paged))
        return [kv.read_block(params.target, table, start, self.width) for kv in caches]

    def _write(
        self,
        params: Params,
        state: State,
        table: PageTable,
        start: Int[Array, ""],
        blocks: list[Block],
        kept: Int[Array, " 2"],
    ) -> State:
        each = iter(blocks)

        def written(node: Any) -> Any:
            if not self._is_paged(node):
                return node
            return node.write_block(params.target, table, start, next(each), kept)

        slot = jax.tree.map(written, getattr(state, self._slot), is_leaf=self._is_paged)
        return replace(state, **{self._slot: slot})
