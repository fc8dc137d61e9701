"""An HTTP error, with the fields of OpenAI's."""

from specjax.utils.errors import LONGEST_QUOTE, one_line, without_middle

TOO_LONG = "context_length_exceeded"  # Clients look for this code, and then shorten the chat.


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(one_line(message))
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        param = param and without_middle(param, LONGEST_QUOTE)
        self.status = status
        self.body = {"error": {"message": str(self), "type": kind, "param": param, "code": code}}
