"""Turning generated tokens into text as they arrive, up to a stop string."""

import codecs
from collections.abc import Iterable, Sequence

from specjax.errors import SpecjaxError
from specjax.text.tokenizer import Tokenizer


class TextStream:
    """The text of one request. The chunks from `push` and a last `flush` join up to `text`.

    `prompt_ids` tells whether the output continues some text: if so, its first word keeps the leading
    space that a SentencePiece tokenizer drops at the start. Stop strings match in the output only.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), prompt_ids: Iterable[int] = ()) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stops):
            raise SpecjaxError("A stop string is empty or not text; give each at least one character.")
        self._spelling = tokenizer._spelling
        self._at_start = not any(self._spelling.has_text(int(token_id)) for token_id in prompt_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._shown: list[str] = []
        self._held = ""  # Text that may yet turn out to begin a stop string.
        self.stopped = False

    @property
    def text(self) -> str:
        """Everything so far, held-back text included, without the stop string."""
        return "".join(self._shown) + self._held

    def push(self, token_id: int) -> str:
        """Add a token, and return the text now safe to show: whole characters, no part of a stop string."""
        if self.stopped or not self._spelling.has_text(int(token_id)):
            return ""
        data = self._spelling.spell(int(token_id), first=self._at_start)
        self._at_start = False
        return self._release(self._utf8.decode(data), final=False)

    def flush(self) -> str:
        """End the stream, and return what was still held back."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new_text: str, *, final: bool) -> str:
        pending = self._held + new_text
        if matches := [start for stop in self._stops if (start := pending.find(stop)) >= 0]:
            self.stopped = True
            chunk, self._held = pending[: min(matches)], ""
        else:
            safe = len(pending) if final else self._start_of_partial_stop(pending)
            chunk, self._held = pending[:safe], pending[safe:]
        self._shown.append(chunk)
        return chunk

    def _start_of_partial_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
