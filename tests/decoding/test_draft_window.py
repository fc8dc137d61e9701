"""A draft model on sinks and a ring."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, FixedLength, ModelDrafter, Params, RunAhead, SpecjaxError
from specjax.core.generate import equal_shares
from specjax.core.prefill import empty_state
from specjax.kv.capacity import Capacity
from specjax.kv.ring import RingKV
from specjax.models.rope import rotate, rotation
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import forward, unembed
from specjax_kernels import attend_block, merge
from tests.helpers import outputs, pad, prefill, run, step

LONG = {"max_position_embeddings": 1024}
YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}}
SINKS, WINDOW = 5, 11
TEXT = np.random.RandomState(0).randint(62, size=700).tolist()
WINDOWED = Decoder(ModelDrafter(window=WINDOW, sinks=SINKS))


def whole(tokens):
    starts, counts = jnp.zeros(1, jnp.int32), jnp.array([len(tokens)])
    return TokenBatch.of(jnp.array([tokens]), starts, counts, counts)


@jax.jit
def dense(model, inputs):
    """The hidden states under an explicit mask. The sinks are moved up to just before each query's window."""
    config, here = model.config, inputs.positions
    before, is_sink = here[:, None] - here[None], here[None] < SINKS
    moved = (here - SINKS - WINDOW + 1).clip(0)
    cos, sin = (each / config.rope.amplitude for each in rotation(config.rope, config.head_dim, moved, here))

    def attend(_, layer, new):
        tokens = jnp.concatenate([new.k, new.v], axis=-1).swapaxes(0, 1)[None]
        q = new.q if layer in config.no_rope_layers else rotate(new.q, cos, -sin)
        sinks = attend_block(q[None], tokens, ((before >= 0) & is_sink)[None, None])
        recent = attend_block(new.q[None], tokens, ((before >= 0) & (before < WINDOW) & ~is_sink)[None, None])
        return None, None, merge(sinks, recent).out[0]

    return forward(model, inputs, attend, None)[2][-1]


@pytest.mark.parametrize(
    ("backend", "config"),
    [
        ("auto", YARN),
        pytest.param("reference", {"family": "smollm3", "no_rope_layers": [0, 1]}, marks=pytest.mark.thorough),
    ],
)
def test_a_ring_gives_masked_attention_over_the_abridged_text_through_rollbacks(tiny, backend, config):
    model, skipped, width, text = tiny(backend, **config), 30, 6, jnp.array([TEXT[:100]])
    kv = RingKV.allocate(model, Capacity(2, 100, page_size=4, widest=width), SINKS, WINDOW, spare=width)
    assert kv.pools[0].num_pages == 2 * 7
    kv, extend = replace(kv, skipped=jnp.array([0, skipped])), jax.jit(RingKV.extend)
    expected, at = dense(model, whole(TEXT[:SINKS] + TEXT[SINKS + skipped : 100])), skipped
    for kept in [6, 1, 3, 6, 2, 5] * 2 + [6] * 3:
        tokens = jnp.where(jnp.arange(width) < kept, text[0, at : at + width], 63)  # The rest are rejected.
        inputs = TokenBatch.of(tokens[None], jnp.array([at]), jnp.array([width]), jnp.array([0]))
        kv, hidden = extend(kv, model, jnp.array([1]), text, inputs)
        np.testing.assert_allclose(hidden[:kept], expected[at - skipped :][:kept], atol=2e-4)
        at += kept


def test_a_text_that_fits_drafts_as_without_a_window_and_a_longer_one_past_the_models_context(tiny):
    params = Params(tiny(**LONG), tiny())  # The draft model is the target, but with a context of 64.
    prompts = [TEXT[:3], TEXT[:200]]
    windowed = run(Decoder(ModelDrafter(window=1000)), params, prompts, 41)
    assert outputs(windowed) == outputs(run("plain", params, prompts, 41))
    assert windowed.accepted.tolist() == [32, 10]


@pytest.mark.thorough
def test_drafts_follow_from_the_prompts_two_ends_however_the_rounds_fell(tiny):
    """The ring wraps twice. Its drafts must be those of a model that reads the abridged text in one pass."""
    model, prompt = tiny(**LONG), TEXT[:300]
    params, rounds = Params(model, model), []
    state = prefill(WINDOWED, params, np.array([prompt]), max_tokens=600)
    while state.active[0]:
        length = int(state.lengths[0])
        state, info = step(WINDOWED, params, state)
        rounds.append((length, int(info.drafted[0]), int(info.accepted[0])))
    text = state.tokens[0].tolist()
    hidden = dense(model, whole(text[:SINKS] + text[300 - WINDOW :]))
    best = unembed(model, hidden, jnp.ones(len(hidden), bool)).argmax(-1)
    agrees = [False] * 300 + (np.asarray(best)[SINKS + WINDOW - 1 : -1] == text[300:]).tolist()
    assert [kept for *_, kept in rounds] == [[*agrees[at : at + n], False].index(False) for at, n, _ in rounds]
    assert 0 < sum(kept for *_, kept in rounds) < sum(drafted for _, drafted, _ in rounds)


@pytest.mark.thorough
def test_drafting_ahead_takes_the_same_rounds(tiny):
    params, prompts = Params(tiny(**LONG), tiny(**LONG)), [TEXT[:300], TEXT[:9]]
    ahead, serial = (
        run(Decoder(drafter, FixedLength(2)), params, prompts, 500, temperature=0.5, seed=1)
        for drafter in (RunAhead(2, window=40), ModelDrafter(window=40))
    )
    assert (outputs(ahead), ahead.accepted.tolist()) == (outputs(serial), serial.accepted.tolist())
    assert (ahead.accepted > 100).all()


@pytest.mark.thorough
def test_a_lazy_model_starts_from_one_rounds_reading_and_says_so(tiny):
    drafter, params = ModelDrafter(lazy=True, window=400), Params(tiny(**LONG), tiny(**LONG))
    decoder, draft = Decoder(drafter), jax.jit(specjax.draft)
    state = prefill(decoder, params, *pad([TEXT, TEXT[:300]]), max_tokens=8)
    assert drafter.backlog(params, state).tolist() == [256, 300]
    counts = []
    for _ in range(3):
        state, proposal = draft(decoder, params, state)
        counts.append(proposal.counts.tolist())
    assert counts == [[4, 0], [4, 0], [4, 4]]
    assert state.drafter.kv.skipped.tolist() == [700 - 256, 0]
    assert drafter.backlog(params, state).tolist() == [0, 0]


@pytest.mark.thorough
def test_split_models_draft_alike(tiny, tiny_folder):
    split = specjax.load_model(tiny_folder(), dtype="float32", tensor_parallel=2)
    one, two = (run(WINDOWED, Params(each, each), [TEXT[:30]], 30) for each in (tiny(), split))
    assert (outputs(two), two.accepted[0]) == (outputs(one), one.accepted[0])
    assert 0 < one.accepted[0] < one.drafted[0]


@pytest.mark.thorough
def test_a_block_drafter_reads_nothing_before_its_window(tiny, tiny_folder, tiny_drafter):
    params = Params(tiny(), specjax.load_drafter(tiny_drafter("dflash"), tiny_folder(), dtype="float32"))
    decoder, sampling = Decoder(specjax.BlockDrafter(window=9)), specjax.Sampling(temperature=1.0)
    state = prefill(decoder, params, np.array([TEXT[:30]]), sampling=sampling, max_tokens=8)
    draft = jax.jit(specjax.draft)

    def probs(erased):
        drafter = jax.tree.map(lambda pages: pages.at[:, :, :erased].set(0), state.drafter)
        return np.asarray(draft(decoder, params, replace(state, drafter=drafter))[1].probs)

    assert [(probs(erased) == probs(0)).all() for erased in (30 - 9, 30 - 8)] == [True, False]


def test_a_window_stays_within_the_length_that_needs_no_dynamic_scaling(tiny):
    model = tiny(rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    assert model.config.context_length > 100
    assert ModelDrafter(window=100).extent(Params(model, model)) == (16, 48)


def test_neither_its_state_nor_a_drafts_work_grows(tiny):
    params = Params(tiny(), tiny())

    def costs(context):
        state = jax.eval_shape(empty_state, WINDOWED, params, equal_shares(WINDOWED, params, 1, context, 8)[0])
        work, _ = WINDOWED.drafter.drafting_work(params, jnp.array([context]))
        return sum(leaf.size for leaf in jax.tree.leaves(state.drafter)), work.keys.item()

    assert costs(1000) == costs(100_000)
    assert costs(1000)[1] == SINKS + WINDOW


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("window must be from 0", lambda: ModelDrafter(window=-1)),
        ("sinks must be a whole", lambda: ModelDrafter(sinks=0.5)),
        ("window must be a whole", lambda: specjax.BlockDrafter(window=True)),
        ("the whole prompt", lambda: ModelDrafter(window=8, heads=[(0, 0)])),
        ("adaptor's own window", lambda: specjax.MemoryDrafter(window=8)),
    ],
)
def test_a_bad_window_is_refused(message, make):
    with pytest.raises(SpecjaxError, match=message):
        make()
