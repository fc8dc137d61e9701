"""What an evaluation stores: a record for each batch of requests, which holds a trial for each method."""

from typing import Any, NamedTuple, TypeAlias

Record: TypeAlias = dict[str, Any]

VERSION = 2  # of an evaluation's files
BASELINE = "plain"  # It always runs, and a trial's speed-ups are over it.

# How a record's times were taken.
PREFILL_FIRST, STEADY_LOAD = "prefill first", "steady load"
OLD_TIMING = "prefill mixed in"  # Version 1 decoded between the prompts of a batch.


class Key(NamedTuple):
    """Which batch of requests a record is of."""

    data: str
    context: int | None  # as it was asked for
    batch_size: int
    repeat: int
    heat: int  # the batch's number within its pass over the data

    @classmethod
    def of(cls, record: Record) -> "Key":
        return cls(*(record[name] for name in cls._fields))
