"""Chat templates, rendered as Transformers renders them. A template is untrusted, so it runs sandboxed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from specjax.errors import SpecjaxError
from specjax.models.hub import ModelFiles
from specjax.models.json_files import Json, read_optional_json, read_text

Messages = Sequence[Mapping[str, Any]]

CHAT_FILES = ("chat_template.jinja", "special_tokens_map.json")
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class ChatTemplate:
    model_name: str
    source: str | None
    special_tokens: Mapping[str, str]  # Such as bos_token, which templates use as variables.

    def render(self, messages: Messages) -> str:
        """The conversation as one prompt, ending where the assistant's answer begins."""
        conversation = _clean_messages(messages)
        template = self._compiled
        try:
            return template.render(
                messages=conversation,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self.special_tokens,
            )
        except Exception as error:  # A template is a program, and can fail as any expression can.
            raise SpecjaxError(
                f"The chat template of {self.model_name} rejected the messages ({_one_line(error)}); "
                "change them, or pass a formatted prompt with --raw."
            ) from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """Compiled on first use, so that a missing or broken template does not get in a raw prompt's way."""
        if not self.source:
            raise SpecjaxError(f"{self.model_name} has no chat template; pass the prompt as it is with --raw.")
        try:
            return _environment().from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise SpecjaxError(
                f"The chat template of {self.model_name} is broken at line {error.lineno} "
                f"({error.message}); fix it, or pass a formatted prompt with --raw."
            ) from error


def load_chat_template(files: ModelFiles, config: Json) -> ChatTemplate:
    """`config` is tokenizer_config.json, which holds the template unless that has a file of its own."""
    template_file, token_map_file = (files.folder / name for name in CHAT_FILES)
    source = read_text(template_file) if template_file.is_file() else _default_template(config)
    tokens = special_tokens(read_optional_json(token_map_file)) | special_tokens(config)
    return ChatTemplate(files.name, source, tokens)


def _default_template(config: Json) -> str | None:
    source = config.get("chat_template")
    if isinstance(source, list):
        defaults = [entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default"]
        source = defaults[0].get("template") if defaults else None
    return source if isinstance(source, str) else None


def special_tokens(config: Json) -> dict[str, str]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _clean_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise SpecjaxError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}].')
    cleaned = [clean_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if not any(message["content"].strip() or message.get("tool_calls") for message in cleaned):
        raise SpecjaxError("Every message is empty; give one of them some text.")
    return cleaned


def clean_message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise SpecjaxError(f"{where} is not an object; give it a role and a content.")
    role, content = message.get("role"), message.get("content")
    if role == "developer":  # OpenAI's newer name for the system role.
        role = "system"
    if role not in _ROLES:  # Many templates would drop such a message without a word.
        raise SpecjaxError(f"{where} has the role {role!r}; use one of {', '.join(_ROLES)}.")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "\n".join(_text_of_part(part, where) for part in content)
    if not isinstance(content, str):
        raise SpecjaxError(f"{where} has no text content; give it a string or a list of text parts.")
    return {**message, "role": role, "content": content}


def _text_of_part(part: object, where: str) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise SpecjaxError(f'{where} has a part that is not text; use only {{"type": "text", "text": "..."}}.')


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. In a prompt it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what the models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
