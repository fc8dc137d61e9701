"""A schedule for a drafter that knows, before it drafts, how likely each of its guesses is."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.costs import Roofline, Work
from specjax.core.decoder import Decoder
from specjax.core.drafter import Lookup
from specjax.core.schedule import Schedule
from specjax.core.speed import chances_kept, speeds
from specjax.core.state import MAX_DRAFTS, Params, State
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part

# A draft that is this likely to be kept is always made. Little of its arithmetic is wasted, and it saves the
# overheads of a later round, which the roofline leaves out.
LIKELY = 0.75


@part
class LookupLength(Schedule):
    """Drafts as many of a `SuffixDrafter`'s guesses as give the most expected tokens for the round's time.

    Times are predicted from the model's shapes, so no length depends on a clock or on another row's text.
    """

    max_drafts: int = option(32, 1, MAX_DRAFTS)

    def __post_init__(self) -> None:
        check_fields(self)

    def check(self, decoder: Decoder) -> None:
        if not isinstance(decoder.drafter, Lookup):
            raise SpecjaxError("LookupLength needs a drafter that gives its chances, such as SuffixDrafter()")

    def narrower_widths(self, batch: int) -> tuple[int, ...]:
        return (4, 12) if batch <= 2 else (2, 8)  # Every row of a batch pays for the width.

    def plan(self, decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        assert isinstance(decoder.drafter, Lookup)
        # `propose` searches again with the same arguments, and XLA merges the two.
        chances = decoder.drafter.look_up(state, self.max_drafts).chances
        target, batch = params.target, len(chances)
        widths = decoder.compiled_widths(batch, self.max_drafts)
        drafts = range(self.max_drafts + 1)
        slots = batch * jnp.array([[1 + min(w for w in widths if w >= n) for n in drafts]], jnp.float32)
        tokens, keys = 1 + jnp.array([drafts], jnp.float32), state.lengths.astype(jnp.float32)[:, None]
        # Each row reckons as if the others drafted as many.
        work = Work.of_pass(tokens, keys).batched(state.active.sum().clip(1).astype(jnp.float32))
        work = work._replace(slots=slots, tokens=work.tokens if target.backend.skips_dead_rows else slots)
        times = jnp.asarray(Roofline.predicted(target.parallel, target.weight_dtype, target.dtype).time(work))
        fastest = jnp.concatenate([1 / times[:, :1], speeds(chances, times[:, 1:])], axis=1).argmax(1)
        likely = (chances_kept(chances) >= LIKELY).sum(1)
        return state, jnp.maximum(fastest, likely).astype(jnp.int32)
