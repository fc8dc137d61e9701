"""A choice's log-probabilities, in the forms of the two routes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from specjax.engine import Logprob, PromptLogprob, Update
from specjax.text.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]


def chat_logprobs(tokenizer: Tokenizer, logprobs: Sequence[Logprob]) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token_id)
        return {"token": shown(data), "logprob": logprob, "bytes": list(data)}

    entries = [
        entry(each.token_id, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top.items()]}
        for each in logprobs
    ]
    return {"content": entries}


def prompt_logprobs(
    tokenizer: Tokenizer, scores: Sequence[PromptLogprob | None], most: int
) -> list[Json | None]:
    """Returns vLLM's form: for each position, its own token and the likeliest `most`, by id."""

    def position(score: PromptLogprob) -> Json:
        top = {id_: (value, rank) for rank, (id_, value) in enumerate(list(score.top.items())[:most], 1)}
        return {
            str(id_): {"logprob": value, "rank": rank, "decoded_token": shown(tokenizer.token_bytes(id_))}
            for id_, (value, rank) in ({score.token_id: (score.logprob, score.rank)} | top).items()
        }

    return [position(each) if each else None for each in scores]


class CompletionLogprobs:
    """Formats log-probabilities for the completions route.

    That route gives each token's offset in the text, so a token is held back until its text has been sent.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._waiting: list[tuple[int, Logprob | int]] = []  # A prompt's first token has only its id.
        self._sent = self._echoed = 0  # characters

    def begin_with(self, prompt: str, offsets: Sequence[int], logprobs: Sequence[Logprob | int]) -> None:
        self._waiting += zip(offsets, logprobs, strict=True)
        self._sent = self._echoed = len(prompt)

    def add(self, update: Update) -> Json:
        offsets = (self._echoed + each for each in update.text_offsets or ())
        self._waiting += zip(offsets, update.logprobs or (), strict=True)
        self._sent += len(update.text)
        count = sum(update.completion is not None or offset <= self._sent for offset, _ in self._waiting)
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        return {
            "tokens": [self._shown(each if isinstance(each, int) else each.token_id) for _, each in ready],
            "token_logprobs": [None if isinstance(each, int) else each.logprob for _, each in ready],
            "top_logprobs": [None if isinstance(each, int) else self._alternatives(each) for _, each in ready],
            # The tokens of a stop string would start past the end of the text.
            "text_offset": [min(offset, self._sent) for offset, _ in ready],
        }

    def _alternatives(self, logprob: Logprob) -> dict[str, float]:
        """Returns the log-probabilities by token text.

        Of tokens that are spelled alike, the likeliest is kept.
        """
        alternatives: dict[str, float] = {}
        for token_id, value in (*logprob.top.items(), (logprob.token_id, logprob.logprob)):
            alternatives.setdefault(self._shown(token_id), value)
        return alternatives

    def _shown(self, token_id: int) -> str:
        return shown(self._tokenizer.token_bytes(token_id))


def shown(token: bytes) -> str:
    """Returns a token's text. A token that holds part of a character is spelled as OpenAI spells it."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
