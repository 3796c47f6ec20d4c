"""Signs people in through their OpenID Connect provider, and out again."""

import re
import time
from typing import TYPE_CHECKING, NamedTuple

from fastapi import Request
from msgspec import DecodeError, json
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from typing_extensions import TypedDict

from corral.errors import CorralError, NotFound, SignInFailed, quote
from corral.gateway.accounts import credentials
from corral.gateway.accounts.credentials import Credential, Groups
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.authentication import SESSION_COOKIE, find_session
from corral.gateway.http.bodies import invalid_field
from corral.gateway.http.errors import error_reply
from corral.gateway.http.replies import json_reply
from corral.gateway.http.routing import Context, new_router
from corral.runtime.sites import check_own_site

if TYPE_CHECKING:
    from corral.gateway.api.people.oidc import IdentityProvider

router = new_router("People")

# The state follows, so that two tabs can sign in at once.
_ATTEMPT_COOKIE = "corral_attempt_"
_SIGNED_OUT_COOKIE = "corral_signed_out"
_ATTEMPT_SECONDS = 1800
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]{0,500}")


class Methods(TypedDict):
    oidc: bool


class _Kept(NamedTuple):
    """What the attempt's cookie holds. No gateway stores anything until someone is signed in."""

    attempt: tuple[str, str, str]
    destination: str


@router.get("/auth/methods")
async def methods(context: Context) -> Methods:
    """Say whether people can sign in here."""
    return Methods(oidc=context.services.directory.policy.sign_in.oidc is not None)


@router.get("/auth/sign-in", status_code=303)
async def sign_in(request: Request, context: Context, next: str = "") -> Response:
    """Lead a browser to the provider. Once signed in, it comes to the path `next`."""
    if next and not _OWN_PATH.fullmatch(next):
        raise invalid_field("next", f"should be a path on this site; it was {quote(next)}.")
    provider, site = _provider(request, context), _site(request, context)
    asks_again = _SIGNED_OUT_COOKIE in request.cookies
    try:
        url, attempt = await provider.begin(f"{site}/auth/callback", asks_again=asks_again)
    except CorralError as error:
        return _page(context.fail(error))
    reply = RedirectResponse(url, 303)
    kept = json.encode(_Kept(attempt, next or f"{site}/")).hex()
    _set_cookie(reply, site, _ATTEMPT_COOKIE + attempt.state, kept, _ATTEMPT_SECONDS)
    return reply


@router.get("/auth/callback", status_code=303)
async def callback(
    request: Request, context: Context, state: str = "", code: str = "", error: str = ""
) -> Response:
    """Take a browser back from the provider, and give it a session."""
    provider, site = _provider(request, context), _site(request, context)
    try:
        kept = _read_attempt(request, state)
        if error or not code:
            raise SignInFailed(f"The provider did not sign you in. It said {quote(error)}.")
        secret = await _begin_session(context, provider, f"{site}/auth/callback", code, kept)
    except CorralError as failure:
        refusal = _page(context.fail(failure))
        _ask_next_time(refusal, site)
        return refusal
    reply = RedirectResponse(kept.destination, 303)
    seconds = context.services.directory.policy.sign_in.session_seconds
    _set_cookie(reply, site, SESSION_COOKIE, secret, seconds)
    _set_cookie(reply, site, _ATTEMPT_COOKIE + state, "", 0)
    _set_cookie(reply, site, _SIGNED_OUT_COOKIE, "", 0)
    return reply


@router.post("/auth/sign-out")
async def sign_out(request: Request, context: Context) -> Response:
    """End the browser's session at every gateway. Its cookie goes even if that fails."""
    check_own_site(request.headers)
    directory, site = context.services.directory, _site(request, context)
    reply = json_reply({"signed_out": True})
    try:
        if session := await find_session(directory, request.headers):
            await context.database.write(credentials.end_session, session)
            await directory.people.catch_up()
    except CorralError as error:
        reply = error_reply(context.fail(error), request.url.path, request.headers)
    _set_cookie(reply, site, SESSION_COOKIE, "", 0)
    _ask_next_time(reply, site)
    return reply


async def _begin_session(
    context: RequestContext, provider: "IdentityProvider", redirect_uri: str, code: str, kept: _Kept
) -> str:
    """Return the secret of a new session."""
    from corral.gateway.api.people.oidc import Attempt

    directory = context.services.directory
    address, names = await provider.finish(redirect_uri, code, Attempt(*kept.attempt))
    groups = Groups(names, time.time())
    if directory.people.groups_of(address).time:
        # Their keys follow the new groups, even if this sign-in is refused.
        directory.people.note_groups(address, groups)
    context.caller = directory.admit(address, names)
    expires = time.time() + directory.policy.sign_in.session_seconds
    session, secret = Credential.new("session", address, "", expires)
    await context.database.write(credentials.add_session, session, groups)
    await directory.people.catch_up()
    return secret


def _provider(request: Request, context: RequestContext) -> "IdentityProvider":
    """Return the provider that the cluster file names now. Only then is Authlib imported."""
    settings = context.services.directory.policy.sign_in.oidc
    if not settings:
        raise NotFound("Nobody can sign in here: the cluster file has no sign_in.oidc.")
    from corral.gateway.api.people.oidc import IdentityProvider

    provider: IdentityProvider | None = getattr(request.app.state, "identity_provider", None)
    if not provider or provider.settings != settings:
        provider = request.app.state.identity_provider = IdentityProvider(settings)
    return provider


def _site(request: Request, context: RequestContext) -> str:
    """Return Corral's URL as the browser sees it. The provider refuses one that is made up."""
    if url := context.services.directory.policy.sign_in.url:
        return url.rstrip("/")
    headers = request.headers
    scheme = headers.get("x-forwarded-proto", request.scope["scheme"])
    host = headers.get("x-forwarded-host", headers.get("host", ""))
    # Each further proxy appends its own.
    return f"{scheme.partition(',')[0]}://{host.partition(',')[0]}"


def _read_attempt(request: Request, state: str) -> _Kept:
    try:
        return json.decode(bytes.fromhex(request.cookies[_ATTEMPT_COOKIE + state]), type=_Kept)
    except (KeyError, ValueError, DecodeError):
        raise SignInFailed(
            "This sign-in is too old, or did not begin in this browser and at this address. "
            "Sign in again."
        ) from None


def _ask_next_time(reply: Response, site: str) -> None:
    """Have the provider ask who is there. It would sign in the last account without a question."""
    _set_cookie(reply, site, _SIGNED_OUT_COOKIE, "1", 366 * 86400)


def _set_cookie(reply: Response, site: str, name: str, value: str, seconds: int) -> None:
    is_secure = site.startswith("https:")
    reply.set_cookie(name, value, seconds, secure=is_secure, httponly=True, samesite="lax")
    reply.headers["cache-control"] = "no-store"


def _page(error: CorralError) -> Response:
    """Return an error for a person to read, since no script is there to show it."""
    return PlainTextResponse(str(error), error.status, {"x-content-type-options": "nosniff"})
