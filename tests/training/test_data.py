import json

import numpy as np
import pytest

import specjax
from scripts.shapes import MODELS
from specjax import SpecjaxError
from specjax_train.batches import Layout, training_batch
from specjax_train.examples import Example, hold_out, read_examples
from specjax_train.methods import TASKS
from specjax_train.recipes import RECIPES, Recipe
from specjax_train.responses import read_responses


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.fixture
def read(tiny_folder, tmp_path):
    """Each example as its prompt and its answer, and the tally."""
    tokenizer = specjax.load_tokenizer(tiny_folder())

    def call(rows, name="data.jsonl", **recipe):
        text = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
        (tmp_path / name).write_text(text)
        examples, tally = read_examples(
            [tmp_path / name], tokenizer, Recipe(model="", **{"length": 64} | recipe)
        )
        halves = (np.split(each.tokens, [each.start]) for each in examples)
        return sorted(tuple(tokenizer.decode(half.tolist()) for half in each) for each in halves), tally

    return call


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "system": "be", "response": "yes"},
        {"question": "hi", "system": "be", "answer": "yes", "prompt": None},
        {"messages": chat("s:be", "u:hi", "a:yes")},
        {
            "messages": [
                {"role": "developer", "content": [{"type": "text", "text": "be"}]},
                *chat("u:hi", "a:yes"),
            ]
        },
        {"conversations": chat("s:be", "u:hi", "a:yes")},
        {"prompt": chat("s:be", "u:hi"), "completion": chat("a:yes")},
        {"messages": [], "prompt": "", "question": "hi", "system": "be", "answer": "yes"},
        {"system": "be", "conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]},
    ],
)
def test_every_format_gives_the_same_example(read, row):
    assert read([row], responses="keep")[0] == [("s:beu:hia:", "yes")]
    assert read([row])[0] == [("s:beu:hia:", "")]


def test_no_row_or_turn_vanishes_without_a_reason(read):
    rows = [
        {"messages": chat("u:1", "a:one", "u:2", "a:two", "u:3", "a:three")},
        {"messages": chat("a:hello", "u:4", "a:four")},
        {"messages": chat("u:5", "a:" + "x" * 99, "u:6", "a:six")},
        {"messages": []},
        {"messages": chat("s:alone")},
        {"messages": chat("u:7", "a:")},
        {"conversations": [{"from": "robot", "value": "beep"}]},
        {"prompt": "y" * 70},
        {"prompt": 5},
        {"other": 1},
        {"text": " "},
        "[1]",
        "{broken",
    ]
    examples, tally = read(rows, responses="keep")
    assert [answer for _, answer in examples] == ["four", "one", "two", "three", "x" * 56]
    assert (tally.kept, tally.skipped.total()) == (3, 10)
    assert tally.skipped["nothing to answer"] == 1
    assert tally.skipped["a turn with an unknown role, or with no text"] == 2
    assert list(tally.noted.values()) == [1, 1]
    assert tally.first_places["a prompt that leaves no room within length"].endswith("data.jsonl, line 8")


def test_a_reason_is_given_with_its_first_place(read):
    _, tally = read([{"prompt": "hi"}, *[{"prompt": "y" * 70}] * 20])
    assert [place[-8:] for place in tally.first_places.values()] == [", line 2"]


def test_memory_leaves_out_pieces_that_need_no_slot():
    task = TASKS["memory"].of(RECIPES["memory"](model="", length=1024), MODELS["SmolLM2-135M"])
    examples = [Example(np.arange(length), 1, 0) for length in (200, 200, 1024, 4)]
    assert [len(each.tokens) for each in task.sequences(examples, 1024)] == [400, 1024]


def test_a_file_with_nothing_to_learn_from_is_an_error(read):
    with pytest.raises(SpecjaxError, match=r"nothing to train on.*skipped 1: nothing to answer"):
        read([{"messages": chat("a:hello")}])


def test_plain_text_is_cut_into_pieces_that_lose_nothing(read):
    examples, _ = read(["a" * 10 + "b" * 10 + "c" * 4], name="book.txt", length=10)
    assert ["".join(each) for each in examples] == ["a" * 10, "b" * 10, "cccc\n"]


def test_max_rows_draws_from_the_whole_file(read):
    examples, tally = read([{"prompt": f"{number:03}"} for number in range(200)], max_rows=20)
    assert (len(examples), tally.skipped["past max_rows"]) == (20, 180)
    assert examples[-1][0] > "u:100"


def test_a_conversation_is_held_out_whole():
    examples = [Example(np.arange(4), 1, index // 3) for index in range(60)]
    training, held = hold_out(examples, Recipe(model="", held_out=2))
    assert len(held) == 6 and {each.group for each in training}.isdisjoint(each.group for each in held)


def test_an_epoch_sees_each_sequence_once_and_anchors_only_answers():
    examples = [Example(np.full(9, index), 5, index) for index in range(6)]
    batches = [training_batch(examples, Layout(2, 1, 12, 4), 2, 0, step) for step in range(6)]
    first, second = np.reshape([batch.tokens[..., 0] for batch in batches], (2, 6)).tolist()
    assert sorted(first) == sorted(second) == list(range(6)) and first != second
    assert sorted(batches[0].anchors[0, 0]) == [0, 5, 6, 7]


def test_a_response_cut_by_a_kill_is_dropped_and_another_file_is_left_alone(tmp_path):
    path = tmp_path / "responses.jsonl"
    assert read_responses(path) == {}
    path.write_text(path.read_text() + '{"key": "a", "token_ids": [1]}\n{"key": "b", "token_ids": [2')
    assert list(read_responses(path)) == ["a"] and path.read_text().endswith("\n")
    path.write_text('{"prompt": "mine"}')
    with pytest.raises(SpecjaxError, match="not a file of responses"):
        read_responses(path)
    assert path.read_text() == '{"prompt": "mine"}'
