"""The suffix drafter's search, its output cache and its schedule, on texts that the tests write."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Capacity, Decoder, LookupLength, NgramDrafter, Params, SpecjaxError, SuffixDrafter
from specjax.core.generate import equal_shares
from specjax.core.prefill import empty_state
from specjax.core.step import draft
from specjax.engine.presets import PRESETS
from specjax.engine.settings import Settings
from specjax.engine.sizing import state_bytes
from tests.helpers import pad

SUFFIX, CONTEXT, CACHED = Decoder(SuffixDrafter(), LookupLength()), 300, 512
STORY = list(range(100, 220))
look_up = jax.jit(SUFFIX.drafter.look_up, static_argnums=1)
remember = jax.jit(SUFFIX.drafter.remember)


@pytest.fixture(scope="module")
def empty(tiny):
    params = Params(tiny())
    capacity, tables = equal_shares(SUFFIX, params, 1, CONTEXT, 33)
    state = jax.jit(empty_state)(SUFFIX, params, replace(capacity, output_cache_tokens=CACHED))
    return replace(state, page_tables=tables, limits=state.limits + CONTEXT, draft_limits=state.limits + 64)


def holding(state, text, scope=1, prompt=1):
    """The buffer past the text holds sevens, as a rejected draft might leave."""
    tokens, lengths = pad([text], CONTEXT)
    fields = {"prompt_lengths": np.array([prompt], np.int32), "scopes": np.array([[1, 1, 1, scope]], np.uint32)}
    state = replace(state, tokens=tokens, lengths=lengths, cached=lengths - 1, **fields)
    return state if scope else replace(state, scopes=0 * state.scopes)


def after(state, *outputs):
    for text, scope in outputs:
        state = remember(holding(state, text, scope), 0)
    return state


def guessed(state, text, scope=1):
    tokens, matched, chances = jax.device_get(look_up(holding(state, text, scope), 6))
    return tokens[0, chances[0] > 0].tolist(), matched.item(), chances[0].tolist()


@pytest.mark.parametrize(
    ("text", "expected", "matched"),
    [
        ([1, 2, 3, 9, 8, 7, 6, 0, 2, 3, 5, 1, 2, 3], [9, 8, 7, 6, 0, 2], 3),  # the longest match
        ([1, 5, 6, 10, 1, 5, 6, 11, 1, 4, 12, 1], [5, 6], 1),  # the commonest, not the latest
        ([1, 5, 9, 10, 1, 5, 6, 11, 1, 5, 6, 12, 1], [5, 6], 1),  # a vote on the second draft
        ([4, 1, 2, 1, 2], [1, 2, 1, 2, 1, 2], 2),  # a copy that overtakes the text
        (STORY + STORY[:100], STORY[100:106], 64),
        ([1, 2, 7], [], 0),
        ([3], [], 0),
    ],
)
def test_guesses_from_the_rows_own_text(empty, text, expected, matched):
    tokens, length, _ = guessed(empty, text)
    assert (tokens[: len(expected) or None], length) == (expected, matched)


def test_chances_rise_with_the_match_and_with_agreement(empty):
    def chance(text):
        return guessed(empty, text)[2][0]

    disputed, once, twice = (chance([*each, 1]) for each in ([1, 5, 1, 6], [1, 5, 9], [1, 5, 8, 1, 5, 9]))
    assert disputed < once < twice < chance(STORY + STORY[:8]) < 0.95 < chance(STORY + STORY[:64]) < 1


def test_an_output_is_found_only_in_its_scope_and_only_to_its_end(empty):
    state = after(empty, (STORY[:63], 1), ([*range(300, 340)], 2), ([*range(400, 440)], 0))
    assert guessed(state, STORY[40:50])[:2] == (STORY[50:56], 10)
    assert guessed(state, STORY[50:60])[0] == STORY[60:63]  # The other scope's begins two places later.
    assert guessed(state, [300, 301], scope=2)[0] == [*range(302, 308)]
    for text, scope in ((STORY[40:50], 2), (STORY[40:50], 0), ([300, 301], 1), ([400, 401], 0), ([400], 1)):
        assert guessed(state, text, scope) == ([], 0, [0] * 6)


def test_other_scopes_change_no_guess_or_chance(empty):
    draw = np.random.default_rng(0)

    def text(most):
        return draw.integers(0, 3, draw.integers(2, most)).tolist()

    for _ in range(20):
        first, second, asked = text(90), text(90), text(12)
        alone = after(empty, (first, 1), (second, 1))
        among = after(empty, (text(60), 2), (first, 1), (asked + text(60), 2), (second, 1), (text(60), 3))
        assert guessed(among, asked) == guessed(alone, asked) != guessed(empty, asked)


def test_the_cache_keeps_the_latest_outputs_and_no_more_than_a_block_of_a_prompt(empty):
    texts = [[*range(start, start + 150)] for start in range(1000, 5000, 1000)]
    state = after(empty, *((text, 1) for text in texts))
    assert [guessed(state, text[10:20])[1] for text in texts] == [0, 10, 10, 10]
    state = remember(holding(empty, STORY, prompt=70), 0)
    assert [guessed(state, STORY[:end])[1] for end in (63, 70)] == [0, 6]


def test_an_output_longer_than_the_cache_leaves_its_end(empty, tiny):
    small = SUFFIX.drafter.init(Params(tiny()), Capacity(1, CONTEXT, 4, 4, output_cache_tokens=64))
    state = after(replace(empty, drafter=small), (STORY, 1))
    assert [guessed(state, STORY[end - 5 : end])[0] for end in (20, 110)] == [[], STORY[110:116]]


def test_the_schedule_drafts_long_only_on_a_long_match(empty, tiny):
    planned = jax.jit(lambda params, state: draft(SUFFIX, params, state)[1].counts)
    none, short, long = (planned(Params(tiny()), holding(empty, STORY + STORY[:n])).item() for n in (0, 2, 64))
    assert none == 0 < short <= 12 and long == 32
    with pytest.raises(SpecjaxError, match="such as SuffixDrafter"):
        jax.eval_shape(draft, Decoder(NgramDrafter(), LookupLength()), Params(tiny()), empty)


def test_the_memory_plan_counts_the_cache(tiny):
    decoder = PRESETS["suffix"].build(Settings(), None)
    none, many = (state_bytes(decoder, Params(tiny()), Settings(output_cache_tokens=n), 64) for n in (0, 2**20))
    assert many - none == pytest.approx(4.5 * 2**20, rel=1e-3)


def test_a_large_batch_of_long_rows_needs_little_memory_to_search(empty):
    rows = {"tokens": (64, 2**17), "lengths": (64,), "scopes": (64, 4)}
    shapes = {name: jax.ShapeDtypeStruct(shape, getattr(empty, name).dtype) for name, shape in rows.items()}
    compiled = look_up.lower(replace(empty, **shapes), 32).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 64 * 2**17 * jnp.int32.dtype.itemsize
