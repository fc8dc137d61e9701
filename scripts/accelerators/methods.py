"""The methods that the report times, and the acceptance that real weights showed for each on a CPU."""

from typing import Any, NamedTuple

from scipy.optimize import brentq

from specjax.auto.one_of import OneOf
from specjax.core.drafter import Drafter
from specjax.drafters import ModelDrafter, QuantizedDrafter, SuffixDrafter, TopTokenDrafter


def expected_tokens(rate: Any, drafts: Any) -> Any:
    """Returns the mean tokens of a round, if each draft is kept at this rate once those before it are."""
    return (1 - rate ** (drafts + 1)) / (1 - rate)


class Measured(NamedTuple):
    """An accepted length from the docs. If its rounds could have fewer drafts, `rate` is an underestimate."""

    accepted_length: float
    drafts: int
    source: str

    @property
    def rate(self) -> float:
        return float(brentq(lambda rate: expected_tokens(rate, self.drafts) - self.accepted_length, 0, 0.999))


ACCEPTANCE = {
    "draft": Measured(2.50, 3, "docs/methods.md: a draft model with a window of 2,048"),
    "dustin": Measured(2.49, 3, "docs/methods.md: a draft model with no window, verified in full"),
    "window": Measured(3.46, 4, "docs/choosing.md: 1.7B alone, int4, at 7,680"),
    "sparsespec-l": Measured(4.25, 5, "docs/choosing.md: 1.7B alone, int4, at 7,680"),
    "aspire": Measured(3.36, 5, "docs/choosing.md: 1.7B alone, int4, at 7,680"),
    "self": Measured(3.88, 5, "docs/performance.md: 1.7B on Spec-Bench"),
    "ngram": Measured(1.51, 4, "docs/performance.md: 1.7B on Spec-Bench's summaries"),
    "suffix": Measured(1.73, 32, "docs/performance.md: 1.7B on Spec-Bench's summaries"),
    "hspec": Measured(2.30, 3, "docs/performance.md: a briefly trained drafter on GSM8K"),
    "dflash": Measured(2.06, 3, "docs/performance.md: a briefly trained drafter on GSM8K"),
    "memory": Measured(2.04, 4, "docs/performance.md: 135M drafting for 360M at 7,680"),
}
# Each of `auto`'s drafters has the rate of the method that it comes from.
IN_AUTO = {
    SuffixDrafter: "suffix",
    ModelDrafter: "draft",
    TopTokenDrafter: "sparsespec-l",
    QuantizedDrafter: "self",
}


class Method(NamedTuple):
    preset: str
    acceptance: str | None  # a key of `ACCEPTANCE`, or "auto". None rejects every draft.
    settings: dict[str, Any]

    @property
    def looks_up(self) -> bool:
        return self.preset in ("ngram", "suffix")

    def rates(self, drafter: Drafter | None) -> tuple[float, ...]:
        """Returns the rate of each of the drafter's sources."""
        if self.acceptance is None:
            return (0.0,) * (len(drafter.sources) if isinstance(drafter, OneOf) else 1)
        if not isinstance(drafter, OneOf):
            return (ACCEPTANCE[self.acceptance].rate,)
        names = (
            next(name for kind, name in IN_AUTO.items() if isinstance(each, kind)) for each in drafter.sources
        )
        return tuple(ACCEPTANCE[name].rate for name in names)


def fixed(preset: str, like: str | None = None, **settings: Any) -> Method:
    """Drafts as many tokens as were measured. Random weights would mislead a schedule that reads confidence."""
    return Method(preset, like or preset, {"draft_length": ACCEPTANCE[like or preset].drafts} | settings)


STREAMED = {"offload": "always", "overlap": "never", "zero_copy": "never"}
RESIDENT = {
    "plain": Method("plain", None, {}),
    "sparsespec-l": fixed("sparsespec-l", int4="drafter"),
    "dustin": fixed("dustin"),
    "draft": fixed("draft"),
    "auto": Method("auto", "auto", {}),
    "aspire": fixed("aspire", int4="drafter"),
    "window": fixed("window", int4="drafter"),
    "self": fixed("self"),
    "hspec": fixed("hspec"),
    "dflash": fixed("dflash"),
    "eagle3": fixed("eagle3", "draft"),  # No EAGLE-3 has been measured, so it gets a draft model's rate.
    "memory": fixed("memory"),
    "ngram": fixed("ngram"),
    "suffix": fixed("suffix", draft_length=4),
}
OTHER_STREAMING = {
    "specstream, zero copy": fixed("specstream", "draft", **STREAMED | {"zero_copy": "always"}),
    "specstream, full restore": fixed("specstream", "draft", **STREAMED, full_restore=True),
}
IDLE_AUTO = "auto, no draft kept"
METHODS = {
    **RESIDENT,
    "specstream": fixed("specstream", "draft", **STREAMED),
    **OTHER_STREAMING,
    IDLE_AUTO: Method("auto", None, {}),
}
