"""The `sign_in` and `teams` of a cluster file."""

import ipaddress
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from corral.errors import quote
from corral.policy.fields import Secret, Section, Text, Texts, Url, listed
from corral.quotas import BudgetText, QuotaText

GROUP = "group:"
"""What a member begins with if it is one of the sign-in provider's groups."""

_ADDRESS = re.compile(r'[^\s@,;<>"*]{1,64}@[^\s@,;<>"*]{1,255}')
_DOMAIN = re.compile(r'\*@[^\s@,;<>"*]{1,255}')


def normal_address(text: str) -> str | None:
    """Return an e-mail address in the form that identifies a person, or None if it is none."""
    if not (_ADDRESS.fullmatch(text) and text.isprintable()):
        return None
    return _ascii_lower(text)


def _ascii_lower(text: str) -> str:
    # `str.lower` would turn the Kelvin sign into a k, and one person into another.
    return text.encode().lower().decode()


def _member(text: str) -> str:
    if text.startswith(GROUP) and (group := text.removeprefix(GROUP).strip()):
        return GROUP + group
    if _DOMAIN.fullmatch(text) or normal_address(text):
        return _ascii_lower(text)
    raise ValueError(f'has {quote(text)}, which is not an address, "*@DOMAIN" or "group:NAME"')


def _encrypted(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme == "http" and not _is_loopback(parts.hostname or ""):
        raise ValueError("should begin with https://, or anyone on the network could sign in")
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("should be a header's name, such as X-Forwarded-Email")
    return name


def _team_name(name: str) -> str:
    if not re.fullmatch(r"[\w.@-][\w .@-]{0,63}", name):
        raise ValueError("should have 1 to 64 letters, digits, spaces or characters of _.@-")
    return name


HeaderName = Annotated[str, AfterValidator(_header_name)]
TeamName = Annotated[str, AfterValidator(_team_name)]


class Oidc(Section):
    """An OpenID Connect provider, and Corral's registration there."""

    issuer: Annotated[Url, AfterValidator(_encrypted)]
    client_id: Text
    client_secret: Secret | None = None
    scopes: Texts | None = None
    """By default `openid` and `email`, with `profile` and `groups` if the provider has them."""
    groups_claim: Text = "groups"


class SignIn(Section):
    """How people show who they are."""

    oidc: Oidc | None = None
    url: Url | None = None
    """The address at which people reach Corral, if a request's headers do not tell it."""
    header: HeaderName = "X-Forwarded-Email"
    groups_header: HeaderName | None = None
    session_seconds: Annotated[int, Field(ge=1, le=366 * 86400)] = 7 * 86400
    """How long a session lasts, and how long the groups of a sign-in are believed."""


class Quotas(Section):
    """The limits on a team, or on each of its people."""

    requests: QuotaText | None = None
    tokens: QuotaText | None = None
    budget: BudgetText | None = None


class Team(Quotas):
    """People who share models and quotas."""

    members: Annotated[list[Annotated[str, AfterValidator(_member)]], BeforeValidator(listed)] = []
    models: Texts | None = None
    """None allows all but providers' models, and so does `*`."""
    admin: bool = False
    each: Quotas = Quotas()
