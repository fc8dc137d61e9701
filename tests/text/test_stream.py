import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.text.stream import TextStream
from specjax.utils.errors import SpecjaxError
from tests.text.conftest import save_and_load, sentencepiece

seeded = settings(derandomize=True, deadline=None)


def chunks(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


def phrases(min_size, max_size):
    pieces = st.sampled_from([" blue", " b", "e", "n", "een", "🦜"])
    return st.lists(pieces, min_size=min_size, max_size=max_size).map("".join)


@seeded
@given(ids=st.lists(st.integers(0, 280), max_size=40))
def test_chunks_of_any_ids_join_up_to_the_one_shot_decode(tokenizer, ids):
    stream = TextStream(tokenizer, [])
    assert "".join(chunks(stream, ids)) == stream.text == tokenizer.decode(ids)


@seeded
@given(text=phrases(0, 12), stops=st.lists(phrases(1, 3), min_size=1, max_size=3))
def test_the_stream_ends_at_the_first_token_that_completes_a_stop_string(tokenizer, text, stops):
    ids, stream, shown = tokenizer.encode(text), TextStream(tokenizer, stops), ""
    for count, token_id in enumerate(ids, 1):
        shown += stream.push(token_id)
        so_far = tokenizer.decode(ids[:count])
        starts = [so_far.index(stop) for stop in stops if stop in so_far]
        assert stream.stopped == bool(starts)
        if starts:
            text = so_far[: min(starts)]
            break
    assert shown + stream.flush() == stream.text == text


@pytest.mark.parametrize(
    ("stops", "expected"), [([" blue"], "green"), (["een bl"], "gr"), (["lu", "n blue"], "gree")]
)
def test_nothing_from_the_stop_string_on_is_shown(tokenizer, stops, expected):
    assert "".join(chunks(TextStream(tokenizer, stops), tokenizer.encode("green blue black"))) == expected


def test_text_is_held_only_while_it_could_begin_a_stop_string(tokenizer):
    ids = [token_id for token_id in tokenizer.encode("1213412") if tokenizer.decode([token_id])]
    assert chunks(TextStream(tokenizer, ["123"]), ids) == ["", "", "12", "13", "4", "", "", "12"]


def test_a_character_appears_with_its_last_byte(tokenizer):
    assert chunks(TextStream(tokenizer, []), tokenizer.encode("🦜")[-4:]) == ["", "", "", "🦜", ""]


def test_output_cut_inside_a_character_keeps_the_whole_ones(tokenizer):
    assert "".join(chunks(TextStream(tokenizer, []), tokenizer.encode("🦜🦜")[:-1])) == "🦜\ufffd"


def test_invalid_bytes_do_not_stall_the_stream(tokenizer):
    continuation_byte = tokenizer.encode("🦜")[-1]
    assert chunks(TextStream(tokenizer, ["end"]), [continuation_byte] * 1000) == ["\ufffd"] * 1000 + [""]


def test_a_sentencepiece_word_keeps_its_space_after_a_prompt(tmp_path):
    tokenizer = save_and_load(sentencepiece(), tmp_path)
    bos, blue = tokenizer.encode("blue")
    assert chunks(TextStream(tokenizer, [], [bos, blue]), [blue, blue]) == [" blue", " blue", ""]
    assert chunks(TextStream(tokenizer, [], [bos]), [blue, blue]) == ["blue", " blue", ""]


def test_a_stop_string_does_not_match_the_prompt(tokenizer):
    stream = TextStream(tokenizer, ["12"], tokenizer.encode("121"))
    assert chunks(stream, tokenizer.encode("2")[-1:]) == ["2", ""]


@pytest.mark.parametrize(
    ("stop", "expected"), [("<s>", "12"), ("2<s>3", "1"), ("<s>4", "123"), ("s", "123"), ("23", "1")]
)
def test_a_special_token_matches_only_its_whole_name_and_is_never_shown(tokenizer, stop, expected):
    one, two, three = tokenizer.encode("123")[-3:]
    stream = TextStream(tokenizer, [stop])
    assert "".join(chunks(stream, [one, two, 0, three])) == stream.text == expected


def test_an_empty_stop_string_is_refused(tokenizer):
    with pytest.raises(SpecjaxError, match="stop string is empty"):
        TextStream(tokenizer, [""])


@pytest.mark.real
def test_smollm2_streams_an_emoji_whole(smollm2):
    assert chunks(TextStream(smollm2, []), [187, 249, 116, 246]) == ["", "", "", "🦜", ""]
    assert chunks(TextStream(smollm2, []), [249] * 1000) == ["\ufffd"] * 1000 + [""]
