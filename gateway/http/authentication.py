"""Finds who has sent a request: by their key, by a proxy's word, or by their session."""

import time
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.requests import cookie_parser

from corral.errors import RouteForbidden, Unauthorized, quote
from corral.gateway.accounts.callers import ANYONE, STRANGER, Caller
from corral.gateway.accounts.credentials import KEY_PREFIX, Credential
from corral.gateway.accounts.directory import Directory
from corral.gateway.accounts.keys import Key, format_time
from corral.gateway.generation.context import RequestContext
from corral.policy.people import normal_address
from corral.runtime.sites import check_own_site

SESSION_COOKIE = "corral_session"
PROXY_KEY_HEADER = "x-corral-proxy-key"

_OPEN_PATHS = (
    "/health",
    "/ready",
    "/auth/methods",
    "/auth/sign-in",
    "/auth/callback",
    "/auth/sign-out",
)
_MONITOR_PATHS = ("/metrics", "/status")


async def authenticate(context: RequestContext, path: str, headers: Headers) -> None:
    """Set the context's caller, or raise why the request is refused.

    A client's own key comes first, because a proxy may add its key to every request.
    """
    directory = context.services.directory
    if not directory.is_locked:
        context.caller = ANYONE
        return
    if path in _OPEN_PATHS:
        return
    secrets = _secrets_in(headers)
    keys = await _find_keys(directory, secrets)
    persons_keys = [secret for secret in secrets if secret.startswith(KEY_PREFIX)]
    if keys and not keys[0].proxy:
        _enter_with_key(context, keys[0], path)
    elif persons_keys:
        await _enter_with_persons_key(context, persons_keys[0])
    elif keys or PROXY_KEY_HEADER in headers:
        keys = keys or await _find_keys(directory, [headers[PROXY_KEY_HEADER]])
        _enter_by_proxy(context, keys[0] if keys else None, headers)
    elif secrets:
        raise Unauthorized("The API key is not valid.")
    else:
        await _enter_with_session(context, headers)


async def find_session(directory: Directory, headers: Headers) -> Credential | None:
    """Return the session of a request's cookie, if it has one that has not ended."""
    secret = cookie_parser("; ".join(headers.getlist("cookie"))).get(SESSION_COOKIE)
    session = await directory.people.find(secret) if secret else None
    if not session or session.kind != "session" or session.is_expired:
        return None
    directory.check_teams_are_known()
    # Since it began, the file may have shortened sessions, or dropped the provider.
    sign_in = directory.policy.sign_in
    is_current = time.time() < session.created + sign_in.session_seconds
    return session if sign_in.oidc and is_current else None


def _secrets_in(headers: Headers) -> list[str]:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [secret for secret in given if secret]


async def _find_keys(directory: Directory, secrets: list[str]) -> list[Key]:
    """Return the keys of the file that have these secrets, the most usable first."""
    keys = await directory.keyring.find(secrets) if secrets else []
    return sorted(keys, key=lambda key: (key.proxy, key.is_expired))


def _enter_with_key(context: RequestContext, key: Key, path: str) -> None:
    context.caller = _refused(key=key.name)
    if key.expires and key.is_expired:
        raise _expired("API key", key.expires)
    if key.monitor and path not in _MONITOR_PATHS:
        raise RouteForbidden(
            f"This is a monitor key, which reads only {' and '.join(_MONITOR_PATHS)}. "
            "Use a key that was made without --monitor."
        )
    context.caller = context.services.directory.of_key(key)


async def _enter_with_persons_key(context: RequestContext, secret: str) -> None:
    directory = context.services.directory
    key = await directory.people.find(secret)
    if not key or key.kind != "key":
        raise Unauthorized("The API key is not valid.")
    context.caller = _refused(key=key.name, person=key.person)
    if key.expires and key.is_expired:
        raise _expired("API key", datetime.fromtimestamp(key.expires, UTC))
    context.caller = directory.of_person(key.person, "key", key.name)
    context.credential = key


def _enter_by_proxy(context: RequestContext, key: Key | None, headers: Headers) -> None:
    if not (key and key.proxy):
        raise Unauthorized("X-Corral-Proxy-Key is not a key that was made with --proxy.")
    context.caller = _refused(key=key.name)
    if key.expires and key.is_expired:
        raise _expired("proxy key", key.expires)
    check_own_site(headers)  # The browser has signed in to the proxy, whichever page asks.
    directory = context.services.directory
    sign_in = directory.policy.sign_in
    # A repeated header makes no address, so a client cannot add to the proxy's.
    named = _header_text(headers, sign_in.header)
    address = normal_address(named)
    if not address:
        problem = f"is {quote(named)}, which is no e-mail address" if named else "is missing"
        raise Unauthorized(
            f"A proxy key needs a person, and the header {sign_in.header} {problem}."
        )
    groups = None
    if sign_in.groups_header:  # Proxies leave out a header that would be empty.
        listed = _header_text(headers, sign_in.groups_header).split(",")
        groups = tuple(name.strip() for name in listed if name.strip())
    context.caller = _refused(key=key.name, person=address)
    context.caller = directory.of_proxied(address, groups)


async def _enter_with_session(context: RequestContext, headers: Headers) -> None:
    directory = context.services.directory
    session = await find_session(directory, headers)
    if not session:
        or_sign_in = " In a browser, sign in instead." if directory.policy.sign_in.oidc else ""
        raise Unauthorized(f"An API key is needed, as Authorization: Bearer KEY.{or_sign_in}")
    context.caller = _refused(person=session.person)
    check_own_site(headers)
    context.caller = directory.of_person(session.person, "session")
    context.credential = session


def _header_text(headers: Headers, name: str) -> str:
    """Return a header as the UTF-8 that proxies send. Other bytes stay apart from any text."""
    return ", ".join(headers.getlist(name)).encode("latin-1").decode(errors="backslashreplace")


def _refused(key: str = "", person: str = "") -> Caller:
    """Return a caller without rights, so that the log of a refusal says who was refused."""
    return Caller(STRANGER.id, (), key=key, person=person)


def _expired(what: str, moment: datetime) -> Unauthorized:
    return Unauthorized(f"The {what} expired at {format_time(moment)}. Ask for a new one.")
