"""What the command sets for XLA before JAX starts, where its user has not. The library sets none of it."""

from collections.abc import Mapping

from specjax.diagnostics import graphs
from specjax.utils.cards import FRACTION, Card, first_card, is_memory_open, outside_jax
from specjax.utils.free_memory import DEFAULT_PINNED_GIB, PINNED_AT_ONCE, PINNED_LIMIT, host_room

MOST_PERCENT = 94
# Of free host memory, and not all of it, since XLA rounds what it pins up to a power of two.
PINNED_SHARE = 0.75


def defaults(environment: Mapping[str, str], decodes: bool) -> dict[str, str]:
    """Returns the variables to set. There are none unless JAX is about to run on an NVIDIA card."""
    if (card := first_card(environment)) is None:
        return {}
    chosen, flags = {}, environment.get("XLA_FLAGS", "")
    if is_memory_open(environment) and (fraction := memory_fraction(card)):
        chosen[FRACTION] = f"{fraction:.2f}"
    pinned = int(PINNED_SHARE * host_room()) >> 33 << 3  # GiB, in steps of 8
    if pinned > DEFAULT_PINNED_GIB and not any(map(environment.get, (PINNED_LIMIT, PINNED_AT_ONCE))):
        chosen[PINNED_LIMIT] = str(pinned)
    if decodes and graphs.are_open(flags) and graphs.TRIAL.has_passed(card):
        chosen["XLA_FLAGS"] = graphs.with_flags(flags)
    return chosen


def memory_fraction(card: Card) -> float | None:
    """Leaves other processes what they hold. Whole percents keep the KV's size, and so the programs, steady."""
    if not card.total or card.free is None:
        return None
    percent = 100 * (card.free - outside_jax(card.total)) // card.total
    return min(max(percent, 1), MOST_PERCENT) / 100
