import itertools
import json

import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from specjax_train import prepare as preparing
from specjax_train import run


@pytest.fixture
def model(tiny_folder):
    return tiny_folder()


@pytest.fixture
def prepare(cli, model, tmp_path, monkeypatch):
    """Runs `specjax train` until it calls `stop_at`, and gives that call's arguments and what was printed."""
    numbers = itertools.count()

    def call(rows, name="data.jsonl", stop_at="answer", out=None, **recipe):
        def stop(*arguments, **_):
            given.extend(arguments)
            raise SpecjaxError("stopped")

        given, text = [], "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)
        (tmp_path / name).write_text(text)
        settings = (f"--set={key}={value}" for key, value in ({"length": 64, "depth": 1} | recipe).items())
        with monkeypatch.context() as patch:
            patch.setattr(preparing if stop_at == "answer" else run, stop_at, stop)
            out = out or tmp_path / f"out{next(numbers)}"
            outcome = cli(
                "train", "dflash", "--model", model, "--data", tmp_path / name, "--out", out, *settings
            )
        return given, outcome.err

    return call


@pytest.fixture
def spell(model):
    """Examples as their prompts and their answers, with the special tokens' names."""
    tokenizer = specjax.load_tokenizer(model)

    def text(ids):
        return b"".join(map(tokenizer.token_bytes, ids.tolist())).decode()

    return lambda examples: sorted(tuple(map(text, np.split(each.tokens, [each.start]))) for each in examples)
