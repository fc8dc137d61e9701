"""Decides what a seeded request needs to give the same tokens each time, even if it is preempted.

Sampled tokens depend on the drafts, unless the request is coupled. Coupling keeps fewer drafts, so it is used
only where the drafts cannot be made to repeat.
"""

from specjax.core.decoder import Decoder
from specjax.core.state import Params
from specjax.engine.core_request import CoreRequest
from specjax_kernels import Quantization


def drafts_vary(decoder: Decoder, params: Params) -> bool:
    """Whether clocks, other rows, earlier outputs or the prefix cache can change a request's drafts."""
    # A mixed pass drafts with the real weights and any other with rounded ones, so other rows decide which.
    may_round = decoder.needs.mixed_passes and isinstance(params.target.for_drafts().weight_dtype, Quantization)
    # Other rows decide how much of a row's history streams, and so which blocks its drafts can choose from.
    may_stream = not decoder.store.is_resident and decoder.on_device(params).block > 0
    is_shared = decoder.needs.may_lag or decoder.needs.output_cache or may_round or may_stream
    return is_shared or not decoder.schedule_in_use.is_fixed


def depends_on_drafts(decoder: Decoder, request: CoreRequest) -> bool:
    """Whether a request must repeat its tokens, and other drafts would change them."""
    sampling, has_drafts = request.sampling, request.max_drafts and decoder.max_drafts
    return bool(request.is_seeded and has_drafts and sampling.temperature and not sampling.coupled)


def must_replay(decoder: Decoder, request: CoreRequest) -> bool:
    """Whether a request has to resume by decoding its output again, since a prefill would change its drafts."""
    return depends_on_drafts(decoder, request) and decoder.needs.same_rounds
