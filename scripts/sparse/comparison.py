"""Methods take short turns at the same requests, and their figures go into one table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scripts.common.decoding import Decoding, Rounds
from scripts.common.long_prompts import Models, Passage
from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio, interleave
from specjax import Decoder

TURN = 16  # tokens for each row


class Run(NamedTuple):
    rounds: Rounds
    outputs: list[list[int]]


Comparison = Mapping[str, Run]  # what each method did with one batch


def compare(
    models: Models,
    decoders: Mapping[str, Decoder],
    passages: Sequence[Passage],
    questions: Sequence[str],
    max_tokens: int,
) -> Comparison:
    methods = {
        name: Decoding(each, models.params, models.start(each, passages, questions, max_tokens)).compile()
        for name, each in decoders.items()
    }
    goals = range(TURN, max_tokens + TURN, TURN)
    turns = interleave({name: each.run_until for name, each in methods.items()}, goals)
    return {name: Run(Rounds.joined(turns[name]), each.outputs()) for name, each in methods.items()}


def all_rounds(batches: Sequence[Comparison], name: str) -> Rounds:
    return Rounds.joined(each[name].rounds for each in batches)


def speedup(batches: Sequence[Comparison], name: str, baseline: str) -> Ratio:
    return Ratio.of(*([each[side].rounds.tokens_per_second for each in batches] for side in (name, baseline)))


def show(batches: Sequence[Comparison]) -> None:
    print_header(
        "Method", "Drafts", "Accepted length", "KV bytes of plain's", "Tokens/s", "Speed-up", "Plain's tokens"
    )
    for name in batches[0]:
        rounds = all_rounds(batches, name)
        same = [
            own == plain
            for each in batches
            for own, plain in zip(each[name].outputs, each["plain"].outputs, strict=True)
        ]
        print_row(
            name,
            f"{rounds.total('drafted') / rounds.verifications:.2f}",
            f"{rounds.accepted_length:.2f}",
            f"{rounds.kv_bytes_per_token / all_rounds(batches, 'plain').kv_bytes_per_token:.3f}",
            f"{rounds.tokens_per_second:.1f}",
            speedup(batches, name, "plain"),
            f"{sum(same)} of {len(same)}",
        )
