"""Asks an OpenID Connect provider who someone is, by the code flow with PKCE."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth

from corral.errors import CorralError, SignInFailed, Unavailable, first_line, quote
from corral.policy.people import Oidc, normal_address
from corral.secret_values import secret_value

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10


class Attempt(NamedTuple):
    """What a browser keeps while it is at the provider."""

    state: str
    nonce: str
    code_verifier: str


class Identity(NamedTuple):
    address: str
    groups: tuple[str, ...]


class IdentityProvider:
    """One provider, with its metadata and keys once they have been fetched."""

    def __init__(self, settings: Oidc) -> None:
        self.settings = settings
        self._client: Any = OAuth().register(
            "corral",
            client_id=settings.client_id,
            client_secret=settings.client_secret and secret_value(settings.client_secret),
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={"code_challenge_method": "S256", "timeout": _TIMEOUT_SECONDS},
        )

    async def begin(self, redirect_uri: str, *, asks_again: bool) -> tuple[str, Attempt]:
        """Return the URL of the provider's page. With `asks_again`, it asks who is there."""
        with self._explaining_failures():
            metadata = await self._client.load_server_metadata()
            issuer = str(metadata.get("issuer"))
            if issuer.rstrip("/") != self.settings.issuer.rstrip("/"):
                raise SignInFailed(
                    f"The provider calls itself {quote(issuer)}. That must be the issuer in the "
                    "cluster file."
                )
            prompt = {"prompt": "login"} if asks_again else {}
            scope = " ".join(self._scopes(metadata))
            made = await self._client.create_authorization_url(redirect_uri, scope=scope, **prompt)
        return made["url"], Attempt(made["state"], made["nonce"], made["code_verifier"])

    async def finish(self, redirect_uri: str, code: str, attempt: Attempt) -> Identity:
        """Redeem the code that the browser has come back with."""
        client = self._client
        with self._explaining_failures():
            token = await client.fetch_access_token(
                redirect_uri, code=code, code_verifier=attempt.code_verifier
            )
            claims = token["userinfo"] = await client.parse_id_token(token, attempt.nonce)
            if not claims:
                raise SignInFailed("The provider sent no ID token.")
            is_whole = {"email", "email_verified", self.settings.groups_claim} <= claims.keys()
            more = {}
            if not is_whole and client.server_metadata.get("userinfo_endpoint"):
                more = await client.userinfo(token=token)
        groups = claims.get(self.settings.groups_claim, more.get(self.settings.groups_claim))
        return Identity(_verified_address(claims, more), _names(groups))

    def _scopes(self, metadata: Mapping[str, Any]) -> list[str]:
        scopes = self.settings.scopes
        if scopes is None:
            offered = metadata.get("scopes_supported", ())
            scopes = ["email", *(scope for scope in ("profile", "groups") if scope in offered)]
        return list(dict.fromkeys(["openid", *scopes]))

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except CorralError:
            raise
        except AuthlibBaseError as error:
            log.warning("A sign-in at %s failed: %s", self.settings.issuer, first_line(error))
            raise SignInFailed(
                f"The provider's answer was {quote(error.error)}. Sign in again. If that fails "
                "too, the gateway's log has the cause."
            ) from error
        except Exception as error:  # It is away, or answers with whatever a proxy makes up.
            log.error("The provider %s failed: %s", self.settings.issuer, first_line(error))
            raise Unavailable(
                "The sign-in provider did not answer as it should. The gateway's log has the cause."
            ) from error


def _verified_address(*sources: Mapping[str, Any]) -> str:
    """Return an address that the same set of claims calls verified."""
    given = [claims for claims in sources if isinstance(claims.get("email"), str)]
    if not given:
        raise SignInFailed("The provider did not give your e-mail address.")
    for claims in given:
        # Cognito writes it as text, and Entra ID has a claim of its own.
        verdict = claims.get("email_verified", claims.get("xms_edov"))
        address = normal_address(claims["email"])
        if address and (verdict is True or verdict == "true"):
            return address
    raise SignInFailed(f"The provider has not verified the address {quote(given[0]['email'])}.")


def _names(claim: object) -> tuple[str, ...]:
    """Return the groups in a claim, which some providers give as text if there is only one."""
    values = claim if isinstance(claim, list) else [claim]
    return tuple(value for value in values if isinstance(value, str))
