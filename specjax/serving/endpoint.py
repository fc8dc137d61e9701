"""The settings that only a server has."""

import dataclasses
import re
from collections.abc import Sequence

from specjax.serving.formats import REASONING_FORMATS, TOOL_FORMATS
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_fields, choice, option

ANY = "*"
HOST = re.compile(r"(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(?::\d+)?", re.ASCII)
ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://(?P<host>{HOST.pattern})", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Endpoint:
    host: str = "127.0.0.1"
    port: int = option(8000, 0, 65535)
    served_model_name: str | None = None
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_queue: int = option(256, 0, 2**16)
    max_body_bytes: int = option(2**25, 1)
    drain_seconds: float = option(600.0, 0)
    tool_call_parser: str | None = choice(None, *TOOL_FORMATS)
    reasoning_parser: str | None = choice(None, *REASONING_FORMATS)
    log_requests: bool = True

    def __post_init__(self) -> None:
        check_fields(self)
        if not self.host:
            raise SpecjaxError("host is empty; give 0.0.0.0 to listen on every address")
        hosts = _entries(self.allowed_hosts, "allowed_hosts", HOST, "llm.example.com")
        origins = _entries(self.allowed_origins, "allowed_origins", ORIGIN, "http://localhost:3000")
        object.__setattr__(self, "allowed_hosts", [host_name(each) or ANY for each in hosts])
        object.__setattr__(self, "allowed_origins", [_as_browsers_send(each) for each in origins])


def host_name(host: str) -> str | None:
    """Returns a `Host` header without its port, or the brackets of an IPv6 address."""
    match = HOST.fullmatch(host.lower())
    return match["name"].strip("[]").removesuffix(".") if match else None


def _entries(given: object, key: str, form: re.Pattern[str], example: str) -> list[str]:
    """Reads the entries of a setting from a list, or from text with commas between them."""
    given = given.split(",") if isinstance(given, str) else given
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) for each in given):
        raise SpecjaxError(f"{key} must be text or a list of texts, such as {example}")
    entries = [each.strip().lower().removesuffix("/") for each in given]
    for entry in entries:
        if entry != ANY and not form.fullmatch(entry):
            raise SpecjaxError(f"{key} holds {quoted(entry)}; write each like {example}, or {ANY} for any")
    return entries


def _as_browsers_send(origin: str) -> str:
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)
