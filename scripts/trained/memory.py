"""Measures memory adaptors on long passages, with SmolLM2-135M drafting for 360M."""

import argparse
import functools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

import specjax
from scripts.common.decoding import Decoding, Rounds
from scripts.common.long_prompts import LONGEST, SUMMARY, Models, source
from scripts.common.smollm2 import MEDIUM, SMALL
from scripts.common.states import drafter_bytes
from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio, interleave
from specjax import Decoder, FixedLength, ModelDrafter, Params, Sampling
from specjax.engine.preset import WINDOW_ON_A_CPU
from specjax.networks.folder import open_drafter
from specjax.networks.layers import for_decoding
from specjax.utils.files import read_text
from specjax_train.memory import MemoryTask

DRAFTS = 4
TURN = 16  # tokens
draft = jax.jit(specjax.draft, donate_argnames="state")


class Turn(NamedTuple):
    rounds: Rounds
    seconds_per_draft: float

    @property
    def seconds_per_round(self) -> float:
        return self.rounds.seconds / len(self.rounds.infos)


def with_baselines(pair: Params, folders: Sequence[Path]) -> dict[str, tuple[Decoder, Params]]:
    """Returns a method for each adaptor and for what it is compared with."""
    small, checkpoint = pair.drafter, source(SMALL).checkpoint
    adaptors = {
        each.name: open_drafter(each).read(checkpoint, small.dtype, small.backend, 1) for each in folders
    }
    first = adaptors[folders[0].name]
    copied = MemoryTask(first.config, recompute=False).copied(checkpoint.open_weights(), None)
    adaptors["untrained"] = jax.device_put(for_decoding(first, copied.__getitem__, small.backend, small.dtype))
    entries = int(first.config.compression.entries(LONGEST)) + first.config.window
    drafters = {
        "full KV": ModelDrafter(),
        "a window of equal memory": ModelDrafter(window=entries - ModelDrafter.sinks),
        "its sinks and window alone": ModelDrafter(window=first.config.window, sinks=first.config.sinks),
        f"draft_window={WINDOW_ON_A_CPU}": ModelDrafter(window=WINDOW_ON_A_CPU),
    }
    methods = {"plain": (Decoder(), pair)}
    methods |= {name: (Decoder(each, FixedLength(DRAFTS)), pair) for name, each in drafters.items()}
    compressed = Decoder(specjax.MemoryDrafter(), FixedLength(DRAFTS))
    return methods | {name: (compressed, Params(pair.target, (small, each))) for name, each in adaptors.items()}


def take_turn(method: Decoding, tokens: int) -> Turn:
    """Times one round's drafts by themselves, drops them, and then decodes up to so many tokens."""
    start = time.perf_counter()
    method.state, proposal = jax.block_until_ready(draft(method.decoder, method.params, method.state))
    seconds = time.perf_counter() - start
    return Turn(method.run_until(tokens), seconds / max(1, int(proposal.counts.sum())))


def measure(arguments: argparse.Namespace) -> None:
    models, most, endless = Models(MEDIUM, SMALL), arguments.max_tokens, Sampling(ignore_eos=True)
    methods = with_baselines(models.params, arguments.drafters)
    turns, same = {name: list[Turn]() for name in methods}, dict.fromkeys(methods, 0)
    rounds = {name: list[Rounds]() for name in methods}
    for text in models.excerpts([read_text(arguments.book)], [LONGEST] * arguments.prompts):
        passage, running = models.prefill(text), {}
        for name, (decoder, params) in methods.items():
            state = models.start(decoder, [passage], [SUMMARY], most, endless, params)
            running[name] = Decoding(decoder, params, draft(decoder, params, state)[0]).compile()
        sides = {name: functools.partial(take_turn, each) for name, each in running.items()}
        for taken in zip(*interleave(sides, range(TURN, most + 1, TURN)).values(), strict=True):
            for name, turn in zip(methods, taken, strict=True):
                rounds[name].append(turn.rounds)
                if all(each.rounds.infos for each in taken):  # A long burst may have done the next turn's work.
                    turns[name].append(turn)
        for name, each in running.items():
            rounds[name].append(each.run_until(most))
        for name, each in running.items():
            same[name] += each.outputs() == running["plain"].outputs()

    # Only times are medians. A turn's few rounds keep too varied a number of drafts for a median of speeds.
    steps = {name: [each.seconds_per_draft for each in own] for name, own in turns.items()}
    times = {name: [each.seconds_per_round for each in own] for name, own in turns.items()}
    costs = "Draft step, ms", "Of full KV's", "Round, in plain steps"
    print_header("Drafter", "KV, MB", "Accepted length", *costs, "Speed-up", "Plain's tokens")
    for name in list(methods)[1:]:
        accepted, cost = Rounds.joined(rounds[name]).accepted_length, Ratio.of(times[name], times["plain"])
        print_row(
            name,
            f"{drafter_bytes(*methods[name], LONGEST) / 1e6:.1f}",
            f"{accepted:.2f}",
            f"{1e3 * statistics.median(steps[name]):.1f}",
            Ratio.of(steps[name], steps["full KV"]),
            cost,
            f"{accepted / cost.median:.2f}",
            f"{same[name]} of {arguments.prompts}",
        )
