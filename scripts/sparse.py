"""Measures Dustin's sparse verifier: what it recalls and agrees on beside a window."""

import argparse
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.common.decoding import Decoding
from scripts.common.long_prompts import SUMMARY, Models, Passage, spread_lengths
from scripts.common.smollm2 import MEDIUM, SMALL
from specjax import Decoder, Params, Proposal, SparseVerifier, State
from specjax.kv.paged import Taps
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import unembed
from specjax.utils.files import read_text
from specjax.utils.structs import part
from specjax.utils.tokens import write_tokens

NEEDLES, ANSWER_TOKENS, SUMMARY_TOKENS = 12, 32, 48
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


def answer(models: Models, decoder: Decoder, passage: Passage, question: str) -> list[int]:
    decoding = Decoding(decoder, models.params, models.start(decoder, [passage], [question], ANSWER_TOKENS))
    decoding.run_until(ANSWER_TOKENS)
    return decoding.outputs()[0]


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
        question = f"What is the special magic number for {city}?"
        outputs = {name: answer(models, each, passage, question) for name, each in decoders.items()}
        answers = {name: models.tokenizer.decode(ids) for name, ids in outputs.items()}
        recalled.append({name: number in text for name, text in answers.items()})
        unchanged += outputs["covering"] == outputs["dense"]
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m scripts.sparse", description=__doc__)
    parser.add_argument("books", type=Path, nargs="+", help="text files of 400 kB or more")
    needles([read_text(path) for path in parser.parse_args().books])
