"""The turns of a problem's conversation. Each later one follows the method's own answer."""

from dataclasses import replace
from typing import NamedTuple

from specjax.engine import Request
from specjax.evaluation.problems import Problem
from specjax.text.tokenizer import Tokenizer

EXCERPT = 400  # characters at each end of a prompt


class Turn(NamedTuple):
    problem: Problem
    number: int  # from 0
    request: Request

    @property
    def is_last(self) -> bool:
        return self.number == len(self.problem.later_turns)

    def after(self, answer: str) -> "Turn":
        messages = [
            *(self.request.messages or [{"role": "user", "content": self.request.prompt}]),
            {"role": "assistant", "content": answer},
            {"role": "user", "content": self.problem.later_turns[self.number]},
        ]
        return Turn(self.problem, self.number + 1, replace(self.request, prompt=None, messages=messages))


def excerpt(request: Request, tokenizer: Tokenizer) -> str:
    """Returns the two ends of the prompt, or of a chat's last message."""
    prompt = request.prompt or (
        str(request.messages[-1].get("content"))
        if request.messages
        else tokenizer.decode(request.prompt_token_ids or ())
    )
    return prompt if len(prompt) <= 2 * EXCERPT else f"{prompt[:EXCERPT]} […] {prompt[-EXCERPT:]}"
