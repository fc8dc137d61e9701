"""A user's own decoder, from a file outside the project."""

import contextlib
import json
import runpy
import shutil
import sys

import jax
import numpy as np
import openai
import pytest

import specjax
from scripts.serving.load import ask, text_of
from scripts.serving.process import serving
from specjax import Decoder, Engine, Request, SpecjaxError
from specjax.cli.user_code import Importer
from specjax.engine import sizing
from specjax.models.abstract import abstract_model
from specjax.utils.structs import part
from tests.helpers import ScriptDrafter, ids, tokens

# It keeps each row's newest hidden state, and guesses from it with a matrix of its own.
DRAFTER = """
import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import specjax


@dataclasses.dataclass(frozen=True)
class Heads(specjax.Drafter):
    def hidden_layers(self, params):
        return (-1,)

    def init(self, params, capacity):
        return jnp.zeros((capacity.batch, params.drafter["heads"].shape[1]), jnp.float32)

    def observe(self, params, state, span):
        newest = span.hidden_states[-1][jnp.arange(len(span.rows)), (span.counts - 1).clip(0)]
        kept = jnp.where(span.counts[:, None] > 0, newest, state.drafter[span.rows])
        return dataclasses.replace(state, drafter=state.drafter.at[span.rows].set(kept))

    def propose(self, params, state, wanted, width):
        logits = jnp.einsum("bh,dhv->bdv", state.drafter, params.drafter["heads"][:width])
        return state, specjax.Proposal(logits.argmax(-1), wanted)


def make(config):
    here = Path(__file__).parent
    with (here / "calls.txt").open("a") as calls:
        print(config.hidden_size, config.vocab_size, config.num_layers, file=calls)
    return specjax.Decoder(Heads(), specjax.FixedLength(2)), {"heads": np.load(here / "heads.npy")}
"""
TRAP = "import pathlib; pathlib.Path(__file__).with_name('imported').touch()"
SETTINGS = ["--dtype", "float32", "--batch-size", 1, "--set", "max_context=64"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, with a drafter, its weights, some prompts and a module that nothing may import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    (tmp_path / "mine.py").write_text(DRAFTER)
    (tmp_path / "trap.py").write_text(TRAP)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hello"}\n{"prompt": "good day"}')
    np.save(tmp_path / "heads.npy", np.random.default_rng(0).standard_normal((4, 64, 64)))
    yield tmp_path
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)
    assert not (tmp_path / "imported").exists()


@pytest.fixture
def run(cli, tiny_folder, folder):
    return lambda command, *arguments: cli(command, "--model", tiny_folder(), *SETTINGS, *arguments)


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Engine(tiny_folder(), method="plain", dtype="float32")


@pytest.mark.thorough
def test_it_is_benchmarked_beside_plain_and_made_once(run, folder):
    methods = ["mine.py:make", "mine.py:make draft_length=0"]
    arguments = ["--input", "rows.jsonl", "--repeats", 1, "--set", "ngram_min=1", "--json"]
    rows = run("bench", "--method", methods[0], "--method", methods[1], *arguments).rows
    assert [(row["method"], row["agreement"]) for row in rows[1:]] == [(each, 1) for each in methods]
    assert rows[1]["mean_accepted_length"] >= rows[2]["mean_accepted_length"] == 1
    assert (folder / "calls.txt").read_text() == "64 64 2\n"


def test_a_module_in_the_current_folder_generates_plains_tokens(run, plain):
    (row,) = run("generate", "hello", "--method", "mine:make", "--json").rows
    assert row["token_ids"] == plain.generate("hello").token_ids
    assert (row["stats"]["method"], row["stats"]["lossless"]) == ("mine:make", True)
    assert row["stats"]["drafted"] > row["stats"]["accepted"]


@pytest.mark.thorough
def test_it_is_evaluated_and_resumed_only_on_the_same_code_and_weights(run, folder):
    (folder / "helper.py").write_text("")
    (folder / "mine.py").write_text(f"import helper\n{DRAFTER}")
    arguments = ["--data", "rows.jsonl", "--out", "out", "--json"]
    first = run("eval", "--method", "mine.py:make", *arguments)
    assert (first.status, first.rows[1]["method"], first.rows[1]["agreement"]) == (0, "mine.py:make", 1)
    assert run("eval", "--method", "mine.py:make", *arguments).rows == first.rows
    for path in (folder / name for name in ("mine.py", "helper.py", "heads.npy")):
        before = path.read_bytes()
        path.write_bytes(before[:-1] + b" ")
        changed = run("eval", "--method", "mine.py:make", *arguments)
        assert changed.status == 2 and "other code or weights" in changed.err
        path.write_bytes(before)

    stored = folder / "out/run.json"
    stored.write_text(stored.read_text().replace("mine.py:make", "trap.py:make"))
    assert "has methods" in run("eval", *arguments).err


@pytest.mark.thorough
def test_it_is_served_and_no_request_names_code(tiny_folder, folder, plain):
    request = Request("hello", max_tokens=30)
    with serving("--model", tiny_folder(), *SETTINGS, "--method", f"{folder}/mine.py:make") as server:
        reply = ask(server, request, stream=False)
        assert text_of(reply) == plain.generate(request).text
        assert reply.metrics["speculative_decoding"]["num_draft_tokens"] > 0
        code = f"{folder}/trap.py:make"
        for body in ({"model": code}, {"method": code}, {"decoder": code}):
            with contextlib.suppress(openai.APIStatusError):
                server.client.completions.create(model=server.model, prompt="hi", extra_body=body)


@pytest.mark.parametrize(
    ("command", "line"),
    [
        (["generate", "hi"], "method: trap:make"),
        (["generate", "hi"], "method: ./a b/../trap.py:make"),
        (["serve"], "method: trap.py:make"),
        (["bench"], "method: trap:make draft_length=2"),
        (["eval", "--data", "needle", "--out", "out"], "methods: trap:make"),
        (["eval", "--data", "needle", "--out", "out"], "methods: [ngram, \"'trap.py':make int8=all\"]"),
    ],
)
def test_a_config_file_cannot_name_code(run, folder, command, line):
    (folder / "config.yaml").write_text(line)
    outcome = run(*command, "--config", "config.yaml")
    assert outcome.status == 2 and "only the command line may name code" in outcome.err


def test_nor_can_a_checkpoint_a_row_or_the_method_of_an_engine(cli, tiny_folder, folder):
    model = shutil.copytree(tiny_folder(), folder / "model")
    (model / "generation_config.json").write_text('{"method": "trap:make", "decoder": "trap:make"}')
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": "hi", "method": "trap:make"}))
    (row,) = cli("generate", "--model", model, "--input", "rows.jsonl", "--json").rows
    assert "'method'" in row["error"]
    for arguments in ({"method": "trap:make"}, {"decoder": "trap.py:make"}):
        with pytest.raises(SpecjaxError, match=r"is no preset|must be a Decoder"):
            Engine(model, **arguments)


@pytest.mark.parametrize(
    ("code", "method", "cause"),
    [
        ("", "missing.py:make", "there is no file"),
        ("", "missing.inner:make", "there is no module 'missing.inner'"),
        ("", "some/folder:make", "is not the name of a module"),
        ("make = 1", "mine.py:mkae", "did you mean 'make'"),
        ("\nimport missing", "mine:make", "mine.py, line 2: ModuleNotFoundError: No module named 'missing'"),
        ("def make(:", "mine.py:make", "SyntaxError: invalid syntax (mine.py, line 1)"),
        ("def make():\n    1 / 0", "mine.py:make", "mine.py, line 2: ZeroDivisionError"),
        ("make = lambda: None", "mine.py:make", "mine.py:make must be a Decoder"),
        ("import specjax; make = specjax.NgramDrafter()", "mine.py:make", "wrap the drafter in Decoder"),
        ("import specjax; make = specjax.Decoder(), {'w': 'x'}", "mine.py:make", "weights['w'] is"),
    ],
)
def test_an_error_in_the_users_code_names_its_cause(run, folder, code, method, cause):
    (folder / "mine.py").write_text(code)
    outcome = run("generate", "hi", "--method", method)
    assert outcome.status == 2 and cause in outcome.err.splitlines()[-1]
    assert ("Traceback" in outcome.err) == ("line 2" in cause) and "user_code.py" not in outcome.err


@pytest.mark.parametrize(
    ("decoder", "settings", "cause"),
    [
        (Decoder(specjax.NgramDrafter()), {"method": "ngram"}, "method does not apply to NgramDrafter"),
        (Decoder(specjax.NgramDrafter()), {"ngram_max": 3}, "ngram_max does not apply"),
        (Decoder(specjax.NgramDrafter()), {"kv_budget": 8}, "kv_budget does not apply"),
        (Decoder(specjax.NgramDrafter()), {"int8": "drafter"}, "takes none"),
        (Decoder(), {"draft_length": 2}, "draft_length does not apply"),
        (Decoder(specjax.ModelDrafter()), {}, "needs a draft model"),
        (Decoder(specjax.BlockDrafter()), {}, "specjax train dflash"),
        (Decoder(specjax.TopPageDrafter()), {"offload": "always"}, "cannot stream history, since it drafts"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tiny_folder, decoder, settings, cause):
    with pytest.raises(SpecjaxError, match=cause):
        Engine(tiny_folder(), decoder=decoder, **settings)


def test_the_length_the_store_and_the_verifier_are_applied(tiny_folder):
    def planned(decoder, **settings):
        return Engine(tiny_folder(), decoder=decoder, **settings).setup.plan.decoder

    own, store = Decoder(specjax.NgramDrafter()), specjax.StreamedKV(8, 2)
    assert planned(own, draft_length=9).schedule == specjax.FixedLength(9)
    assert planned(own, verifier="dustin", kv_budget=8).verifier.tokens == 8
    assert not planned(own, offload="always").store.is_resident
    assert planned(Decoder(store=store)).store == store
    assert planned(Decoder(store=store), offload="never").store.is_resident


def test_built_in_parts_get_the_weights_that_they_declare(tiny_folder, tiny, tiny_drafter):
    def loaded(decoder, **arguments):
        return Engine(tiny_folder(), decoder=decoder, dtype="float32", **arguments).setup.load()

    small, drafting = tiny_folder(num_hidden_layers=1), Decoder(specjax.ModelDrafter())
    assert loaded(Decoder(), draft_model=small).params.drafter is None
    for each in (loaded(drafting, draft_model=small), loaded((drafting, tiny(num_hidden_layers=1)))):
        assert each.params.drafter.config.num_layers == 1 and each.capacity.drafter_pages > 0
    trained = loaded(Decoder(specjax.BlockDrafter(), specjax.FixedLength(2)), drafter=tiny_drafter("dflash"))
    assert (trained.params.drafter.config.method, trained.decoder.max_drafts) == ("dflash", 2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings", [{"tensor_parallel": 2}, {"offload": "always", "offload_chunk": 4, "page_size": 2}], ids=str
)
def test_an_engine_runs_it_on_two_devices_and_on_streamed_history(tiny_folder, folder, plain, settings):
    engine = Engine(tiny_folder(), decoder=runpy.run_path("mine.py")["make"], dtype="float32", **settings)
    requests = [ids(list(range(30)), max_tokens=12), ids([5], max_tokens=12)]
    completions = engine.generate(requests)
    assert tokens(completions) == tokens(plain.generate(requests))
    assert completions[0].stats.method == "make"
    assert (completions[0].stats.host_bytes_read > 0) == ("offload" in settings)


@part
class Hoarder(ScriptDrafter):
    row_bytes: int = 0

    def init(self, params, capacity):
        return jax.numpy.zeros((capacity.batch, self.row_bytes), np.int8)


def test_its_weights_and_its_state_leave_less_room_for_kv(tiny_folder, monkeypatch):
    def kv_tokens(row_bytes, weight_bytes):
        decoder = Decoder(Hoarder(row_bytes)), np.zeros(weight_bytes, np.int8)
        engine = Engine(tiny_folder(max_position_embeddings=2**20), decoder=decoder, batch_size=4)
        return engine.setup.plan.capacity.context

    with monkeypatch.context() as patch:
        patch.setattr(sizing, "free_bytes", lambda _: 2**24)
        assert kv_tokens(0, 0) == 2 * kv_tokens(2**21, 0) == 2 * kv_tokens(0, 2**23)
    with pytest.raises(SpecjaxError, match=r"own state takes .* lower batch_size"):
        kv_tokens(2**50, 0)


@pytest.mark.parametrize(("family", "devices"), [("llama", 1), ("qwen2", 3), ("qwen3", 2)])
def test_the_plan_sees_the_shapes_of_the_real_model(tiny_folder, family, devices):
    model = specjax.load_model(tiny_folder(family=family), backend="reference", tensor_parallel=devices)
    abstract = abstract_model(model.parallel, model.dtype)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), abstract, model))


def test_two_methods_each_get_the_files_beside_their_own(folder, tiny):
    importer = Importer()
    for drafts in (2, 4):
        (own := folder / f"v{drafts}").mkdir()
        (own / "helper.py").write_text(f"DRAFTS = {drafts}")
        (own / "d.py").write_text(
            "import helper, specjax\ndecoder = specjax.Decoder(None, specjax.FixedLength(helper.DRAFTS))"
        )
        user = importer.decoder(f"v{drafts}/d.py:decoder", tiny().config)
        assert (user.decoder.schedule.max_drafts, f"DRAFTS = {drafts}".encode() in user.code) == (drafts, True)


def test_a_modules_name_may_be_like_ours_but_not_a_librarys(folder, tiny):
    for name in ("specjax_mine", "copy"):
        (folder / f"{name}.py").write_text(DRAFTER)
    assert Importer().decoder("specjax_mine:make", tiny().config).code == DRAFTER.encode()
    del sys.modules["specjax_mine"]
    with pytest.raises(SpecjaxError, match=r"write copy\.py:make"):
        Importer().decoder("copy:make", tiny().config)


@pytest.mark.thorough
def test_a_built_in_drafter_works_beside_a_part_with_weights_and_drafts_no_more_than_is_wanted(tiny_folder):
    @part
    class Learned(specjax.Schedule):
        max_drafts: int = 4

        def plan(self, decoder, params, state):
            return state, params.drafter[1]["drafts"]

    @part
    class Eager(specjax.ModelDrafter):
        def propose(self, params, state, wanted, width):
            return super().propose(params, state, state.room_for_drafts.clip(max=width), width)

    own = Decoder(Eager(), Learned()), {"drafts": np.int32(2)}
    engine = Engine(tiny_folder(), draft_model=tiny_folder(), decoder=own)
    drafting, plain = (engine.generate("hi", max_tokens=10, speculation=each) for each in (True, False))
    assert (drafting.stats.acceptance_histogram, plain.stats.drafted) == ((0, 0, 3), 0)
    assert drafting.token_ids == plain.token_ids
