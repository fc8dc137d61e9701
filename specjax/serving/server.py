"""Opens the socket, starts the server, and stops it on a signal."""

import asyncio
import ipaddress
import os
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import uvicorn

from specjax.serving.access import Access
from specjax.serving.app import make_app
from specjax.serving.endpoint import Endpoint
from specjax.serving.service import Service
from specjax.utils.errors import SpecjaxError
from specjax.utils.progress import say, stderr_console

BACKLOG = 2048  # connections
KEEP_ALIVE = 75  # seconds; longer than clients keep theirs, so that none sends on a closing connection
STALL_SECONDS = 5  # How long a server that is stopping waits for a client to read on.


class DrainingServer(uvicorn.Server):
    """After a signal it finishes the running and queued requests, for at most `drain_seconds`."""

    def __init__(self, config: uvicorn.Config, service: Service, drain_seconds: float) -> None:
        super().__init__(config)
        self._service, self._drain_seconds = service, drain_seconds

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Replaces Uvicorn's handler, which raises the signal again, so that a clean end looks like a kill."""
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = True
        if count := self._service.unfinished_requests:
            say(f"finishing {count} requests within {self._drain_seconds:g} s; a second signal drops them")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_laggards())
        try:
            await super().shutdown(sockets)
        finally:
            dropping.cancel()

    async def _drop_laggards(self) -> None:
        """Drops stalled and late clients, which cancels their requests. Uvicorn would wait for them forever."""
        deadline = time.monotonic() + self._drain_seconds
        unsent: dict[asyncio.Transport, tuple[int, float]] = {}  # bytes, and when the client last took some
        while True:
            await asyncio.sleep(0.1)
            now = time.monotonic()
            for transport in [connection.transport for connection in self.server_state.connections]:
                size = transport.get_write_buffer_size()
                before, since = unsent.get(transport, (0, now))
                since = since if 0 < before <= size else now
                unsent[transport] = size, since
                if now > deadline:
                    say(f"dropped a client that was not done after drain_seconds={self._drain_seconds:g}")
                    transport.abort()
                elif now > since + STALL_SECONDS:
                    say(f"dropped a client that had read nothing for {STALL_SECONDS} s")
                    transport.abort()


def run(service: Service, endpoint: Endpoint, defaults: Mapping[str, Any], keys: Sequence[str]) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until the unfinished requests have ended."""
    with listen(endpoint.host, endpoint.port) as listener:  # First: loading is slow, and the port may be taken.
        address, port, *_ = listener.getsockname()
        access = Access(endpoint, ipaddress.ip_address(address).is_loopback, keys)
        if not (keys or access.is_loopback):
            say("anyone who can reach this port can use it; set SPECJAX_API_KEY")
        with stderr_console().status("Loading and compiling"):
            service.engine.warm_up()
        with service:
            app = make_app(service, defaults, access)
            options: Any = {"log_level": "warning", "lifespan": "off", "timeout_keep_alive": KEEP_ALIVE}
            config = uvicorn.Config(app, backlog=BACKLOG, ws="none", **options)
            server = DrainingServer(config, service, endpoint.drain_seconds)
            say(service.description)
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
