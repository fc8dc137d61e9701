"""Turns generated tokens into text as they arrive, up to a stop string."""

import codecs
import itertools
from collections.abc import Iterable, Sequence

from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError


class TextStream:
    """The text of one request. The chunks from `push` and a last `flush` join up to `text`.

    `prompt_ids` tells whether the output continues some text: if so, its first word keeps the leading
    space that a SentencePiece tokenizer drops at the start. Stop strings match in the output only.
    A special token that is skipped gives no text, but matches in a stop string that spells its whole name.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        prompt_ids: Iterable[int] = (),
        *,
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        self._include_stop, self._skip_special_tokens = include_stop, skip_special_tokens
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stops):
            raise SpecjaxError("A stop string is empty or not text; give each at least one character.")
        self._spelling = tokenizer._spelling
        self._at_start = not any(self._spelling.has_text(int(token_id)) for token_id in prompt_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._shown: list[str] = []
        self._decoded = 0  # characters
        self._held = ""  # Text that may yet turn out to begin a stop string.
        self._is_text: list[bool] = []  # For each held character, false if it is of a special token's name.
        self.stopped = False

    @property
    def text(self) -> str:
        """All of the text so far, including what is held back, and any stop string if it is included."""
        return "".join([*self._shown, *itertools.compress(self._held, self._is_text)])

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Adds a token, and returns the text now safe to show: whole characters, no part of a stop string."""
        if self.stopped:
            return ""
        if self._spelling.has_text(int(token_id)):
            data = self._spelling.spell(int(token_id), first=self._at_start)
            self._at_start = False
        elif (name := self._spelling.special_name(int(token_id))) and not self._skip_special_tokens:
            data = name.encode()
        elif name and any(name in stop for stop in self._stops):
            return self._release(name, is_text=False, may_stop=may_stop)
        else:
            return ""
        self._decoded += len(new := self._utf8.decode(data))
        return self._release(new, may_stop=may_stop)

    def offset(self, token_id: int) -> int:
        """Returns the index of the character in which this token would start, if it came next."""
        unfinished = self._utf8.getstate()[0]
        if unfinished and self._spelling.has_text(token_id):
            # Its first byte either goes on with that character, or leaves it as U+FFFD.
            first = self._spelling.spell(token_id, first=False)[:1]
            return self._decoded + len((unfinished + first).decode(errors="replace")) - 1
        return self._decoded

    def flush(self) -> str:
        """Ends the stream, and returns what was still held back."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new: str, *, is_text: bool = True, final: bool = False, may_stop: bool = True) -> str:
        pending, kinds = self._held + new, self._is_text + [is_text] * len(new)
        # A match must end in the new text, since one in the held text came when it could not stop.
        found = (
            (pending.find(stop, max(0, len(self._held) + 1 - len(stop))), len(stop)) for stop in self._stops
        )
        if may_stop and (matches := [(start, length) for start, length in found if start >= 0]):
            self.stopped, (start, length) = True, min(matches)
            safe, end = start + length * self._include_stop, 0
        else:
            safe, end = len(pending) if final else self._start_of_partial_stop(pending), len(pending)
        self._held, self._is_text = pending[safe:end], kinds[safe:end]
        self._shown.append(chunk := "".join(itertools.compress(pending[:safe], kinds)))
        return chunk

    def _start_of_partial_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
