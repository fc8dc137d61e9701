"""Keeps the text of messages from becoming control tokens, such as the end of a turn.

A template joins, trims and edits that text, so searching each message would miss some. The chat is rendered
a second time instead, with every character masked that could open a control token. The control tokens that
remain are the template's own.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any

import tokenizers

from specjax.text.chat import Message
from specjax.text.encoding import encode_text
from specjax.text.template import Variables
from specjax.utils.errors import SpecjaxError

_TAG = re.compile(r"</?\w+>")
_ANSWER_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
_FIRST_MASK = 0x20000  # Rare ideographs, which no filter changes and `repr` does not escape.


class ControlTokens:
    """The special tokens, and the other added tokens that mark structure.

    `template` is the chat template's source, with the names of the tokens that it has as variables.
    """

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._names = {id_: each.content for id_, each in self._added.items() if _is_control(each, template)}
        names = set(self._names.values())
        self._pattern = _any_of(names)
        self._openers = sorted({next((char for char in name if _is_mark(char)), name[0]) for name in names})
        # Templates look for tags in a message, so those that are only text stay unmasked.
        text_tags = {tag for tag in _TAG.findall(template) if not any(tag in name for name in names)}
        self._kept = _any_of(text_tags)
        # The model writes paired tags itself, and they come back as the text of its answer.
        shown = {each.content for each in self._added.values() if not each.special}
        pairs = {tag for name in shown if (end := f"{name[0]}/{name[1:]}") in shown for tag in (name, end)}
        self._kept_in_answers = _any_of(text_tags | pairs | _ANSWER_TAGS)

    def encode(
        self,
        chat: list[Message],
        variables: Variables,
        text: str,
        render: Callable[[list[Message], Variables], str],
    ) -> list[int]:
        """Encodes `text`, which `render` gave, so that only the template's control tokens get their ids."""
        taken = set(text)
        unused = (char for char in map(chr, itertools.count(_FIRST_MASK)) if char not in taken)
        masks = dict(zip(self._openers, unused, strict=False))
        try:
            given = (
                [self._masked_message(each, masks) for each in chat],
                self._masked(variables, masks, self._kept),
            )
            masked = text if given == (chat, variables) else render(*given)
        except RecursionError as error:
            raise SpecjaxError("messages are nested too deeply; flatten them.") from error
        own = self._pattern.findall(masked)
        if own == self._pattern.findall(text):
            ids = encode_text(self._backend, text)
            # A normalizer may make more of them, out of characters that only look like theirs.
            if sum(id_ in self._names for id_ in ids) <= len(own):
                return ids
        return self._encode_masked(masked, masks)

    def _masked_message(self, message: Message, masks: Mapping[str, str]) -> Message:
        kept = self._kept_in_answers if message["role"] == "assistant" else self._kept
        rest = self._masked({**message, "content": None}, masks, self._kept)
        return rest | {"role": message["role"], "content": self._masked(message["content"], masks, kept)}

    def _masked(self, value: Any, masks: Mapping[str, str], kept: re.Pattern[str]) -> Any:
        hide = partial(self._masked, masks=masks, kept=kept)
        if isinstance(value, Mapping):
            return {key if self._is_field(key) else hide(key): hide(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [hide(each) for each in value]
        if not isinstance(value, str) or not any(opener in value for opener in masks):
            return value
        parts = kept.split(value)
        parts[::2] = [_replaced(part, masks.items()) for part in parts[::2]]
        return "".join(parts)

    def _is_field(self, key: object) -> bool:
        """Whether a template may look a value up by this key."""
        return isinstance(key, str) and key.isidentifier() and not self._pattern.search(key)

    def _encode_masked(self, masked: str, masks: Mapping[str, str]) -> list[int]:
        backend, aliases, original_ids = self._aliased
        text = self._pattern.sub(lambda match: aliases[match[0]], masked)
        text = _replaced(text, ((mask, opener) for opener, mask in masks.items()))
        spelled = set(self._pattern.findall(text))
        ids = []
        for id_ in encode_text(backend, text):
            if id_ in original_ids:
                ids.append(original_ids[id_])
            elif (name := self._names.get(id_)) in spelled:  # The model's own merges reached it.
                ids += [token.id for char in name or "" for token in backend.model.tokenize(char)]
            else:
                ids.append(id_)
        return ids

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int | None, int]]:
        """A tokenizer that knows the control tokens only by secret names, those names, and its added ids.

        Encoding the text between control tokens piece by piece would not do: SentencePiece's leading space,
        and the whitespace that a token strips, depend on what is around it.
        """
        backend = tokenizers.Tokenizer(self._backend.model)  # The model is shared, not copied.
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        secret = secrets.token_hex(8)
        aliases = {name: f"\ue000{secret}{id_}\ue001" for id_, name in self._names.items()}
        tokens = {
            id_: tokenizers.AddedToken(alias, lstrip=each.lstrip, rstrip=each.rstrip, normalized=False)
            if (alias := aliases.get(each.content))
            else each
            for id_, each in self._added.items()
        }
        backend.add_tokens(list(tokens.values()))
        return backend, aliases, {backend.token_to_id(each.content): id_ for id_, each in tokens.items()}


def _is_control(token: tokenizers.AddedToken, template: str) -> bool:
    """Whether an added token marks a chat's structure.

    Qwen and DeepSeek do not flag all such tokens as special, while other added tokens are plain words or
    whitespace.
    """
    name = token.content
    is_bracketed = name[0] + name[-1] in ("<>", "[]")
    return token.special or (is_bracketed and (name in template or name[1] in "|\N{FULLWIDTH VERTICAL LINE}"))


def _is_mark(char: str) -> bool:
    return not (char.isalnum() or char.isspace())


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Makes a pattern with one group that matches any of the strings, the longest first as in a tokenizer."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(strings, key=len, reverse=True))) or '(?!)'})")


def _replaced(text: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text
