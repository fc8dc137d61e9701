import pytest

from specjax.cli.comparison import open_methods
from specjax.cli.options import gather


def test_by_default_it_takes_every_dense_method_that_can_run(tiny_folder):
    alone, pair = ({"model": str(tiny_folder()), "draft_model": each} for each in (None, str(tiny_folder())))
    assert list(open_methods(gather(None, [], alone), [])[1]) == ["plain", "ngram", "suffix", "self", "auto"]
    assert list(open_methods(gather(None, [], pair), [])[1]) == [
        "plain",
        "ngram",
        "suffix",
        "self",
        "draft",
        "specstream",
        "auto",
    ]
    for setting in ("int8=none", "int4=all", "offload=always"):
        assert "self" not in open_methods(gather(None, [setting], alone), [])[1]


def test_a_shared_verifier_goes_to_every_method_but_the_baseline(tiny_folder):
    flags = {"model": str(tiny_folder()), "draft_model": str(tiny_folder()), "verifier": "dustin"}
    methods = open_methods(gather(None, [], flags), [])[1]
    sparse = {name: each.is_sparse for name, each in methods.items()}
    assert sparse == {"plain": False} | dict.fromkeys(["ngram", "suffix", "self", "draft", "auto"], True)


def test_bench_compares_each_method_with_plain(cli, tiny_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hello"}\n{"prompt": "good day"}')
    models = [
        "--model",
        tiny_folder(),
        "--draft-model",
        tiny_folder(),
        "--draft-length",
        4,
        "--method",
        "draft",
    ]
    rows = cli(
        "bench", *models, "--input", tmp_path / "rows.jsonl", "--max-tokens", 11, "--repeats", 1, "--json"
    ).rows
    plain, draft = rows
    assert [row["method"] for row in rows] == ["plain", "draft"]
    assert (plain["speedup"], plain["mean_accepted_length"], draft["mean_accepted_length"]) == (1, 1, 5)
    assert draft["speedup"] == pytest.approx(
        draft["decode_tokens_per_second"] / plain["decode_tokens_per_second"]
    )


def test_bench_prints_a_table_for_its_own_prompts(cli, tiny_folder):
    outcome = cli("bench", "--model", tiny_folder(max_position_embeddings=256), "--method", "plain")
    assert (outcome.status, outcome.out.split()[-2:]) == (0, ["1.00", "1.00x"])


def test_a_bad_setting_is_one_line(cli, tiny_folder):
    outcome = cli("bench", "--model", tiny_folder(), "--set", "batch_size=two")
    assert (outcome.status, outcome.err) == (2, "specjax: batch_size must be a whole number, not 'two'\n")
