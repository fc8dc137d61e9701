"""`specjax train` on tiny models, and then what it wrote."""

import itertools
import json
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

import specjax
from scripts.common.random_models import MODELS
from specjax import Decoder, FixedLength, Params, SpecjaxError
from specjax.cli import main
from specjax.cli.options import gather_values
from specjax.networks.layers import variables
from specjax.utils.fields import scalar_types
from specjax_train import blocks, feed, loop, memory, optimizers, responses, run, store, writers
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

    def worse_at_the_end(trainer, weights, fixed, *turn):
        networks.append(
            {
                name: np.array(each.get_value())
                for name, each in variables(loop.nnx.merge(fixed.graph, weights, fixed.rest))
            }
        )
        sums = evaluate(trainer, weights, fixed, *turn)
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
def test_devices_a_split_model_and_small_groups_of_anchors_change_only_rounding(
    command, straight, tmp_path, monkeypatch
):
    for name, size in (("ANCHORS_AT_ONCE", 6), ("GROUP", 3), ("LEAST_SPREAD", 4)):
        monkeypatch.setattr(blocks, name, size)
    spread = finish(
        command("hspec", tmp_path, **SHORT | {"micro_batch": 1, "devices": 4, "tensor_parallel": 2})
    )
    assert_same_but_for_rounding(spread, straight)


def assert_same_but_for_rounding(one, other, rtol=2e-3):
    for key in ("loss", "gradient_norm", "held_out_loss"):
        np.testing.assert_allclose(column(one, key), column(other, key), rtol=rtol)


@pytest.mark.thorough
def test_cached_states_spare_the_model_and_change_only_rounding(command, straight, tmp_path, cli, monkeypatch):
    calls, teach = [], feed.teach
    monkeypatch.setattr(
        feed,
        "teach",
        Mock(side_effect=lambda *each: calls.append(None) or teach(*each), eval_shape=teach.eval_shape),
    )
    assert "states for 8 of" in cli(*command("hspec", tmp_path / "all", **SHORT, cache_bytes="1MB")).err
    assert len(calls) == 4  # the held-out sequence, and then the others in threes
    outcome = cli(*command("hspec", tmp_path / "some", **SHORT, cache_bytes=36_000))
    assert re.search("states for [1-7] of", outcome.err)
    assert_same_but_for_rounding(tmp_path / "some", tmp_path / "all")
    assert_same_but_for_rounding(tmp_path / "all", straight, rtol=3e-2)


def spoil(monkeypatch, steps):
    """Makes the gradient NaN in these steps of the process."""
    count, update = itertools.count(1), loop.update

    def spoilt(trainer, learning, totals):
        factor = np.float32(np.nan if next(count) in steps else 1)
        return update(trainer, learning, loop.jax.tree.map(lambda each: each * factor, totals))

    monkeypatch.setattr(loop, "update", spoilt)


def test_a_step_that_is_not_finite_is_skipped_and_counted(command, straight, tmp_path, cli, monkeypatch):
    spoil(monkeypatch, (2, 3, 4, 5, 9))
    outcome = cli(*command("hspec", tmp_path, **SHORT))
    assert outcome.status == 0 and "not finite: 5" in outcome.err
    assert [row["step"] for row in log(tmp_path) if "skipped" in row] == [2, 3, 4, 5, 9]
    assert column(tmp_path, "held_out_loss")[-1] < column(tmp_path, "held_out_loss")[0]


def test_five_in_a_row_stop_the_run_and_leave_the_last_checkpoint(
    command, straight, tmp_path, cli, monkeypatch
):
    spoil(monkeypatch, range(9, 14))
    outcome = cli(*(arguments := command("hspec", tmp_path, **SHORT)))
    assert outcome.status == 2
    assert "the loss is nan in 5 steps up to step 13, and the checkpoint of step 7 is intact" in outcome.err
    assert all(np.isfinite(each).all() for each in load_file(tmp_path / "model.safetensors").values())
    assert same_run(finish(arguments), straight)


def test_sigterm_and_the_clock_each_save_a_checkpoint(command, straight, tmp_path, cli, monkeypatch):
    saved, save, write_row = [], Store.save, Store.log

    def terminated_in_step_9(self, row):
        write_row(self, row)
        if row["step"] == 9:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Store, "save", lambda self, step, state: saved.append(step) or save(self, step, state))
    monkeypatch.setattr(Store, "log", terminated_in_step_9)
    outcome = cli(*(arguments := command("hspec", tmp_path, **SHORT)))
    assert (outcome.status, saved) == (143, [7, 9]) and "step 9 is intact" in outcome.err
    monkeypatch.setattr(loop.time, "monotonic", itertools.count(0, 500).__next__)
    assert same_run(finish(arguments), straight)
    assert {14, 20} < set(saved[2:]) < set(range(10, 21))


@pytest.mark.thorough
def test_a_run_goes_on_to_more_steps_and_another_starts_from_its_drafter(command, straight, tmp_path, cli):
    out = shutil.copytree(straight, tmp_path / "out")
    assert "cannot end at 15" in cli(*command("hspec", out, **SHORT | {"steps": 15})).err
    finish(command("hspec", out, **SHORT | {"steps": 24}))
    assert log(out)[: len(log(straight))] == log(straight) and len(column(out, "loss")) == 24

    settings = SHORT | {"init": straight, "optimizer": "muon", "learning_rate": 1e-3, "mlp_size": 8}
    tuned = finish(command("hspec", tmp_path / "tuned", **settings))
    assert column(tuned, "held_out_loss")[0] == pytest.approx(config(straight)["specjax"]["held_out_loss"])
    assert np.mean(column(tuned, "loss")[-3:]) < np.mean(column(straight, "loss")[-3:])
    assert "for hspec, not dflash" in cli(*command("dflash", tmp_path / "other", init=straight)).err


def test_a_run_keeps_its_recipe_when_the_file_has_changed(command, straight, tmp_path, cli):
    out = shutil.copytree(straight, tmp_path / "out")
    recipe = write(tmp_path / "recipe.yaml", "version: 1\noptimizer: muon\nwarmup: 0.5\n")
    outcome = cli(*command("hspec", out, **SHORT), "--config", recipe)
    assert "differs in optimizer, warmup" in outcome.err and same_run(out, straight)


def test_tensorboard_has_the_logs_figures(straight):
    (path,), events = (straight / "training/tensorboard").iterdir(), []
    with path.open("rb") as file:
        while header := file.read(12):
            events.append(Event.FromString(file.read(int.from_bytes(header[:8], "little") + 4)[:-4]))
    losses = [value.simple_value for each in events for value in each.summary.value if value.tag == "loss"]
    assert losses == pytest.approx(column(straight, "loss"))


def test_a_dry_run_gives_the_steps_memory_and_writes_nothing(command, tmp_path, cli, monkeypatch):
    arguments = [*command("hspec", tmp_path / "out", **SHORT), "--dry-run"]
    outcome = cli(*arguments)
    assert outcome.status == 0 and "a step needs" in outcome.err and not (tmp_path / "out").exists()
    monkeypatch.setattr(run, "free_bytes", lambda _: 200_000)
    assert "does not fit" in cli(*arguments).err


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

    def engine(source, dtype, **_):
        seen.append(str(source.load().dtype))
        return SimpleNamespace(stream=lambda requests: (answered(index) for index, _ in enumerate(requests)))

    def answered(index):
        return SimpleNamespace(index=index, completion=SimpleNamespace(token_ids=[1, 2, 3]))

    monkeypatch.setattr(writers, "Engine", engine)
    monkeypatch.setattr(loop.Loop, "run", lambda self, model, copied: seen.append(str(model.dtype)))
    cli(*command("hspec", tmp_path, {"dtype": stored}, dtype=asked, responses_file="null"))
    assert seen == [used, used]


def test_starting_again_without_checkpoints_keeps_the_trained_drafter(
    command, straight, tmp_path, cli, monkeypatch
):
    out = shutil.copytree(straight, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoints"))

    def stop(*_):
        raise SpecjaxError("stopped")

    monkeypatch.setattr(loop, "update", stop)
    assert "stopped" in cli(*command("hspec", out, **SHORT)).err
    assert len({(each / "model.safetensors").read_bytes() for each in (out, straight)}) == 1


def test_a_deleted_drafter_is_written_again_but_other_answers_are_refused(command, straight, tmp_path, cli):
    out = shutil.copytree(straight, tmp_path / "out", ignore=shutil.ignore_patterns("model.safetensors"))
    assert "kept step 20" in cli(*command("hspec", out, **SHORT)).err
    assert load_file(out / "model.safetensors")
    shared = Path(next(each for each in command("hspec", out) if "responses_file" in each).rpartition("=")[2])
    shutil.rmtree(out / "training/sequences")
    (tmp_path / "other.jsonl").write_text(shared.read_text().replace('"token_ids": [', '"token_ids": [1, '))
    assert (
        "has the answers" in cli(*command("hspec", out, **SHORT, responses_file=tmp_path / "other.jsonl")).err
    )


@pytest.mark.thorough
def test_responses_are_the_targets_own_and_are_written_once(command, straight, tmp_path, cli, monkeypatch):
    asked, devices, write_answers, engine = [], set(), responses.write_answers, writers.Engine

    def stopping_early(requests, count, *others):
        asked.append(count)
        write_answers(itertools.islice(requests, 5), min(count, 5), *others)
        if len(asked) == 1:
            raise SpecjaxError("stopped")

    def on_a_device(*arguments, **settings):
        made = engine(*arguments, **settings)
        devices.update(made.core.runner.state.tokens.devices() | made.core.params.target.norm.devices())
        return made

    monkeypatch.setattr(responses, "write_answers", stopping_early)
    monkeypatch.setattr(writers, "Engine", on_a_device)
    arguments = command("hspec", tmp_path, **SHORT, responses_file="null", writing_batch=3)
    assert [cli(*arguments).status for _ in range(2)] == [2, 0]
    assert asked == [9, 4] and len(devices) == 2 and same_run(tmp_path, straight)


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
    assert len(paths) == 3 + (method == "memory")
    for path in paths:
        recipe = RECIPES[method](**gather_values(path, [], {}, scalar_types(RECIPES[method])))
        model = MODELS[recipe.model.partition("/")[2].removesuffix("-Instruct")]
        assert TASKS[method].of(recipe, model).config.method == method


def test_a_share_of_the_depth_names_a_layer_of_any_model():
    recipe = RECIPES["hspec"](
        **gather_values(CONFIGS / "hspec-quick.yaml", [], {}, scalar_types(RECIPES["hspec"]))
    )
    small, large = (blocks.block_config(recipe, MODELS[name]) for name in ("SmolLM2-135M", "Qwen3-8B"))
    assert (small.fusion_layers, small.kv_layers) == ((14, 25, 30), (14, 18))
    assert (large.fusion_layers, large.kv_layers) == ((17, 30, 36), (17, 22))


def test_the_default_layers_are_the_papers():
    config = blocks.block_config(RECIPES["hspec"](model=""), MODELS["Qwen3-8B"])
    assert (config.fusion_layers, config.kv_layers) == ((1, 9, 17, 25, 34), (17, 25, 34))


def test_muon_gives_a_matrix_nearly_equal_singular_values_and_adams_size():
    random = np.random.default_rng(0)
    for shape in ((48, 16), (16, 48)):
        update = (
            random.standard_normal(shape, np.float32) * np.geomspace(1, 20, shape[1], dtype=np.float32)[None]
        )
        left, _, right = np.linalg.svd(update, full_matrices=False)
        result = np.asarray(optimizers.orthogonalised(update, "bfloat16")) / (0.2 * 48**0.5)
        np.testing.assert_allclose(left.T @ result @ right.T, np.eye(16), atol=0.35)


@pytest.mark.thorough
def test_the_confidence_head_is_trained_and_leaves_the_drafter_as_it_would_be(command, tmp_path):
    plain, out = (
        finish(command("hspec", tmp_path / name, **SHORT | {"clip": 1e6, "held_out": 0, "confidence": weight}))
        for name, weight in (("plain", 0), ("confident", 1))
    )
    ours, theirs = (load_file(each / "model.safetensors") for each in (out, plain))
    assert ours.pop("confidence_head.proj.weight").shape == (1, theirs["norm.weight"].size + 8)
    assert ours.pop("confidence_head.proj.bias") != 0 and config(out)["enable_confidence_head"]
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor, atol=2e-3, err_msg=name)
    # At first no draft would be accepted, which the head soon learns.
    own_loss = np.subtract(column(out, "loss"), column(plain, "loss"))
    assert 0 < own_loss[2] < own_loss[0]


@pytest.mark.thorough
def test_a_distilled_adaptor_comes_closer_to_the_model_with_its_full_kv(command, tiny, tmp_path):
    out = finish(command("memory", tmp_path, loss="distill", cache_bytes="1MB", steps=40))
    assert 0 < column(out, "loss")[-1] < 0.5 * column(out, "loss")[0]
    states = np.random.default_rng(0).standard_normal((1, 3, tiny().config.hidden_size), np.float32)
    losses, hits = memory.token_losses(tiny("reference"), states, states)
    assert np.abs(losses).max() < 1e-6 and hits.all()
