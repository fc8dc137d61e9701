"""A server under its default settings: who gets an answer, what leaks, and how it refuses and stops."""

import json
import signal
import socket

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

from scripts.serving.process import serving
from scripts.serving.refusals import KINDS, MOST_GROWTH, exchange, refuse
from tests.helpers import SMALL
from tests.text.test_prompts import END, START, Model, assistant, calling, user

BROKEN = 319  # a token whose embedding is NaN
FLAGS = ["--method", "plain", "--dtype", "float32", "--batch-size", 2, "--set", "page_size=4"]
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("model"))
    weights = load_file(model.folder / "model.safetensors")
    weights["model.embed_tokens.weight"][BROKEN] = np.nan
    save_file(weights, model.folder / "model.safetensors")
    return model


@pytest.fixture(scope="module")
def server(model):
    with serving("--model", model.folder, *FLAGS) as it:
        yield it
        assert it.log == []


def complete(server, *, key=None, headers=None, **options):
    client = server.client.with_options(api_key=key, default_headers=headers)
    options = {"logit_bias": {BROKEN: -100}} | options
    return client.completions.create(
        model=server.model,
        prompt=options.pop("prompt", "hello"),
        stream=options.pop("stream", False),
        extra_body=options,
    )


def chat(server, *messages, **options):
    options = {"logit_bias": {BROKEN: -100}, "max_tokens": 1} | options
    return server.client.chat.completions.create(model=server.model, messages=messages, extra_body=options)


def status(server, **headers):
    try:
        complete(server, headers=headers, max_tokens=1)
    except openai.APIStatusError as error:
        return error.status_code
    return 200


def cached(server, prompt, **options):
    return complete(server, prompt=prompt, max_tokens=1, **options).usage.prompt_tokens_details.cached_tokens


def test_a_web_page_cannot_use_a_local_server(server):
    port = server.client.base_url.port
    foreign = ["https://pages.example", PAGE, "null", f"http://127.0.0.1.example:{port}"]
    assert {status(server, Origin=each, **{"Content-Type": "text/plain"}) for each in foreign} == {403}
    names = [f"pages.example:{port}", "localhost.example", "127.0.0.1.example", "localhost@pages.example"]
    assert {status(server, Host=each) for each in names} == {403}
    assert status(server, Host="pages.example", Origin="http://pages.example") == 403
    assert {status(server, Host=each) for each in (f"LocalHost:{port}", "[::1]:1", "127.0.0.1")} == {200}
    assert status(server, Origin=f"http://127.0.0.1:{port}") == 200
    with pytest.raises(openai.PermissionDeniedError, match="allowed_hosts"):
        url = str(server.client.base_url.join("/metrics"))
        server.client.get(url, cast_to=str, options={"headers": {"Host": "pages.example"}})


@pytest.mark.parametrize("name", ["user", "cache_salt", "safety_identifier", "prompt_cache_key"])
def test_callers_share_no_prefix(server, name):
    prompt = f"{name} has a secret, which is 1234"
    found = [cached(server, prompt, **{name: each}) > 0 for each in ("a", "b", None, "a", "b", None)]
    assert found == [False] * 3 + [True] * 3


def test_one_label_cannot_pass_for_another(server):
    scopes = [{"user": "ab"}, {"cache_salt": "ab"}, {"user": "a", "cache_salt": "b"}]
    assert [cached(server, "the same secret in all", **each) for each in scopes] == [0] * 3


@pytest.mark.parametrize("options", [{"n": 3}, {"n": 3, "top_p": 0.9}, {"top_k": 20}, {"min_p": 0.01}])
def test_several_choices_or_a_filter_sample_at_1_unless_told_otherwise(server, options):
    def texts(**more):
        return [each.text for each in complete(server, seed=1, **more).choices]

    assert texts(**options) == texts(**options, temperature=1)
    assert set(texts(**options, temperature=0)) == set(texts(top_p=1)) != set(texts(**options))


@pytest.mark.parametrize("stream", [False, True])
def test_nan_logits_fail_only_their_own_request(server, stream):
    healthy = complete(server).choices[0].text
    for options in ({"prompt": [1, BROKEN]}, {"logit_bias": {BROKEN: 100}}, {"prompt": [[1], [BROKEN]]}):
        with pytest.raises(openai.APIError, match="NaN"):
            list(complete(server, stream=stream, **options))
    assert server.metrics_when(0)["vllm:kv_cache_usage_perc"] == 0
    assert complete(server).choices[0].text == healthy


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_point_at_each_tokens_own_text(server, model, stream):
    """Random bytes, among which are special tokens, whole characters and broken ones."""
    likely = [*map(model.backend.token_to_id, (START, "Zürich")), *model.tokenizer.encode("éa")]
    bias = dict.fromkeys(likely, 100) | {BROKEN: -100}
    options = {"temperature": 25, "seed": 0, "max_tokens": 200, "logprobs": 0, "logit_bias": bias}
    answer = complete(server, stream=stream, **options)
    choices = [each.choices[0] for each in (answer if stream else [answer])]
    text = "".join(each.text for each in choices)
    tokens = [token for each in choices for token in each.logprobs.tokens]
    offsets = [offset for each in choices for offset in each.logprobs.text_offset]
    assert START in tokens and {"é", "\ufffd"} <= set(text)
    assert (len(offsets), offsets) == (200, sorted(offsets)) and offsets[-1] <= len(text)
    for token, offset in zip(tokens, offsets, strict=True):
        assert token == START or token.startswith(("bytes:", "<")) or text.startswith(token, offset)


def test_a_stop_string_may_be_a_special_token(server, model):
    (choice,) = complete(server, logit_bias={model.backend.token_to_id(START): 100}, stop=START).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_a_last_message_is_continued(server, model):
    usage = chat(server, user("hi"), assistant("It is"), continue_final_message=True).usage
    assert usage.prompt_tokens == len(model.tokenizer.encode(f"{START}user\nhi{END}\n{START}assistant\nIt is"))
    with pytest.raises(openai.BadRequestError, match="not supported"):
        complete(server, continue_final_message=True)


@pytest.mark.thorough
def test_generate_continues_a_row_and_samples_with_a_filter(cli, model, tmp_path):
    row = {"messages": [user("hi"), assistant("It is")], "continue_final_message": True, "seed": 0}
    rows = [row | {"temperature": each, "logit_bias": {BROKEN: -100}} for each in (None, 1, 0)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--model", model.folder, *FLAGS, "--top-p", 0.9, "--max-tokens", 16, "--json"]
    default, sampled, greedy = cli("generate", *flags, "--input", path).rows
    expected = model.tokenizer.encode(f"{START}user\nhi{END}\n{START}assistant\nIt is")
    assert default["stats"]["prompt_tokens"] == len(expected)
    assert default["token_ids"] == sampled["token_ids"] != greedy["token_ids"]


def test_an_answer_that_the_context_cuts_says_so(server):
    answer = complete(server, prompt=[[1], [1] * 510], max_tokens=4)
    assert "cut" in answer.metrics["speculative_decoding"]["note"]
    assert complete(server).metrics["speculative_decoding"]["note"] is None


def test_a_list_of_prompts_says_which_is_too_long(server):
    with pytest.raises(openai.BadRequestError, match=r"prompt\[1\]: the prompt has 600 tokens"):
        complete(server, prompt=["a", "a" * 600, "a"])


LONG = "x" * 10**5


@pytest.mark.parametrize(
    "body",
    [
        {LONG: 1},
        {"stream_options": {LONG: 1}},
        *({name: [LONG]} for name in ("temperature", "n", "model", "user", "logit_bias", "stop", "seed")),
        {"model": LONG},
        {"messages": [{"role": LONG, "content": "a"}]},
        {"messages": [{"role": [[LONG]], "content": "a"}]},
        {"messages": [user([{"type": LONG}])]},
        {"messages": [calling(LONG)]},
        {"messages": None, "prompt": [1, LONG]},
        {"messages": None, "prompt": "a", "logprobs": LONG},
    ],
    ids=lambda body: "-".join(body)[:20],
)
def test_no_refusal_quotes_more_than_a_line(server, body):
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    code, answer = exchange(server, path, json.dumps({"messages": [user("a")]} | body).encode())
    assert code in (400, 404)
    assert len(json.dumps(answer)) < 400


def test_nor_does_that_of_an_unknown_route(server):
    code, answer = exchange(server, f"/{LONG[:9000]}")
    assert (code, len(answer["error"]["message"]) < 200) == (404, True)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["prose with one emoji", "token ids", "empty lists", "short messages"])
def test_30_megabytes_are_refused_in_little_memory(server, kind):
    idle = refuse(server, {"prompt": ""}).peak_bytes
    refused = refuse(server, KINDS[kind]())
    assert (refused.status, refused.error["code"]) == (400, "context_length_exceeded")
    assert refused.peak_bytes - idle < MOST_GROWTH / 2


def test_limits_count_only_what_they_say(server):
    """Commas, brackets and quotes inside strings are not values, and the prompts of a list are not one text."""
    metadata = ['\\",[{' * 400_000, "\\" * 99_999] * 3
    body = "\ufeff" + json.dumps({"prompt": "a", "max_tokens": 1, "metadata": metadata})
    assert exchange(server, "/v1/completions", body.encode())[0] == 200


@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_key_variable_is_refused(cli, monkeypatch, tmp_path, value):
    monkeypatch.setenv("SPECJAX_API_KEY", value)
    outcome = cli("serve", "--model", tmp_path)
    assert (outcome.status, "SPECJAX_API_KEY is set but empty" in outcome.err) == (2, True)


@pytest.mark.parametrize("setting", ["allowed_hosts=http://a.example", "allowed_origins=a.example"])
def test_an_entry_that_could_match_nothing_is_refused(cli, tmp_path, setting):
    outcome = cli("serve", "--model", tmp_path, "--set", setting)
    assert (outcome.status, "write each like" in outcome.err) == (2, True)


@pytest.mark.thorough
def test_keys_hosts_and_origins_can_be_listed(model, monkeypatch):
    monkeypatch.setenv("SPECJAX_API_KEY", "none other")
    lists = ["--set", "allowed_hosts=a.example,Proxy.example:8443", "--set", f'allowed_origins=["{PAGE}/"]']
    with serving("--model", model.folder, *FLAGS, *lists) as server:
        found = [cached(server, "a shared secret", key=each) > 0 for each in ("none", "other", "other", "none")]
        assert found == [False, False, True, True]
        assert status(server, Authorization="Bearer none other") == 401
        assert [status(server, Host=each) for each in ("proxy.example", "b.example")] == [200, 403]
        assert [status(server, Origin=each) for each in (PAGE, f"{PAGE}1")] == [200, 403]
        asked = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
        asked["Access-Control-Request-Headers"] = "authorization"
        preflight = server.client._client.options("completions", headers=asked)
        assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, PAGE)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "sent", "said"),
    [([], None, "read nothing for 5 s"), (["--set", "drain_seconds=1"], -1, "drain_seconds=1")],
    ids=["stops reading", "stops sending"],
)
def test_sigterm_does_not_wait_for_a_stalled_client(model, flags, sent, said):
    options = {"n": 10, "max_tokens": 500, "logprobs": True, "top_logprobs": 20, "logit_bias": {BROKEN: -100}}
    body = json.dumps({"messages": [user("a")], "stream": True, **options})
    request = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    with serving("--model", model.folder, *FLAGS, *flags) as server, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect((server.client.base_url.host, server.client.base_url.port))
        client.sendall(request.encode()[:sent])
        if sent is None:
            assert client.recv(12) == b"HTTP/1.1 200"
        server.metrics_when(0)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
    assert [said in line for line in server.log] == [True]


@pytest.mark.real
@pytest.mark.thorough
def test_smollm2_stops_at_a_special_token_counts_offsets_and_continues():
    with serving("--model", SMALL, "--method", "plain", "--dtype", "float32", "--batch-size", 1) as server:
        prompt = f"{START}user\nWhat is the capital of Italy?{END}"
        (choice,) = complete(server, prompt=prompt, stop=START).choices
        assert (choice.text, choice.finish_reason) == ("\n", "stop")
        (choice,) = complete(server, prompt=prompt, logprobs=0, max_tokens=8).choices
        assert choice.logprobs.text_offset == [0, 1, 1, 4, 10, 11, 14, 22]
        turns = user("Name a large animal."), assistant("My favourite large animal is the")
        answer = chat(server, *turns, continue_final_message=True, max_tokens=3)
        assert (answer.usage.prompt_tokens, answer.choices[0].message.content) == (41, " African elephant.")
