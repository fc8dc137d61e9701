"""Gives requests the log-probabilities of their prompts, a pass of prefill at a time."""

from collections.abc import Mapping

import jax
import numpy as np

from specjax.engine.core_request import CoreRequest
from specjax.engine.results import PromptLogprob
from specjax.engine.runner import Runner


def add_scores(runner: Runner, served: Mapping[CoreRequest, int], hidden: jax.Array) -> None:
    """`served` has the tokens that the pass ran of each request, whose `unread` does not yet count them."""
    labels, places, first = np.full(len(hidden), -1, np.int32), dict[CoreRequest, range](), 0
    for request, count in served.items():
        # A resumed request runs some tokens again.
        start, scored = request.prefill_length - request.unread, len(request.scores)
        if request.needs_scores and (following := request.prompt[scored + 1 : start + count + 1]):
            at = first + scored - start
            places[request] = range(at, at + len(following))
            labels[places[request]] = following
        first += count
    if not places:
        return
    (own, ids, values), ranks = runner.score(hidden, labels, max(each.prompt_logprobs or 0 for each in places))
    for request, span in places.items():
        for at in span:
            top = dict(zip(ids[at, : request.prompt_logprobs].tolist(), values[at].tolist(), strict=False))
            request.scores.append(
                PromptLogprob(token_id=int(labels[at]), logprob=float(own[at]), top=top, rank=int(ranks[at]))
            )
