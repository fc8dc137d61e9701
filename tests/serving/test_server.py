"""The official client against real server processes, on tiny models."""

import json
import random
import signal
import socket
import string
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from scripts.serving.load import ask, mixed_load, text_of
from scripts.serving.process import serving
from specjax import Engine, Request
from tests.helpers import ids

CONFIG = {"max_position_embeddings": 2**14}
SETTINGS = ["--dtype", "float32", "--set", "page_size=4", "--set", "prefill_chunk=16"]
HELLO = [{"role": "user", "content": "hello there"}]
ENDLESS = Request("go on", raw=True, max_tokens=10**6, ignore_eos=True)


@pytest.fixture(scope="module")
def solo(tiny_folder):
    return Engine(tiny_folder(**CONFIG), method="plain", dtype="float32", prefix_cache=False)


@pytest.fixture(scope="module")
def server(tiny_folder):
    """The draft model is the target's first layer, so some drafts are kept and some are not."""
    models = ["--model", tiny_folder(**CONFIG), "--draft-model", tiny_folder(num_hidden_layers=1, **CONFIG)]
    limits = ["--batch-size", 4, "--set", "max_queue=40", "--set", "max_body_bytes=100kB"]
    with serving(
        *models, "--draft-length", 3, *limits, *SETTINGS, "--served-model-name", "a/b", api_key="k"
    ) as it:
        yield it
        assert it.log == []


def chat(server, **options):
    return server.client.chat.completions.create(**{"model": server.model, "messages": HELLO} | options)


def complete(server, **options):
    return server.client.completions.create(**{"model": server.model, "prompt": "hello"} | options)


def refusal(server, path, content):
    with pytest.raises(openai.APIStatusError) as caught:
        server.client.post(path, content=content, cast_to=object)
    return caught.value


@pytest.mark.parametrize("raw", [False, True])
def test_both_routes_give_the_text_of_generate_streamed_or_not(server, cli, tiny_folder, raw):
    flags = ["--model", tiny_folder(**CONFIG), "--method", "plain", "--dtype", "float32", "--max-tokens", 20]
    (row,) = cli("generate", "hello", *flags, "--json", *["--raw"] * raw).rows
    request = Request("hello", raw=raw, max_tokens=20)
    whole = ask(server, request, stream=False)
    assert text_of(whole) == text_of(ask(server, request, stream=True)) == row["text"] != ""
    assert whole.choices[0].finish_reason == row["finish_reason"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        row["stats"]["prompt_tokens"],
        len(row["token_ids"]),
    )
    type(whole).model_validate(whole.to_dict())


def test_a_stream_ends_with_its_reason_then_usage_and_metrics(server):
    chunks = list(chat(server, max_tokens=300, stream=True, stream_options={"include_usage": True}))
    *earlier, last_text, last = (type(each).model_validate(each.to_dict()) for each in chunks)
    assert [each.choices[0].delta.role for each in (*earlier, last_text)] == ["assistant"] + [None] * len(
        earlier
    )
    assert {(each.choices[0].finish_reason, each.usage) for each in earlier} == {(None, None)}
    assert (last_text.choices[0].finish_reason, last.choices, last.usage.completion_tokens) == (
        "length",
        [],
        300,
    )
    stats = last.metrics["speculative_decoding"]
    assert 0 < stats["num_accepted_draft_tokens"] < stats["num_draft_tokens"]
    assert 1 + stats["num_spec_steps"] + stats["num_accepted_draft_tokens"] == 300
    assert (sum(stats["acceptance_histogram"]), stats["num_spec_tokens"]) == (stats["num_spec_steps"], 3)


def test_a_request_can_turn_speculation_off(server):
    on, off = (chat(server, max_tokens=30, extra_body={"speculation": each}) for each in (True, False))
    assert text_of(on) == text_of(off)
    assert [each.metrics["speculative_decoding"]["num_draft_tokens"] > 0 for each in (on, off)] == [True, False]


def test_choices_differ_and_a_seed_repeats_them(server):
    options = {"n": 3, "temperature": 1.0, "seed": 7, "max_tokens": 12, "logprobs": True}
    whole = chat(server, **options)
    with server.client.chat.completions.stream(model=server.model, messages=HELLO, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [each.message.content for each in whole.choices]
    assert texts == [each.message.content for each in streamed.choices]
    assert [len(each.logprobs.content) for each in streamed.choices] == [12] * 3
    assert (len(set(texts)), texts[0]) == (3, text_of(chat(server, **options | {"n": 1})))
    assert whole.usage.prompt_tokens == chat(server, max_tokens=1).usage.prompt_tokens


def test_a_list_of_prompts_or_of_ids_gives_choices_in_order(server, solo):
    expected = [solo.generate(ids(each, max_tokens=16)).text for each in ([0, 1], [0, 1], [2], [2])]
    assert [
        each.text for each in complete(server, prompt=[[0, 1], [2]], n=2, temperature=0).choices
    ] == expected
    assert text_of(complete(server, prompt=[2])) == expected[2]
    texts = [each.text for each in complete(server, prompt=["ab", "c"]).choices]
    assert texts == [solo.generate(each, raw=True, max_tokens=16).text for each in ("ab", "c")]


@pytest.mark.parametrize(
    "options", [{"frequency_penalty": 2}, {"presence_penalty": -2}, {"logit_bias": {"5": 100}}, {"stop": ["c"]}]
)
def test_options_reach_the_engine(server, solo, options):
    neutral, expected = (
        solo.generate(Request(messages=HELLO, max_tokens=60, **each)) for each in ({}, options)
    )
    assert text_of(chat(server, max_completion_tokens=60, **options)) == expected.text != neutral.text


def test_a_stop_cuts_every_view_and_the_next_turn_is_as_if_cold(server, solo):
    prompt = list(range(20, 33))
    stop = solo.generate(ids(prompt, max_tokens=12)).text[7:9]
    expected = solo.generate(ids(prompt, stop=stop, logprobs=2))
    first = complete(server, prompt=prompt, stop=stop, logprobs=2, max_tokens=50)
    (choice,) = first.choices
    assert (choice.text, choice.finish_reason) == (expected.text, "stop")
    assert first.usage.completion_tokens == len(expected.token_ids)
    assert choice.logprobs.token_logprobs == pytest.approx(
        [each.logprob for each in expected.logprobs], abs=1e-4
    )
    assert "".join(choice.logprobs.tokens) == choice.text + stop
    assert choice.logprobs.text_offset == [*range(len(choice.text) + 1), len(choice.text)]
    assert {len(each) for each in choice.logprobs.top_logprobs} == {2}
    turn = [*prompt, *expected.token_ids, 1, 2, 3]
    second = complete(server, prompt=turn)
    assert second.usage.prompt_tokens_details.cached_tokens > len(prompt)
    assert text_of(second) == solo.generate(ids(turn, max_tokens=16)).text


def test_streamed_logprobs_join_up_to_the_whole_ones(server, solo):
    options = {"max_tokens": 200, "logprobs": True, "top_logprobs": 3, "stop": "e?!"}
    whole = chat(server, **options).choices[0].logprobs.content
    _, *chunks = chat(server, stream=True, **options)
    streamed = [each for chunk in chunks for each in chunk.choices[0].logprobs.content]
    expected = solo.generate(Request(messages=HELLO, max_tokens=200, logprobs=3)).logprobs
    for entries in (whole, streamed):
        assert [each.logprob for each in entries] == pytest.approx(
            [each.logprob for each in expected], abs=1e-4
        )
        assert all(each.top_logprobs[0].token == each.token == bytes(each.bytes).decode() for each in entries)
        assert {len(each.top_logprobs) for each in entries} == {3}


def test_models_health_and_the_key(server):
    assert (
        [each.id for each in server.client.models.list()]
        == [server.client.models.retrieve("a/b").id]
        == ["a/b"]
    )
    stranger = server.client.with_options(api_key="wrong")
    assert stranger.get(str(server.client.base_url.join("/health")), cast_to=object) == {"status": "ok"}
    for call in (stranger.models.list, lambda: stranger.completions.create(model="a/b", prompt="a")):
        with pytest.raises(openai.AuthenticationError):
            call()
    for call in (
        lambda: chat(server, model="other"),
        lambda: server.client.embeddings.create(model="a/b", input="a"),
    ):
        with pytest.raises(openai.NotFoundError) as caught:
            call()
        assert caught.value.type == "invalid_request_error"


def test_metrics_count_what_the_responses_say(server):
    before, response, after = server.metrics_when(0), chat(server, max_tokens=40), server.metrics_when(0)
    stats = response.metrics["speculative_decoding"]
    expected = {
        "spec_decode_num_drafts_total": stats["num_spec_steps"],
        "spec_decode_num_draft_tokens_total": stats["num_draft_tokens"],
        "spec_decode_num_accepted_tokens_total": stats["num_accepted_draft_tokens"],
        "spec_decode_num_accepted_tokens_per_pos_total": stats["num_accepted_draft_tokens"],
        "prompt_tokens_total": response.usage.prompt_tokens,
        "generation_tokens_total": 40,
        "time_to_first_token_seconds_count": 1,
        "request_time_per_output_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
    }
    assert {name: after[f"vllm:{name}"] - before[f"vllm:{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("response_format", {"type": "yaml"}),
        ("best_of", 2),
        ("echo", True),
        ("prompt", "that is the other route's"),
        ("temprature", 1),
        ("temperature", "hot"),
        ("max_tokens", 0),
        ("n", 1000),
        ("n", 100),
        ("stream", "yes"),
        ("stream_options", {"chunk_size": 2}),
        ("logprobs", 3),
        ("top_logprobs", 2),
        ("logit_bias", {"64": 1}),
        ("logit_bias", [1]),
        ("stop", [1]),
        ("seed", 1.5),
        ("messages", None),
        ("messages", "hello"),
        ("messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    ],
)
def test_a_bad_or_unsupported_parameter_is_named(server, name, value):
    error = refusal(server, "/chat/completions", json.dumps({"messages": HELLO, name: value}).encode())
    assert (error.status_code, error.param) == (400, name)
    assert name in error.body["message"]


def test_an_overlong_prompt_has_the_code_that_clients_look_for(server):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(server, prompt=[1] * 2**14)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


def test_values_that_turn_a_feature_off_are_accepted(server):
    neutral = {"echo": False, "best_of": 1, "suffix": None, "user": "someone", "stop": [], "logit_bias": {}}
    neutral |= {"logprobs": False, "extra_body": {"stop_token_ids": []}}
    assert text_of(complete(server, **neutral)) == text_of(complete(server))


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        (b"[" * 50_000, 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\\ud800"}', 400, "surrogate"),
        (b'{"prompt": "a", "top_p": NaN}', 400, "top_p"),
        (b'{"prompt": []}', 400, "empty"),
        (b'{"prompt": "%s"}' % (b"a" * 2**14), 400, "the context holds 16384"),
        (b" " * 100_001, 413, "100,000 bytes"),
        (iter([b" " * 60_000] * 2), 413, "100,000 bytes"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_refused_with_its_cause(server, content, status, cause):
    error = refusal(server, "/completions", content)
    assert error.status_code == status
    assert cause in error.body["message"]


def test_a_full_queue_answers_429_and_leaving_frees_it(server):
    with ask(server, ENDLESS, stream=True, n=44):
        server.metrics_when(running=4, waiting=40)
        with pytest.raises(openai.RateLimitError):
            complete(server)
    assert server.metrics_when(0)["vllm:kv_cache_usage_perc"] == 0
    assert complete(server).choices[0].text


def test_a_client_that_gives_up_on_a_whole_answer_frees_its_row(server):
    before = server.metrics_when(0)["vllm:generation_tokens_total"]
    with pytest.raises(openai.APITimeoutError):
        complete(server, max_tokens=10**6, timeout=0.2, extra_body={"ignore_eos": True})
    assert server.metrics_when(0)["vllm:generation_tokens_total"] - before < 16000


def test_500_mixed_requests_from_32_clients_in_a_pool_that_preempts_often(tiny_folder, solo):
    draw, opening = random.Random(0), "a shared prefix "
    requests = [
        Request(
            opening * draw.randrange(3) + "".join(draw.choices(string.ascii_lowercase, k=draw.randint(1, 20))),
            raw=draw.random() < 0.5,
            max_tokens=draw.randint(1, 80),
            ignore_eos=draw.random() < 0.7,
            speculation=draw.random() < 0.8,
        )
        for _ in range(60)
    ]
    models = ["--model", tiny_folder(**CONFIG), "--draft-model", tiny_folder(num_hidden_layers=1, **CONFIG)]
    limits = ["--batch-size", 8, "--set", "kv_tokens=192", "--set", "draft_window=0"]
    with serving(*models, "--draft-length", 3, *limits, *SETTINGS) as server:
        outcomes = mixed_load(server, solo, requests, count=500, clients=32)
        metrics = server.metrics_when(0)
    assert outcomes == {"solo answer": 425, "dropped": 50, "refused": 25}
    assert metrics["vllm:num_preemptions_total"] >= 50
    assert (metrics["vllm:kv_cache_usage_perc"], metrics["specjax:compilations_total"]) == (0, 0)


def test_sigterm_lets_the_requests_in_hand_end(tiny_folder, solo):
    request = Request("go on", raw=True, max_tokens=3000, ignore_eos=True)
    with serving("--model", tiny_folder(**CONFIG), "--method", "plain", "--batch-size", 1, *SETTINGS) as server:
        assert server.client.base_url.host == "127.0.0.1"
        with ThreadPoolExecutor() as pool, ask(server, ENDLESS, stream=True) as blocker:
            queued = [
                pool.submit(lambda each=each: text_of(ask(server, request, each))) for each in (False, True)
            ]
            server.metrics_when(running=1, waiting=2)
            server.process.send_signal(signal.SIGTERM)
            blocker.close()
        assert [each.result() for each in queued] == [solo.generate(request).text] * 2
        assert server.process.wait(30) == 0
        assert all("finishing" in line for line in server.log)


@pytest.mark.thorough
def test_auto_says_what_it_chose_and_a_second_signal_ends_the_drain(tiny_folder):
    with serving("--model", tiny_folder(**CONFIG), "--batch-size", 1, *SETTINGS) as server:
        assert "suffix lookup" in complete(server).metrics["speculative_decoding"]["choice"]
        with ask(server, ENDLESS, stream=True, n=100):
            server.process.send_signal(signal.SIGTERM)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(30) - 128 in (signal.SIGINT, signal.SIGTERM)
        assert not any("Traceback" in line for line in server.log)


def test_a_port_in_use_or_a_bad_setting_is_one_line(cli, tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flags, cause in (
            ([], "change --host or --port"),
            (["--set", "max_queue=-1"], "max_queue must be"),
            (["--api-key", ""], "API key"),
            (["--set", "process_id=0"], "one host"),
        ):
            outcome = cli("serve", "--model", tiny_folder(), "--port", port, *flags)
            assert (outcome.status, outcome.err.count("\n")) == (2, 1)
            assert cause in outcome.err
