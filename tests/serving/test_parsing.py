"""Answers as models write them, parsed whole and in any pieces."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax.serving.formats import THINK, TOOL_FORMATS, tool_format_of
from specjax.serving.parsing import AnswerParser, Layout

HERMES, LLAMA = (Layout(THINK, False, TOOL_FORMATS[name], {"f", "g"}) for name in ("hermes", "llama3_json"))
CODE = r'{"code": "if a < b: print(\"}</tool_call>\") \\", "more": {"x": [{}]}}'
CASES = [
    (Layout(), " <think>a</think> ", [("content", " <think>a</think> ")]),
    (Layout(THINK), "<think>\nhm <b>\n</think>\n\nYes. ", [("reasoning", "hm <b>"), ("content", "Yes. ")]),
    (Layout(THINK), " No <think>", [("content", " No <think>")]),
    (Layout(THINK, True), "hm</think>Yes", [("reasoning", "hm"), ("content", "Yes")]),
    (Layout(THINK, True), "cut </thi", [("reasoning", "cut </thi")]),
    (HERMES, "a <tool> <tool_", [("content", "a <tool> <tool_")]),
    (
        HERMES,
        f'Look.\n<tool_call>\n{{"name": "f", "arguments": {CODE}}}\n</tool_call>\n'
        '<tool_call>{"name":"h","arguments":{}}',
        [("content", "Look."), ("name", "f"), ("arguments", CODE), ("name", "h"), ("arguments", "{}")],
    ),
    (
        HERMES,
        '<think><tool_call>?</think><tool_call>{"name": "f"}</tool_call>\n',
        [("reasoning", "<tool_call>?"), ("name", "f"), ("arguments", "{}")],
    ),
    (
        HERMES,
        '<tool_call>{"arguments": {"a": "é"}, "name": "f"}</tool_call>ok',
        [("name", "f"), ("arguments", '{"a": "é"}'), ("content", "ok")],
    ),
    (
        HERMES,
        '<tool_call>{"name": "f", "arguments": {"a": 1}</tool_call>',
        [("name", "f"), ("arguments", '{"a": 1}')],
    ),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "cu', [("name", "f"), ("arguments", '{"a": "cu')]),
    (HERMES, "a\n<tool_call>\nf(1)\n</tool_call>", [("content", "a\n<tool_call>\nf(1)\n</tool_call>")]),
    (HERMES, '{"tag": "a <tool_call>, b"}', [("content", '{"tag": "a <tool_call>, b"}')]),
    (HERMES, '<tool_call>{"name": "f", "parameters": {"a": 1}}', [("name", "f"), ("arguments", '{"a": 1}')]),
    (
        LLAMA,
        '{"name": "f", "parameters": {"a": ";"}}; {"type": "function", "name": "g", "parameters": {}}',
        [("name", "f"), ("arguments", '{"a": ";"}'), ("name", "g"), ("arguments", "{}")],
    ),
    (LLAMA, '{"name": "Ada", "parameters": {}}', [("content", '{"name": "Ada", "parameters": {}}')]),
    (LLAMA, 'Try {"name": "f"}', [("content", 'Try {"name": "f"}')]),
]


def parsed(layout, chunks):
    parser = AnswerParser(layout)
    pieces = [each for at, chunk in enumerate(chunks, 1) for each in parser.feed(chunk, at == len(chunks))]
    return [
        (kind, "".join(each.text for each in run))
        for kind, run in itertools.groupby(pieces, lambda each: each.kind)
    ]


@pytest.mark.parametrize(("layout", "text", "expected"), CASES)
def test_an_answer_is_split_alike_whole_and_by_the_character(layout, text, expected):
    assert parsed(layout, [text]) == parsed(layout, [*text, ""]) == expected


PARTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    '{"name": "f", "arguments": ',
    '{"name": "f", "parameters": ',
    *'{}"\\ \n<;a',
]


@given(st.sampled_from([HERMES, LLAMA]), st.lists(st.sampled_from(PARTS), max_size=14), st.integers(1, 9))
def test_any_text_is_split_alike_however_it_is_cut(layout, parts, size):
    text = "".join(parts)
    assert parsed(layout, [*(text[at : at + size] for at in range(0, len(text), size)), ""]) == parsed(
        layout, [text]
    )


def test_arguments_stream_before_their_call_ends():
    assert AnswerParser(HERMES).feed('<tool_call>{"name": "f", "arguments": {"a', False) == [
        ("name", "f"),
        ("arguments", '{"a'),
    ]


def test_a_template_says_which_format_it_asks_for():
    llama = """{{- 'Respond in the format {"name": function name, "parameters": dictionary}.' }}"""
    assert [tool_format_of(each) for each in ("<tool_call>", llama, "{{ x }}", None)] == [
        HERMES.tools,
        LLAMA.tools,
        None,
        None,
    ]
