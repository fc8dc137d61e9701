"""Measures memory adaptors on long passages, with SmolLM2-135M drafting for 360M."""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

import specjax
from scripts.common.decoding import Decoding, Rounds
from scripts.common.long_prompts import CONTEXT, LONGEST, SUMMARY, Models, source
from scripts.common.smollm2 import MEDIUM, SMALL
from scripts.common.states import drafter_bytes
from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio, interleave
from specjax import Decoder, FixedLength, Params, Sampling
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


def with_baselines(pair: Params, folders: Sequence[Path]) -> dict[str, tuple[Decoder, Params]]:
    """Returns a method for each adaptor and for what it is compared with."""
    small, checkpoint = pair.drafter, source(SMALL).checkpoint
    adaptors = {
        each.name: open_drafter(each).read(checkpoint, small.dtype, small.backend, 1) for each in folders
    }
    first = adaptors[folders[0].name]
    copied = MemoryTask(first.config, recompute=False).copied(checkpoint.open_weights(), [])
    # At a ratio as large as the context, no memory slot is ever written.
    for name, ratio in {"untrained": first.config.ratio, "sinks and window": CONTEXT}.items():
        adaptors[name] = jax.device_put(for_decoding(first, copied.__getitem__, small.backend, small.dtype))
        adaptors[name].config = dataclasses.replace(first.config, ratio=ratio)
    compressed = Decoder(specjax.MemoryDrafter(), FixedLength(DRAFTS))
    methods = {
        "plain": (Decoder(), pair),
        "full KV": (Decoder(specjax.ModelDrafter(), FixedLength(DRAFTS)), pair),
    }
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
    for text in models.excerpts([read_text(arguments.book)], [LONGEST] * arguments.prompts):
        passage, running = models.prefill(text), {}
        for name, (decoder, params) in methods.items():
            state = models.start(decoder, [passage], [SUMMARY], most, endless, params)
            running[name] = Decoding(decoder, params, draft(decoder, params, state)[0]).compile()
        sides = {name: functools.partial(take_turn, each) for name, each in running.items()}
        for taken in zip(*interleave(sides, range(TURN, most + 1, TURN)).values(), strict=True):
            if all(each.rounds.infos for each in taken):  # A long burst may have done the next turn's work too.
                for name, turn in zip(methods, taken, strict=True):
                    turns[name].append(turn)
        for each in running.values():
            each.run_until(most)
        for name, each in running.items():
            same[name] += each.outputs() == running["plain"].outputs()

    steps = {name: [each.seconds_per_draft for each in own] for name, own in turns.items()}
    speeds = {name: [each.rounds.tokens_per_second for each in own] for name, own in turns.items()}
    print_header(
        "Drafter", "KV, MB", "Accepted length", "Draft step, ms", "Of full KV's", "Speed-up", "Plain's tokens"
    )
    for name in list(methods)[1:]:
        print_row(
            name,
            f"{drafter_bytes(*methods[name], LONGEST) / 1e6:.1f}",
            f"{Rounds.joined(each.rounds for each in turns[name]).accepted_length:.2f}",
            f"{1e3 * statistics.median(steps[name]):.1f}",
            Ratio.of(steps[name], steps["full KV"]),
            Ratio.of(speeds[name], speeds["plain"]),
            f"{same[name]} of {arguments.prompts}",
        )
