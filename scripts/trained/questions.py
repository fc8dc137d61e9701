"""Makes chats over books for a memory adaptor to train on. Their answers depend on text far behind them."""

import argparse
import json
import random
from collections.abc import Iterator

from scripts.common.long_prompts import source
from scripts.common.smollm2 import SMALL
from specjax.text.tokenizer import Tokenizer
from specjax.utils.files import read_text

ANSWER = 320  # tokens
CUE = 12  # the tokens of a quotation that its question gives
# The model answers these itself.
QUESTIONS = (
    "Summarize the text above.",
    "Retell what happens in this passage, in order.",
    "Who appears in this passage, and what does each of them say or do?",
    "List the main events of this excerpt, with names and places.",
)


def chats(book: str, tokenizer: Tokenizer, length: int, rng: random.Random) -> Iterator[list[dict[str, str]]]:
    """Every third passage is quoted from, near its start. The others get a question and no answer."""
    tokens, size = tokenizer.encode(book), length - ANSWER - 80  # with room for the question and the template
    for index, first in enumerate(range(0, len(tokens) - size, size)):
        passage = tokens[first : first + size]
        question, answer = rng.choice(QUESTIONS), []
        if index % 3 == 0:
            quoted = passage[rng.randrange(size // 2) :][:ANSWER]
            question = f'Copy the part of the passage that begins "{tokenizer.decode(quoted[:CUE])}".'
            answer = [{"role": "assistant", "content": tokenizer.decode(quoted)}]
        yield [{"role": "user", "content": f"{tokenizer.decode(passage)}\n\n{question}"}, *answer]


def write(arguments: argparse.Namespace) -> None:
    rng = random.Random(0)
    for book in arguments.books:
        for messages in chats(read_text(book), source(SMALL).tokenizer, arguments.length, rng):
            print(json.dumps({"messages": messages}))
