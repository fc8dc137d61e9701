"""The most that sparse self-drafting could gain, if every pass ran at the device's measured ceilings."""

import functools
import statistics
from typing import NamedTuple

import jax

from scripts.common.timing import interleave, seconds
from specjax import Model
from specjax.calibration.timing import make_case, one_pass, zeroed_kv
from specjax.kv.sizes import bytes_per_token
from specjax.models.sizes import active_weights, weight_bytes

MANY, REPEATS = 48, 5  # tokens in a pass that arithmetic bounds; timings of each pass
MOST_DRAFTS = 8


class Ceilings(NamedTuple):
    """Seconds, from passes with no context. Those for attention are scaled by its bytes and its operations."""

    read: float  # the weights once
    token: float  # one token's arithmetic
    draft_read: float
    draft_token: float
    key: float  # reading one token's KV
    pair: float  # the arithmetic of one query and one key

    def one_pass(self, batch: int, tokens: int, keys: float, drafting: bool = False) -> float:
        """Within a kernel, reading and arithmetic are taken to overlap perfectly."""
        read, token = (self.draft_read, self.draft_token) if drafting else (self.read, self.token)
        return max(read, batch * tokens * token) + batch * keys * max(self.key, tokens * self.pair)

    def plain_speed(self, batch: int, context: int) -> float:
        return batch / self.one_pass(batch, 1, context)

    def drafting_speed(self, batch: int, context: int, share: float, acceptance: float) -> float:
        """Returns the tokens a second at the best number of drafts, each of which reads a `share` of the KV."""
        draft = self.one_pass(batch, 1, share * context, drafting=True)
        return max(
            batch
            * sum(acceptance**kept for kept in range(drafts + 1))
            / (drafts * draft + self.one_pass(batch, drafts + 1, context))
            for drafts in range(1, MOST_DRAFTS + 1)
        )


def measure_ceilings(target: Model) -> Ceilings:
    def timed(model: Model, tokens: int, _: int) -> float:
        case, kv = make_case(1, 1, tokens, tokens, 0), jax.block_until_ready(zeroed_kv(model, 1))
        return seconds(lambda: jax.block_until_ready(one_pass(model, kv, case.table, case.inputs))) / tokens

    models = target, target.for_drafts()
    sides = {
        (at, tokens): functools.partial(timed, each, tokens)
        for at, each in enumerate(models)
        for tokens in (1, MANY)
    }
    read, token, *drafts = map(statistics.median, interleave(sides, range(1 + REPEATS), warm_up=1).values())
    parallel, config = target.parallel, target.config
    key = read * bytes_per_token(parallel, target.kv_dtype) / weight_bytes(parallel, target.dtype)
    pair = token * 2 * config.num_layers * config.num_heads * config.head_dim / active_weights(parallel)
    return Ceilings(read, token, drafts[0], drafts[1], key, pair)
