"""Decides which pages of KV one request can take over from another."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence

import numpy as np

from specjax.core.decoder import Decoder
from specjax.engine.core_request import CoreRequest
from specjax.kv.allocator import Prefix
from specjax.kv.capacity import Capacity
from specjax.models.rope import DynamicScaling, LongScaling, Rope


@dataclasses.dataclass(frozen=True)
class Prefixes:
    """Makes the keys of the prefix cache.

    A page's key is a hash of the weights' version, `request_identity` and all the tokens up to the page's end.
    Where a drafter's pages depend on later tokens, as EAGLE-3's do, it covers those too.
    """

    decoder: Decoder
    capacity: Capacity
    ropes: Sequence[Rope]  # of every model that has pages
    weights_version: int = 0  # It rises whenever the engine is given new weights.

    def wanted(self, request: CoreRequest) -> Prefix:
        """Returns the pages that a request may reuse.

        The last tokens are left out, since the parts must see them.
        """
        needs = self.decoder.needs
        end = 0 if request.needs_scores else request.prefill_length - needs.prompt_tokens + needs.lookahead
        reusable = request.tokens[: max(0, end)]
        return Prefix(self._keys(request, reusable), needs_drafters=needs.own_pages)

    def offered(self, request: CoreRequest) -> list[bytes]:
        """Returns the keys of the pages that others may take over from a request.

        A lossy verifier's output is left out, since its KV is not what a prefill of the same tokens gives.
        """
        return self._keys(request, request.tokens if self.decoder.lossless else request.prompt)

    def _keys(self, request: CoreRequest, tokens: Sequence[int]) -> list[bytes]:
        identity = b"%d" % self.weights_version + request_identity(request, self.ropes)
        return chained_hashes(identity, tokens, self.capacity.page_size, self.decoder.needs.lookahead)


def request_identity(request: CoreRequest, ropes: Sequence[Rope]) -> bytes:
    """Returns what two requests must have in common to share KV, besides the weights and the tokens."""
    dynamic = (rope.scaling for rope in ropes if isinstance(rope.scaling, DynamicScaling))
    # Past its original context, dynamic RoPE takes its angles from the prompt's length.
    is_stretched = any(len(request.prompt) > scaling.original_length for scaling in dynamic)
    fields = {"scope": request.cache_scope, "rope_length": len(request.prompt) if is_stretched else 0}
    switches = (rope.scaling.original_length for rope in ropes if isinstance(rope.scaling, LongScaling))
    if long_past := [length for length in switches if request.limit - 1 > length]:
        fields["long_rope"] = max(long_past)
    return json.dumps(fields).encode()


def chained_hashes(identity: bytes, tokens: Sequence[int], size: int, lookahead: int = 0) -> list[bytes]:
    """Returns, for each whole run of `size` tokens, a hash of the identity and all the tokens up to its end.

    Each hash also covers the `lookahead` tokens after its run, so a run that lacks them has none.
    """
    digest, hashes = hashlib.sha256(identity + np.array(tokens[:lookahead], np.int32).tobytes()), []
    tokens = tokens[lookahead:]
    for run in np.array(tokens[: len(tokens) // size * size], np.int32).reshape(-1, size):
        digest.update(run.tobytes())
        hashes.append(digest.digest())
    return hashes
