"""History in host memory, and drafts made ahead, change where work happens and nothing else."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import partial_eval

import specjax
from specjax import Decoder, FixedLength, ModelDrafter, Params, RunAhead, StreamedKV
from specjax.core.state import Info
from specjax.kv.store import ResidentKV
from specjax_kernels import Pool
from tests.helpers import ScriptDrafter, next_logits, outputs, pad, prefill, run, step

pytestmark = pytest.mark.thorough

RAGGED = [[9], [3, 1, 4, 1, 5, 9, 2], list(range(20, 53))]
STORE = StreamedKV(chunk=4, tail=2)
CHUNK_BYTES = 4 * 2 * 2 * 2 * 16 * 4  # tokens, layers, heads, key and value, channels, bytes


@pytest.fixture(scope="module")
def pair(tiny):
    return Params(tiny(), tiny(num_hidden_layers=1))


@pytest.fixture(scope="module")
def answers(pair):
    return outputs(run("plain", pair, RAGGED, 31))


def sealed(state):
    return np.maximum(np.asarray(state.cached) - STORE.tail, 0) // STORE.chunk


@pytest.mark.parametrize(
    "store",
    [STORE, dataclasses.replace(STORE, restore=True), dataclasses.replace(STORE, zero_copy=True)],
    ids=["streamed", "restored", "zero-copy"],
)
def test_each_byte_of_history_crosses_once_a_round_whatever_is_rejected(tiny, answers, store):
    """The rows accept 0, 2 and 4 drafts a round, so rejections fall on every position of a chunk."""
    script = pad([prompt + answer for prompt, answer in zip(RAGGED, answers, strict=True)], 64)[0]
    script[0] += 1
    script[1, 7 + 3 :: 3] += 1
    decoder, params = Decoder(ScriptDrafter(), store=store), Params(tiny(), script % 64)
    state, rounds = prefill(decoder, params, *pad(RAGGED), max_tokens=31), np.zeros(3, int)
    assert state.kv.history.halves.pages.sharding.memory_kind == "pinned_host"
    while state.active.any():
        expected = sealed(state) * np.asarray(state.active) * CHUNK_BYTES
        state, info = step(decoder, params, state)
        np.testing.assert_array_equal(info.host_bytes_read, expected)
        rounds += np.asarray(info.emitted) > 0
    assert [row[len(p) :][:31].tolist() for row, p in zip(state.tokens, RAGGED, strict=True)] == answers
    assert (rounds.tolist(), sealed(state).tolist()) == ([30, 10, 6], [7, 8, 15])


@pytest.mark.parametrize("store", [StreamedKV(384, 10), StreamedKV(128, 0, restore=True)], ids=str)
def test_in_bfloat16_the_cpu_kernels_give_the_bits_of_resident_kv(tiny_folder, store):
    """The longest row has several half chunks in one call, and the shortest has none."""
    params = Params(
        specjax.load_model(tiny_folder(max_position_embeddings=2048), dtype="bfloat16", backend="cpu")
    )
    prompts = pad([np.random.default_rng(0).integers(62, size=length) for length in (1700, 900, 50)])
    resident, streamed = (next_logits(Decoder(store=each), params, *prompts) for each in (ResidentKV(), store))
    np.testing.assert_array_equal(streamed, resident)


def test_history_is_really_read_from_the_host(tiny):
    decoder, params = Decoder(store=STORE), Params(tiny())
    state = prefill(decoder, params, *pad(RAGGED[2:]), max_tokens=4)
    history = state.kv.history
    noise = np.random.default_rng(0).standard_normal(history.halves.pages.shape, np.float32)
    spoiled = dataclasses.replace(
        history, halves=Pool(jax.device_put(9 * noise, history.halves.pages.sharding))
    )
    other = dataclasses.replace(state, kv=dataclasses.replace(state.kv, history=spoiled))
    assert step(decoder, params, other)[1].tokens[0, 0] != step(decoder, params, state)[1].tokens[0, 0]


@pytest.mark.parametrize("method", ["window", "hspec"])
def test_a_drafter_on_a_window_drafts_as_it_does_on_resident_kv(tiny, tiny_folder, tiny_drafter, method):
    drafter, params = specjax.WindowDrafter(8, 0.3), Params(tiny())
    if method == "hspec":
        drafter = specjax.HybridDrafter(window=9)
        params = Params(tiny(), specjax.load_drafter(tiny_drafter(method), tiny_folder(), dtype="float32"))

    @jax.jit
    def first_drafts(store, params):
        decoder = Decoder(drafter, FixedLength(3), store)
        state = specjax.prefill(decoder, params, *pad(RAGGED), specjax.Sampling(temperature=1.0), max_tokens=31)
        return specjax.draft(decoder, params, state)[1], state.page_tables.target.tails

    (resident, _), (streamed, tails) = (first_drafts(each, params) for each in (ResidentKV(), STORE))
    np.testing.assert_allclose(streamed.probs, resident.probs, atol=1e-4)
    np.testing.assert_array_equal(streamed.kv_bytes_read, resident.kv_bytes_read)
    assert tails.tolist() == [{"window": 20, "hspec": 9}[method]] * 3


@pytest.mark.parametrize("restore", [False, True])
def test_the_pinned_pages_come_to_hold_the_blocks_that_draw_the_most_attention(tiny, restore):
    params = Params(tiny(max_position_embeddings=512))
    prompts = pad([np.random.default_rng(0).integers(62, size=length) for length in (400, 170, 30)])
    drafter, drafts = specjax.TopTokenDrafter(64, 0.0), specjax.Proposal(jnp.ones((3, 4), int), jnp.full(3, 4))

    @jax.jit
    def verified(store):
        decoder = Decoder(drafter, store=store)
        state = specjax.prefill(decoder, params, *prompts, max_tokens=8)
        return specjax.verify(decoder, params, state, drafts)[0]

    resident, streamed = verified(ResidentKV()), verified(StreamedKV(64, 0, restore))
    for row, history in enumerate((320, 64)):
        pages = np.asarray(streamed.page_tables.target.pages)[row, :2]
        for layer, head in np.ndindex(2, 2):
            ids, scores = np.ravel(streamed.kv.top.ids[head, layer, pages]), resident.drafter[layer, row, head]
            blocks, held = (
                np.asarray(state.kv.pools[layer].pages)[table, head].reshape(-1, 8, 32)
                for state, table in ((resident, resident.page_tables.target.pages[row]), (streamed, pages))
            )
            np.testing.assert_allclose(held, blocks[ids], atol=1e-4)
            assert ids[0] == 0 and len(set(ids)) == 8 and ids.max() < history // 8
            best = np.sort(scores[1 : history // 8])[-7:].sum()
            assert scores[ids[1:]].sum() > 0.9 * best
            # The drafter finds each block's score in its new place, and none where the ring has moved on.
            own = streamed.drafter[layer, row, head]
            assert (abs(np.log2(own[:8] / scores[ids])) < 1).all()  # It is rescaled for the mean query.
            np.testing.assert_allclose(own[history // 8 : 50], scores[history // 8 : 50], atol=1e-4)
            assert not own[8 : history // 8].any()


def test_rounds_are_longer_the_more_is_on_the_host_and_the_more_drafts_are_kept(tiny):
    schedule = specjax.StreamedLength(costs=specjax.Costs(per_pass=4.0, per_token=0.0, per_key=1.0))
    decoder, params = Decoder(specjax.WindowDrafter(4, 0.0), schedule, STORE), Params(tiny())
    state = prefill(decoder, params, *pad([RAGGED[2][:12], *RAGGED[2:] * 3]), max_tokens=30)
    # Rows 2 and 3 have had a round of 20 drafts, and kept none and all of them.
    info = dataclasses.replace(
        Info.idle(4, 33), drafted=jnp.array([0, 0, 20, 20]), emitted=jnp.array([0, 0, 1, 21])
    )
    last = specjax.Proposal(info.tokens[:, 1:], info.drafted, entropies=jnp.ones((4, 32)))
    state, proposal = jax.jit(specjax.draft)(
        decoder, params, schedule.update(decoder, params, state, last, info)
    )
    short, usual, failing, thriving = limits = np.asarray(state.entropy_limits)
    assert max(short, failing) < usual < thriving
    # Each row stops at the first draft that takes it past its limit.
    assert (proposal.counts == 1 + (proposal.entropies.cumsum(1) <= limits[:, None]).sum(1).clip(max=27)).all()
    assert proposal.counts[3] > 8


def test_a_proposal_wider_than_the_ring_allows_is_refused(tiny):
    decoder, params = Decoder(store=STORE), Params(tiny())
    state = jax.eval_shape(lambda: specjax.prefill(decoder, params, np.ones((1, 4), np.int32), max_tokens=40))
    proposal = specjax.Proposal(jnp.zeros((1, 4), jnp.int32), jnp.array([4]))
    with pytest.raises(specjax.SpecjaxError, match="room for 3 drafts"):
        jax.eval_shape(specjax.verify, decoder, params, state, proposal)


def test_drafting_ahead_gives_the_very_tokens_and_counts_of_drafting_in_turn(pair, answers):
    sampling = {
        "temperature": np.array([0, 0, 0, 0.6, 0.6, 1.0]),
        "repetition_penalty": np.array([1] * 5 + [1.3]),
    }
    ahead, serial = (
        run(Decoder(drafter, FixedLength(2)), pair, RAGGED * 2, 31, **sampling)
        for drafter in (RunAhead(), ModelDrafter())
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, ahead, serial))
    assert outputs(ahead)[:3] == answers
    assert 0 < ahead.accepted.sum() < ahead.drafted.sum()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_work_done_ahead_is_kept_only_if_the_guess_holds(tiny, temperature):
    """With no more allowed ahead, a round that has its drafts ready never runs the draft model."""
    decoder, twins = Decoder(RunAhead(), FixedLength(3)), Params(tiny(), tiny())
    draft, verify = jax.jit(specjax.draft), jax.jit(specjax.verify)
    state = prefill(
        decoder, twins, np.array([[9, 3]] * 3), None, specjax.Sampling(temperature=temperature), max_tokens=40
    )
    state, proposal = draft(decoder, twins, state)
    state, _ = verify(decoder, twins, state, dataclasses.replace(proposal, counts=jnp.array([3, 2, 3])))
    state = dataclasses.replace(
        state,
        tokens=state.tokens.at[2, 6].set((state.tokens[2, 6] + 1) % 64),  # The target chose another token.
    )
    state = decoder.drafter.tune(state, jnp.int32(0))
    state, proposal = draft(decoder, twins, state)
    assert (proposal.kv_bytes_read > 0).tolist() == [False, True, True]
    assert verify(decoder, twins, state, proposal)[1].accepted.tolist() == [3, 3, 3]


def test_drafting_ahead_and_verifying_do_not_wait_for_each_other(tiny, pair):
    decoder = Decoder(RunAhead(), FixedLength(3), STORE)
    state = prefill(decoder, pair, *pad(RAGGED), max_tokens=31)

    def needs(result):
        """How many loops run the draft model on the way to a result, and whether the target runs."""
        jaxpr = jax.make_jaxpr(lambda params: result(*specjax.step(decoder, params, state)))(pair).jaxpr
        weights, drafter = jaxpr.invars[0], jaxpr.invars[len(jax.tree.leaves(pair.target))]
        kept = partial_eval.dce_jaxpr(jaxpr, [True])[0].eqns
        users = [[eqn for eqn in kept if any(each is var for each in eqn.invars)] for var in (drafter, weights)]
        return len(users[0]), bool(users[1])

    assert needs(lambda state, info: info.tokens) == (1, True)
    assert needs(lambda state, info: state.drafter.tokens) == (2, False)
