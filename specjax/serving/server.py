"""The socket, the signals and the order of start-up."""

import ipaddress
import os
import socket
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import uvicorn

from specjax.errors import SpecjaxError
from specjax.progress import stderr_console
from specjax.serving.app import make_app
from specjax.serving.service import Service

BACKLOG = 2048  # connections
KEEP_ALIVE = 75  # seconds; longer than clients keep theirs, so that none sends on a closing connection


class DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn's own raises the signal again after the drain, which makes a clean end look like a kill."""
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True
        if count := self._service.in_hand:
            print(f"specjax: finishing {count} requests; a second signal drops them", file=sys.stderr)


def run(
    service: Service,
    host: str,
    port: int,
    defaults: Mapping[str, Any],
    api_key: str | None,
    max_body_bytes: int,
) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests in hand have ended."""
    with listen(host, port) as listener:  # First, since loading is slow and the port may be taken.
        address, port, *_ = listener.getsockname()
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            print("specjax: anyone who can reach this port can use it; see --api-key", file=sys.stderr)
        with stderr_console().status("Loading and compiling"):
            service.warm_up()
        with service:
            app = make_app(service, defaults, api_key, max_body_bytes)
            options: Any = {"log_level": "warning", "lifespan": "off", "timeout_keep_alive": KEEP_ALIVE}
            server = DrainingServer(uvicorn.Config(app, backlog=BACKLOG, **options), service)
            print(f"specjax: {service.description}", file=sys.stderr)
            shown = f"[{address}]" if listener.family == socket.AF_INET6 else address
            print(f"Serving {service.name} at http://{shown}:{port}/v1", file=sys.stderr, flush=True)
            server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        raise SpecjaxError(f"cannot listen on {host}:{port} ({error}); change --host or --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it. Chunks are tiny.
    return listener
