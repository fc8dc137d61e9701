"""Downloads, through the real client, from a stand-in hub on a loopback port."""

import contextlib
import hashlib
import itertools
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, snapshot_download

import specjax
from specjax.models.checkpoint import open_checkpoint
from specjax.models.hub import fetch_data_file
from specjax.text.tokenizer import load_tokenizer
from specjax.utils.errors import SpecjaxError
from tests.text.pieces import train
from tests.tiny import write_checkpoint

REPO, COMMIT = "someone/tiny", "c" * 40


class Hub(ThreadingHTTPServer):
    """Serves the files of `folder` as REPO. As a mirror it lists nothing, and its errors are bare."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.folder, self.gated, self.is_mirror = folder, False, False
        self.main, self.earlier = COMMIT, {}  # the folder of each commit that main has left
        self.failures = {}  # a status for each file that fails
        self.requests, self.downloads = [], []


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        self.commit = hub.main if revision in ("", "main") else revision
        folder = {hub.main: hub.folder, **hub.earlier}.get(self.commit)
        if hub.is_mirror and (path.startswith("/api/") or REPO not in path):
            self.reply(404)
        elif REPO not in path:
            self.reply(401, error="RepoNotFound")
        elif "/tree/" in path:
            files = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0" * 40}
                for file in hub.folder.iterdir()
            ]
            self.reply(200, json.dumps(files).encode())
        elif path.startswith("/api/"):
            self.reply(200, json.dumps({"id": REPO, "sha": hub.main}).encode())
        elif hub.gated:
            self.reply(401, error="GatedRepo")
        elif name in hub.failures:
            self.reply(hub.failures[name])
        elif folder is None:
            self.reply(404, error="RevisionNotFound")
        elif not (folder / name).is_file():
            self.reply(404, error="EntryNotFound")
        else:
            hub.downloads += [name] * (self.command == "GET")
            self.reply(200, (folder / name).read_bytes())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 200 or not self.server.is_mirror:
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", self.commit)
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def connect_to(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return tmp_path / "cache" / "models--someone--tiny"


@pytest.fixture
def hub(tmp_path, cache, monkeypatch):
    with Hub(write_checkpoint(tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        connect_to(server.server_port, monkeypatch)
        yield server
        server.shutdown()


def load_everything():
    open_checkpoint(REPO).open_weights()
    load_tokenizer(REPO)


def cache_as_another_program_would(folder, cache):
    """Its files, with no record of those that the model lacks."""
    snapshot = shutil.copytree(folder, cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    return snapshot


@contextlib.contextmanager
def dead_network(how, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if how == "hangs":
            server.listen()
        connect_to(server.getsockname()[1], monkeypatch)
        yield


@pytest.mark.parametrize("shards", [1, 2])
def test_a_mirror_without_a_listing_serves_a_model_that_then_needs_no_request(hub, shards):
    hub.is_mirror = True
    (hub.folder / "model.safetensors").unlink()
    write_checkpoint(hub.folder, shards=shards)
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    for _ in range(2):
        hub.requests.clear()
        assert specjax.load_model(REPO).config.eos_ids == (5,)
        assert specjax.load_tokenizer(REPO).encode("abc") == [0, 1, 2]
    assert hub.requests == []


def test_every_file_is_of_the_commit_that_was_first_seen(hub, tmp_path):
    specjax.load_tokenizer(REPO)
    hub.earlier, hub.main = {COMMIT: hub.folder}, "d" * 40
    hub.folder = write_checkpoint(tmp_path / "later", num_hidden_layers=1)
    assert specjax.load_model(REPO).config.num_layers == 2


def test_a_mirror_that_has_dropped_the_cached_commit_does_not_make_files_absent(hub):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    specjax.load_tokenizer(REPO)
    hub.is_mirror, hub.main = True, "d" * 40
    with pytest.raises(SpecjaxError, match="does not serve the cached commit"):
        specjax.load_model(REPO)
    hub.earlier = {COMMIT: hub.folder}
    assert specjax.load_model(REPO).config.eos_ids == (5,)


@pytest.mark.parametrize("cached", [["config.json"], ["config.json", "model.safetensors"]])
def test_a_failed_download_is_not_taken_for_absence(hub, cached):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    snapshot_download(REPO, allow_patterns=cached)
    hub.failures["generation_config.json"] = 403
    with pytest.raises(SpecjaxError, match=r"generation_config\.json .*HTTP 403"):
        specjax.load_model(REPO)
    hub.failures.clear()
    assert specjax.load_model(REPO).config.eos_ids == (5,)


def test_a_failure_is_an_error_though_the_cache_does_not_list_the_file(hub, cache):
    cache_as_another_program_would(hub.folder, cache)
    hub.failures["generation_config.json"] = 503
    with pytest.raises(SpecjaxError, match=r"generation_config\.json .*HTTP 503"):
        specjax.load_model(REPO)


def test_a_model_that_is_known_to_be_partly_cached_does_not_load_offline(hub, monkeypatch):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    snapshot_download(REPO, ignore_patterns="generation_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpecjaxError, match="HF_HUB_OFFLINE"):
        specjax.load_model(REPO)


def test_another_programs_whole_cache_loads_with_the_hub_out_of_reach(hub, cache, monkeypatch):
    cache_as_another_program_would(hub.folder, cache)
    with dead_network("refuses", monkeypatch):
        assert specjax.load_model(REPO).config.num_layers == 2
        assert specjax.load_tokenizer(REPO).encode("abc") == [0, 1, 2]


@pytest.mark.parametrize("flag", ["--model", "--draft-model", "--drafter"])
def test_a_missing_folder_inside_a_local_one_is_not_sent_to_the_hub(hub, cli, tmp_path, monkeypatch, flag):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    flags = {"--model": hub.folder, flag: "runs/hspec"}
    outcome = cli("generate", "hi", *itertools.chain(*flags.items()))
    assert outcome.status and "There is no folder 'runs/hspec'" in outcome.err
    assert hub.requests == []


def test_a_cached_model_loads_beside_a_folder_named_as_its_owner(hub, tmp_path, monkeypatch):
    specjax.load_tokenizer(REPO)
    (tmp_path / "someone").mkdir()
    monkeypatch.chdir(tmp_path)
    assert specjax.load_tokenizer(REPO).encode("abc") == [0, 1, 2]


@pytest.mark.parametrize("source", [{"model_type": "llama"}, None, 3, b"bytes"])
def test_a_model_that_is_not_a_name_is_refused(source, tiny_folder):
    loaders = specjax.load_model, specjax.load_tokenizer, lambda each: specjax.load_drafter(each, tiny_folder())
    for load in loaders:
        with pytest.raises(SpecjaxError, match=f"folder or hub id, not given as a {type(source).__name__}"):
            load(source)


def test_a_long_name_is_not_quoted_whole():
    with pytest.raises(SpecjaxError, match="There is no folder") as raised:
        specjax.load_model("a/" + "b" * 100_000)
    assert len(str(raised.value)) < 300


def test_weights_move_only_when_they_are_opened(hub, capsys):
    checkpoint = open_checkpoint(REPO)
    load_tokenizer(REPO)
    assert set(hub.downloads) == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    checkpoint.open_weights()
    assert "model.safetensors" in hub.downloads
    assert capsys.readouterr().out == ""


def test_only_the_indexed_shards_are_downloaded(hub):
    (write_checkpoint(hub.folder, shards=2) / "model.safetensors").unlink()
    for unwanted in ("consolidated.safetensors", "pytorch_model.bin", "model.onnx", "modeling.py"):
        (hub.folder / unwanted).write_text("unwanted")
    open_checkpoint(REPO).open_weights()
    shards = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
    assert set(hub.downloads) == {
        "config.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        *shards,
    }


@pytest.mark.parametrize("wanted", ["tokenizer.json", "tokenizer.model"])
def test_a_sentencepiece_model_is_downloaded_only_for_want_of_a_tokenizer_json(hub, wanted):
    (hub.folder / "tokenizer.model").write_bytes(train().SerializeToString())
    (hub.folder / "tokenization_internlm2.py").write_text("unwanted")
    if wanted == "tokenizer.model":
        (hub.folder / "tokenizer.json").unlink()
    ids = load_tokenizer(REPO).encode("blue")
    assert set(hub.downloads) == {wanted, "tokenizer_config.json"}
    hub.requests.clear()
    assert (load_tokenizer(REPO).encode("blue"), hub.requests) == (ids, [])


def test_files_on_disk_cost_no_request(hub):
    load_everything()
    hub.requests.clear()
    load_everything()
    assert hub.requests == []


def test_an_interrupted_download_does_not_lose_end_of_sequence_ids(hub):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 5}')
    (open_checkpoint(REPO).folder / "generation_config.json").unlink()
    assert open_checkpoint(REPO).config.eos_ids == (5,)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_cached_file_that_was_cut_short_is_downloaded_again(hub, cache, file):
    (hub.folder / "chat_template.jinja").write_text(
        "{{ messages[0].content }}, and so on, and so on, and so on"
    )
    load_everything()
    whole = (hub.folder / file).read_bytes()
    (cached := cache / "snapshots" / COMMIT / file).write_bytes(whole[: len(whole) // 2])
    load_everything()
    assert cached.read_bytes() == whole


def test_a_cached_data_file_that_was_cut_short_is_downloaded_again(hub):
    (hub.folder / "rows.txt").write_text("one\ntwo\n")
    fetch_data_file(f"{REPO}/rows.txt").write_text("one\n")
    assert fetch_data_file(f"{REPO}/rows.txt").read_text() == "one\ntwo\n"


def test_an_edit_to_a_cached_file_is_kept(hub):
    path = open_checkpoint(REPO).folder / "config.json"
    edited = json.dumps(json.loads(path.read_text()) | {"eos_token_id": 5})
    path.write_text(edited)
    assert open_checkpoint(REPO).config.eos_ids == (5,)
    path.write_text(mistyped := edited.replace(",", "", 1))
    with pytest.raises(SpecjaxError, match="not valid JSON"):
        open_checkpoint(REPO)
    assert path.read_text() == mistyped


def test_weights_that_were_cut_short_are_named_with_the_hub_out_of_reach(hub, cache, monkeypatch):
    load_everything()
    (cache / "snapshots" / COMMIT / "model.safetensors").write_bytes(b"")
    with dead_network("refuses", monkeypatch), pytest.raises(SpecjaxError, match="is truncated"):
        specjax.load_model(REPO)


@pytest.mark.parametrize("has_json", [True, False])
def test_a_cache_without_a_file_listing_works_offline(hub, cache, monkeypatch, has_json):
    if not has_json:
        (hub.folder / "tokenizer.json").unlink()
        (hub.folder / "tokenizer.model").write_bytes(train().SerializeToString())
    snapshot = cache_as_another_program_would(hub.folder, cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load_everything()
    assert open_checkpoint(REPO).folder.samefile(snapshot)


def test_a_repository_of_pickles_is_refused_without_downloading_them(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    with pytest.raises(SpecjaxError, match="not pickle"):
        open_checkpoint(REPO).open_weights()
    assert set(hub.downloads) == {"config.json", "tokenizer_config.json"}


def test_a_repository_without_a_config_is_refused(hub):
    (hub.folder / "config.json").unlink()
    with pytest.raises(SpecjaxError, match=r"has no config\.json"):
        open_checkpoint(REPO)


def test_an_unknown_repository_suggests_the_spelling(hub):
    with pytest.raises(SpecjaxError, match=r"no folder .* is not a hub model .* check the spelling"):
        open_checkpoint("nobody/nothing")


def test_a_gated_repository_says_how_to_get_access(hub):
    hub.gated = True
    with pytest.raises(SpecjaxError, match="gated; accept its terms"):
        open_checkpoint(REPO)


@pytest.mark.parametrize("source", ["./modle", "/no/such/folder", "a/b/c", "modle", "~nobody-here/x", ""])
def test_a_mistyped_folder_is_not_looked_up_on_the_hub(hub, source):
    with pytest.raises(SpecjaxError, match="There is no folder"):
        open_checkpoint(source)
    assert hub.requests == []


def test_a_file_is_not_a_model(hub):
    with pytest.raises(SpecjaxError, match="pass the folder"):
        open_checkpoint(hub.folder / "model.safetensors")


def test_offline_mode_is_named(hub, monkeypatch):
    checkpoint = open_checkpoint(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SpecjaxError, match="HF_HUB_OFFLINE"):
        checkpoint.open_weights()


@pytest.mark.parametrize("network", ["refuses", "hangs"])
def test_a_dead_network_fails_quickly(cache, monkeypatch, network):
    with dead_network(network, monkeypatch), pytest.raises(SpecjaxError, match="check the network connection"):
        open_checkpoint(REPO)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_data_sets_file_is_downloaded_once(hub, is_mirror):
    hub.is_mirror = is_mirror
    (hub.folder / "main").mkdir()
    (hub.folder / "main" / "test.jsonl").write_text("rows")
    assert fetch_data_file(f"{REPO}/main/test.jsonl").read_text() == "rows"
    assert f"/datasets/{REPO}/resolve/main/main/test.jsonl" in hub.requests
    hub.requests.clear()
    assert fetch_data_file(f"{REPO}/main/test.jsonl").exists() and not hub.requests
    with pytest.raises(SpecjaxError, match="data set"):
        fetch_data_file("nobody/nothing/test.jsonl")
    with pytest.raises(SpecjaxError, match=r"has no 'train\.jsonl'"):
        fetch_data_file(f"{REPO}/train.jsonl")


@pytest.mark.parametrize("status", [403, 404, 500])
def test_a_failed_first_lookup_says_that_there_is_no_such_folder(hub, status):
    hub.failures["config.json"] = status
    with pytest.raises(SpecjaxError, match=f"There is no folder '{REPO}'.*HTTP {status}"):
        open_checkpoint(REPO)
