"""What is compared with what. The methods of one heat are in memory together, and take turns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from scripts.common.smollm2 import LARGE, MEDIUM, SMALL

LONG = "HuggingFaceTB/SmolLM3-3B"
BOOKS = "pride_and_prejudice", "frankenstein", "sherlock_holmes"
START = 20_000  # characters into a book. Nothing was tuned on the first half of any.
QUESTIONS = (
    "Write a detailed summary of the text above.",
    "Which people appear in the text above, and what do we learn about each of them? Answer in detail.",
    "What are the most important events in the text above, and why do they matter? Answer in detail.",
)


class Method(NamedTuple):
    settings: Mapping[str, Any]  # of its `Engine`
    baseline: str | None = None  # its paper's, by its name in the heat


class Heat(NamedTuple):
    title: str
    model: str
    methods: Mapping[str, Method]  # besides `plain`
    contexts: Mapping[int, int]  # the number of batches to run at each
    batch: int = 1
    books: tuple[str, ...] = BOOKS
    has_cap: bool = False  # whether arithmetic bounds it, so that the ceilings are shown

    def prompts(self, turn: int) -> list[tuple[str, str]]:
        """Returns a batch's books and questions. The books take turns, and the questions do so more slowly."""
        rows = range(turn * self.batch, (turn + 1) * self.batch)
        return [
            (self.books[at % len(self.books)], QUESTIONS[at // len(self.books) % len(QUESTIONS)]) for at in rows
        ]


def method(name: str, baseline: str | None = None, **settings: Any) -> Method:
    return Method({"method": name, **settings}, baseline)


def in_int4(name: str, baseline: str | None = None, **settings: Any) -> Method:
    return method(name, baseline, int4="drafter", **settings)


def with_135m(name: str, baseline: str | None = None, **settings: Any) -> Method:
    return method(name, baseline, draft_model=SMALL, int8="drafter", **settings)


STREAMED: dict[str, Any] = {"offload": "always"}
INT4_DRAFTS = {"sparsespec-l, int4": in_int4("sparsespec-l"), "aspire, int4": in_int4("aspire")}
HEATS = {
    "self-drafts": Heat(
        "1.7B alone",
        LARGE,
        {
            "window, int4": in_int4("window"),
            **{name: each._replace(baseline="window, int4") for name, each in INT4_DRAFTS.items()},
            "auto": method("auto"),
        },
        {7680: 6, 4096: 1, 1024: 1},
    ),
    "draft-model": Heat(
        "1.7B with 135M",
        LARGE,
        {
            "draft": with_135m("draft"),
            "dustin (lossy)": with_135m("dustin", "draft"),
            "auto": method("auto", draft_model=SMALL),
        },
        {7680: 6, 4096: 1, 1024: 1},
    ),
    "16-bit": Heat(
        "1.7B alone, with 16-bit drafts",
        LARGE,
        {"sparsespec-l": method("sparsespec-l"), "aspire": method("aspire")},
        {7680: 2, 4096: 1, 1024: 1},
    ),
    "batch": Heat(
        "1.7B in a batch of 3, with 16-bit drafts",
        LARGE,
        {"sparsespec-l": method("sparsespec-l"), "aspire": method("aspire")},
        {7680: 2},
        batch=3,
        has_cap=True,
    ),
    "batch-int4": Heat(
        "1.7B in a batch of 3",
        LARGE,
        {**INT4_DRAFTS, "aspire, int4, synchronized": in_int4("aspire", synchronized=True)},
        {7680: 2},
        batch=3,
        has_cap=True,
    ),
    "synchronized": Heat(
        "1.7B in a batch of 4",
        LARGE,
        {"synchronized": method("aspire", synchronized=True), "aspire": method("aspire", "synchronized")},
        {4096: 2},
        batch=4,
    ),
    "streamed": Heat(
        "1.7B with history in host memory",
        LARGE,
        {
            "full restore": with_135m("specstream", full_restore=True, **STREAMED),
            "specstream": with_135m("specstream", "full restore", **STREAMED),
            "sparsespec-l, int4": in_int4("sparsespec-l", "specstream", **STREAMED),
        },
        {7680: 3, 4096: 1},
    ),
    "3B": Heat(
        "SmolLM3-3B alone",
        LONG,
        {**INT4_DRAFTS, "auto": method("auto")},
        {16384: 3, 4096: 3},
        books=BOOKS[:1],
    ),
    "small": Heat(
        "360M with 135M",
        MEDIUM,
        {
            "draft, no window": method("draft", draft_model=SMALL, draft_window=0),
            "draft": method("draft", draft_model=SMALL),
            "memory": method("memory", "draft, no window", draft_model=SMALL, drafter="memory"),
            "sparsespec-l": method("sparsespec-l"),
        },
        {4096: 2, 1024: 2},
        books=BOOKS[::2],  # The adaptor trains on the other.
    ),
}
