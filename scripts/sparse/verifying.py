"""Measures Dustin's sparse verifier: what it recalls and agrees on beside a window, and how fast it is."""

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
from scripts.common.long_prompts import LONGEST, SUMMARY, Models, Passage, spread_lengths
from scripts.common.smollm2 import LARGE, MEDIUM, SMALL
from scripts.common.timing import Ratio, interleave
from scripts.sparse.comparison import compare, show, speedup
from specjax import Decoder, Params, Proposal, SparseVerifier, State
from specjax.attention.heads import layers_of
from specjax.attention.queries import no_queries
from specjax.diagnostics.kernels import seconds_per_call
from specjax.kv.paged import Taps
from specjax.kv.scores import Reach
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import unembed
from specjax.utils.structs import part
from specjax.utils.tokens import write_tokens

NEEDLES, ANSWER_TOKENS, SUMMARY_TOKENS, TIMED_TOKENS, TIMED_PAIRS = 12, 32, 48, 128, 15
CITIES = ("Lisbon", "Nairobi", "Osaka", "Calgary", "Tbilisi", "Adelaide", "Quito", "Bergen")


@part
class WindowVerifier(SparseVerifier):
    """The baseline, which spends the same budget on the sinks and the newest tokens."""

    def view(self, params: Params, state: State, proposal: Proposal) -> Any:
        window = specjax.WindowDrafter(self.tokens, self.share)
        return window.view(params, state, proposal.counts, proposal.tokens.shape[1] + 1), 0.0


def verified_tokens(state: State, proposal: Proposal) -> TokenBatch:
    """Returns the input of the pass that would verify the proposal."""
    state = replace(state, tokens=write_tokens(state.tokens, state.lengths, proposal.tokens, proposal.counts))
    return state.inputs(state.cached, proposal.counts + 1, proposal.tokens.shape[1] + 1)


@jax.jit(donate_argnames="state")
def compared_round(
    dense: Decoder, sparse: Mapping[str, SparseVerifier], params: Params, state: State
) -> tuple[State, dict[str, jax.Array]]:
    """Runs a dense round, and finds what each sparse verifier would have made of it.

    For each it gives three sums over the emitted tokens: their number, the share of the dense attention that
    its selection holds, and whether it would have chosen the same token.
    """
    state, proposal = specjax.draft(dense, params, state)
    target, table, inputs = params.target, state.page_tables.target, verified_tokens(state, proposal)
    views = {name: verifier.view(params, state, proposal)[0] for name, verifier in sparse.items()}
    kv, chosen, recovered = state.kv, {}, {}
    for name, view in views.items():
        kv, outputs = kv.extend(target, table, inputs, view)
        chosen[name] = inputs.unpack(unembed(target, outputs.hidden, inputs.live).argmax(-1))
    kv, outputs = kv.extend(target, table, inputs, taps=Taps(queries=tuple(range(target.config.num_layers))))
    for name, view in views.items():
        shares = []
        for layer, (q, whole) in outputs.queries.items():
            read, selected = view.keys(inputs.rows(table.pages))(layer)
            some = target.backend.attend(inputs.pack(q), kv.pools[layer], read, selected=selected)
            shares.append(jnp.exp(inputs.unpack(some.logsumexp) - whole))
        recovered[name] = jnp.stack(shares).mean((0, 3))
    state, info = specjax.verify(dense, params, replace(state, kv=kv), proposal)
    emitted = jnp.arange(inputs.width)[None] < info.emitted[:, None]
    each = {name: jnp.stack([emitted, recovered[name], chosen[name] == info.tokens]) for name in sparse}
    return state, {name: jnp.where(emitted, values, 0).sum((1, 2)) for name, values in each.items()}


def needles(books: Sequence[str]) -> None:
    """Hides a number in each passage, and asks for it. Calibration saw neither these books nor this wording."""
    models, draw = Models(MEDIUM, SMALL), random.Random(1)
    dustin = models.decoder("dustin")
    assert isinstance(dustin.verifier, SparseVerifier)
    verifiers = {"dustin": dustin.verifier, "window": WindowVerifier(heads=dustin.verifier.heads)}
    decoders = {"dense": models.decoder("draft")} | {
        name: replace(dustin, verifier=each) for name, each in verifiers.items()
    }
    covering = replace(dustin, verifier=replace(dustin.verifier, share=1.0))
    decoders["covering"], unchanged = covering, 0
    recalled, totals = [], {name: np.zeros(3) for name in verifiers}
    for index, text in enumerate(models.excerpts(books, [length - 40 for length in spread_lengths(NEEDLES)])):
        city, number, words = CITIES[index % len(CITIES)], str(draw.randrange(10**6, 10**7)), text.split(" ")
        words.insert(
            int(len(words) * draw.uniform(0.05, 0.85)),
            f"\n\nThe special magic number for {city} is {number}.\n\n",
        )
        passage = models.prefill(" ".join(words))
        runs = compare(
            models, decoders, [passage], [f"What is the special magic number for {city}?"], ANSWER_TOKENS
        )
        answers = {name: models.tokenizer.decode(run.outputs[0]) for name, run in runs.items()}
        recalled.append({name: number in answer for name, answer in answers.items()})
        unchanged += runs["covering"].outputs == runs["dense"].outputs
        print(number, answers, flush=True)
        state = models.start(covering, [passage], [SUMMARY], SUMMARY_TOKENS)
        while state.active.any():
            state, sums = compared_round(covering, verifiers, models.params, state)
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
    """Runs one verification's attention in every layer. If sparse, both models' scoring is included."""
    rows, selected = verified_tokens(state, proposal).rows(state.page_tables.target.pages), None
    if sparse:
        assert isinstance(decoder.drafter, specjax.ModelDrafter)
        heads, small = decoder.drafter.heads, params.drafter
        queries = no_queries(small, layers_of(heads), *proposal.tokens.shape)
        reach = Reach(state.page_tables.drafter, state.cached, proposal.counts)
        again, _ = state.drafter.kv.head_scores(small, queries, reach, heads)
        # The drafts' queries are gone, so the scoring is timed on blank ones, and the real scores choose.
        proposal = replace(proposal, importance=jnp.where(again < 0, again, proposal.importance))  # type: ignore[arg-type]
        selected = decoder.verifier.view(params, state, proposal)[0].keys(rows)(0)[1]
    for pool in state.kv.pools:
        q = params.target.backend.attend(q, pool, rows, selected=selected).out
    return q


def time_attention(models: Models, passage: Passage) -> None:
    decoder, config = models.decoder("dustin", draft_length=4), models.params.target.config
    state = models.start(decoder, [passage], [SUMMARY], TIMED_TOKENS)
    state, proposal = jax.jit(specjax.draft, donate_argnames="state")(decoder, models.params, state)
    q = jax.random.normal(jax.random.key(0), (5, config.num_heads, config.head_dim))

    def milliseconds(sparse: bool, _: int) -> float:
        call = functools.partial(attention, decoder, models.params, state, proposal, q, sparse)
        return 1e3 * seconds_per_call(call, repeats=1)

    sides = {sparse: functools.partial(milliseconds, sparse) for sparse in (False, True)}
    dense, sparse = interleave(sides, range(TIMED_PAIRS)).values()
    print(
        f"Attention for 4 drafts: dense {statistics.median(dense):.1f} ms, "
        f"sparse {statistics.median(sparse):.1f} ms, ratio {Ratio.of(dense, sparse)}",
        flush=True,
    )


def speed(books: Sequence[str]) -> None:
    models = Models(LARGE, SMALL)
    passages = [models.prefill(text) for text in models.excerpts(books, [LONGEST] * 2)]
    for passage in passages:
        time_attention(models, passage)
    decoders = {method: models.decoder(method) for method in ("plain", "draft", "dustin")}
    for label, batches in (
        ("Each prompt alone", [[each] for each in passages]),
        ("As one batch", [passages]),
    ):
        compared = [compare(models, decoders, batch, [SUMMARY] * len(batch), TIMED_TOKENS) for batch in batches]
        print(f"{label}; dustin over draft {speedup(compared, 'dustin', 'draft')}")
        show(compared)
