import json
import os
import re
import shutil
import tracemalloc
from types import SimpleNamespace

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from scripts.common.random_models import MODELS
from specjax import SpecjaxError
from specjax.data import Tally, open_data
from specjax.engine.source import Source
from specjax_train import prepare as preparing
from specjax_train import responses, run
from specjax_train.batches import Drawn, Layout, training_draws
from specjax_train.corpus import Example, open_corpus, write_corpus
from specjax_train.examples import hold_out, read_examples
from specjax_train.methods import TASKS
from specjax_train.recipes import RECIPES
from specjax_train.responses import Responses, appending
from tests.data.saving import write


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.fixture
def read(prepare, spell):
    """Each example as its prompt and its answer, and what was printed."""

    def call(*arguments, **recipe):
        given, printed = prepare(*arguments, **recipe)
        return spell(given[0]) if given else [], printed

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
        {"system": "be", "prompt": "hi", "prompt_id": "0f", "messages": chat("u:hi", "a:yes")},
        {"system": "be", "instruction": "hi", "input": "", "output": "yes", "text": "### instruction: hi"},
        {"system": "be", "turns": ["hi"], "answer": "yes"},
        {"system": "be", "question": "hi", "answers": {"text": ["yes", "aye"], "answer_start": [0, 4]}},
        {"system": "be", "prompt": "hi", "response": "yes", "temperature": "hot", "max_token": 3, "by": "me"},
    ],
)
def test_every_format_gives_the_same_example(read, row):
    assert read([row], responses="keep")[0] == [("<s>s:be</s><s>u:hi</s><s>a:", "yes</s>")]
    assert read([row])[0] == [("<s>s:be</s><s>u:hi</s><s>a:", "")]


@pytest.mark.parametrize(("answer", "text"), [(4, "4"), (18.0, "18"), (0, "0"), (-0.25, "-0.25")])
def test_a_numeric_answer_is_kept(read, answer, text):
    assert read([{"question": "q", "answer": answer}], responses="keep")[0][0][1] == f"{text}</s>"


def test_a_raw_prompt_and_its_answer_get_no_template(read):
    rows = [{"prompt": "ab", "raw": True, "response": "cd"}, {"prompt_token_ids": [4, 5], "response": "gh"}]
    examples, printed = read([*rows, {"prompt_token_ids": [64]}], responses="keep")
    assert examples == [("ab", "cd"), ("ef", "gh")] and "skipped 1: the prompt holds 64" in printed


class TestATemplateThatShowsReasoning:
    @pytest.fixture
    def model(self, tiny_folder, tmp_path):
        folder = shutil.copytree(tiny_folder(), tmp_path / "model")
        (folder / "chat_template.jinja").write_text(
            "{% for m in messages %}<s>{{ m.role[0] }}:"
            "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
            "{% for call in m.tool_calls %}[{{ call.function.name }}]{% endfor %}</s>{% endfor %}"
            "{% if add_generation_prompt %}<s>a:{% endif %}"
        )
        return folder

    def test_a_kept_answer_has_its_reasoning_and_its_tool_calls(self, read):
        calls = [{"type": "function", "function": {"name": "add", "arguments": "{}"}}]
        messages = [
            {"role": "user", "content": "q"},
            {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": calls},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "three", "reasoning_content": "so"},
        ]
        assert read([{"messages": messages}], responses="keep")[0] == [
            ("<s>u:q</s><s>a:", "(hm)[add]</s>"),
            ("<s>u:q</s><s>a:[add]</s><s>t:3</s><s>a:", "(so)three</s>"),
        ]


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
        {"turns": ["8", "9"]},
    ]
    examples, printed = read(rows, responses="keep")
    answers = [answer.removesuffix("</s>") for _, answer in examples]
    assert sorted(answers) == ["", "four", "one", "three", "two", "x" * 56]
    for line in (
        "kept 4 of 14 rows",
        "skipped 1: nothing to answer",
        "skipped 1: an empty answer",
        "skipped 1: a turn with an unknown role",
        "skipped 1: not valid JSON",
        "answers cut at length: 1",
        "answers that the data lacks, which the model writes: 1",
        "for a prompt that leaves no room within length: 1",
        "for following an answer that the data lacks: 1",
    ):
        assert line in printed
    assert sum(map(int, re.findall(r"skipped (\d+)", printed))) == 10


def test_a_reason_is_given_with_its_first_place(read):
    _, printed = read([{"prompt": "hi"}, *[{"prompt": "y" * 70}] * 20])
    assert re.search(r"skipped 20: a prompt that leaves no room .*data.jsonl, line 2\)", printed)


def test_a_great_many_reasons_take_few_lines(read):
    _, printed = read([{"prompt_token_ids": [number]} for number in range(200)])
    assert "kept 64 of 200" in printed and "skipped 116: other reasons" in printed


def test_memory_leaves_out_pieces_that_need_no_slot(tmp_path):
    task = TASKS["memory"].of(RECIPES["memory"](model="", length=1024), MODELS["SmolLM2-135M"])
    examples = [Example(np.arange(length), 1, 0) for length in (200, 200, 1024, 4)]
    joined = task.sequences(write_corpus(tmp_path / "some.tokens", examples), 1024)
    assert [len(each.tokens) for each in joined] == joined.lengths.tolist() == [400, 1024]


def test_a_file_with_nothing_to_learn_from_is_an_error(read):
    _, printed = read([{"messages": chat("a:hello")}])
    assert re.search(r"nothing to train on.*skipped 1: nothing to answer", printed)


def test_plain_text_is_cut_into_pieces_that_lose_nothing(read):
    examples, _ = read(["a" * 10 + "b" * 10 + "c" * 4], name="book.txt", length=10)
    assert ["".join(each) for each in examples] == ["a" * 10, "b" * 10, "cccc\n"]


def test_max_rows_draws_from_the_whole_file(read):
    examples, printed = read([{"prompt": f"{number:03}"} for number in range(200)], max_rows=20)
    assert len(examples) == 20 and "skipped 180: past max_rows" in printed
    assert examples[-1][0] > "<s>u:100"


@pytest.fixture
def split(prepare, spell):
    def call(rows, **recipe):
        (_, _, training, held_out), _ = prepare(rows, stop_at="Loop", responses="keep", **recipe)
        return spell(training), spell(held_out)

    return call


def test_a_conversation_is_held_out_whole(split):
    rows = [{"messages": chat(f"u:{index}", "a:one", "u:more", "a:two")} for index in range(20)]
    training, held = split(rows, held_out=2)
    openings = [{prompt.partition("</s>")[0] for prompt, _ in each} for each in (training, held)]
    assert (len(training), len(held), *map(len, openings)) == (36, 4, 18, 2)


@pytest.mark.parametrize(
    "row",
    [
        lambda index: {"prompt": f"{index % 10}", "response": f"no. {index}"},
        lambda index: {"messages": chat("u:hi", "a:hello", f"u:{index}", "a:yes")},
        lambda index: {"messages": chat(*[f"u:{index // 2}", "a:so"] * (1 + index % 2))},
    ],
    ids=["repeated", "one greeting", "one continues another"],
)
def test_no_held_out_prompt_is_trained_on(split, row):
    training, held = split(list(map(row, range(40))))
    assert held and dict(training).keys().isdisjoint(dict(held))
    assert len(training) + len(held) == len(split(list(map(row, range(40))), held_out=0)[0])


def test_no_held_out_text_is_trained_on(split):
    training, held = split([{"text": f"page {index % 10}"} for index in range(40)])
    assert (len(training), len(held)) == (32, 8) and set(training).isdisjoint(held)


def test_an_epoch_sees_each_sequence_once_and_anchors_only_answers(tmp_path):
    examples = write_corpus(tmp_path / "some.tokens", [Example(np.full(9, at), 5, at) for at in range(6)])
    steps = [training_draws(examples, 4, 2, 0, step) for step in range(6)]
    first, second = np.reshape([each.number for drawn in steps for each in drawn], (2, 6)).tolist()
    assert sorted(first) == sorted(second) == list(range(6)) and first != second
    assert sorted(steps[0][0].anchors) == [5, 6, 7]


@hypothesis.given(
    lengths=st.lists(st.integers(3, 40), min_size=1, max_size=30),
    sizes=st.tuples(
        st.integers(1, 6), st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(1, 40)
    ),
    devices=st.integers(1, 3),
)
def test_packing_loses_no_token_and_no_anchor(lengths, sizes, devices):
    layout, random = Layout(40, *sizes), np.random.default_rng(0)
    examples = [Example(100 * at + np.arange(length), 1, at) for at, length in enumerate(lengths)]
    drawn = [
        Drawn(at, length, random.permutation(np.arange(1, length - 1))[: layout.anchors])
        for at, length in enumerate(lengths)
    ]
    turns, tokens, anchored = layout.turns(drawn, devices), [], []
    assert all(len(turn) == devices and any(turn) for turn in turns)
    for batch in (layout.fill(examples, each) for turn in turns for each in turn):
        tokens += batch.tokens[: batch.lengths.sum()].tolist()
        for group in batch.anchors.reshape(-1, layout.group):
            anchored += (own := batch.tokens[group[group > 0]].tolist())
            assert own == sorted(own) and (not own or own[-1] - own[0] < layout.spread)
    assert sorted(tokens) == np.concatenate([each.tokens for each in examples]).tolist()
    assert sorted(anchored) == sorted(100 * each.number + at for each in drawn for at in each.anchors)


def test_chats_of_a_tenth_of_the_length_take_a_tenth_of_the_turns():
    layout = Layout(1000, 16, 0, 1, 1, 1000)
    turns = [layout.turns([Drawn(at, length, np.arange(0)) for at in range(40)], 2) for length in (1000, 100)]
    assert list(map(len, turns)) == [20, 2]


def test_the_data_is_read_again_only_if_a_file_or_the_recipe_has_changed(cli, model, tmp_path, monkeypatch):
    reads, tokenise = [], preparing.tokenise
    monkeypatch.setattr(preparing, "tokenise", lambda *each: reads.append(None) or tokenise(*each))
    monkeypatch.setattr(run, "Loop", lambda *_, **__: SimpleNamespace(run=lambda *_: None))
    data = write(tmp_path / "book.txt", "a" * 99)

    def reads_after(length):
        settings = f"--set=length={length}", "--set=depth=1"
        outcome = cli("train", "dflash", "--model", model, "--data", data, "--out", tmp_path / "out", *settings)
        assert "kept 1 of 1 rows" in outcome.err
        return len(reads)

    assert [reads_after(20), reads_after(20), reads_after(30)] == [1, 1, 2]
    write(data, "b" * 100)
    assert reads_after(30) == 3
    (tokens,) = (tmp_path / "out/training/sequences").glob("*.tokens")
    os.truncate(tokens, 8)
    assert open_corpus(tokens) is None and reads_after(30) == 4


def test_ten_times_the_text_is_prepared_in_no_more_memory(model, tmp_path):
    def peak(rows):
        with (path := tmp_path / f"{rows}.jsonl").open("w") as file:
            file.writelines(json.dumps({"text": f"{at} " + "ab" * 2000}) + "\n" for at in range(rows))
        data, recipe, tally = [open_data(str(path))], RECIPES["dflash"](model="", length=4096), Tally()
        tracemalloc.start()
        corpus = write_corpus(path.with_suffix(".tokens"), read_examples(data, source, recipe, tally, tmp_path))
        assert sum(len(each.tokens) for each in hold_out(corpus, recipe)[0]) > 3000 * rows
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    source = Source(model)
    peak(5)
    # The larger text's tokens alone take 3.2 MB.
    assert peak(200) < peak(20) + 100_000


def test_a_runs_own_answer_wins_over_any_hosts_shared_one_and_damage_is_counted(tmp_path):
    for name, token in (("shared", 1), ("shared.1", 2), ("own", 3)):
        with appending(tmp_path / name) as file:
            file.write(b'{"key": "a", "token_ids": [%d]}\n' % token)
    with appending(tmp_path / "own") as file:
        file.write(b'\n{"key": "b", "token_ids": [1.0]}\n{"key": "c", "token_ids": [1],}\n')
    known = Responses([tmp_path / "shared", tmp_path / "own"])
    assert known["a"].tolist() == [3]
    assert known.notes == [f"lines that hold no answer: 2 (first: {tmp_path / 'own'}, line 4)"]
    with pytest.raises(SpecjaxError, match="is a folder"):
        Responses([tmp_path])


def test_a_stored_answer_must_fit_the_model_and_the_length(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(responses, "key_of", lambda *_: "a")

    def prepared(tokens):
        with appending(path := tmp_path / "responses.jsonl") as file:
            file.write(json.dumps({"key": "a", "token_ids": tokens}).encode())
        return prepare([{"prompt": "hi"}], stop_at="Loop", responses_file=path)

    assert "holds the token 64, which the model lacks" in prepared([5, 64, 5])[1]
    assert prepared([5] * 90)[0][2].lengths.tolist() == [64]


def test_typed_epochs_count_only_without_steps_and_the_run_says_so(prepare):
    rows, settings = [{"prompt": "hi", "response": "yes"}], {"responses": "keep", "epochs": 16}
    for steps, line in ((5, "epochs is ignored, since steps is 5"), ("null", "2 steps on 1 sequences")):
        assert line in prepare(rows, stop_at="Loop", steps=steps, **settings)[1]


@pytest.mark.parametrize("typed", ["[1, 50%]", "1,50%"])
def test_layers_can_be_typed_as_a_recipe_lists_them(prepare, typed):
    assert prepare([{"prompt": "hi"}], fusion_layers=typed)[0][2].fusion_layers == (1, "50%")


def test_a_response_cut_by_a_kill_is_dropped_and_another_file_is_left_alone(tmp_path):
    with appending(path := tmp_path / "responses.jsonl") as file:
        file.write(b'{"key": "a", "token_ids": [1]}\n{"key": "b", "token_ids": [2')
    for name, key in (("responses.jsonl", b"c"), ("responses.jsonl.1", b"d")):
        with appending(tmp_path / name) as file:
            file.write(b'{"key": "%s", "token_ids": [3, 4]}\n' % key)
    known = Responses([path])
    assert {key: known[key].tolist() for key in "abcd" if key in known} == {"a": [1], "c": [3, 4], "d": [3, 4]}
    path.write_text('{"prompt": "mine"}')
    with pytest.raises(SpecjaxError, match="not a file of responses"):
        Responses([path])
    assert path.read_text() == '{"prompt": "mine"}'
