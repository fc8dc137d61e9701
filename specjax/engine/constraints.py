"""Builds on the host the arrays that hold a batch's rows to their grammars."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from specjax.core.constrained import Constraints
from specjax.core.state import Proposal
from specjax.engine.core_request import CoreRequest
from specjax.text.matcher import Matcher, bitmask_bytes


def all_allowed(vocabulary: int, *shape: int) -> Any:
    return np.full((*shape, bitmask_bytes(vocabulary)), 255, np.uint8)


def unconstrained(tokens: Any, counts: Any, vocabulary: int) -> Any:
    batch, drafts = tokens.shape
    forced: Any = np.zeros(tokens.shape, bool)
    return Constraints(tokens.copy(), counts.copy(), forced, all_allowed(vocabulary, batch, drafts + 1))


def for_next_tokens(rows: Mapping[int, CoreRequest], batch: int, vocabulary: int) -> Any:
    """Returns the bitmasks for a pass without drafts. Each of these requests has a grammar."""
    bitmasks = all_allowed(vocabulary, batch)
    for row, request in rows.items():
        bitmasks[row] = caught_up(request).bitmask()
    return bitmasks


def for_round(rows: Mapping[int, CoreRequest], vocabulary: int, proposal: Proposal) -> Constraints:
    own = unconstrained(np.asarray(proposal.tokens), np.asarray(proposal.counts), vocabulary)
    for row, request in rows.items():
        drafts, most = own.tokens[row, : own.counts[row]].tolist(), min(request.max_drafts, own.tokens.shape[1])
        if proposal.plan:  # It has shared out the tokens of the pass.
            if not np.asarray(proposal.plan.verifying)[row]:
                continue
            most = len(drafts)
        walk = caught_up(request).walk(drafts, most)
        own.counts[row] = count = len(walk.drafts)
        own.tokens[row, :count], own.forced[row, :count] = walk.drafts, walk.forced
        own.bitmasks[row, : len(walk.bitmasks)] = walk.bitmasks
    return own


def caught_up(request: CoreRequest) -> Matcher:
    assert request.matcher is not None
    request.matcher.follow(request.output[: len(request.output) - request.behind])
    return request.matcher
