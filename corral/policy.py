"""The part of a cluster file that gateways apply: who may sign in, teams, and prices.

Whatever runs the file reports it to the controller, which passes it on as it is. It holds no
secret, only the names of variables.
"""

import ipaddress
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from corral.errors import quote
from corral.quotas import NANO, BudgetText, QuotaText
from corral.secret_values import check_reference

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


def _web_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError("should be a URL such as https://example.com, with no query")
    if "@" in parts.netloc:
        raise ValueError("should have no user or password")
    return url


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


def listed(value: Any) -> Any:
    """Let one value stand for a list of it."""
    return value if isinstance(value, list) else [value]


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(listed)]
Secret = Annotated[str, AfterValidator(check_reference)]
Url = Annotated[str, AfterValidator(_web_address)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
TeamName = Annotated[str, AfterValidator(_team_name)]
PerMillion = Annotated[float, Field(ge=0, le=10**7)]


class Section(BaseModel):
    """A mapping in a cluster file."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)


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
    """None allows all."""
    admin: bool = False
    each: Quotas = Quotas()


class Price(Section):
    """What a million tokens cost. Cached and output tokens cost as input does, unless given."""

    input: PerMillion
    cached: PerMillion | None = None
    output: PerMillion | None = None

    def cost(self, prompt_tokens: int, output_tokens: int = 0, cached_tokens: int = 0) -> int:
        """Return a cost in billionths. The cached tokens are among those of the prompt."""
        cached = self.input if self.cached is None else self.cached
        output = self.input if self.output is None else self.output
        per_million = (prompt_tokens - cached_tokens) * self.input
        per_million += cached_tokens * cached + output_tokens * output
        return round(per_million * (NANO // 10**6))


class Policy(Section):
    """All that gateways are told of a cluster file, beside its models."""

    sign_in: SignIn = SignIn()
    teams: dict[TeamName, Team] = {}
    prices: dict[str, Price] = {}
    """By the name of the model."""

    @property
    def secrets(self) -> list[str]:
        """The `env:NAME` of each secret that gateways need for it."""
        oidc = self.sign_in.oidc
        return [oidc.client_secret] if oidc and oidc.client_secret else []

    def beside_models_of(self, earlier: "Policy") -> "Policy":
        """Return the policy for the time in which an earlier file's models still serve."""
        return self.model_copy(update={"prices": earlier.prices | self.prices})
