"""`specjax train` on tiny models, and then what it wrote."""

import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import specjax
from scripts.common.random_models import MODELS
from specjax import Decoder, FixedLength, Params, SpecjaxError
from specjax.cli import main
from specjax.cli.options import gather_values
from specjax.networks.layers import variables
from specjax.utils.fields import scalar_types
from specjax_train import blocks, loop, responses, store
from specjax_train.methods import TASKS
from specjax_train.recipes import RECIPES
from specjax_train.store import Store
from tests.data.saving import write
from tests.decoding.test_sampling import EIGHT, PROMPT, SETTINGS, goodness_of_fit
from tests.helpers import TRAINED, tokens

CONFIGS = Path(__file__).parents[2] / "configs"
PROMPTS = [f"{index} {word}" for index, word in enumerate(["apple", "brook", "cedar"] * 3)]
TIED = {"tie_word_embeddings": True}
COMMON = {
    "length": 40,
    "response_tokens": 25,
    "held_out": 0,
    "batch_size": 4,
    "micro_batch": 4,
    "dtype": "float32",
}
COMMON |= {"steps": 150, "evaluate_every": 75, "learning_rate": 5e-3}
BLOCK = {"anchors": 16, "block_size": 4, "cross_entropy": 0.9, "mlp_size": 64}
OWN = {
    "hspec": BLOCK
    | {
        "pattern": "mamba attention mlp",
        "mamba_heads": 4,
        "mamba_head_dim": 8,
        "markov_rank": 8,
        "window": 9,
        "vocabulary": 62,
    },
    "dflash": BLOCK | {"depth": 1, "steps": 250},
    "memory": {"sinks": 2, "window": 4, "ratio": 2},
}
# Step 7 is in mid-epoch.
SHORT = {"steps": 20, "evaluate_every": 7, "batch_size": 3, "micro_batch": 3, "held_out": 1}
KILLED_AFTER_STEP_9 = """
import os, signal, sys
from specjax.cli import main
from specjax_train.store import Store

log = Store.log
Store.log = lambda self, row: os.kill(os.getpid(), signal.SIGKILL) if row["step"] == 10 else log(self, row)
main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def command(tiny_folder, tmp_path_factory):
    files = [tmp_path_factory.mktemp("data") / "prompts.jsonl" for _ in range(2)]
    for file, prompts in zip(files, (PROMPTS[:3], PROMPTS[3:]), strict=True):
        file.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    shared = {"responses_file": files[0].with_name("responses.jsonl")}

    def arguments(method, out, model=TIED, **recipe):
        settings = [f"--set={key}={value}" for key, value in (COMMON | shared | OWN[method] | recipe).items()]
        return list(
            map(
                str,
                ["train", method, "--model", tiny_folder(**model), "--data", *files, "--out", out, *settings],
            )
        )

    return arguments


def finish(arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert not stopped.value.code
    return Path(arguments[arguments.index("--out") + 1])


@pytest.fixture(scope="module")
def straight(command, tmp_path_factory):
    return finish(command("hspec", tmp_path_factory.mktemp("straight"), **SHORT))


def log(folder):
    rows = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def config(folder):
    return json.loads((folder / "config.json").read_text())


def column(folder, key):
    return [row[key] for row in log(folder) if key in row]


def same_run(one, other):
    return (
        log(one) == log(other)
        and len({(each / "model.safetensors").read_bytes() for each in (one, other)}) == 1
    )


@pytest.mark.thorough
@pytest.mark.parametrize("method", TRAINED)
def test_an_overfitted_drafter_is_served_at_nearly_full_acceptance(command, tiny_folder, tmp_path, method):
    """The target's head is tied, and H-Spec's own is smaller."""
    out, model = finish(command(method, tmp_path)), tiny_folder(**TIED)
    assert column(out, "loss")[-1] < 0.5 * column(out, "loss")[0]
    assert (out / "progress.png").read_bytes().startswith(b"\x89PNG")
    settings = {"draft_model": model, "dtype": "float32", "batch_size": 4, "draft_length": 3}
    served, plain = (
        specjax.Engine(model, **settings, **choice).generate(PROMPTS, max_tokens=25)
        for choice in ({"drafter": out}, {"method": "plain"})
    )
    assert tokens(served) == tokens(plain)
    # A frozen model with four tokens in view cannot learn everything.
    assert np.mean([each.stats.mean_accepted_length for each in served]) > (2.5 if method == "memory" else 3.7)


@pytest.mark.thorough
@pytest.mark.parametrize("method", TRAINED)
def test_trained_or_not_a_drafter_keeps_the_distribution(command, tiny, tiny_folder, tmp_path, method):
    """A run's first export is the untrained network. A block has 6 of the 8 tokens."""
    recipe = {"dtype": "bfloat16", "temperature": 1.5, "steps": 30} | (
        {} if method == "memory" else {"vocabulary": 6}
    )
    untrained, export = tmp_path / "untrained", Store.export

    def keep_the_first(self, *arguments):
        export(self, *arguments)
        if not untrained.exists():
            shutil.copytree(self.folder, untrained)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "export", keep_the_first)
        trained = finish(command(method, tmp_path / "trained", EIGHT, **recipe))
    assert len({(each / "model.safetensors").read_bytes() for each in (untrained, trained)}) == 2
    for folder in (untrained, trained):
        params = Params(tiny(**EIGHT), specjax.load_drafter(folder, tiny_folder(**EIGHT), dtype="float32"))
        decoder = Decoder(TRAINED[method], FixedLength(3))
        p_value, rate = goodness_of_fit(decoder, params, SETTINGS["top-p"], 5, batch=250, prompt=PROMPT)
        assert p_value > 1e-3
        assert 0.02 < rate < 0.9


def test_seven_steps_a_kill_and_thirteen_more_equal_twenty(command, straight, tmp_path, cli):
    arguments = command("hspec", tmp_path, **SHORT)
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER_STEP_9, *arguments], capture_output=True)
    assert (killed.returncode, Store(tmp_path).last_step(), log(tmp_path)[-1]["step"]) == (
        -signal.SIGKILL,
        7,
        9,
    )
    assert "resuming after step 7" in cli(*arguments).err
    assert same_run(tmp_path, straight)
    assert len(set(column(tmp_path, "learning_rate"))) == 20
    assert cli(*arguments).status == 0 and same_run(tmp_path, straight)


def test_the_folder_holds_the_best_network_exactly(command, tiny_folder, tmp_path, monkeypatch):
    networks, evaluate = [], loop.evaluate

    def worse_at_the_end(trainer, weights, fixed, batch):
        networks.append(
            {
                name: np.array(each.get_value())
                for name, each in variables(loop.nnx.merge(fixed.graph, weights, fixed.rest))
            }
        )
        sums = evaluate(trainer, weights, fixed, batch)
        return sums._replace(loss=sums.loss * 0 + [4, 3, 2, 9][len(networks) - 1])

    monkeypatch.setattr(loop, "evaluate", worse_at_the_end)
    out = finish(command("hspec", tmp_path, **SHORT))
    loaded = specjax.load_drafter(out, tiny_folder(**TIED), dtype="float32", backend="reference")
    np.testing.assert_equal({name: np.array(each.get_value()) for name, each in variables(loaded)}, networks[2])
    assert (networks[2]["fc.weight"] != networks[-1]["fc.weight"]).any()
    assert (networks[0]["lm_head.weight"] == networks[-1]["lm_head.weight"]).all()
    stored = load_file(out / "model.safetensors")
    assert (np.flatnonzero(stored["t2d"]) == np.arange(62) + stored["d2t"]).all()


@pytest.mark.thorough
def test_devices_accumulation_and_groups_of_anchors_change_only_rounding(
    command, straight, tmp_path, monkeypatch
):
    monkeypatch.setattr(blocks, "ANCHORS_AT_ONCE", 6)
    spread = finish(command("hspec", tmp_path, **SHORT | {"micro_batch": 1, "devices": 2}))
    for key in ("loss", "gradient_norm", "held_out_loss"):
        np.testing.assert_allclose(column(spread, key), column(straight, key), rtol=2e-3)


def test_a_nan_stops_the_run_and_leaves_the_last_checkpoint(command, straight, tmp_path, cli, monkeypatch):
    arguments, steps, train_step = command("hspec", tmp_path, **SHORT), [], loop.train_step

    def spoilt_at_step_9(trainer, learning, *others):
        steps.append(None)
        if len(steps) == 9:
            learning = learning._replace(
                weights=loop.jax.tree.map(lambda each: each * np.nan, learning.weights)
            )
        return train_step(trainer, learning, *others)

    monkeypatch.setattr(loop, "train_step", spoilt_at_step_9)
    outcome = cli(*arguments)
    assert outcome.status == 2
    assert "the loss is nan at step 9, and the checkpoint of step 7 is intact" in outcome.err
    assert all(np.isfinite(each).all() for each in load_file(tmp_path / "model.safetensors").values())
    assert same_run(finish(arguments), straight)


@pytest.mark.parametrize(
    ("writer", "what"), [("export", "model.safetensors"), ("save", "training/checkpoints/14")]
)
def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint(
    command, straight, tmp_path, cli, writer, what
):
    arguments, write, limits = (
        command("hspec", tmp_path, **SHORT),
        getattr(Store, writer),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )

    def with_no_room_after_step_7(self, *others):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]) if self.last_step() else limits)
        try:
            write(self, *others)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, writer, with_no_room_after_step_7)
        if writer == "export":  # Step 14 need not be the best so far.
            patch.setattr(store.Best, "replaces", lambda *_: True)
        outcome = cli(*arguments)
    assert outcome.status == 2 and "Traceback" not in outcome.err
    assert f"cannot write {tmp_path / what} " in outcome.err and "step 7 is intact" in outcome.err
    assert "repeat the command to resume" in outcome.err
    assert load_file(tmp_path / "model.safetensors")
    assert same_run(finish(arguments), straight)


@pytest.mark.parametrize(("room", "file"), [(100, "training/run.json"), (4096, "model.safetensors")])
def test_a_disk_that_is_full_from_the_start_is_named_too(command, straight, tmp_path, cli, room, file):
    arguments, limits = command("hspec", tmp_path, **SHORT), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        outcome = cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {tmp_path / file} " in outcome.err and "repeat the command to resume" in outcome.err
    assert same_run(finish(arguments), straight)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_drafter_that_was_cut_short_is_exported_again(command, straight, tmp_path, tiny_folder, cli, file):
    out = shutil.copytree(straight, tmp_path / "out")
    os.truncate(out / file, (out / file).stat().st_size - 9)
    assert "kept step 20" in cli(*command("hspec", out, **SHORT)).err
    assert specjax.load_drafter(out, tiny_folder(**TIED)) is not None
    assert log(out) == log(straight)
    assert config(out)["specjax"]["held_out_loss"] == column(out, "held_out_loss")[-1]


def test_resuming_keeps_each_files_mode_and_the_users_own_files(command, straight, tmp_path):
    out = shutil.copytree(straight, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))
    private = [out / name for name in ("log.jsonl", "progress.png", "training/run.json")]
    for path in private:
        path.chmod(0o600)
    mine = [write(out / name, "mine") for name in ("training/checkpoints/7-copy/a", ".notes.partial")]
    finish(command("hspec", out, **SHORT))
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    assert all(path.exists() for path in mine)


def test_with_nothing_held_out_there_is_no_held_out_figure(command, straight, tmp_path, cli):
    arguments = command("hspec", tmp_path, **SHORT | {"max_rows": 4})
    assert "kept step 20" in cli(*arguments).err
    assert len(column(tmp_path, "loss")) == len(log(tmp_path)) == 20
    assert "held_out_loss" not in config(tmp_path)["specjax"]


def test_an_exported_hspec_names_the_layers_whose_kv_speculators_fetches(straight):
    assert config(straight)["aux_hidden_state_layer_ids"] == config(straight)["attn_kv_layer_ids"] == [1]


@pytest.mark.parametrize(
    ("stored", "asked", "used"), [("float32", "null", "bfloat16"), ("bfloat16", "float32", "float32")]
)
def test_the_recipe_decides_the_precision_and_not_the_checkpoint(
    command, tmp_path, cli, monkeypatch, stored, asked, used
):
    seen = []

    def write_answers(source, dtype, **_):
        seen.append(dtype)
        return SimpleNamespace(stream=lambda requests: (answered(index) for index, _ in enumerate(requests)))

    def answered(index):
        return SimpleNamespace(index=index, completion=SimpleNamespace(token_ids=[1, 2, 3]))

    monkeypatch.setattr(responses, "Engine", write_answers)
    monkeypatch.setattr(loop.Loop, "run", lambda self, model, copied: seen.append(str(model.dtype)))
    cli(*command("hspec", tmp_path, {"dtype": stored}, dtype=asked, responses_file="null"))
    assert seen == [used, used]


def test_starting_again_without_checkpoints_keeps_the_trained_drafter(
    command, straight, tmp_path, cli, monkeypatch
):
    out = shutil.copytree(straight, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))

    def stop(*_):
        raise SpecjaxError("stopped")

    monkeypatch.setattr(loop, "train_step", stop)
    assert "stopped" in cli(*command("hspec", out, **SHORT)).err
    assert len({(each / "model.safetensors").read_bytes() for each in (out, straight)}) == 1


def test_a_deleted_drafter_is_written_again_but_other_answers_are_refused(command, straight, tmp_path, cli):
    out = shutil.copytree(straight, tmp_path / "out", ignore=shutil.ignore_patterns("model.safetensors"))
    assert "kept step 20" in cli(*command("hspec", out, **SHORT)).err
    assert load_file(out / "model.safetensors")
    shared = Path(next(each for each in command("hspec", out) if "responses_file" in each).rpartition("=")[2])
    (tmp_path / "other.jsonl").write_text(shared.read_text().replace('"token_ids": [', '"token_ids": [1, '))
    assert (
        "has the answers" in cli(*command("hspec", out, **SHORT, responses_file=tmp_path / "other.jsonl")).err
    )


@pytest.mark.thorough
def test_responses_are_the_targets_own_and_are_written_once(command, straight, tmp_path, cli, monkeypatch):
    asked, write = [], responses.write

    def stopping_early(requests, *others):
        asked.append(len(requests))
        yield from list(write(requests, *others))[:5]
        if len(asked) == 1:
            raise SpecjaxError("stopped")

    monkeypatch.setattr(responses, "write", stopping_early)
    arguments = command("hspec", tmp_path, **SHORT, responses_file="null")
    assert [cli(*arguments).status for _ in range(2)] == [2, 0]
    assert asked == [9, 4] and same_run(tmp_path, straight)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"learning_rate": 0.1}, "has learning_rate 0.005, not 0.1"),
        ({"model": TIED | {"seed": 1}}, "has the model"),
        ({"length": 65}, "past the model's context"),
        ({"kv_layers": "[2]"}, "layers past"),
        ({"fusion_layers": "one"}, "list of layer numbers"),
        ({"pattern": "attention mlp"}, "needs a mamba"),
        ({"ancors": 3}, "did you mean 'anchors'"),
        ({"devices": 99}, "devices is 99"),
    ],
)
def test_a_bad_or_changed_recipe_is_refused_and_loses_nothing(command, straight, cli, change, cause):
    before = log(straight)
    outcome = cli(*command("hspec", straight, **SHORT | change))
    assert (outcome.status, log(straight)) == (2, before) and cause in outcome.err


@pytest.mark.parametrize(
    "theirs",
    [
        {"config.json": "mine"},
        {"training/checkpoints/old/weights": "mine"},
        {"training/checkpoints/500/weights": "mine"},
        {"training/run.json": '{"version": 1, "run": {"name": "mine"}}', "model.safetensors": "mine"},
        {"training/lock": "mine"},
        {"training": "mine"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_folder_that_holds_something_else_is_left_alone(command, tmp_path, cli, theirs):
    assert "is in use" in cli(*command("hspec", write(tmp_path, theirs), **SHORT)).err
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert {str(path.relative_to(tmp_path)): path.read_text() for path in files} == theirs


def test_the_papers_comparison_has_one_recipe_and_one_length():
    hspec, dflash = (
        vars(
            RECIPES[name](
                **gather_values(CONFIGS / f"{name}-qwen3-8b.yaml", [], {}, scalar_types(RECIPES[name]))
            )
        )
        for name in ("hspec", "dflash")
    )
    # The window is part of H-Spec's network.
    assert {key for key in hspec.keys() & dflash.keys() if hspec[key] != dflash[key]} == {"window"}
    methods = yaml.safe_load((CONFIGS / "eval/hspec.yaml").read_text())["methods"]
    assert [f"draft_length={hspec['block_size'] - 1}" in each for each in methods] == [True, True]


@pytest.mark.parametrize("method", RECIPES)
def test_shipped_recipes_fit_their_models(method):
    paths = list(CONFIGS.glob(f"{method}-*.yaml"))
    assert len(paths) == 3
    for path in paths:
        recipe = RECIPES[method](**gather_values(path, [], {}, scalar_types(RECIPES[method])))
        model = MODELS[recipe.model.partition("/")[2].removesuffix("-Instruct")]
        assert TASKS[method].of(recipe, model).config.method == method


def test_the_default_layers_are_the_papers():
    config = blocks.block_config(RECIPES["hspec"](model=""), MODELS["Qwen3-8B"])
    assert (config.fusion_layers, config.kv_layers) == ((1, 9, 17, 25, 34), (17, 25, 34))
