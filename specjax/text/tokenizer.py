"""Text to token ids and back, from a model's tokenizer.json or SentencePiece tokenizer.model."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import tokenizers

from specjax.errors import SpecjaxError
from specjax.models.hub import ModelFiles, find_model
from specjax.models.json_files import Json, read_optional_json, read_text
from specjax.text.chat import CHAT_FILES, ChatTemplate, Messages, load_chat_template
from specjax.text.spelling import Spelling

_JSON_FILE, _PIECES_FILE = "tokenizer.json", "tokenizer.model"
_CONFIG_FILE, _OLD_ADDED_FILE = "tokenizer_config.json", "added_tokens.json"
_CHARACTERS_PER_TOKEN = 16  # four times that of prose


class Tokenizer:
    """A model's tokenizer and chat template. Make one with `load_tokenizer`."""

    def __init__(self, name: str, backend: tokenizers.Tokenizer, chat_template: ChatTemplate) -> None:
        self.name = name
        self._backend = backend
        self._chat_template = chat_template
        self._spelling = Spelling(backend)

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids of a raw prompt, by default with the special tokens that the tokenizer adds, such as BOS."""
        return self._encode(text, add_special_tokens=special_tokens)

    def encode_chat(self, messages: Messages) -> list[int]:
        """The ids of a conversation, up to where the assistant's answer begins."""
        # The template writes the special tokens itself; adding them again would double BOS.
        return self._encode(self._chat_template.render(messages), add_special_tokens=False)

    def encode_within(self, prompt: str | Messages, limit: int) -> list[int] | None:
        """`encode` or `encode_chat`, or quickly None if the prompt's opening alone is far past `limit`."""
        raw = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else self._chat_template.render(prompt)
        opening = text[: _CHARACTERS_PER_TOKEN * limit]
        if opening != text and len(self._encode(opening, add_special_tokens=raw)) > 2 * limit:
            return None
        return self._encode(text, add_special_tokens=raw)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Special tokens and ids past the tokenizer's last give none."""
        return self._spelling.text(ids)

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for in mid-text, or a special token's name."""
        if self._spelling.has_text(token_id):
            return self._spelling.spell(token_id, first=False)
        return (self._backend.id_to_token(token_id) or "").encode()

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise SpecjaxError(f"The prompt is of type {type(text).__name__}; pass a string.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise SpecjaxError(
                f"The prompt holds the lone surrogate U+{ord(text[error.start]):04X}, which is not a "
                "character; pass valid UTF-8."
            ) from error
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids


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
    # Left over from training, these would cut or pad a prompt without a word.
    backend.no_truncation()
    backend.no_padding()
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
    """Some fine-tunes list their new tokens in tokenizer_config.json only."""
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
    """The older file does not say which tokens are special, and ignoring it would split them into pieces."""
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
