"""People make, list and revoke their own keys. Admins see and revoke everyone's."""

from collections.abc import Iterator
from datetime import UTC, datetime

from sqlalchemy import Connection, exists, select
from typing_extensions import TypedDict

from corral.errors import NotFound, RouteForbidden, quote
from corral.gateway.accounts import credentials
from corral.gateway.accounts.credentials import Credential
from corral.gateway.accounts.keys import NAME, format_time, parse_expiry
from corral.gateway.accounts.teams import PERSON
from corral.gateway.api.fields.jobs import Runner
from corral.gateway.api.people import chat_store
from corral.gateway.generation.context import RequestContext
from corral.gateway.http.bodies import Body, invalid_field
from corral.gateway.http.routing import Context, new_router
from corral.gateway.jobs.leases import seize_all
from corral.gateway.storage import tables
from corral.gateway.storage.sweeping import expire_all
from corral.policy.people import normal_address

router = new_router("People")


class NewKey(Body):
    name: str
    expires: str | None = None
    """A duration such as `30d`, a date, or an ISO time."""

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        # If a limit were ignored, the key would be wider than its maker thinks.
        for name in self.model_extra or {}:
            raise invalid_field(name, "is not supported. A key takes only name and expires.")
        return iter(())


class KeyBody(TypedDict):
    id: str
    name: str
    person: str
    created: str
    expires: str | None


class KeyWithSecret(KeyBody):
    key: str


class KeyList(TypedDict):
    data: list[KeyBody]


class Deleted(TypedDict):
    id: str
    deleted: bool


@router.post("/keys")
async def make_key(body: NewKey, context: Context) -> KeyWithSecret:
    """Make a key that has the caller's rights for as long as they do. Only this reply has it.

    A key that is made with another key expires no later, and is revoked with it.
    """
    person = context.person()
    if not NAME.fullmatch(body.name):
        problem = "should have 1 to 64 letters, digits or characters of _.@-"
        raise invalid_field("name", f"{problem}; it was {quote(body.name)}.")
    expires = None if body.expires is None else _future_time(body.expires)
    key, secret = Credential.new("key", person, body.name, expires)
    maker = context.credential
    if maker and maker.kind == "key":
        earliest = min(filter(None, (expires, maker.expires)), default=None)
        key = key._replace(parent=maker.id, expires=earliest)
    await context.database.write(credentials.add_key, key, context.services.settings.max_keys)
    await context.services.directory.people.catch_up()  # This stores a proxy's groups too.
    return KeyWithSecret(**_body(key), key=secret)


@router.get("/keys")
async def list_keys(context: Context) -> KeyList:
    """List the caller's keys, or to an admin all that people have made."""
    keys = await context.database.read(credentials.list_keys, _whose(context))
    return KeyList(data=[_body(key) for key in keys])


@router.delete("/keys/{key_id}")
async def revoke_key(key_id: str, context: Context) -> Deleted:
    """Revoke a key, at once here and within about a second at other gateways."""
    await context.database.write(credentials.revoke_key, key_id, _whose(context))
    await context.services.directory.people.catch_up()
    return Deleted(id=key_id, deleted=True)


@router.delete("/people/{address:path}")
async def revoke_person(
    address: str, context: Context, runner: Runner, erase: bool = False
) -> Deleted:
    """For admins: end a person's sessions and jobs, revoke their keys, and forget their groups.

    With `erase`, their chats, files, jobs and stored responses are deleted too.
    """
    if not context.caller.is_admin:
        raise RouteForbidden("Only an admin may revoke a person's sessions and keys.")
    person = normal_address(address)
    if not person:
        raise invalid_field("address", f"should be an e-mail address; it was {quote(address)}.")
    if not await context.database.read(_is_known, person):
        raise NotFound(f"Nobody has used Corral as {person}.", param="address")
    await context.database.write(credentials.revoke_all, person)
    await context.database.write(seize_all, PERSON + person)
    runner.note_cancelled()
    await context.services.directory.people.catch_up()
    if erase:
        await context.database.write(expire_all, PERSON + person)
        await context.database.write(chat_store.delete_all_chats, PERSON + person)
        await context.services.database.wipe_log()
    return Deleted(id=person, deleted=True)


def _is_known(connection: Connection, address: str) -> bool:
    """Return whether anything is stored for a person. One whom a proxy names may have no row."""
    owned = (table for table in tables.metadata.sorted_tables if "owner" in table.c)
    traces = [table.c.owner == PERSON + address for table in owned]
    traces.append(tables.people.c.address == address)
    return any(connection.scalar(select(exists().where(trace))) for trace in traces)


def _whose(context: RequestContext) -> str | None:
    """Return the person whose keys the caller manages, or None for everyone's."""
    return None if context.caller.is_admin else context.person()


def _future_time(expires: str) -> float:
    now = datetime.now(UTC)
    try:
        moment = parse_expiry(expires, now)
    except ValueError:
        problem = "should be a duration such as 30d, a date such as 2031-01-31, or an ISO time"
        raise invalid_field("expires", f"{problem}; it was {quote(expires)}.") from None
    if moment <= now:
        raise invalid_field("expires", f"means {format_time(moment)}, which has passed.")
    return int(moment.timestamp())


def _body(key: Credential) -> KeyBody:
    return KeyBody(
        id=key.id,
        name=key.name,
        person=key.person,
        created=_time_text(key.created),
        expires=_time_text(key.expires) if key.expires else None,
    )


def _time_text(seconds: float) -> str:
    return format_time(datetime.fromtimestamp(seconds, UTC))
