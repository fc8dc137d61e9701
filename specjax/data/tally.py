"""Counts what became of rows and files, so that none is left out silently."""

import collections
import dataclasses
from collections.abc import Iterator

LATER_TURNS = "turns left out of kept rows, for following an answer that the data lacks"
MOST_LINES = 20  # A reason may quote its row, and so be one of thousands.


@dataclasses.dataclass
class Tally:
    kept: int = 0
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    noted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first_places: dict[str, str] = dataclasses.field(default_factory=dict)

    def skip(self, reason: str, place: str | None = None) -> None:
        """Counts a row that is not used."""
        self.skipped[reason] += 1
        if place is not None:
            self.first_places.setdefault(reason, place)

    def note(self, what: str, place: str | None = None) -> None:
        """Counts anything else, such as a file that is left out."""
        self.noted[what] += 1
        if place is not None:
            self.first_places.setdefault(what, place)

    def lines(self) -> Iterator[str]:
        yield f"kept {self.kept} of {self.kept + self.skipped.total()} rows"
        yield from self.skips()
        yield from self.notes()

    def skips(self) -> Iterator[str]:
        for reason, count in (commonest := self.skipped.most_common(MOST_LINES)):
            yield f"skipped {count}: {reason}{self._first(reason)}"
        if others := self.skipped.total() - sum(count for _, count in commonest):
            yield f"skipped {others}: other reasons"

    def notes(self) -> Iterator[str]:
        for what, count in self.noted.most_common(MOST_LINES):
            yield f"{what}: {count}{self._first(what)}"

    def _first(self, key: str) -> str:
        return f" (first at {self.first_places[key]})" if key in self.first_places else ""
