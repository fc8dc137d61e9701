"""Converts text to token ids and back, with a model's tokenizer.json or SentencePiece tokenizer.model."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from specjax.models.hub import ModelFiles, find_model
from specjax.models.json_files import Json, read_optional_json, read_text
from specjax.text.chat import Message, Messages
from specjax.text.control import ControlTokens
from specjax.text.encoding import encode_parts, encode_text, overflow
from specjax.text.spelling import Spelling
from specjax.text.template import CHAT_FILES, ChatTemplate, Ending, Variables, load_chat_template
from specjax.utils.errors import SpecjaxError

_JSON_FILE, _PIECES_FILE = "tokenizer.json", "tokenizer.model"
_CONFIG_FILE, _OLD_ADDED_FILE = "tokenizer_config.json", "added_tokens.json"
_FEW_MESSAGES = 2**14  # A chat of this many messages is quick to render, however small the limit.


class Tokenizer:
    """A model's tokenizer and chat template. Make one with `load_tokenizer`."""

    def __init__(self, name: str, backend: tokenizers.Tokenizer, chat_template: ChatTemplate) -> None:
        self.name = name
        self._backend = backend
        self.chat_template = chat_template
        self._spelling = Spelling(backend)
        # A tokenizer saved from training may also add EOS, after which the model would begin a new text.
        probe = backend.encode("a")
        added = itertools.takewhile(lambda sequence: sequence is None, probe.sequence_ids)
        self._opening_ids: list[int] = probe.ids[: len(list(added))]

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """Returns a raw prompt's ids, by default after the special tokens that open a text, such as BOS."""
        return (self._opening_ids if special_tokens else []) + encode_text(self._backend, text)

    def encode_lazily(self, text: str) -> Iterator[int]:
        """Yields the ids of a text of any size in bounded memory, with no special tokens added."""
        return encode_parts(self._backend, text)

    def encode_chat(self, messages: Messages) -> list[int]:
        """Returns the ids of a conversation, up to where the assistant's answer begins.

        Only the template makes control tokens. Where a message spells one, that stays text.
        """
        chat = self.chat_template.prepare(messages)
        return self._chat_ids(chat, "generation_prompt", self.chat_template.render(chat))

    def encode_within(
        self,
        prompt: str | Messages,
        limit: int,
        ending: Ending = "generation_prompt",
        variables: Variables = None,
    ) -> list[int] | None:
        """Encodes a raw prompt or a chat, but returns None at once for one that is far past `limit` tokens."""
        if isinstance(prompt, str):
            return None if overflow(self._backend, prompt, limit) else self.encode(prompt)
        if isinstance(prompt, list | tuple) and len(prompt) > max(limit, _FEW_MESSAGES):
            return None
        chat = self.chat_template.prepare(prompt)
        text = self.chat_template.render(chat, ending, variables)
        return None if overflow(self._backend, text, limit) else self._chat_ids(chat, ending, text, variables)

    def encode_answered(self, messages: Messages, limit: int) -> tuple[list[int], int] | None:
        """Returns the ids of a conversation that ends with an answer, and the index at which that starts.

        The result is None if the prompt alone is far past `limit`. A long answer is cut somewhere past `limit`.
        """
        if (prompt := self.encode_within(messages[:-1], limit)) is None:
            return None
        chat = self.chat_template.prepare(messages)
        text = self.chat_template.render(chat, "closed")
        ids = self._chat_ids(chat, "closed", text, end=overflow(self._backend, text, limit))
        start = _shared_length(ids, prompt)
        if start < len(prompt) - 1:  # Some templates render the earlier turns differently once one follows.
            unanswered = [*chat[:-1], {"role": "assistant", "content": ""}]
            start = max(start, _shared_length(ids, self.encode_within(unanswered, limit, "continued") or []))
        return ids, start

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Special tokens and ids past the tokenizer's last give none."""
        return self._spelling.text(ids)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token stands for in the middle of a text, or a special token's name."""
        if self._spelling.has_text(token_id):
            return self._spelling.spell(token_id, first=False)
        return (self._backend.id_to_token(token_id) or "").encode()

    def added_id(self, text: str) -> int | None:
        """Returns the id of the added token that has this text, such as `<think>`, if there is one."""
        return self._added_ids.get(text)

    def to_json(self) -> str:
        return self._backend.to_str()

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._backend.get_added_tokens_decoder().items()}

    @cached_property
    def _control(self) -> ControlTokens:
        template = self.chat_template
        return ControlTokens(
            self._backend, " ".join([template.source or "", *template.special_tokens.values()])
        )

    def _chat_ids(
        self,
        chat: list[Message],
        ending: Ending,
        text: str,
        variables: Variables = None,
        end: int | None = None,
    ) -> list[int]:
        """Encodes `text`, the rendered chat, up to `end`. It has the template's BOS, so none is added."""
        return self._control.encode(
            chat, variables, text[:end], lambda each, own: self.chat_template.render(each, ending, own)[:end]
        )


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(one), len(other)))


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Load the tokenizer of a model's folder or hub id."""
    files = find_model(source, _JSON_FILE, _PIECES_FILE, optional=[_CONFIG_FILE, _OLD_ADDED_FILE, *CHAT_FILES])
    config = read_optional_json(files.folder / _CONFIG_FILE)
    if files.has(_JSON_FILE):
        declared = _declared_tokens(config, files.name)
        backend = _read_backend(files.folder / _JSON_FILE)
    else:
        from specjax.text.conversion import convert_piece_model  # Few models need protobuf's import time.

        # Normalizing may put a space before a token, which would then match only after one.
        declared = _declared_tokens(config, files.name, normalized=False)
        backend = convert_piece_model(files.folder / _PIECES_FILE, config, declared)
        _refuse_undeclared_tokens(files, declared)
    _add_declared_tokens(backend, declared, files.name)
    return Tokenizer(files.name, backend, load_chat_template(files, config))


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    definition = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise SpecjaxError(f"{path} is not a valid tokenizer ({error}); download it again.") from error
    # Left over from training, these would cut, pad or randomly split a prompt with no warning.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    return backend


def _declared_tokens(config: Json, name: str, **overrides: bool) -> dict[int, tokenizers.AddedToken]:
    try:
        entries = (config.get("added_tokens_decoder") or {}).items()
        declared = {int(key): tokenizers.AddedToken(**fields | overrides) for key, fields in entries}
    except (AttributeError, TypeError, ValueError) as error:
        raise _misdeclared(name, str(error)) from error
    for token_id, token in declared.items():
        if token_id not in range(2**32) or not token.content:
            raise _misdeclared(name, f"{token.content!r} cannot have id {token_id}")
    return declared


def _add_declared_tokens(
    backend: tokenizers.Tokenizer, declared: Mapping[int, tokenizers.AddedToken], name: str
) -> None:
    """Adds declared tokens that `backend` lacks. Some fine-tunes list them only in tokenizer_config.json."""
    for token_id, token in sorted(declared.items()):
        if backend.id_to_token(token_id) is None:
            backend.add_tokens([token])
            if backend.token_to_id(token.content) != token_id:
                raise _misdeclared(name, f"{token.content!r} cannot have id {token_id}")


def _misdeclared(name: str, cause: str) -> SpecjaxError:
    return SpecjaxError(
        f"added_tokens_decoder in the {_CONFIG_FILE} of {name} does not fit its tokenizer ({cause}); "
        "save the tokenizer again."
    )


def _refuse_undeclared_tokens(files: ModelFiles, declared: Mapping[int, tokenizers.AddedToken]) -> None:
    """Refuses tokens that only added_tokens.json lists, since that file does not say which are special."""
    listed = read_optional_json(files.folder / _OLD_ADDED_FILE)
    if undeclared := listed.keys() - {token.content for token in declared.values()}:
        raise SpecjaxError(
            f"{min(undeclared)!r} is in the {_OLD_ADDED_FILE} of {files.name} but not in added_tokens_decoder; "
            "save the tokenizer again with Transformers."
        )


def check_same_tokens(target: Tokenizer, draft: Tokenizer) -> None:
    """Refuse a pair of models in which one id stands for different text.

    Models of one family may differ in how many ids they have, and in what they call their added tokens.
    """
    ours, theirs = target._backend, draft._backend
    added_to_both = ours.get_added_tokens_decoder().keys() & theirs.get_added_tokens_decoder().keys()
    for token_id in range(max(ours.get_vocab_size(), theirs.get_vocab_size())):
        our_token, their_token = ours.id_to_token(token_id), theirs.id_to_token(token_id)
        if our_token != their_token and None not in (our_token, their_token) and token_id not in added_to_both:
            raise SpecjaxError(
                f"The tokenizers differ: id {token_id} is {our_token!r} in {target.name} but {their_token!r} "
                f"in {draft.name}; use a draft model of the target's family, or the ngram method."
            )
