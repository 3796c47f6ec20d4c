"""Finds what proves a visitor in their request, so that it can be passed on to the gateway."""

import re
from urllib.parse import unquote

from starlette.datastructures import Headers

from corral.client.gateway import HeaderList, bearer

# These belong to one connection or to its body.
_NOT_RELAYED = re.compile(
    r"host|connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|proxy-.*"
    r"|content-.*|accept-encoding"
)
# These describe the browser's request to the UI, and name nobody.
_NO_CREDENTIAL = re.compile(
    r"origin|referer|sec-.*|accept(-language)?|user-agent|cache-control|pragma|priority"
    r"|x-corral-(key|person)"
)


def typed_key(headers: Headers) -> str:
    """Return the key that the visitor has entered in the page, if any."""
    # A proxy's own login may be using the Authorization header.
    return unquote(headers.get("x-corral-key", ""))


def credentials_in(headers: Headers) -> HeaderList:
    """Return the typed key alone, or else every header that may prove a person.

    Only the gateway knows in which header a proxy names its person.
    """
    key = typed_key(headers)
    if key:
        return bearer(key)
    return [(name, value) for name, value in relayed(headers) if not _NO_CREDENTIAL.fullmatch(name)]


def relayed(headers: Headers) -> HeaderList:
    """Return the headers that a proxy would pass on."""
    decoded = [(name.decode(), value.decode(errors="replace")) for name, value in headers.raw]
    return [(name, value) for name, value in decoded if not _NOT_RELAYED.fullmatch(name)]


def may_be_signed_in(headers: Headers) -> bool:
    """Return whether a request for the page comes with a session, or with a proxy's key."""
    has_session = any("corral_session=" in cookie for cookie in headers.getlist("cookie"))
    has_bearer = headers.get("authorization", "").lower().startswith("bearer ")
    return has_session or has_bearer or "x-corral-proxy-key" in headers or "x-api-key" in headers
