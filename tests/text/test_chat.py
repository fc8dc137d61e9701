import json
from datetime import date

import pytest

from specjax.text.template import ChatTemplate
from specjax.text.tokenizer import load_tokenizer
from specjax.utils.errors import SpecjaxError
from tests.tiny import write_checkpoint

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "é<"}]


def render(source, messages=CHAT):
    template = ChatTemplate("model", source, {})
    return template.render(template.prepare(messages))


def load(folder, **config):
    (write_checkpoint(folder) / "tokenizer_config.json").write_text(json.dumps(config))
    return load_tokenizer(folder)


def prompt_of(tokenizer):
    return tokenizer.decode(tokenizer.encode_chat(CHAT))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if add_generation_prompt %}\nanswer:\n  {% endif %}\n", "answer:\n"),
        ("{% if true %}\r\na\r\nb{% endif %}", "a\nb"),
        ("{% for m in messages %}{{ m.content }}{% break %}{% endfor %}", "hi"),
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", "hié<"),
        ("{{ messages[1] | tojson }}", '{"role": "assistant", "content": "é<"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') }}", str(date.today().year)),
        ("{{ tools is none }} {{ enable_thinking is defined }}", "True False"),
    ],
)
def test_templates_render_as_in_transformers(source, expected):
    assert render(source) == expected


def test_the_template_file_wins_over_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("file", encoding="utf-8-sig")
    assert prompt_of(load(tmp_path, chat_template="config")) == "file"


def test_the_default_of_several_templates_is_used(tmp_path):
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert prompt_of(load(tmp_path, chat_template=templates)) == "plain"


def test_special_tokens_are_variables_wherever_they_are_declared(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"unk_token": "u", "eos_token": "old"}')
    template = "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ pad_token }}"
    tokenizer = load(
        tmp_path, chat_template=template, bos_token={"content": "b"}, eos_token="e", pad_token=None
    )
    assert prompt_of(tokenizer) == "beu"


@pytest.mark.parametrize(("source", "message"), [(None, "no chat template"), ("{% if %}", "broken at line 1")])
def test_without_a_usable_template_raw_prompts_still_work(tmp_path, source, message):
    tokenizer = load(tmp_path, chat_template=source)
    assert tokenizer.encode("ab") == [0, 1]
    with pytest.raises(SpecjaxError, match=f"{message}.*--raw"):
        tokenizer.encode_chat(CHAT)


def test_a_template_can_reject_a_conversation():
    with pytest.raises(SpecjaxError, match="Roles must alternate"):
        render("{{ raise_exception('Roles must\nalternate') }}")


@pytest.mark.parametrize("source", ["{{ messages.__class__.__name__ }}", "{{ messages.pop() }}"])
def test_a_template_runs_in_a_sandbox(source):
    with pytest.raises(SpecjaxError, match="unsafe"):
        render(source)


def test_openai_style_messages_are_accepted():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": "", "name": None}]
    source = "{% for m in messages %}{{ m.role + '=' + m.content }};{% endfor %}"
    assert render(source, messages) == "system=one\ntwo;assistant=;"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "non-empty list"),
        ("hi", "non-empty list"),
        (["hi"], "not an object"),
        ([*CHAT, {"role": "human", "content": "hi"}], r"messages\[2\] has the role 'human'"),
        ([{"role": "user"}], "no text content"),
        ([{"role": "assistant", "tool_calls": "f()"}], "not a list of objects"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
    ],
)
def test_a_malformed_conversation_is_refused(messages, message):
    with pytest.raises(SpecjaxError, match=message):
        render("any", messages)
