"""Keeps the KV of prompts on disk between runs, in blocks that suit any method, page size and store."""

import dataclasses
import importlib.metadata
import json
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from specjax.core.state import networks_in
from specjax.engine.block_copier import BLOCK_TOKENS, BlockCopier, Whose
from specjax.engine.core_request import CoreRequest
from specjax.engine.prefixes import chained_hashes, request_identity
from specjax.engine.programs import trace_program
from specjax.engine.rounding import map_models
from specjax.engine.runner import Runner
from specjax.kv import disk
from specjax.kv.allocator import Allocator
from specjax.kv.disk import BlockFolder, Key
from specjax.kv.tables import PageTable
from specjax.models.digest import loaded_digest
from specjax.models.transformer import Model
from specjax.utils.progress import say

LOADING_COST = BLOCK_TOKENS // 4  # A block counts as this many of the tokens that are prefilled between bursts.
SPARE_BLOCKS = 3  # that a step may store beyond one chunk's, while other rows wait for it


class BlockKeys:
    """Makes the keys of the KV that some weights compute. It hashes all of them at construction."""

    def __init__(self, weights: Any, lookahead: int = 0) -> None:
        self._lookahead = lookahead
        # The copy and the small head never touch this KV, so engines with and without them share entries.
        weights = map_models(
            lambda model: replace(model, draft_weights=None, likely_head=None, canary=None), weights
        )
        self._ropes = [each.config.rope for each in networks_in(weights) if isinstance(each, Model)]
        versions = disk.VERSION, importlib.metadata.version("specjax")
        self._identity = json.dumps([*versions, jax.devices()[0].device_kind, loaded_digest(weights)]).encode()

    def of(self, request: CoreRequest) -> list[Key]:
        """Returns a key for each whole block of the prompt. Output, which may be lossy, is never stored."""
        identity = self._identity + request_identity(request, self._ropes)
        hashes = chained_hashes(identity, request.prompt, BLOCK_TOKENS, self._lookahead)
        return [Key(*each) for each in enumerate(hashes)]


@dataclasses.dataclass
class Chain:
    """One running request's blocks in one cache."""

    keys: list[Key]
    table: PageTable  # of its row alone
    used: int  # when it was admitted, by `time.time_ns`
    unstored: deque[Key] = dataclasses.field(default_factory=deque)
    pieces: list[list[np.ndarray]] = dataclasses.field(default_factory=list)  # so far, of the first of those


class PromptCache:
    """Fills a new row's pages from a folder, and stores the blocks that the folder lacked as they are computed.

    The work comes in short steps, so that other rows decode meanwhile.
    """

    def __init__(self, folder: BlockFolder, runner: Runner, allocator: Allocator) -> None:
        self.folder, self._runner, self._allocator = folder, runner, allocator
        self.weights_changed()
        self._copiers = {whose: BlockCopier(runner, whose) for whose in self._keys}
        decoder, params, self._catch_up_program = runner.decoder, runner.params, None
        # A drafter that reads only tokens can be shown them with no pass of the target.
        if (
            (drafter := decoder.drafter) is not None
            and (drafter.needs.own_pages or drafter.needs.prompt_tokens > 1)
            and not (drafter.hidden_layers(params) or drafter.query_layers(params.target.config))
        ):
            traced = trace_program("catch_up", decoder, params, runner.state, runner.chunk)
            self._catch_up_program = traced.lower().compile()
        if (least := self._copiers["target"].block_bytes + disk.HEADER.size) > folder.most_bytes:
            say(f"no prompt will be stored, since one block takes {least:,} bytes; raise prompt_cache_bytes")
        self._chains: dict[CoreRequest, dict[Whose, Chain]] = {}
        self._restoring: dict[CoreRequest, Iterator[int]] = {}

    def weights_changed(self) -> None:
        """Keys later requests by the runner's present weights."""
        params = self._runner.params
        self._keys: dict[Whose, BlockKeys] = {"target": BlockKeys(params.target)}
        if (own := self._runner.decoder.paged_cache(params)) and own.weights is not None:
            self._keys["drafter"] = BlockKeys(own.weights, self._runner.decoder.needs.lookahead)

    def admit(self, request: CoreRequest, row: int) -> None:
        """Takes on a request that has just been given its pages. `restore` then puts it into its row."""
        tables, now, self._chains[request] = self._allocator.row_tables(row), time.time_ns(), {}
        for whose, keys in self._keys.items():
            if size := self._copiers[whose].block_bytes:
                fitting = keys.of(request)[: self.folder.most_bytes // (size + disk.HEADER.size)]
                self._chains[request][whose] = Chain(fitting, getattr(tables, whose), now)
                self.folder.mark_used(fitting, now)
        self._restoring[request] = self._restore(request, row)

    def restore(self, request: CoreRequest) -> int:
        """Does a step of the work, and returns its cost in tokens of prefill, or 0 once there is no more."""
        return next(self._restoring[request], 0)

    def store(self, running: dict[CoreRequest, int]) -> None:
        """Stores what these rows have computed. Call it after each pass, since a ring soon overwrites that."""
        most = None if len(running) == 1 else self._runner.chunk // BLOCK_TOKENS + 1 + SPARE_BLOCKS
        for request, chains in self._chains.items():
            for chain in chains.values():
                if not self.folder.takes_writes:
                    chain.unstored.clear()
            if any(chain.unstored for chain in chains.values()):
                cached = dict(zip(("target", "drafter"), self._runner.cached(running[request]), strict=True))
                for whose, chain in chains.items():
                    self._store(chain, self._copiers[whose], cached[whose], most)

    def release(self, request: CoreRequest, has_failed: bool) -> None:
        """Forgets a request. If it has failed its blocks may hold NaN, so they are deleted."""
        self._restoring.pop(request, None)
        for chain in self._chains.pop(request, {}).values():
            if has_failed:
                self.folder.discard(chain.keys)

    def clear(self) -> None:
        self._chains.clear()
        self._restoring.clear()

    def _restore(self, request: CoreRequest, row: int) -> Iterator[int]:
        """The drafter must see the tokens from `start` on, and the target must run those from `end` on."""
        runner, decoder, tables = self._runner, self._runner.decoder, self._allocator.row_tables(row)
        shared, drafters = int(tables.target.reused[0]), int(tables.drafter.reused[0])
        length = 0 if request.needs_scores else request.prefill_length
        start = length - decoder.needs.prompt_tokens
        drafters = yield from self._load(request, "drafter", drafters, start)
        start = min(start, drafters) if decoder.needs.own_pages else start
        end = start
        if self._catch_up_program is not None:
            others = max(each.needs.prompt_tokens for each in decoder.parts if each is not decoder.drafter)
            end = length - others
        end = yield from self._load(request, "target", shared, end)
        start = max(shared, min(start, end))

        self._allocator.set_reused(row, start, min(drafters, start))
        runner.admit(row, request, self._allocator.page_tables)
        for at in range(start, end, runner.chunk):
            assert self._catch_up_program is not None
            rows, counts = np.array([[row], [min(runner.chunk, end - at)]], np.int32)
            runner.state = self._catch_up_program(runner.params, runner.state, rows, counts)
            runner.state.cached.block_until_ready()
            yield runner.chunk
        request.found(end)

    def _load(self, request: CoreRequest, whose: Whose, held: int, end: int) -> Generator[int, None, int]:
        """Loads the tokens from `held` to `end` as far as the folder has them. Returns how many are held."""
        if (chain := self._chains[request].get(whose)) is None:
            return held
        copier, first = self._copiers[whose], held // BLOCK_TOKENS
        wanted = chain.keys[first : -(-end // BLOCK_TOKENS)] if held < end else []
        for key, data in zip(wanted, self.folder.read(wanted, copier.block_bytes), strict=False):
            start = key.place * BLOCK_TOKENS
            copier.write(chain.table, start, data, range(held, end))
            held = min(start + BLOCK_TOKENS, end)
            yield LOADING_COST
        # Those from a miss on are all written again, which mends any damage among them.
        tried = set(wanted)
        chain.unstored.extend(
            key
            for key in chain.keys
            if (min((key.place + 1) * BLOCK_TOKENS, end) > held if key in tried else not self.folder.has(key))
        )
        return held

    def _store(self, chain: Chain, copier: BlockCopier, cached: int, most: int | None) -> None:
        stored = 0
        while chain.unstored and stored != most:
            start = chain.unstored[0].place * BLOCK_TOKENS + len(chain.pieces) * copier.width
            if start + copier.width > cached:
                return
            chain.pieces.append(copier.read(chain.table, start))
            if len(chain.pieces) * copier.width == BLOCK_TOKENS:
                pieces, chain.pieces, stored = chain.pieces, [], stored + 1
                joined = [
                    np.concatenate(each, 1) if each[1:] else each[0] for each in zip(*pieces, strict=True)
                ]
                self.folder.write(chain.unstored.popleft(), joined, chain.used)
