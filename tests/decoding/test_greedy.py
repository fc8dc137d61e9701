"""Speculation changes the number of rounds and nothing else."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, FixedLength, Params
from specjax.models.parallel import TensorParallel
from tests.expected import TINY
from tests.helpers import DECODERS, REPETITIVE, ScriptDrafter, all_logits, outputs, pad, prefill, run, step

RAGGED = [[9], [3, 1, 4, 1, 5, 9, 2], list(range(20, 53))]
SCRIPT = Decoder(ScriptDrafter())


@pytest.fixture(scope="module")
def pair(tiny):
    return Params(tiny(), tiny(num_hidden_layers=1))


@pytest.fixture(scope="module")
def twins(tiny):
    return Params(tiny(), tiny())


def script_for(prompts, answers):
    return pad([prompt + answer for prompt, answer in zip(prompts, answers, strict=True)], 64)[0]


@pytest.mark.parametrize(
    ("method", "name"),
    [*((method, "llama-repetition-penalty") for method in DECODERS), ("ngram", "qwen2"), ("draft", "qwen3")],
)
def test_output_equals_transformers_alone_and_in_a_ragged_batch(tiny, method, name):
    case = TINY[name]
    params = Params(tiny(**case.checkpoint), tiny(**case.checkpoint | {"num_hidden_layers": 1}))
    for others in ([[]] * 3, RAGGED):
        result = run(method, params, [case.prompt_ids, *others], 20, repetition_penalty=case.repetition_penalty)
        assert outputs(result)[0] == case.greedy_ids


@pytest.mark.parametrize(
    ("method", "backend"), [*((method, "auto") for method in DECODERS), ("draft", "reference")]
)
def test_each_row_of_a_ragged_batch_is_the_argmax_of_one_dense_pass(tiny, method, backend):
    result = run(method, Params(tiny(backend), tiny(backend, num_hidden_layers=1)), RAGGED, 24)
    best = np.asarray(all_logits(tiny(), script_for(RAGGED, outputs(result))).argmax(-1))
    assert outputs(result) == [row[len(p) - 1 :][:24].tolist() for row, p in zip(best, RAGGED, strict=True)]
    np.testing.assert_array_equal(result.lengths, 1 + result.rounds + result.accepted)
    if method != "plain":
        assert 0 < result.accepted.sum() < result.drafted.sum()


@pytest.mark.thorough
def test_in_bfloat16_xla_only_ever_swaps_nearly_tied_tokens(tiny, tiny_folder):
    """Its matmuls round differently at each width, so `plain` and `draft` may each take either of two."""
    model = specjax.load_model(tiny_folder(), dtype="bfloat16", backend="reference")
    prompts = [[i, 3] for i in range(32)]
    texts = script_for(prompts, outputs(run("draft", Params(model, model), prompts, 62)))
    logits = np.asarray(all_logits(tiny(), texts))[:, 1:-1]
    gaps = logits.max(-1) - np.take_along_axis(logits, texts[:, 2:, None], -1)[..., 0]
    assert 0 < gaps.max() < 0.1 * logits.std()


def test_rows_that_accept_differently_each_match_their_solo_run(tiny):
    solo = [outputs(run("plain", Params(tiny()), [prompt], 31, width=33))[0] for prompt in RAGGED]
    script = script_for(RAGGED, solo)
    script[0] += 1  # never right
    script[1, 7 + 3 :: 3] += 1  # two right, then one wrong
    result = run(SCRIPT, Params(tiny(), script % 64), RAGGED, 31)
    assert outputs(result) == solo
    assert (result.rounds.tolist(), result.accepted.tolist()) == ([30, 10, 6], [0, 20, 24])


def test_a_drafter_equal_to_the_target_is_always_accepted(twins):
    result = run("draft", twins, RAGGED, 26)
    assert (result.rounds.tolist(), result.accepted.tolist()) == ([5] * 3, [20] * 3)


def test_the_drafters_cache_survives_rejections_and_full_rounds(twins):
    decoder, draft, verify = DECODERS["draft"], jax.jit(specjax.draft), jax.jit(specjax.verify)
    state, accepted = prefill(decoder, twins, np.array([[9, 3]]), max_tokens=60), []
    for index in range(12):
        state, proposal = draft(decoder, twins, state)
        if index % 3 == 2:
            spoiled = proposal.tokens.at[0, index // 3].add(1) % 64
            proposal = dataclasses.replace(proposal, tokens=spoiled)
        state, info = verify(decoder, twins, state, proposal)
        accepted.append(int(info.accepted[0]))
    assert accepted == [4, 4, 0, 4, 4, 1, 4, 4, 2, 4, 4, 3]


def test_the_drafter_catches_up_after_rounds_without_it(twins):
    state = prefill(DECODERS["draft"], twins, np.array([[9, 3]]), max_tokens=60)
    for _ in range(7):
        state, _ = step(DECODERS["plain"], twins, state)
    assert step(DECODERS["draft"], twins, state)[1].accepted[0] == 4


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_the_penalty_counts_earlier_drafts_of_the_same_round(twins, method):
    unpenalized, plain = (run("plain", twins, [REPETITIVE], 46, repetition_penalty=p) for p in (1.0, 3.0))
    result = run(method, twins, [REPETITIVE], 46, repetition_penalty=3.0)
    assert outputs(result) == outputs(plain) != outputs(unpenalized)
    assert method == "ngram" or result.rounds[0] == 9


def test_end_of_sequence_inside_a_block_ends_the_output_there(tiny, twins):
    prompts, eos = [[first, second] for first in range(64) for second in range(12)], (99, 5, 17, 40)
    references = outputs(run("plain", twins, prompts, 20))
    ends = [next((at for at, token in enumerate(row) if token in eos), 19) for row in references]
    assert set(ends) >= set(range(11))
    model = dataclasses.replace(
        tiny(), parallel=TensorParallel(dataclasses.replace(tiny().config, eos_ids=eos))
    )
    params = Params(model, script_for(prompts, references))
    result = run(SCRIPT, params, prompts, 20)
    assert result.tokens.tolist() == [
        row[: end + 1] + [-1] * (19 - end) for row, end in zip(references, ends, strict=True)
    ]
    np.testing.assert_array_equal(result.lengths, 1 + result.rounds + result.accepted)
    assert outputs(run(SCRIPT, params, prompts, 20, ignore_eos=True)) == references


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_drafts_stop_at_the_end_of_the_context(twins, method):
    prompts = [(REPETITIVE * 6)[:length] for length in range(56, 65)]
    expected = outputs(run("plain", twins, prompts, 16))
    assert [len(answer) for answer in expected] == [8, 7, 6, 5, 4, 3, 2, 1, 0]
    assert outputs(run(method, twins, prompts, 16)) == expected


@pytest.mark.thorough
@pytest.mark.parametrize(("own", "other"), [(64, 72), (72, 64)])
def test_padded_vocabularies_stay_lossless(tiny, own, other):
    params, prompts = Params(tiny(vocab_size=own), tiny(vocab_size=other)), [[i, i + 1] for i in range(8)]
    result = run("draft", params, prompts, 40)
    assert outputs(result) == outputs(run("plain", params, prompts, 40))
    assert result.accepted.sum() > 0
    assert (result.tokens.max() >= 64) == (own == 72)
    sampled = run("draft", params, prompts, 40, temperature=3.0)
    assert sampled.tokens.max() == own - 1


def test_nan_in_unused_kv_never_reaches_the_output(pair):
    decoder = DECODERS["draft"]
    state = prefill(decoder, pair, np.array([[9, 3, 7]]), max_tokens=12)
    unused = (jnp.arange(state.kv.page_size) >= 3)[None, None, :, None]
    state = jax.tree.map(lambda leaf: jnp.where(unused, jnp.nan, leaf) if leaf.ndim == 4 else leaf, state)
    assert jnp.isnan(state.kv.pools[0].pages).any()
    while state.active.any():
        state, _ = step(decoder, pair, state)
    assert state.tokens[:, 3:].tolist() == outputs(run("plain", pair, [[9, 3, 7]], 12))


def test_a_proposal_cannot_push_a_row_past_its_limit(twins):
    reference = outputs(run("plain", twins, [[9, 3]], 20))[0]
    state = prefill(Decoder(), twins, np.array([[9, 3]]), max_tokens=3)
    proposal = specjax.Proposal(jnp.array([reference[1:7]]), jnp.array([50]))
    state, info = jax.jit(specjax.verify)(Decoder(), twins, state, proposal)
    assert (info.emitted[0], state.active[0]) == (2, False)


def test_kv_bytes_follow_live_lengths(pair):
    decoder = Decoder(specjax.ModelDrafter(), FixedLength(2))
    _, info = step(decoder, pair, prefill(decoder, pair, *pad([[1] * 10, []]), max_tokens=9))
    per_layer = 2 * 2 * 16 * 4  # key and value, heads, channels, bytes
    assert info.kv_bytes_read.tolist() == [13 * 2 * per_layer + (11 + 12) * per_layer, 0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 9, 8, 7, 6, 0, 2, 3, 5, 1, 2, 3], [9, 8, 7, 6]),  # the longest match, not the latest
        ([2, 3, 9, 0, 2, 3, 5, 6, 7, 8, 2, 3], [5, 6, 7, 8]),  # the latest among equals
        ([4, 1, 2, 1, 2], [1, 2, 1, 2]),  # a copy that overtakes the text
        ([1, 2, 3, 4, 2], []),  # one token is too short a match
        ([7, 7], []),
    ],
)
def test_ngram_lookup(tiny, text, expected):
    decoder, params = Decoder(specjax.NgramDrafter()), Params(tiny())
    state = prefill(decoder, params, *pad([text[:-1]], 16), max_tokens=8)
    state = dataclasses.replace(state, tokens=state.tokens.at[0, len(text) - 1].set(text[-1]))
    _, proposal = jax.jit(specjax.draft)(decoder, params, state)
    assert proposal.tokens[0, : proposal.counts[0]].tolist() == expected


def test_bad_arguments_are_named(tiny):
    params, prompt = Params(tiny()), np.ones((1, 4), np.int32)
    for message, call in {
        "no room": lambda: specjax.generate(Decoder(), params, np.ones((1, 65), np.int32), max_tokens=1),
        "shape": lambda: specjax.generate(Decoder(), params, prompt[0], max_tokens=1),
        "static_argnames": lambda: jax.jit(specjax.generate)(Decoder(), params, prompt, max_tokens=1),
        "needs a draft model": lambda: specjax.generate(DECODERS["draft"], params, prompt, max_tokens=1),
        "weights go in Params": lambda: Decoder(tiny()),
        "draft length": lambda: FixedLength(-1),
    }.items():
        with pytest.raises(specjax.SpecjaxError, match=message):
            call()
