"""Structured output, tools, reasoning and scoring, through the official client and a real server process."""

import json
import re
import time
from typing import Literal

import openai
import pydantic
import pytest

from scripts.serving.process import serving
from specjax import Request, load_tokenizer
from specjax.serving.chat import ChatFormat
from specjax.serving.formats import THINK as THINK_TAGS
from specjax.serving.formats import TOOL_FORMATS
from specjax.serving.tools import read_tool_choice
from specjax.text.matcher import Matchers
from tests.helpers import SMALL
from tests.tiny_chat import CALL, END, END_THINK, THINK

HELLO = [{"role": "user", "content": "a private matter"}]
FINISH = {END: 30, END_THINK: 30}  # so that a random model ends its free text


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    is_metric: bool


class Clock(pydantic.BaseModel):
    zone: Literal["east", "west"]


TOOLS = [openai.pydantic_function_tool(each) for each in (Weather, Clock)]


@pytest.fixture(scope="module")
def server(chat_folder):
    settings = ["--method", "ngram", "--dtype", "float32", "--batch-size", 2, "--reasoning-parser", "qwen3"]
    with serving(chat_folder(), *settings, api_key="k") as it:
        yield it
        assert it.log == []


def both_ways(server, **options):
    """Returns the client's parsed choice, which must be the same whole and streamed."""
    options = {"model": server.model, "messages": HELLO, "logit_bias": FINISH, "max_tokens": 300} | options
    whole = server.client.chat.completions.parse(**options)
    with server.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()

    def gist(response):
        (choice,) = response.choices
        calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]
        return (
            choice.finish_reason,
            choice.message.content or "",
            getattr(choice.message, "reasoning", None),
            calls,
        )

    assert gist(whole) == gist(streamed)
    return whole.choices[0]


def post(server, route, **body):
    return server.client.post(str(server.client.base_url.join(route)), body=body, cast_to=object)


def test_an_answer_is_parsed_into_its_class(server):
    choice = both_ways(server, response_format=Weather)
    assert (type(choice.message.parsed), choice.finish_reason) == (Weather, "stop")


@pytest.mark.parametrize(
    ("tool_choice", "reason"),
    [
        ("required", "tool_calls"),
        ("auto", "tool_calls"),
        ({"type": "function", "function": {"name": "Clock"}}, "stop"),
    ],
)
def test_a_tool_is_called_and_its_result_is_taken(server, tool_choice, reason):
    choice = both_ways(server, tools=TOOLS, tool_choice=tool_choice, logit_bias=FINISH | {CALL: 60})
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == (reason, None)
    assert type(call.function.parsed_arguments).__name__ == call.function.name
    assert reason != "stop" or call.function.name == "Clock"
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "12"}]
    after = both_ways(server, messages=messages, tools=TOOLS)
    assert (after.finish_reason, after.message.tool_calls) == ("stop", None)


def test_calls_may_be_parallel_or_not(server):
    (newline,) = post(server, "/tokenize", prompt="\n")["tokens"]
    options = {"model": server.model, "messages": HELLO, "tools": TOOLS[1:], "tool_choice": "required"}
    options |= {"logit_bias": {END: -100, THINK: -100, newline: -50}, "max_tokens": 250}
    (many,), (one,) = (
        server.client.chat.completions.create(**options, parallel_tool_calls=each).choices
        for each in (True, False)
    )
    assert len({each.id for each in many.message.tool_calls}) > 1
    assert (many.finish_reason, one.finish_reason, len(one.message.tool_calls)) == ("length", "tool_calls", 1)


def tool_with(field, **function):
    schema = {"properties": {"pattern": field}, "required": ["pattern"], "additionalProperties": False}
    return [{"type": "function", "function": {"name": "f", "parameters": schema, **function}}]


@pytest.mark.parametrize(
    ("field", "keys"),
    [
        ({"type": "string", "maxLength": 2, "pattern": "^(?!a)"}, ["pattern"]),  # as for pydantic's Decimal
        ({"type": "integer", "maximum": 2**63 - 1, "minimum": -(2**63), "enum": None}, ["pattern"]),
        ({"$ref": "#/components/schemas/Missing"}, []),
    ],
)
def test_a_tool_that_is_not_strict_may_have_a_schema_that_cannot_be_enforced(server, field, keys):
    (brace,) = post(server, "/tokenize", prompt="}")["tokens"]
    options = {"tools": tool_with(field), "tool_choice": "required", "logit_bias": FINISH | {brace: 50}}
    options |= {"reasoning_effort": "none", "max_tokens": 100}
    (choice,) = post(server, "/v1/chat/completions", messages=HELLO, **options)["choices"]
    assert list(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])) == keys


def test_an_answer_cut_in_its_reasoning_can_be_sent_back(server):
    (letter,) = post(server, "/tokenize", prompt="a")["tokens"]
    options = {"reasoning_effort": "low", "max_tokens": 2, "logit_bias": {letter: 100}}
    message = post(server, "/v1/chat/completions", messages=HELLO, **options)["choices"][0]["message"]
    assert message == {"role": "assistant", "content": None, "reasoning": "aa"}
    assert post(server, "/v1/chat/completions", messages=[*HELLO, message, *HELLO], **options)["choices"]


def test_with_tool_choice_none_a_call_is_only_text(server):
    options = {"tools": TOOLS, "tool_choice": "none", "logit_bias": {CALL: 100}, "max_tokens": 1}
    (choice,) = server.client.chat.completions.create(model=server.model, messages=HELLO, **options).choices
    assert (choice.message.content, choice.message.tool_calls) == ("<tool_call>", None)


def test_reasoning_is_kept_apart_and_the_schema_holds_after_it(server):
    options = {"response_format": Clock, "logit_bias": {END_THINK: 4}, "temperature": 1.0, "seed": 3}
    thinking = both_ways(server, reasoning_effort="high", **options)
    assert thinking.message.reasoning
    assert type(thinking.message.parsed) is Clock
    options |= {"model": server.model, "messages": HELLO, "reasoning_effort": "high"}
    hidden = server.client.chat.completions.parse(
        **options, extra_body={"include_reasoning": False, "return_token_ids": True}
    )
    assert (hidden.choices[0].message.content, hidden.choices[0].message.model_extra) == (
        thinking.message.content,
        {},
    )
    assert (
        hidden.usage.completion_tokens_details.reasoning_tokens
        == hidden.choices[0].token_ids.index(END_THINK) + 1
    )
    assert hidden.prompt_token_ids[-1] == THINK
    thought, running = (
        hidden.usage.completion_tokens_details.reasoning_tokens,
        {"include_usage": True, "continuous_usage_stats": True},
    )
    with server.client.chat.completions.stream(**options, stream_options=running) as stream:
        usages = [event.chunk.usage for event in stream if event.type == "chunk"]
    counted = [each.completion_tokens_details.reasoning_tokens for each in usages]
    assert counted[-1] == thought and counted == sorted(counted) and len(counted) > 2
    off = {"chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": True}
    assert server.client.chat.completions.parse(**options, extra_body=off).prompt_token_ids[-1] == END_THINK


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "text", "is_legal"),
    [
        ("hermes", 'Sure. <tool_call>\n{"name": "Clock", "arguments": {"zone": "east"}}\n</tool_call>', True),
        ("hermes", "<think>a < b</think>\n\nNo need.", True),
        ("hermes", 'Sure. <tool_call>\n{"name": "Clock", "arguments": {"zone": "north"}}\n</tool_call>', False),
        (
            "llama3_json",
            "; ".join(['{"name": "Clock", "parameters": {"zone": "east"}}'] * 2),
            True,
        ),
        ("llama3_json", "No need.", True),
        ("llama3_json", '{"name": "Calendar", "parameters": {}}', False),
    ],
)
def test_strict_tools_hold_where_tags_are_not_tokens(name, text, is_legal):
    tokenizer, choice = load_tokenizer(SMALL), read_tool_choice({"tools": TOOLS})
    chat = ChatFormat(tokenizer, TOOL_FORMATS[name], THINK_TAGS)
    request = chat.constrained(Request("hi"), choice, chat.layout(choice, [5]), [5])
    matcher = Matchers(tokenizer, 49152, [2]).new(request.grammar)
    matcher.follow([*tokenizer.encode(text), 2])
    assert (matcher.error is None) == is_legal


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools", r"tools\[0\] must be"),
        ({"tools": TOOLS * 2}, "tools", "one name"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
            "tool_choice",
            "not among",
        ),
        (
            {"tools": tool_with({"type": "string", "pattern": "(?!a)"}, strict=True)},
            "tools",
            r"function f, .* \(\?!a\) error: look-around",
        ),
        (
            {"structured_outputs": {"grammar": "start: a\na[max_tokens=3]: /.*/"}},
            "response_format",
            "max_tokens",
        ),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "must be of type"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
            "cannot be used",
        ),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "response_format",
            "only one",
        ),
        ({"structured_outputs": {"choice": ["a" * 2**20]}}, None, "shorten it"),
        ({"reasoning_effort": "some"}, None, "reasoning_effort"),
    ],
)
def test_a_bad_tool_or_schema_is_named(server, body, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        post(server, "/v1/chat/completions", messages=HELLO, **body)
    assert caught.value.param == param


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_has_what_lm_eval_reads(server, stream):
    ids = post(server, "/tokenize", prompt="name: é</s>")["tokens"]
    options = {"model": server.model, "prompt": ids, "echo": True, "logprobs": 1, "logit_bias": {END: 100}}
    for most in (0, 1):
        response = server.client.completions.create(**options, max_tokens=most, stream=stream)
        (choice,) = (list(response)[-1] if stream else response).choices
        scores = choice.logprobs
        assert (choice.text, choice.finish_reason) == ("name: é</s>", ["length", "stop"][most])
        assert (scores.token_logprobs[0], scores.text_offset) == (
            None,
            [0, 4, 5, 6, 6, 7, 11][: len(ids) + most],
        )
    (choice,) = post(server, "/v1/completions", prompt=ids, prompt_logprobs=1, max_tokens=1)["choices"]
    for token, entry, own, top in list(
        zip(ids, choice["prompt_logprobs"], scores.token_logprobs, scores.top_logprobs, strict=False)
    )[1:]:
        assert entry[str(token)]["logprob"] == own
        assert [each["logprob"] for each in entry.values() if each["rank"] == 1] == [max(top.values())]


def test_the_tokenizers_routes(server):
    tokens = post(server, "/tokenize", prompt="<s>" + "é" * 2000, add_special_tokens=False)
    assert (tokens["count"], tokens["max_model_len"]) == (4001, 1024)
    assert post(server, "/detokenize", tokens=tokens["tokens"]) == {"prompt": "<s>" + "é" * 2000}
    chat = {"messages": HELLO, "tools": TOOLS}
    answer = post(server, "/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
    assert post(server, "/tokenize", **chat)["tokens"] == answer["prompt_token_ids"]
    info, version = (str(server.client.base_url.join(each)) for each in ("/tokenizer_info", "/version"))
    assert server.client.get(info, cast_to=object)["eos_token"] == "</s>"
    stranger = server.client.with_options(api_key="wrong")
    assert re.fullmatch(r"\d+\.\d+.*", stranger.get(version, cast_to=object)["version"])
    with pytest.raises(openai.AuthenticationError):
        stranger.get(info, cast_to=object)
    for route, body in (("/tokenize", {}), ("/tokenize", {"prompt": 1}), ("/detokenize", {"tokens": [272]})):
        with pytest.raises(openai.BadRequestError):
            post(server, route, **body)


def test_vllms_defaults_change_nothing(server):
    defaults = json.loads("""{"frequency_penalty": 0.0, "logprobs": false, "top_logprobs": 0, "stop": [],
        "tool_choice": "none", "include_reasoning": true, "parallel_tool_calls": true, "use_beam_search": false,
        "length_penalty": 1.0, "stop_token_ids": [], "include_stop_str_in_output": false, "ignore_eos": false,
        "min_tokens": 0, "skip_special_tokens": true, "spaces_between_special_tokens": true, "bad_words": [],
        "echo": false, "add_generation_prompt": true, "continue_final_message": false, "priority": 0,
        "add_special_tokens": false, "request_id": "a", "return_token_ids": null, "top_k": -1}""")
    plain, full = (
        post(server, "/v1/chat/completions", messages=HELLO, max_tokens=9, **each) for each in ({}, defaults)
    )
    assert plain["choices"] == full["choices"]


def test_a_request_is_logged_without_its_text_and_fills_the_dashboard(server):
    before, answer = (
        server.metrics(),
        post(server, "/v1/chat/completions", messages=HELLO, max_tokens=5, n=2, ignore_eos=True),
    )
    deadline = time.monotonic() + 30
    while (
        not (lines := [each for each in server.requests if answer["id"] in each])
        and time.monotonic() < deadline
    ):
        time.sleep(0.01)
    assert re.search(r"POST /v1/chat/completions 200 .* output=10 .* finish=length$", *lines)
    assert "private" not in "".join(server.requests)
    gained = {
        name.removeprefix("vllm:request_"): value - before[name] for name, value in server.metrics().items()
    }
    assert (gained["generation_tokens_sum"], gained["max_num_generation_tokens_sum"]) == (10, 5)
    assert gained["prompt_tokens_sum"] == 2 * answer["usage"]["prompt_tokens"]
    phases = sum(gained[f"{each}_time_seconds_sum"] for each in ("queue", "prefill", "decode"))
    assert phases == pytest.approx(gained["vllm:e2e_request_latency_seconds_sum"])
