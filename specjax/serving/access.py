"""Who may call the server.

Any web page can make its visitor's browser post to a local port. The browser then names the page in `Origin`,
or, if the page's own name was pointed at this machine (DNS rebinding), in `Host`.
"""

import dataclasses
import hashlib
import hmac
import ipaddress
from collections.abc import Mapping, Sequence

from specjax.serving.endpoint import ANY, ORIGIN, Endpoint, host_name
from specjax.serving.refusal import Refusal
from specjax.utils.errors import quoted


@dataclasses.dataclass(frozen=True)
class Access:
    endpoint: Endpoint
    is_loopback: bool  # whether only this machine can reach the address that the server listens on
    keys: Sequence[str]

    def check_browser(self, headers: Mapping[str, str]) -> None:
        """Refuses a foreign `Host` or `Origin`. A public server checks `Host` only if it is told its names."""
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and (self.is_loopback or self.endpoint.allowed_hosts) and not self._is_own(host):
            message = f"this server does not answer to the host {quoted(host)}; add it to allowed_hosts"
            raise Refusal(403, message, code="host_not_allowed")
        if origin is not None and {ANY, origin}.isdisjoint(self.endpoint.allowed_origins):
            page = ORIGIN.fullmatch(origin)
            if not (page and page["host"] == host and self._is_own(page["host"])):
                message = f"pages from {quoted(origin)} may not call this server; add it to allowed_origins"
                raise Refusal(403, message, code="origin_not_allowed")

    def caller(self, headers: Mapping[str, str]) -> str | None:
        """Returns a hash of the caller's key, or None if the server asks for none.

        The key's place in the list would not do: stored prompts outlive the server, and its list may change.
        """
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode(), key.encode()) for key in self.keys]
        if self.keys and not (scheme.lower() == "bearer" and any(matches)):
            raise Refusal(401, "send the server's key as `Authorization: Bearer KEY`", code="invalid_api_key")
        return hashlib.sha256(given.encode()).hexdigest() if self.keys else None

    def _is_own(self, host: str) -> bool:
        name = host_name(host)
        if {ANY, name} & {*self.endpoint.allowed_hosts, "localhost", self.endpoint.host.lower()}:
            return True
        try:
            return ipaddress.ip_address(name or "").is_loopback or not self.is_loopback
        except ValueError:
            return False
