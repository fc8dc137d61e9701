"""Which pages of KV one request can take over from another."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

import numpy as np

from specjax.core.decoder import Decoder
from specjax.engine.request_state import RequestState
from specjax.kv.allocator import Prefix
from specjax.kv.capacity import Capacity
from specjax.models.rope import DynamicScaling, Rope


@dataclasses.dataclass(frozen=True)
class Prefixes:
    """A page's key is a hash of the request's salt and of all the tokens up to the page's end."""

    decoder: Decoder
    capacity: Capacity
    ropes: Sequence[Rope]  # of every model that has pages

    def wanted(self, job: RequestState) -> Prefix:
        needs = self.decoder.needs
        return Prefix(self._keys(job, job.prompt[: -needs.prompt_tokens]), needs_drafters=needs.own_pages)

    def offered(self, job: RequestState) -> list[bytes]:
        """The KV from a lossy verification is not what a prefill of the same tokens would give."""
        return self._keys(job, job.prompt + (job.output if self.decoder.lossless else []))

    def _keys(self, job: RequestState, tokens: Sequence[int]) -> list[bytes]:
        dynamic = (rope.scaling for rope in self.ropes if isinstance(rope.scaling, DynamicScaling))
        stretched = any(len(job.prompt) > scaling.original_length for scaling in dynamic)
        length = len(job.prompt) if stretched else 0  # It then sets the angles.
        digest = hashlib.sha256(json.dumps([job.request.cache_salt, length]).encode())
        size, keys = self.capacity.page_size, []
        for page in np.array(tokens[: len(tokens) // size * size], np.int32).reshape(-1, size):
            digest.update(page.tobytes())
            keys.append(digest.digest())
        return keys
