"""The bytes that each token stands for.

A token may hold part of a character, so the tokenizer's own `decode` cannot be applied token by token.
With bytes, whole and streamed decoding are the same UTF-8 decoding and cannot disagree.
"""

import re
from collections.abc import Iterable

import tokenizers

# Byte-level BPE writes a printable byte as itself, and the others, in order, as U+0100 onwards.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
# SentencePiece writes the bytes of a character that it has no token for as <0xF0> and so on.
_FALLBACK_BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")


class Spelling:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._decoder = backend.decoder
        added = backend.get_added_tokens_decoder()
        self._special_names = {id_: token.content for id_, token in added.items() if token.special}
        # These are stored as their text, not in the byte-level alphabet.
        self._literal_ids = {id_ for id_ in added if backend.model.id_to_token(id_) is None}
        # A decoder may be a sequence of steps, so ask what it does rather than what it is.
        self._is_byte_level = self._join(["Ã", "©"]) == "é"
        self._has_byte_fallback = self._join(["<0xC3>", "<0xA9>"]) == "é"

    def has_text(self, token_id: int) -> bool:
        """Whether a token gives text. Special tokens do not, nor do the unused ids of a padded embedding."""
        return (
            token_id >= 0
            and token_id not in self._special_names
            and self._backend.id_to_token(token_id) is not None
        )

    def special_name(self, token_id: int) -> str | None:
        return self._special_names.get(token_id)

    def spell(self, token_id: int, *, first: bool) -> bytes:
        """Returns a token's bytes. If it is a text's `first`, SentencePiece drops its leading space."""
        token = self._backend.id_to_token(token_id) or ""
        if self._is_byte_level and token_id in self._literal_ids:
            return token.encode()
        if self._is_byte_level and all(character in _BYTE_OF for character in token):
            return bytes(_BYTE_OF[character] for character in token)
        if self._has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return (self._join([token]) if first else self._join(["a", token])[1:]).encode()

    def text(self, ids: Iterable[int]) -> str:
        shown = filter(self.has_text, map(int, ids))
        data = b"".join(self.spell(token_id, first=index == 0) for index, token_id in enumerate(shown))
        return data.decode(errors="replace")

    def _join(self, tokens: list[str]) -> str:
        return " ".join(tokens) if self._decoder is None else self._decoder.decode(tokens)
