"""`train`, `eval` and `generate --input` read the same rows, whatever the shape and the container."""

import gzip
import itertools
import json
import random

import pytest

import specjax
from specjax import Engine, SpecjaxError
from specjax.engine.request import encode
from specjax.engine.setup import Setup
from specjax.evaluation.datasets import Dataset
from specjax_train import prepare
from tests.data.saving import CONTAINERS, lines, parquet, save, write
from tests.models.test_hub import REPO, cache, hub  # noqa: F401 (fixtures)

WORDS = ["apple", "007", "null", '"so"', "a,b;c", "{context}", "[1]", "two\nlines", "n/a"]
PASSAGE = "Read this text.\n\n{}\n\nAnswer from it, in few words.\nQuestion: {}\nAnswer:"


def draw_chats():
    """Each is a system message or none, and then what the user and the assistant say in turn."""
    draw = random.Random(0)
    for index in range(100):
        texts = [f"{index} {' '.join(draw.sample(WORDS, 2))}" for _ in range(2 * draw.randint(1, 2))]
        yield "be brief" if index % 4 == 1 else None, texts


def turns(texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(itertools.cycle(roles), texts, strict=False)]


def openai(system, texts):
    return [{"role": "system", "content": system}] * bool(system) + turns(texts)


def templated(system, texts):
    """The prompt of each of the assistant's turns, in the tiny model's template."""
    said = [f"<s>{each['role'][0]}:{each['content']}</s>" for each in openai(system, texts)]
    return ["".join(said[:count]) + "<s>a:" for count in range(1 + bool(system), len(said), 2)]


def opening(system, texts):
    return templated(system, texts[:2])


def about_a_passage(system, texts):
    return templated(system, [PASSAGE.format(texts[1], texts[0]), ""])


# What makes a chat's record, and the prompts in it. A shape with no room for a history holds the first turn.
SHAPES = {
    "messages": (lambda system, texts: {"messages": openai(system, texts)}, templated),
    "ShareGPT": (
        lambda system, texts: {
            "system": system,
            "conversations": turns(texts, ("from", "value"), ("human", "gpt")),
        },
        templated,
    ),
    "UltraChat": (
        lambda system, texts: {"prompt": texts[0], "prompt_id": "0f", "messages": openai(system, texts)},
        templated,
    ),
    "Alpaca": (
        lambda system, texts: (
            {"system": system, "history": [texts[:2]] * (len(texts) > 2), "text": "###"}
            | {"instruction": texts[-2], "input": "", "output": texts[-1]}
        ),
        templated,
    ),
    "turns": (lambda system, texts: {"system": system, "turns": texts[::2], "category": "qa"}, opening),
    "prompt": (lambda system, texts: {"system": system, "prompt": texts[0], "response": texts[1]}, opening),
    "question": (lambda system, texts: {"system": system, "question": texts[0], "answer": texts[1]}, opening),
    "SQuAD": (
        lambda system, texts: (
            {"system": system, "question": texts[0], "context": texts[1], "title": "t"}
            | {"answers": {"text": [texts[1]], "answer_start": [0]}}
        ),
        about_a_passage,
    ),
    "LongBench": (
        lambda system, texts: (
            {"system": system, "input": texts[0], "context": texts[1]}
            | {"dataset": "qasper", "answers": [texts[1]], "length": 9}
        ),
        about_a_passage,
    ),
    "text": (lambda _, texts: {"text": "\n".join(texts)}, lambda _, texts: ["\n".join(texts)]),
}
CHATS = list(draw_chats())


def records(shape):
    made = (SHAPES[shape][0](*chat) for chat in CHATS)
    return [{key: value for key, value in each.items() if value is not None} for each in made]


@pytest.fixture
def model(tiny_folder):
    return tiny_folder(max_position_embeddings=512)


@pytest.fixture
def ask(cli, model, tmp_path, monkeypatch):
    """Runs a command until it needs the weights, and gives the prompts' tokens and what it printed."""
    prompts, tokenize, open_dataset = [], Setup.encode, Dataset.open

    def stop(*_):
        raise SpecjaxError("stopped")

    def in_train(examples, *_):
        stop(prompts.extend(each.tokens.tolist() for each in examples))

    def in_eval(*arguments):
        data = open_dataset(*arguments)
        requests = (each.request for each in data.problems(None))
        stop(prompts.extend(encode(each, data.target.tokenizer, 64, 512) for each in requests))

    def in_generate(setup, request):
        prompts.append(tokenize(setup, request))
        return prompts[-1]

    monkeypatch.setattr(prepare, "answer", in_train)
    monkeypatch.setattr(Dataset, "open", in_eval)
    monkeypatch.setattr(Engine, "warm_up", stop)
    commands = {
        "train": ["dflash", "--set=length=512", "--set=depth=1", "--out", tmp_path / "run", "--data"],
        "eval": ["--method=plain", "--out", tmp_path / "results", "--data"],
        "generate": ["--method=plain", "--input"],
    }

    def call(command, name):
        prompts.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Setup, "encode", in_generate if command == "generate" else tokenize)
            outcome = cli(command, "--model", model, *commands[command], name)
        return list(prompts), outcome.err

    return call


@pytest.fixture
def check(ask, model):
    tokenizer = specjax.load_tokenizer(model)

    def call(name, expected):
        """`train` learns every turn of a chat, and the others ask for the last."""
        ids = [list(map(tokenizer.encode, prompts)) for prompts in expected]
        assert ask("generate", name)[0] == ask("eval", name)[0] == [each[-1] for each in ids]
        assert sorted(ask("train", name)[0]) == sorted(itertools.chain(*ids))

    return call


def expected(shape):
    return [SHAPES[shape][1](*chat) for chat in CHATS]


QUICK = set(zip(itertools.cycle(SHAPES), CONTAINERS, strict=False))


@pytest.mark.parametrize(
    ("shape", "container"),
    [
        pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.thorough)
        for pair in itertools.product(SHAPES, CONTAINERS)
    ],
)
def test_the_same_chats_give_every_command_the_same_prompts(check, tmp_path, shape, container):
    check(save(tmp_path, container, records(shape)), expected(shape))


@pytest.mark.parametrize(
    "shape", [pytest.param(each, marks=() if each == "UltraChat" else pytest.mark.thorough) for each in SHAPES]
)
def test_so_does_a_hub_data_set(check, hub, shape):  # noqa: F811
    write(hub.folder / "data/train.parquet", parquet(records(shape)))
    check(f"hf://datasets/{REPO}/data/train.parquet", expected(shape))
    assert hub.downloads == ["data/train.parquet"]


def test_so_does_a_folder_of_texts_beside_a_readme(check, ask, tmp_path):
    books = {f"{index:03}.txt": each["text"] for index, each in enumerate(records("text"))}
    books["000.txt.gz"] = gzip.compress(books.pop("000.txt").encode())
    folder = write(tmp_path / "books", books | {"README.md": "Notes", "._001.txt": b"\0\5\26\7\xff"})
    check(folder, expected("text"))
    assert all("files left out as notes: 1" in ask(command, folder)[1] for command in ("train", "generate"))


def test_so_do_indented_objects_of_over_a_megabyte(check, tmp_path):
    padded = [
        json.dumps(each, indent=2).replace("{\n", "{\n" + " " * 1_200_000, 1) for each in records("prompt")[:2]
    ]
    for count in 1, 2:
        check(write(tmp_path / "rows.json", "\n".join(padded[:count])), expected("prompt")[:count])


def test_each_command_keeps_its_rule_for_unknown_fields(ask, tmp_path):
    def kept(field):
        path = write(tmp_path / "rows.jsonl", lines([{"question": "a"}, {"question": "b", field: 3}]))
        return [len(ask(command, path)[0]) for command in ("train", "eval", "generate")]

    assert kept("max_tokens") == [2, 2, 2]
    assert kept("source") == [2, 2, 1]
    assert kept("max_token") == [2, 0, 1]


@pytest.mark.parametrize("command", ["train", "generate"])
def test_what_is_left_out_is_counted_by_reason(ask, tmp_path, command):
    path = write(tmp_path / "rows.jsonl", lines([{"turns": ["a", "b", "c"]}, {"a": 1}, {"b": 2}]) + "{\n")
    _, printed = ask(command, path)
    assert f"skipped 1: not valid JSON (first at {path}, line 4)" in printed
    assert "skipped 2: the row has no prompt" in printed
    assert "following an answer that the data lacks: 2" in printed
