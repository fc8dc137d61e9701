"""A schedule for a drafter whose drafts cost almost nothing, and come with their chances."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.costs import Roofline, Work
from specjax.core.decoder import Decoder
from specjax.core.schedule import Schedule
from specjax.core.speed import chances_kept, speeds
from specjax.core.state import MAX_DRAFTS, Params, Proposal, State
from specjax.kv.sizes import keys_read
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part

# A draft that is this likely to be kept is always made. Little of its arithmetic is wasted, and it saves the
# overheads of a later round, which the roofline leaves out.
LIKELY = 0.75


@part
class LookupLength(Schedule):
    """Asks for `max_drafts` drafts, and verifies as many as give the most expected tokens for the round's time.

    Times are predicted from the model's shapes, so no length depends on a clock or on another row's text.
    """

    max_drafts: int = option(32, 1, MAX_DRAFTS)

    def __post_init__(self) -> None:
        check_fields(self)

    def narrower_widths(self, batch: int) -> tuple[int, ...]:
        return (4, 12) if batch <= 2 else (2, 8)  # Every row of a batch pays for the width.

    def plan(self, decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        return state, jnp.full_like(state.lengths, self.max_drafts)

    def trim(self, decoder: Decoder, params: Params, state: State, proposal: Proposal) -> Int[Array, " batch"]:
        shape = proposal.tokens.shape
        if proposal.chances is None or proposal.chances.shape != shape or proposal.probs is not None:
            raise SpecjaxError(
                f"LookupLength needs drafts that are not drawn at random, with chances of shape {list(shape)}; "
                "use a drafter such as SuffixDrafter()"
            )
        chances, times = jnp.where(proposal.offered, proposal.chances, 0.0), round_times(decoder, params, state)
        fastest = jnp.concatenate([1 / times[:, :1], speeds(chances, times[:, 1:])], axis=1).argmax(1)
        return jnp.maximum(fastest, (chances_kept(chances) >= LIKELY).sum(1)).astype(jnp.int32)


def round_times(decoder: Decoder, params: Params, state: State) -> Float[Array, "batch max_drafts+1"]:
    """Predicts the time of a round of no drafts, one draft and so on, as if every active row made as many."""
    target, batch, drafts = params.target, len(state.lengths), range(decoder.max_drafts + 1)
    widths = decoder.compiled_widths(batch, decoder.max_drafts)
    slots = batch * jnp.array([[1 + min(each for each in widths if each >= n) for n in drafts]], jnp.float32)
    work = Work.of_pass(
        1 + jnp.array([drafts], jnp.float32), keys_read(params.target.config, state.lengths)[:, None]
    )
    work = work.batched(state.active.sum().clip(1).astype(jnp.float32))
    work = work._replace(slots=slots, tokens=work.tokens if target.backend.skips_dead_rows else slots)
    return jnp.asarray(Roofline.predicted(target.parallel, target.weight_dtype, target.kv_dtype).time(work))
