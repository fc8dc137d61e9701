"""The examples of a release's manual, word for word. Folders of tiny models take the names of the real ones."""

import argparse
import io
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import typer.main

from scripts.serving.process import serving
from specjax import Costs
from specjax.cli import app
from tests.release.conftest import RELEASES
from tests.tiny_drafters import write_drafter

ROOT = Path(__file__).parents[2]
MODEL = {"max_position_embeddings": 8192, "eos_token_id": 63}
TARGETS = ["TARGET", "HUB_ID_OR_DIR", "Qwen/Qwen3-32B", "SMALL", "Qwen/Qwen3-0.6B"]
TARGETS += [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
# Added at the end, these only make a run shorter.
SHORTER = {"train": "--set steps=1 --set response_tokens=8", "eval": "--limit 2 --max-tokens 4"}
SHORTER |= {"bench": "--repeats 1"}


def blocks(release, language):
    """By page."""
    pages = re.split(r"^## (\S+)\n", (release / "examples.md").read_text(), flags=re.MULTILINE)[1:]
    found = (re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for text in pages[1::2])
    return dict(zip(pages[::2], found, strict=True))


def commands(*programs):
    """Those that begin with one of these words, in any release."""
    text = "".join(block for release in RELEASES for page in blocks(release, "sh").values() for block in page)
    lines = (tuple(shlex.split(line, comments=True)) for line in text.replace("\\\n", "").splitlines())
    return [pytest.param(line, id=" ".join(line)[:70]) for line in dict.fromkeys(lines) if line[0] in programs]


@pytest.fixture(scope="module")
def folder(release, tiny_folder, tmp_path_factory):
    """It holds every model and file that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    for name in TARGETS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(tiny_folder(**MODEL))
    (folder / "configs").symlink_to(ROOT / "configs")
    (folder / "rows.jsonl").write_text(blocks(release, "json")["cli.md"][0])
    for name in ("prompts", "more", "long", "my_prompts"):
        words = 130 if name in ("long", "my_prompts") else 1
        prompts = (json.dumps({"prompt": f"{index} {name} " * words}) for index in range(5))
        (folder / f"{name}.jsonl").write_text("\n".join(prompts))
    (folder / "long_prompt.txt").write_text("a long prompt " * 50)
    return folder


@pytest.fixture
def inside(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy", symlinks=True))


@pytest.mark.thorough
def test_the_python_examples_run(release, inside, capsys):
    pages = blocks(release, "python")
    exec(pages["README.md"][0], {})
    assert capsys.readouterr().out
    names = {}
    exec("\n".join(pages["python.md"]), names)
    assert names["result"].accepted[0] > 0 and isinstance(names["costs"], Costs)
    tokens = [names[name].tokens.tolist() for name in ("result", "sparse", "repeated")]
    assert tokens[0] == tokens[1] == tokens[2]


@pytest.mark.thorough
def test_the_openai_example_runs_against_the_server_example(release, inside):
    pages, names = (blocks(release, language)["serving.md"][0] for language in ("sh", "python")), {}
    with serving(*shlex.split(next(pages))[2:]) as server:
        exec(next(pages).replace("http://127.0.0.1:8000/v1", str(server.client.base_url)), names)
    assert names["answer"].metrics["speculative_decoding"]["lossless"]


@pytest.mark.thorough
@pytest.mark.parametrize("line", commands("specjax"))
def test_a_command_runs(cli, inside, monkeypatch, line):
    arguments = [*line[1:], *SHORTER.get(line[1], "").split()]
    if line[1] == "serve" or any(each.startswith("coordinator=") for each in line):  # They do not end alone.
        command = typer.main.get_command(app).commands[line[1]]
        assert command.make_context(line[1], arguments[1:]).params["model"]
        return
    if "<" in arguments:
        *arguments, _, source = arguments
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(Path(source).open("rb")))  # noqa: SIM115
    if "--drafter" in arguments:
        drafter = Path(arguments[arguments.index("--drafter") + 1])
        write_drafter(drafter, drafter.name, "TARGET")
    outcome = cli(*arguments)
    assert outcome.status == 0, outcome.err
    assert outcome.out or Path(arguments[arguments.index("--out") + 1], "model.safetensors").exists()


class Parsed(Exception):
    pass


@pytest.mark.parametrize("line", commands("python"))
def test_a_script_takes_its_arguments(line, monkeypatch):
    """They need real models, peers or devices, so each is stopped once it has read its arguments."""
    module, *arguments = line[2:] if line[1] == "-m" else (line[1][:-3].replace("/", "."), *line[2:])
    for optional in ("gguf", "torch", "transformers"):
        monkeypatch.setitem(sys.modules, optional, mock.MagicMock())
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, _=None):
        parse(parser, arguments)
        raise Parsed

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "scripts")])
    monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(Parsed):
        runpy.run_module(module, run_name="__main__")


@pytest.mark.parametrize("line", commands("make", "pip", "scripts/eval_papers.sh"))
def test_what_the_other_commands_name_is_there(line):
    if line[0] == "make":
        subprocess.run([*line, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    elif line[0] == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert set(line[-1].strip(".[]").split(",")) <= extras.keys()
    else:
        subprocess.run(["bash", "-n", ROOT / line[0]], check=True)
        assert all((ROOT / "configs/eval" / f"{name}.yaml").is_file() for name in line[3:])


def test_the_shipped_configs_and_recipes_are_still_read(release, cli, tmp_path):
    """A user may have copied one. The model is looked for only once every key has been accepted."""
    for path in sorted(release.glob("configs/**/*.yaml")):
        method = path.name.partition("-")[0]
        if path.parent.name == "eval":
            command = ["eval", "--out", tmp_path / "out", "--method", "plain"]
        elif method in ("hspec", "dflash", "memory"):
            command = ["train", method, "--data", release / "prompts.jsonl", "--out", tmp_path / "out"]
        else:
            command = ["generate", "hi"]
        shrunk = ["--set", "tensor_parallel=1"] * (command[0] != "train")
        outcome = cli(*command, "--config", path, "--model", tmp_path / "absent", *shrunk)
        assert "no folder" in outcome.err and "absent" in outcome.err, path
