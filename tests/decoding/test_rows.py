"""What a host can do between and inside rounds: resume a row, give it more pages, mask it and force drafts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import AutoLength, Decoder, FixedLength, ModelDrafter, OneOf, Params, Proposal, SpecjaxError
from specjax.core.part import Needs
from specjax.core.prefill import Admission, admit, prefill_chunk
from specjax.kv.capacity import Capacity, Compression
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTable, PageTables
from specjax.models.token_batch import TokenBatch
from specjax_kernels import NO_PAGE
from tests.helpers import DECODERS, pad, prefill, step

PROMPTS, LENGTH = [[9, 3], [3, 1, 4, 1, 5]], 24
DRAFT = DECODERS["draft"]
GREEDY = specjax.Sampling()
SAMPLED = specjax.Sampling(temperature=1.0, frequency_penalty=0.7, seed=5)
draft, verify = jax.jit(specjax.draft), jax.jit(specjax.verify)
read_chunk = jax.jit(prefill_chunk, static_argnames="width")


class SmallPages(specjax.Verifier):
    needs = Needs(page_size=4)


@pytest.fixture(scope="module")
def pair(tiny):
    return Params(tiny(), tiny(num_hidden_layers=1))


def started(decoder, params, sampling=GREEDY):
    return prefill(decoder, params, *pad(PROMPTS), sampling, max_tokens=LENGTH)


def finished(decoder, params, state):
    while state.active.any():
        state, _ = step(decoder, params, state)
    return state


def texts(state):
    return [row[:length].tolist() for row, length in zip(np.asarray(state.tokens), state.lengths, strict=True)]


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "seeded"])
def test_a_resumed_row_catches_up_emits_nothing_and_goes_on_as_before(pair, sampling):
    state = started(DRAFT, pair, sampling)
    expected = texts(finished(DRAFT, pair, state))
    for _ in range(4):
        state, _ = step(DRAFT, pair, state)
    rows, midway = jnp.arange(2), texts(state)
    requests = Admission(*(getattr(state, name) for name in Admission._fields))
    lost = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if x.ndim == 4 else x, state)
    state = admit(lost, rows, requests, state.page_tables)
    assert not state.active.any()
    while (state.unread > 0).any():
        state, info = read_chunk(DRAFT, pair, state, rows, 4)
        assert not info.emitted.any()
    assert texts(state) == midway != expected
    assert texts(finished(DRAFT, pair, state)) == expected


@pytest.mark.parametrize("short", ["target", "drafter"])
def test_a_row_waits_at_its_first_missing_page_and_goes_on_when_it_has_more(pair, short):
    decoder = replace(DRAFT, verifier=SmallPages())
    state = started(decoder, pair)
    expected, whole = texts(finished(decoder, pair, state)), jax.device_get(state.page_tables)
    pages = getattr(whole, short).pages.copy()
    pages[0, 3:] = NO_PAGE
    tables = whole._replace(**{short: getattr(whole, short)._replace(pages=pages)})
    capacity = Capacity(2, state.tokens.shape[1], page_size=4, widest=5, drafter_pages=1)
    state = finished(decoder, pair, replace(state, page_tables=PageTables.of(capacity, *tables[:2])))
    assert texts(state) == [expected[0][: 3 * 4 + 1], expected[1]]
    assert texts(finished(decoder, pair, replace(state, page_tables=whole))) == expected


@pytest.mark.parametrize("compression", [Compression(), Compression(sinks=3, ratio=4)])
def test_compressed_pages_stand_for_the_most_tokens_that_fit(compression):
    for entries in range(12):
        most = compression.tokens(entries)
        assert compression.entries(most) <= entries < compression.entries(most + 1)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_mask_gives_what_banning_the_other_tokens_gives(pair, temperature):
    sampling = specjax.Sampling(temperature=temperature, coupled=True)
    state = started(DRAFT, pair, sampling)
    odd = jnp.arange(state.sampling.biases.shape[1])[None].repeat(2, axis=0) * 2 + 1
    banned = replace(state.sampling, biased_tokens=odd, biases=jnp.where(odd < 64, -jnp.inf, 0.0))
    expected = texts(finished(DRAFT, pair, replace(state, sampling=banned)))
    even, accepted = np.broadcast_to(np.arange(64) % 2 == 0, (2, 5, 64)), 0
    while state.active.any():
        state, info = verify(DRAFT, pair, *draft(DRAFT, pair, state), even)
        accepted += int(info.accepted.sum())
    assert texts(state) == expected
    assert accepted > 0
    with pytest.raises(SpecjaxError, match=r"allowed must be booleans of shape \[2, 5, 64\]"):
        verify(DRAFT, pair, *draft(DRAFT, pair, state), even[:, 1:])


@pytest.mark.parametrize(
    "decoder",
    [
        DRAFT,
        pytest.param(Decoder(specjax.RunAhead(4), FixedLength(4)), marks=pytest.mark.thorough),
        pytest.param(Decoder(OneOf((ModelDrafter(lazy=True),)), AutoLength(4)), marks=pytest.mark.thorough),
    ],
    ids=["draft", "ahead", "auto"],
)
def test_forced_tokens_leave_no_stale_kv_in_the_draft_model(tiny, decoder):
    twins = Params(tiny(), tiny())
    state = started(decoder, twins)
    if isinstance(decoder.schedule, AutoLength):  # So cheap a model always drafts.
        state = decoder.schedule.tune(state, state.schedule.corrections.at[1:].set(-6.0))
    state, own = draft(decoder, twins, state)
    forced = Proposal((own.tokens + 1) % 64, jnp.full(2, 4))
    allowed = jnp.pad(
        jax.nn.one_hot(forced.tokens, 64, dtype=bool), ((0, 0), (0, 1), (0, 0)), constant_values=True
    )
    state, info = verify(decoder, twins, state, forced, allowed)
    assert (own.counts > 1).all() and info.accepted.tolist() == [4, 4]
    _, info = verify(decoder, twins, *draft(decoder, twins, state))
    assert info.accepted.tolist() == info.drafted.tolist() == [4, 4]


@pytest.mark.rounding
def test_a_packed_pass_gives_the_bits_of_a_padded_one(tiny):
    tokens, counts = jnp.arange(24).reshape(3, 8), jnp.array([1, 0, 7])

    @jax.jit(static_argnums=1)
    def run(model, max_tokens):
        inputs = TokenBatch.of(tokens, 0 * counts, counts, counts, max_tokens)
        _, outputs = PagedKV.allocate(model, 3, 8).extend(model, PageTable.of(jnp.arange(3)[:, None]), inputs)
        return outputs.hidden, inputs.last(outputs.hidden)[::2]

    (padded, padded_last), (packed, packed_last) = run(tiny(), None), run(tiny(), 9)
    assert (len(padded), len(packed)) == (24, 9)
    close = {"rtol": 0, "atol": 0 if jax.default_backend() == "cpu" else 1e-4}
    np.testing.assert_allclose(packed[:8], padded[np.array([0, *range(16, 23)])], **close)
    np.testing.assert_allclose(packed_last, padded_last, **close)
