"""Dustin: what it recalls and agrees on beside a window, and how fast it verifies."""

import functools
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.sparse.bench import LONGEST, SUMMARY, Bench, Passage, spread
from scripts.sparse.race import race, ratios, show
from specjax import Decoder, Params, Proposal, SparseVerifier, State
from specjax.attention.heads import layers_of
from specjax.attention.queries import no_queries
from specjax.diagnostics.kernels import seconds_per_call
from specjax.kv import paged
from specjax.kv.scores import Reach, head_scores
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import unembed
from specjax.utils.structs import part
from specjax.utils.tokens import read_tokens
from specjax_kernels import Rows

NEEDLES, ANSWER_TOKENS, SUMMARY_TOKENS, TIMED_TOKENS, TIMED_PAIRS = 12, 32, 48, 128, 15
CITIES = ("Lisbon", "Nairobi", "Osaka", "Calgary", "Tbilisi", "Adelaide", "Quito", "Bergen")


@part
class WindowVerifier(SparseVerifier):
    def view(self, params: Params, state: State, proposal: Proposal) -> Any:
        window = specjax.WindowDrafter(self.tokens, self.share)
        return window.view(params, state, proposal.counts, proposal.tokens.shape[1] + 1)


def block_of(state: State, proposal: Proposal) -> tuple[TokenBatch, Rows]:
    tokens = jnp.concatenate([read_tokens(state.tokens, state.cached, 1), proposal.tokens], axis=1)
    counts = proposal.counts + 1
    rows = Rows(state.page_tables.table, state.cached + counts, state.cached, counts, tokens.shape[1])
    return TokenBatch(tokens, state.cached, counts, state.prompt_lengths), rows


@jax.jit(donate_argnames="state")
def compared_round(
    dense: Decoder, sparse: Mapping[str, SparseVerifier], params: Params, state: State
) -> tuple[State, dict[str, jax.Array]]:
    """A dense round. For each verifier, tokens emitted, attention recovered, and tokens agreed on."""
    state, proposal = specjax.draft(dense, params, state)
    (block, rows), target, kv, tops, recovered = block_of(state, proposal), params.target, state.kv, {}, {}
    views = {name: verifier.view(params, state, proposal)[0] for name, verifier in sparse.items()}
    for name, view in views.items():
        kv, hidden, *_ = paged.extend(target, kv, rows.table, block, paged.Reading(view))
        tops[name] = unembed(target, hidden, block.live).argmax(-1)
    kv, _, queries, _ = paged.extend(
        target, kv, rows.table, block, paged.Reading(watched=tuple(range(len(kv))))
    )
    for name, view in views.items():
        shares = []
        for at, (q, whole) in queries.items():
            read, selected = view.keys(rows)(at)
            some = target.backend.attend(read.pack(q, block.tokens.size), kv[at], read, selected=selected)
            shares.append(jnp.exp(read.unpack(some.logsumexp) - whole))
        recovered[name] = jnp.stack(shares).mean((0, 3))
    state, info = specjax.verify(dense, params, replace(state, kv=kv), proposal)
    emitted = jnp.arange(block.tokens.shape[1])[None] < info.emitted[:, None]
    each = {name: jnp.stack([emitted, recovered[name], tops[name] == info.tokens]) for name in sparse}
    return state, {name: jnp.where(emitted, values, 0).sum((1, 2)) for name, values in each.items()}


def needles(books: Sequence[str]) -> None:
    """Calibration saw neither these books nor this wording."""
    bench, draw = Bench("360M", "135M"), random.Random(1)
    dustin = bench.decoder("dustin")
    assert isinstance(dustin.verifier, SparseVerifier)
    verifiers = {"dustin": dustin.verifier, "window": WindowVerifier(heads=dustin.verifier.heads)}
    decoders = {"dense": bench.decoder("draft")} | {
        name: replace(dustin, verifier=each) for name, each in verifiers.items()
    }
    covering = replace(dustin, verifier=replace(dustin.verifier, share=1.0))
    decoders["covering"], unchanged = covering, 0
    recalled, totals = [], {name: np.zeros(3) for name in verifiers}
    for index, text in enumerate(bench.excerpts(books, [length - 40 for length in spread(NEEDLES)])):
        city, number, words = CITIES[index % len(CITIES)], str(draw.randrange(10**6, 10**7)), text.split(" ")
        words.insert(
            int(len(words) * draw.uniform(0.05, 0.85)),
            f"\n\nThe special magic number for {city} is {number}.\n\n",
        )
        passage = bench.prefill(" ".join(words))
        runs = race(
            bench, decoders, [passage], [f"What is the special magic number for {city}?"], ANSWER_TOKENS
        )
        answers = {name: bench.tokenizer.decode(run.outputs[0]) for name, run in runs.items()}
        recalled.append({name: number in answer for name, answer in answers.items()})
        unchanged += runs["covering"].outputs == runs["dense"].outputs
        print(number, answers, flush=True)
        state = bench.start(covering, [passage], [SUMMARY], SUMMARY_TOKENS)
        while state.active.any():
            state, sums = compared_round(covering, verifiers, bench.params, state)
            totals = {name: total + np.asarray(sums[name]) for name, total in totals.items()}
    print(f"With a budget that covers the context, {unchanged} of {NEEDLES} answers equal draft's.")
    possible = [each for each in recalled if each["dense"]]
    print(f"Dense attention recalls {len(possible)} of {NEEDLES}. Recovery and agreement are on summaries.")
    for name, (tokens, recovered, same) in totals.items():
        print(
            f"{name}: recalls {sum(each[name] for each in possible)} of those, attention recovery "
            f"{recovered / tokens:.1%}, the dense token at {same / tokens:.1%} of {tokens:.0f} positions"
        )


@jax.jit(static_argnames="sparse")
def attention(
    decoder: Decoder, params: Params, state: State, proposal: Proposal, q: jax.Array, sparse: bool
) -> Any:
    """All of one verification's attention. If sparse, with both models' scoring and the selection."""
    rows, backend, selected = block_of(state, proposal)[1], params.target.backend, None
    if sparse:
        assert isinstance(decoder.drafter, specjax.ModelDrafter)
        heads, small = decoder.drafter.heads, params.drafter
        queries = no_queries(small, layers_of(heads), *proposal.tokens.shape)
        reach = Reach(state.page_tables.drafter_table, state.cached, proposal.counts)
        again, _ = head_scores(small, state.drafter.kv, queries, reach, heads)
        # The drafts' queries are gone, so the scoring is timed on blank ones, and the real scores choose.
        proposal = replace(proposal, importance=jnp.where(again < 0, again, proposal.importance))  # type: ignore[arg-type]
        selected = decoder.verifier.view(params, state, proposal)[0].keys(rows)(0)[1]
    for pool in state.kv:
        q = backend.attend(q, pool, rows, selected=selected).out
    return q


def time_attention(bench: Bench, passage: Passage) -> None:
    decoder, config = bench.decoder("dustin", draft_length=4), bench.params.target.config
    state = bench.start(decoder, [passage], [SUMMARY], TIMED_TOKENS)
    state, proposal = jax.jit(specjax.draft, donate_argnames="state")(decoder, bench.params, state)
    q = jax.random.normal(jax.random.key(0), (5, config.num_heads, config.head_dim))
    calls = [
        functools.partial(attention, decoder, bench.params, state, proposal, q, each) for each in (False, True)
    ]
    pairs = [[seconds_per_call(call, repeats=1) for call in calls] for _ in range(TIMED_PAIRS)]
    (dense, sparse), gains = np.median(pairs, axis=0), [dense / sparse for dense, sparse in pairs]
    print(
        f"Attention for 4 drafts: dense {1e3 * dense:.1f} ms, sparse {1e3 * sparse:.1f} ms, "
        f"ratio {statistics.median(gains):.1f} ({min(gains):.1f} to {max(gains):.1f})",
        flush=True,
    )


def speed(books: Sequence[str]) -> None:
    bench = Bench("1.7B", "135M")
    passages = [bench.prefill(text) for text in bench.excerpts(books, [LONGEST] * 2)]
    for passage in passages:
        time_attention(bench, passage)
    decoders = {method: bench.decoder(method) for method in ("plain", "draft", "dustin")}
    for label, batches in (
        ("Each prompt alone", [[each] for each in passages]),
        ("As one batch", [passages]),
    ):
        races = [race(bench, decoders, batch, [SUMMARY] * len(batch), TIMED_TOKENS) for batch in batches]
        print(f"{label}; dustin over draft {ratios(races, 'dustin', 'draft')}")
        show(races)
