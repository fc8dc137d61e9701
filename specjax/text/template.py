"""Chat templates, rendered as Transformers renders them. A template is untrusted, so it runs sandboxed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NoReturn, TypeAlias

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from specjax.models.hub import ModelFiles
from specjax.models.json_files import Json, read_optional_json, read_text
from specjax.text.chat import (
    Message,
    Messages,
    clean_messages,
    decode_arguments,
    is_blank,
    with_calls_in_content,
)
from specjax.utils.errors import SpecjaxError, without_middle

# Where a rendered chat ends: at the start of a new answer, after its last message, or inside that message.
Ending: TypeAlias = Literal["generation_prompt", "closed", "continued"]

Variables: TypeAlias = Mapping[str, Any] | None  # for a template, besides the messages

CHAT_FILES = ("chat_template.jinja", "special_tokens_map.json")
_CUT = "SPECJAXCUTSHERE"
_LONGEST_CAUSE = 160  # characters; a template's own error may quote a whole message


@dataclass(frozen=True)
class ChatTemplate:
    model_name: str
    source: str | None
    special_tokens: Mapping[str, str]  # Such as bos_token, which templates use as variables.

    def prepare(self, messages: Messages) -> list[Message]:
        """Checks the messages, and puts the arguments of tool calls in the form that this template takes."""
        cleaned = clean_messages(messages)
        if not any("tool_calls" in message for message in cleaned) or self._tool_calls == "text":
            return cleaned
        return decode_arguments(cleaned)

    def render(
        self, messages: Sequence[Message], ending: Ending = "generation_prompt", variables: Variables = None
    ) -> str:
        """Renders messages that `prepare` returned as one prompt."""
        if ending != "continued":
            return self._run(messages, variables, add_generation_prompt=ending == "generation_prompt")
        *earlier, last = messages
        if "tool_calls" in last:
            raise SpecjaxError(
                "continue_final_message cannot continue a message with tool_calls; leave it out."
            )
        text = self._run([*earlier, last | {"content": f"{last['content']}{_CUT} "}], variables)
        before, cut, after = text.rpartition(_CUT)
        if not cut:
            raise SpecjaxError(
                f"continue_final_message is set, but the chat template of {self.model_name} leaves the last "
                "message out; change its role."
            )
        # A template that trims the space after the mark would have trimmed the message too.
        return before if after.startswith(" ") or is_blank(last["content"]) else before.rstrip()

    def _run(
        self, messages: Sequence[Message], variables: Variables, *, add_generation_prompt: bool = False
    ) -> str:
        template = self.compiled
        try:
            if any("tool_calls" in message for message in messages) and self._tool_calls == "ignored":
                messages = [with_calls_in_content(message) for message in messages]
            return template.render(self._variables(messages, add_generation_prompt) | dict(variables or {}))
        except Exception as error:  # A template is a program, and can fail as any expression can.
            cause = without_middle(str(error), _LONGEST_CAUSE)
            raise SpecjaxError(
                f"The chat template of {self.model_name} rejected the messages ({cause}); "
                "change them, or pass a formatted prompt with --raw."
            ) from error

    def _variables(self, messages: Sequence[Message], add_generation_prompt: bool) -> dict[str, Any]:
        given = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return {**self.special_tokens, **given, "tools": None, "documents": None}

    @cached_property
    def _tool_calls(self) -> Literal["objects", "text", "ignored"]:
        """What the template does with a past call and its arguments, found by giving it one."""
        template, name = self.compiled, "probed_function"

        def shows(arguments: object) -> bool | None:
            # Mistral's templates demand an id of nine characters.
            call = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": arguments}}
            chat: list[Message] = [
                {"role": "user", "content": "a"},
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ]
            try:
                return name in template.render(self._variables(chat, add_generation_prompt=False))
            except Exception:
                return None

        if (shown := shows({"a": 1})) is None:
            return "text" if shows('{"a": 1}') else "objects"
        return "objects" if shown else "ignored"

    @cached_property
    def compiled(self) -> jinja2.Template:
        """The template, compiled on first use so that a raw prompt works even if it is missing or broken."""
        if not self.source:
            raise SpecjaxError(f"{self.model_name} has no chat template; pass the prompt as it is with --raw.")
        try:
            return _environment().from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise SpecjaxError(
                f"The chat template of {self.model_name} is broken at line {error.lineno} "
                f"({error.message}); fix it, or pass a formatted prompt with --raw."
            ) from error


def check_variables(variables: object) -> None:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise SpecjaxError('chat_template_kwargs must be an object, such as {"enable_thinking": false}')
    for name in variables.keys() & {"messages", "add_generation_prompt"}:
        raise SpecjaxError(f"chat_template_kwargs cannot hold {name}; give it as an option of its own")


def load_chat_template(files: ModelFiles, config: Json) -> ChatTemplate:
    """Loads the chat template from its own file, or else from `config`, which is tokenizer_config.json."""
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
    """Replaces Jinja's `tojson`, which sorts keys and escapes HTML, unlike the models' training text."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
