"""Holds the table of stores and verifiers in docs/methods.md true."""

import functools
import re
from pathlib import Path

import pytest

from specjax import Engine, SpecjaxError
from specjax.cli.options import SETTING_KEYS, assigned
from specjax.engine.presets import PRESETS
from tests.helpers import REPETITIVE, ids, sparse_settings, tokens

LONG = {"max_position_embeddings": 128}
SMALL_RINGS = {"dtype": "float32", "page_size": 2, "prefill_chunk": 6, "offload_chunk": 4, "offload_tail": 2}
REQUESTS = [
    ids(prompt, max_tokens=24) for prompt in ([7 * at % 61 for at in range(70)], [*range(61), *REPETITIVE])
]
QUICK = [("ngram", "offload=always"), ("ngram", "verifier=dustin")]


def read_table():
    """Maps each pair of a method and a setting to what the table says of it."""
    text = (Path(__file__).parents[2] / "docs/methods.md").read_text()
    lines = re.findall(r"^\|(.*)\|$", text.split("## Stores and verifiers")[1].split("\n## ")[0], re.MULTILINE)
    (_, *settings), _, *rows = ([cell.strip(" `") for cell in line.split("|")] for line in lines)
    return {(row[0], key): cell for row in rows for key, cell in zip(settings, row[1:], strict=True) if cell}


TABLE = read_table()


def pairs(verdict):
    found = (pair for pair, cell in TABLE.items() if cell.startswith(verdict))
    is_quick = verdict == "refused"
    return [
        pytest.param(*pair, marks=[] if is_quick or pair in QUICK else pytest.mark.thorough) for pair in found
    ]


@pytest.fixture(scope="module")
def engine_for(tiny_folder, tiny_drafter, tmp_path_factory):
    calibration = sparse_settings(tmp_path_factory.mktemp("calibration"))["calibration"]

    def make(method, setting):
        name, *assignments = method.split()
        needs, small = PRESETS[name].needs, {"num_hidden_layers": 1, **LONG}
        trained = needs.trained and tiny_drafter(name, small if needs.draft_model else LONG)
        return Engine(
            tiny_folder(**LONG),
            draft_model=tiny_folder(**small),
            drafter=trained,
            method=name,
            batch_size=2,
            kv_budget=24,
            draft_window=16 if name == "hspec" else None,
            prefix_cache=False,
            calibration=calibration,
            **SMALL_RINGS | assigned([*assignments, setting], SETTING_KEYS),
        )

    return make


@pytest.fixture(scope="module")
def plain(engine_for):
    return functools.cache(lambda: engine_for("plain", "offload=never").generate(REQUESTS))


def total(completions, counter):
    return sum(getattr(each.stats, counter) for each in completions)


def test_the_table_has_every_method_with_both_settings():
    assert TABLE.keys() >= {(name, key) for name in PRESETS for key in ("offload=always", "verifier=dustin")}
    assert {cell.partition(":")[0] for cell in TABLE.values()} == {"lossless", "lossy", "refused"}


@pytest.mark.parametrize(("method", "setting"), pairs("lossless"))
def test_a_lossless_pair_gives_plains_tokens_from_streamed_history(engine_for, plain, method, setting):
    completions = engine_for(method, setting).generate(REQUESTS)
    assert tokens(completions) == tokens(plain())
    assert all(each.stats.lossless and each.stats.host_bytes_read > 0 for each in completions)
    assert method == "plain" or total(completions, "accepted") < total(completions, "drafted")


@pytest.mark.parametrize(("method", "setting"), pairs("lossy"))
def test_a_sparse_pair_is_marked_lossy_and_reads_less(engine_for, plain, method, setting):
    engine = engine_for(method, setting)
    completions = engine.generate(REQUESTS)
    assert [(len(each.token_ids), each.stats.lossless) for each in completions] == [(24, False)] * 2
    assert tokens(completions) != tokens(plain())  # A random model needs more than a third of its context.
    assert method == "plain" or total(completions, "drafted") > 0
    # Without drafts, only the verifier reads KV.
    verifying = total(engine.generate(REQUESTS, speculation=False), "kv_bytes_read")
    assert verifying < 0.7 * total(plain(), "kv_bytes_read")


@pytest.mark.parametrize(("method", "setting"), pairs("refused"))
def test_any_other_pair_is_refused_with_its_reason(engine_for, method, setting):
    with pytest.raises(SpecjaxError, match=re.escape(TABLE[method, setting].removeprefix("refused: "))):
        engine_for(method, setting)
