"""Sparse drafting changes the number of rounds and nothing else. Sparse verification reads what it says."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, FixedLength, Params, SparseVerifier, TopPageDrafter, TopTokenDrafter, WindowDrafter
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import forward
from specjax.verifiers.sparse import choose_tokens
from specjax_kernels import Backend
from tests.helpers import CheapPages, outputs, pad, prefill, run, sparse_decoders, step

LONG = {"max_position_embeddings": 256}
RAGGED = [np.random.default_rng(length).integers(0, 62, length).tolist() for length in (1, 20, 75, 140)]
PROMPT = RAGGED[-1]
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, heads, key and value, channels, bytes
SPARSE = sparse_decoders(24)
VARIANTS = {
    "aspire, synchronized, no refresh": Decoder(TopPageDrafter(48, refresh=False, synchronized=True)),
    "aspire, long drafts": Decoder(TopPageDrafter(48, refresh_layer=-1), FixedLength(9)),
}
HEADS = ((1, 0), (1, 3))


@pytest.fixture(scope="module")
def params(tiny):
    return Params(tiny(**LONG), tiny(**LONG, num_hidden_layers=1))


@pytest.fixture(scope="module")
def plain(params):
    return outputs(run("plain", params, RAGGED, 100))


def dense_attention(model, ids):
    """[layers, heads, query, key], from the whole text at once and with no kernel."""

    def attend(_, layer, new):
        q, k, v = (each.repeat(new.q.shape[1] // each.shape[1], axis=1) for each in new.heads)
        scores = jnp.einsum("qhd,khd->hqk", q, k, precision="highest") * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(scores, where=jnp.tri(len(ids), dtype=bool)[None])
        return None, weights, jnp.einsum("hqk,khd->qhd", weights, v, precision="highest")

    inputs = TokenBatch.of(jnp.array([ids]), *jnp.array([[0], [len(ids)], [len(ids)]]))
    return np.array(jax.jit(lambda model: forward(model, inputs, attend, None)[1])(model))


def best(scores, count, pinned):
    scores = scores.copy()
    scores[list(pinned)] = np.inf
    return set(np.argsort(-scores)[:count].tolist())


def text_of(state):
    return state.tokens[0, : state.lengths[0]].tolist()


@pytest.mark.parametrize("method", SPARSE | VARIANTS)
def test_a_ragged_batch_equals_plain_past_many_refreshes(params, plain, method):
    result = run((SPARSE | VARIANTS)[method], params, RAGGED, 100)
    assert outputs(result) == plain
    np.testing.assert_array_equal(result.lengths, 1 + result.rounds + result.accepted)
    assert (result.rounds > 10).all()
    assert ((result.accepted > 0) & (result.accepted < result.drafted)).all()


@pytest.mark.thorough
@pytest.mark.parametrize("drafter", [WindowDrafter(), TopTokenDrafter(), TopPageDrafter()])
def test_under_the_budget_every_draft_is_accepted(params, plain, drafter):
    result = run(Decoder(drafter), params, RAGGED, 100)
    assert outputs(result) == plain
    assert result.accepted.tolist() == result.drafted.tolist() == [79] * 4


@pytest.mark.thorough
def test_the_window_reads_its_budget_and_its_own_drafts(params):
    decoder = Decoder(WindowDrafter(20), FixedLength(2))
    state = prefill(decoder, params, np.array([PROMPT]), max_tokens=20)
    view = decoder.drafter.view(params, state, jnp.array([2]), 2)
    assert view.positions[0].tolist() == [0, 1, 2, 3, *range(124, 142)]
    assert step(decoder, params, state)[1].kv_bytes_read[0] == (21 + 22 + 143) * TOKEN_BYTES


def test_each_head_drafts_on_the_blocks_that_its_verifications_attended_to(params):
    decoder = Decoder(TopTokenDrafter(48), FixedLength(3))
    state = prefill(decoder, params, np.array([PROMPT]), max_tokens=60)
    select = jax.jit(decoder.drafter.view, static_argnums=3)

    def blocks(state):
        positions = np.asarray(select(params, state, jnp.array([3]), 3).positions)[:, 0]
        return [set((each[each >= 0] // 8).tolist()) for each in positions.reshape(4, -1)]

    assert blocks(state) == [{0, *range(13, 18)}] * 4  # With no scores yet, it is a window.
    expected = np.zeros((2, 2, 19))
    for _ in range(2):
        ready, proposal = jax.jit(specjax.draft)(decoder, params, state)
        text = [*text_of(state), *proposal.tokens[0].tolist()]
        weights = dense_attention(params.target, [*text, *[0] * (152 - len(text))])
        drawn = weights[:, :, len(text) - 4 : len(text)].reshape(2, 2, -1, 19, 8).sum((2, 4))
        state, info = jax.jit(specjax.verify)(decoder, params, ready, proposal)
        expected = (15 / 16) ** int(info.emitted[0]) * expected + drawn
    np.testing.assert_allclose(state.drafter[:, 0, :, :19], expected, rtol=1e-3, atol=1e-6)
    held, end = (-(-(int(state.cached[0]) + more) // 8) for more in (0, 3))
    pinned = [0, *range(held - 3, held)]
    assert blocks(state) == [
        best(each[:held], 6, pinned) | set(range(held, end)) for each in expected.reshape(4, -1)
    ]
    # Only the drafts' budget and the verification are read: no key is read again to score it.
    assert len(text) < info.kv_bytes_read[0] / TOKEN_BYTES <= len(text) + 3 * (48 + 3)


@pytest.mark.parametrize("refresh", [True, False])
def test_pages_follow_each_draft_only_with_a_refresh_layer(params, refresh):
    drafter = TopPageDrafter(80, refresh=refresh, refresh_layer=0)
    decoder = Decoder(drafter, FixedLength(2))
    state = prefill(decoder, params, np.array([PROMPT]), max_tokens=60)
    state, _ = jax.jit(specjax.verify)(
        decoder, params, state, specjax.Proposal(jnp.zeros((1, 1), int), jnp.array([0]))
    )
    state, _ = jax.jit(specjax.draft)(decoder, params, state)
    view = jax.jit(drafter._select)(params, state, jnp.array([True]))
    seen = 143 if refresh else 141  # A first layer's queries do not depend on what the others read.
    tokens = dense_attention(params.target, state.tokens[0, :seen].tolist())[0, :, -1].max(0)
    pages = np.pad(tokens, (0, 144 - seen)).reshape(9, 16).sum(1)
    np.testing.assert_allclose(state.drafter.scores[0, :9], pages, rtol=1e-4)
    assert set(view.pages[0].tolist()) == best(pages, 5, [7, 8])
    assert view.tokens_read(jnp.array([143]), 2)[0] == ((79 + 143) / 2 if refresh else 79)


def trace(decoder, params, prompts, **options):
    state, infos = prefill(decoder, params, *pad(prompts), **options), []
    while state.active.any():
        state, info = step(decoder, params, state)
        infos.append(info)
    return jax.tree.map(lambda *each: np.stack(each), *infos)


@pytest.mark.thorough
def test_one_pass_serves_drafting_and_verifying_rows_at_lengths_of_their_own(params):
    """The short request fits the budget, so it is easy."""
    apart, together = (
        Decoder(CheapPages(48, synchronized=synchronized), specjax.AcceptanceLength(8))
        for synchronized in (False, True)
    )
    infos = trace(apart, params, [[5], PROMPT], max_tokens=46)
    verified = infos.emitted > 0
    assert (verified.any(1) & infos.drafting.any(1)).sum() >= 3
    assert not (verified & infos.drafting).any()
    easy, hard = (infos.drafted[verified[:, row], row].mean() for row in range(2))
    assert easy > 1.5 * hard
    assert not trace(together, params, [[5], PROMPT], max_tokens=46).drafting.any()


@pytest.mark.parametrize("method", ["sparsespec-l", "aspire"])
def test_a_coupled_row_gets_plains_tokens_whatever_its_controller_does(params, method):
    sample = functools.partial(
        run, params=params, prompts=RAGGED, max_tokens=100, temperature=1.0, coupled=True
    )
    assert outputs(sample(SPARSE[method])) == outputs(sample("plain"))


def dustin(tokens):
    return Decoder(specjax.ModelDrafter(heads=((0, 1), (0, 2))), verifier=SparseVerifier(tokens, heads=HEADS))


@pytest.mark.thorough
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_sparse_verification_equals_dense_only_if_its_budget_covers_the_context(params, temperature):
    dense, covering, narrow = (
        run(decoder, params, RAGGED, 100, temperature=temperature)
        for decoder in ("draft", dustin(240), dustin(40))
    )
    jax.tree.map(np.testing.assert_array_equal, covering, dense)
    assert outputs(narrow)[0][:36] == outputs(dense)[0][:36]
    assert outputs(narrow)[3] != outputs(dense)[3]


def test_sparse_verification_takes_the_drafts_tokens_and_then_the_targets(params):
    decoder = dustin(60)
    state = prefill(decoder, params, np.array([PROMPT]), max_tokens=60)
    state, proposal = jax.jit(specjax.draft)(decoder, params, state)
    view, _ = jax.jit(decoder.verifier.view)(params, state, proposal)

    ahead = dense_attention(params.drafter, state.tokens[0, :144].tolist())[0, 1:3, 140:, :140].sum(1)
    first = best((ahead / ahead.sum(1, keepdims=True)).sum(0), 40, [*range(4), *range(124, 140)])
    history = dense_attention(params.target, PROMPT)[1, [0, 3], -1].sum(0)
    assert set(view.positions[0].tolist()) == best(history, 60, first) | set(range(140, 145))
    scoring, drafting = 4 * 140 * 16 * 4, sum(range(141, 145)) * TOKEN_BYTES / 2
    _, info = jax.jit(specjax.verify)(decoder, params, state, proposal)
    assert info.kv_bytes_read[0] == 65 * TOKEN_BYTES + scoring + drafting


@pytest.mark.parametrize(
    ("split", "expected"), [(0.0, {50, 51, 52, 53}), (0.5, {10, 11, 50, 51}), (1.0, {10, 11, 12, 13})]
)
def test_the_split_shares_out_what_sinks_and_recent_tokens_leave(split, expected):
    history, ahead = (1 / (1 + (jnp.arange(100.0)[None] - peak) % 100) for peak in (50, 10))
    budget, cached, own = jnp.array([[16], [90], [1]])
    chosen = choose_tokens(Backend(), history, ahead, split, budget, cached, own, 17)
    assert set(chosen[0].tolist()) == {0, 1, 2, 3, *expected, *range(82, 91)}


def test_parts_that_cannot_work_together_are_refused(params):
    prompt = np.ones((1, 4), np.int32)
    for message, call in {
        "cannot be streamed": lambda: Decoder(specjax.TopPageDrafter(), store=specjax.StreamedKV()),
        "synchronized=true": lambda: Decoder(TopPageDrafter(), verifier=SparseVerifier(heads=HEADS)),
        "tokens must be from 4": lambda: TopTokenDrafter(0),
        "pairs of": lambda: SparseVerifier(heads=[1, 2]),
        "no head 9": lambda: specjax.generate(
            Decoder(verifier=SparseVerifier(heads=[(0, 9)])), params, prompt, max_tokens=2
        ),
        "layers are 0 to 1": lambda: specjax.generate(
            Decoder(TopPageDrafter(refresh_layer=2)), params, prompt, max_tokens=2
        ),
    }.items():
        with pytest.raises(specjax.SpecjaxError, match=message):
            call()
