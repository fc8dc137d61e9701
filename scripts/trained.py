"""Measures block drafters for SmolLM2-135M, and memory adaptors with 135M drafting for 360M."""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import specjax
from scripts.sparse.bench import CONTEXT, LONGEST, SUMMARY, Bench, padded, source
from scripts.sparse.race import TURN, Run, outputs
from specjax import Decoder, Engine, FixedLength, Params, Request, State
from specjax.core.commit import observe
from specjax.core.generate import equal_shares
from specjax.core.prefill import empty_state
from specjax.data import open_data
from specjax.engine.plan import make_plan
from specjax.engine.preset import UNMEASURED
from specjax.engine.presets import PRESETS
from specjax.engine.results import accepted_length
from specjax.engine.settings import Settings
from specjax.engine.sizing import token_budget
from specjax.networks.folder import open_drafter
from specjax.networks.layers import for_decoding
from specjax.utils.files import read_text
from specjax.utils.tokens import read_tokens
from specjax_train.memory import MemoryTask

MT_BENCH = range(81, 161)
DRAFTS = 4
KV_BUDGET = 2**32  # bytes


def held_bytes(decoder: Decoder, params: Params, context: int) -> int:
    """The drafter's whole state for one request."""
    state = jax.eval_shape(empty_state, decoder, params, equal_shares(decoder, params, 1, context, 1)[0])
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.drafter))


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def blocks(arguments: argparse.Namespace) -> None:
    """Each prompt goes to every method in turn, alone."""
    target, count = source("135M"), arguments.prompts
    choices: dict[str, Any] = {name: {"method": name} for name in ("plain", "ngram")}
    for folder in arguments.drafters:
        choices |= {f"{folder.name}, {k}": {"drafter": folder, "draft_length": k} for k in arguments.drafts}
    engines = {name: Engine(target, max_context=1024, **choice) for name, choice in choices.items()}
    questions = [row["question"] for _, row in open_data(str(arguments.gsm8k)).records()][:count]
    spec_bench = open_data(str(arguments.spec_bench)).records()
    chats = [row["turns"][0] for _, row in spec_bench if row["question_id"] in MT_BENCH]

    print("| Prompts | Method | Accepted length | Tokens/s | Speed-up | Plain's tokens |")
    for title, prompts in (("GSM8K", questions), ("MT-Bench", chats[:: max(1, len(chats) // count)])):
        done = [
            {
                name: engine.generate(Request(prompt, max_tokens=arguments.max_tokens))
                for name, engine in engines.items()
            }
            for prompt in prompts
        ]
        for name in engines:
            stats = [each[name].stats for each in done]
            rounds, accepted = sum(each.rounds for each in stats), sum(each.accepted for each in stats)
            speed = (rounds + accepted) / sum(each.decode_seconds for each in stats)
            ratios = [
                each["plain"].stats.decode_seconds / each[name].stats.decode_seconds
                for each in done
                if each[name].stats.rounds
            ]
            same = sum(each[name].token_ids == each["plain"].token_ids for each in done)
            print(
                f"| {title} | {name} | {accepted_length(accepted, rounds):.2f} | {speed:.1f} "
                f"| {spread(ratios)} | {same} of {len(done)} |",
                flush=True,
            )

    print(f"\n| Drafter | State at 1K | State at 8K | Requests of 8K in {KV_BUDGET >> 30} GiB |")
    for folder in arguments.drafters:
        config, params = (
            open_drafter(folder).config,
            engines[f"{folder.name}, {arguments.drafts[0]}"].core.params,
        )
        budget = token_budget(PRESETS[config.method].build(Settings(), UNMEASURED), params)
        plan = make_plan(
            PRESETS[config.method],
            Settings(batch_size=256),
            dataclasses.replace(budget, device=KV_BUDGET),
            8192,
        )
        allocator = plan.allocator()
        admitted = sum(allocator.take(row, 8192) is not None for row in range(256))
        short, long = (held_bytes(plan.decoder, params, context) for context in (1024, 8192))
        print(f"| {folder.name} | {short:,} | {long:,} | {admitted} |")


def memory_methods(pair: Params, folders: Sequence[Path]) -> dict[str, tuple[Decoder, Params]]:
    small, checkpoint = pair.drafter, source("135M").checkpoint
    adaptors = {
        each.name: open_drafter(each).read(checkpoint, small.dtype, small.backend, 1) for each in folders
    }
    config = adaptors[folders[0].name].config
    copied = MemoryTask(config, recompute=False).copied(checkpoint.open_weights(), [])
    for name, ratio in (
        ("untrained", config.ratio),
        ("sinks and window", CONTEXT),
    ):  # The second writes no slot.
        adaptors[name] = jax.device_put(
            for_decoding(adaptors[folders[0].name], copied.__getitem__, small.backend, small.dtype)
        )
        adaptors[name].config = dataclasses.replace(config, ratio=ratio)
    compressed = Decoder(specjax.MemoryDrafter(), FixedLength(DRAFTS))
    methods = {
        "plain": (Decoder(), pair),
        "full KV": (Decoder(specjax.ModelDrafter(), FixedLength(DRAFTS)), pair),
    }
    return methods | {name: (compressed, Params(pair.target, (small, each))) for name, each in adaptors.items()}


@jax.jit
def with_drafter(decoder: Decoder, params: Params, plain: State) -> State:
    """A copy of a prefilled state, whose prompt this decoder's drafter has read."""
    chunk = params.target.backend.prefill_chunk
    capacity, page_tables = equal_shares(decoder, params, 1, plain.tokens.shape[1], chunk)
    state = dataclasses.replace(
        plain, drafter=empty_state(decoder, params, capacity).drafter, page_tables=page_tables
    )

    def read(index: jax.Array, state: State) -> State:
        starts = index[None] * chunk
        tokens, counts = read_tokens(state.tokens, starts, chunk), (state.cached - starts).clip(0, chunk)
        return observe(decoder, params, state, specjax.Span(starts * 0, tokens, starts, counts, is_prompt=True))

    return jax.lax.fori_loop(0, -(-state.cached[0] // chunk), read, state)


def memory(arguments: argparse.Namespace) -> None:
    """The methods share the target's prefill, and take turns of a few tokens."""
    bench, most = Bench("360M", "135M"), arguments.max_tokens
    methods = memory_methods(bench.params, arguments.drafters)
    prefill = jax.jit(specjax.prefill, static_argnames="max_tokens")
    draft, verify = (jax.jit(half, donate_argnames="state") for half in (specjax.draft, specjax.verify))
    runs, turns = {name: Run() for name in methods}, {name: list[tuple[float, float]]() for name in methods}
    for text in bench.excerpts([read_text(arguments.book)], [LONGEST] * arguments.prompts):
        ids = bench.prompt(text, SUMMARY)
        prompt, sampling = padded([ids])[:, : CONTEXT - most], specjax.Sampling(ignore_eos=True)
        plain = prefill(Decoder(), bench.params, prompt, np.array([len(ids)]), sampling, max_tokens=most)
        states = {name: with_drafter(*method, plain) for name, method in methods.items()}
        for goal in range(0, most, TURN):
            for name, (decoder, params) in methods.items():
                infos, drafting, start = [], 0.0, time.perf_counter()
                while states[name].active.any() and states[name].lengths[0] < len(ids) + goal + TURN:
                    before = time.perf_counter()
                    drafted = jax.block_until_ready(draft(decoder, params, states[name]))
                    drafting += time.perf_counter() - before
                    states[name], info = jax.block_until_ready(verify(decoder, params, *drafted))
                    infos.append(jax.device_get(info))
                turn = Run(infos, time.perf_counter() - start)
                runs[name].infos += infos
                if goal:  # The first turn may compile.
                    turns[name].append((turn.speed, drafting / max(1, turn.total("drafted"))))
        for name, run in runs.items():
            run.outputs += outputs(states[name])

    print("| Drafter | KV, MB | Accepted length | Draft step, ms | Of full KV's | Speed-up | Plain's tokens |")
    for name in list(methods)[1:]:
        (speeds, steps), (plain_speeds, _), (_, full_steps) = (
            np.array(turns[each]).T for each in (name, "plain", "full KV")
        )
        print(
            f"| {name} | {held_bytes(*methods[name], LONGEST) / 1e6:.1f} | {runs[name].accepted_length:.2f} "
            f"| {1e3 * np.median(steps):.1f} | {spread(steps / full_steps)} | {spread(speeds / plain_speeds)} "
            f"| {runs[name].outputs == runs['plain'].outputs} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.trained", description=__doc__)
    sections = parser.add_subparsers(required=True)
    first, second = sections.add_parser("blocks"), sections.add_parser("memory")
    first.add_argument("--gsm8k", type=Path, required=True, help="its test.jsonl")
    first.add_argument("--spec-bench", type=Path, required=True, help="its question.jsonl")
    first.add_argument("--drafts", type=int, nargs="+", default=[7, 3])
    second.add_argument("--book", type=Path, required=True, help="a text file that the adaptor has not seen")
    for section, run, prompts in ((first, blocks, 20), (second, memory, 3)):
        section.add_argument("drafters", type=Path, nargs="+")
        section.add_argument("--prompts", type=int, default=prompts)
        section.add_argument("--max-tokens", type=int, default=128)
        section.set_defaults(run=run)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
