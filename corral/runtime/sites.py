"""Keeps web pages from using a server that asks for no secret, or a person's session.

A browser lets any page send requests to loopback. The page's `Origin` gives it away, unless its
own name has been made to resolve to this machine, and then the `Host` does.
"""

import ipaddress
import re
import socket
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers

from corral.errors import HostForbidden, OriginForbidden, SetupError, quote
from corral.settings import AccessSettings

_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?", re.ASCII)
_ANY = "*"
_DEFAULTS = AccessSettings()


class SitePolicy:
    """The names under which a server answers, and the other sites whose pages may call it."""

    def __init__(
        self,
        access: AccessSettings = _DEFAULTS,
        cors_origins: Sequence[str] = (),
        *,
        host_remedy: str = "Pass that name as --allowed-host, or give the gateway keys.",
        origin_remedy: str = "To allow its pages, pass it as --cors-origin.",
    ) -> None:
        self._is_open = access.no_auth
        self._hosts = set(map(_allowed_name, access.allowed_host))
        self._proxies = {value.strip().lower() for value in access.allowed_host}
        if access.no_auth:
            self._hosts.add(socket.gethostname().lower())
        self._origins = {origin.rstrip("/").lower() for origin in cors_origins}
        self._host_remedy = host_remedy
        self._origin_remedy = origin_remedy

    def check(self, headers: Headers) -> None:
        """Refuse a request under a foreign name, or from another site's page."""
        host = headers.get("host", "").lower()
        if host and not self._answers(_name_in(host)):
            raise HostForbidden(
                f"This server asks for no key, so it does not answer as the Host {quote(host)}. "
                f"{self._host_remedy}"
            )
        if "origin" in headers and self._origins & {headers["origin"].lower(), _ANY}:
            return
        # A proxy may have replaced the Host, and the page then has the proxy's name.
        if _is_foreign(headers, {host, *self._proxies}):
            origin = quote(headers["origin"]) if "origin" in headers else "of another site"
            raise OriginForbidden(
                f"This server asks for no key, so it refuses the Origin {origin}. "
                f"{self._origin_remedy}"
            )

    def _answers(self, name: str) -> bool:
        if name in self._hosts or _ANY in self._hosts:
            return True
        if name == "localhost" or name.endswith(".localhost"):
            return True
        try:
            # A page cannot make an address its own, as it can a name.
            return ipaddress.ip_address(name).is_loopback or self._is_open
        except ValueError:
            return False


def check_own_site(headers: Headers) -> None:
    """Refuse another site's page, for a request that a cookie or a proxy vouches for.

    The browser adds those to any page's requests, so no --cors-origin is an exception.
    """
    # No other page can add this header without the browser asking first.
    own = {headers.get(name, "").lower() for name in ("host", "x-forwarded-host")}
    if _is_foreign(headers, own):
        raise OriginForbidden(
            "Another site's page may not act for someone who is signed in. If this is Corral's "
            "own page, have the proxy pass on the Host header, with its port."
        )


def _is_foreign(headers: Headers, own_authorities: Collection[str]) -> bool:
    origin = headers.get("origin", "").lower()
    site = headers.get("sec-fetch-site")
    if not origin:
        # An image or a script is fetched without an origin. A link may be followed.
        is_link = headers.get("sec-fetch-dest") == "document"
        return site in ("cross-site", "same-site") and not is_link
    if site == "same-origin":
        return False
    authority = origin.partition("://")[2]
    return not authority or authority not in own_authorities


def _name_in(authority: str) -> str:
    """Return a host's name or address without its port, or "" if it is neither."""
    found = _AUTHORITY.fullmatch(authority)
    return (found["ipv6"] or found["name"]).removesuffix(".") if found else ""


def _allowed_name(value: str) -> str:
    name = value if value == _ANY else _name_in(value.strip().lower())
    if not name:
        raise SetupError(
            f"--allowed-host {quote(value)} is not a name such as llm.example.com. "
            "Give the flag once for each."
        )
    return name
