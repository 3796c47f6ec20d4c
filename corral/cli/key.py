"""`corral key`: makes, lists, rotates and revokes API keys."""

import asyncio
import secrets
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corral.cli.flags import DEFAULT_URL
from corral.errors import SetupError, quote
from corral.settings import flag_name

if TYPE_CHECKING:
    from corral.gateway.accounts.keys import Key

_LIMIT_FLAGS = ("model", "requests", "tokens", "budget", "team")
_NEW_KEY_FLAGS = (*_LIMIT_FLAGS, "expires", "admin", "monitor", "proxy")
_ROLES_WITHOUT_LIMITS = {
    "monitor": "a monitor key only reads /metrics and /status",
    "proxy": "a proxy key has the rights of the person whom it names",
}
_OTHER_ACTIONS = {
    "list": "it only shows keys",
    "revoke": "it only removes a key",
    "rotate": "it only replaces a key's secret",
}


def _excuse_name(context: typer.Context, is_listing: bool) -> bool:
    """Let --list do without the NAME that everything else requires."""
    if is_listing:
        context.default_map = {"name": ""}
    return is_listing


def key(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="Whose it is. Logs show this. --list takes none.")],
    keys: Annotated[Path, typer.Option(help="The key file.")],
    model: Annotated[
        list[str] | None,
        typer.Option(help="A model that it may use. Default, or *: all but providers'."),
    ] = None,
    requests: Annotated[str | None, typer.Option(help="A quota, such as 60/minute.")] = None,
    tokens: Annotated[str | None, typer.Option(help="A quota, such as 1000000/day.")] = None,
    budget: Annotated[
        str | None, typer.Option(help="A quota in the unit of the prices, such as 20/month.")
    ] = None,
    team: Annotated[
        str | None, typer.Option(help="The team whose models it has, and whose quotas it shares.")
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(help="A duration such as 30d or 12h, a date, or an ISO time. Default: never."),
    ] = None,
    admin: Annotated[
        bool,
        typer.Option(
            "--admin", help="It removes models, reads /metrics, and sees everyone's usage."
        ),
    ] = False,
    monitor: Annotated[
        bool, typer.Option("--monitor", help="It reads /metrics and /status, and nothing else.")
    ] = False,
    proxy: Annotated[
        bool,
        typer.Option(
            "--proxy", help="It is a sign-in proxy's, and names a person in each request."
        ),
    ] = False,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Give the key NAME a new secret. It keeps all else.")
    ] = False,
    revoke: Annotated[bool, typer.Option("--revoke", help="Remove the key NAME instead.")] = False,
    list: Annotated[
        bool,
        typer.Option("--list", help="Show the keys instead.", is_eager=True, callback=_excuse_name),
    ] = False,
    url: Annotated[
        str, typer.Option(help="The gateway at which to check the names of --model.")
    ] = DEFAULT_URL,
    api_key: Annotated[
        str | None, typer.Option(help="The key for that check. Default: the new key.")
    ] = None,
) -> None:
    """Print a new API key, and add its hash to a key file. Or list, rotate or revoke keys."""
    from corral.cli.model_check import check_models
    from corral.gateway.accounts.key_editing import add_key, editing, remove_key, rotate_key
    from corral.gateway.accounts.key_file import KeyFile
    from corral.gateway.accounts.keys import digest

    _check_flags(context)
    if list:
        _print_keys(KeyFile.read(keys).keys)
        return
    if revoke:
        with editing(keys):
            remove_key(keys, name)
        _note(f"Revoked {name}. Gateways that read {keys} refuse the key within a second.")
        return

    secret = f"corral-{secrets.token_urlsafe(32)}"
    if rotate:
        with editing(keys):
            rotated = rotate_key(keys, name, digest(secret))
        print(secret, flush=True)
        _note(f"This is {name}'s new key, shown only this once. The old one ends within a second.")
        if rotated.is_expired:
            _note(f"Warning: it has expired. To extend it, edit its expires in {keys}.")
        return

    entry = {
        "name": name,
        "sha256": digest(secret),
        "admin": admin,
        "monitor": monitor,
        "proxy": proxy,
        "expires": None if expires is None else _future_time(expires),
    }
    has_limits = not (monitor or proxy)
    if has_limits:
        entry |= {"models": model, "requests": requests, "tokens": tokens}
        entry |= {"budget": budget, "team": team}
    with editing(keys):
        add_key(keys, entry)
    print(secret, flush=True)
    _note(f"Added {name} to {keys}. The key is shown only this once.")
    for flag in ("admin", "monitor", "proxy", "team", "expires"):
        if entry.get(flag) and not _is_typed(context, flag):
            _note(f"It has {flag_name(flag)}, because {_spelling(context, flag)} is set.")
    if model and has_limits:
        if not _is_typed(context, "model"):
            _note(f"It may use only {', '.join(model)}, because CORRAL_MODEL is set.")
        for warning in asyncio.run(check_models(model, url, api_key, secret)):
            _note(f"Warning: {warning}")


def _check_flags(context: typer.Context) -> None:
    """Refuse flags that contradict each other, and name those that have no effect.

    A variable such as CORRAL_MODEL may be set for other commands, so it contradicts nothing.
    """
    values = context.params

    def typed(*flags: str) -> list[str]:
        return [flag for flag in flags if _is_typed(context, flag)]

    def refuse(flag: str, others: list[str], reason: str) -> None:
        if values[flag] and others:
            first, second = (_spelling(context, each) for each in (flag, others[0]))
            raise SetupError(f"{first} does not go with {second}: {reason}. Leave one out.")

    if values["list"] and values["name"]:
        raise SetupError(f"{_spelling(context, 'list')} shows all keys. Leave out the name.")
    actions = [flag for flag in _OTHER_ACTIONS if values[flag]]
    for flag in actions:
        others = [each for each in actions if each != flag]
        refuse(flag, others + typed(*_NEW_KEY_FLAGS), _OTHER_ACTIONS[flag])
    makes_key = not actions
    roles = [role for role in _ROLES_WITHOUT_LIMITS if makes_key and values[role]]
    for role in roles:
        reason = _ROLES_WITHOUT_LIMITS[role]
        others = [each for each in ("admin", *roles) if each != role and values[each]]
        refuse(role, others + typed(*_LIMIT_FLAGS), reason)
        for flag in filter(values.get, _LIMIT_FLAGS):
            _note(f"{_spelling(context, flag)} is not used: {reason}.")
    if not makes_key or roles or not values["model"]:
        for flag in typed("url", "api_key"):
            _note(f"{flag_name(flag)} is not used: it is for checking the names of --model.")


def _is_typed(context: typer.Context, flag: str) -> bool:
    """Return whether a flag is on the command line, and not from a variable or a default."""
    source = context.get_parameter_source(flag)
    return source is not None and source.name == "COMMANDLINE"


def _spelling(context: typer.Context, flag: str) -> str:
    """Return a flag's name or its variable's, whichever the user gave."""
    return flag_name(flag) if _is_typed(context, flag) else f"CORRAL_{flag.upper()}"


def _future_time(expires: str) -> datetime:
    """Return the time that --expires means, or refuse it."""
    from corral.gateway.accounts.keys import format_time, parse_expiry

    now = datetime.now(UTC)
    try:
        time = parse_expiry(expires, now)
    except ValueError:
        raise SetupError(
            f"--expires {quote(expires)} is not a duration such as 30d or 12h, a date such as "
            "2031-01-31, or a time such as 2031-01-31T18:00+01:00, before the year 10000."
        ) from None
    if time <= now:
        raise SetupError(
            f"--expires {expires} means {format_time(time)}, which has passed. Give a later time."
        )
    return time


def _print_keys(keys: "list[Key]") -> None:
    """Print a table with one line for each key, however narrow the terminal is."""
    names = ["name", "role", "models", "requests", "tokens", "expires"]
    names += [name for name in ("budget", "team") if any(getattr(key, name) for key in keys)]
    rows = [names, *([_cells(key)[name] for name in names] for key in keys)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cells(key: "Key") -> dict[str, str]:
    from corral.gateway.accounts.keys import format_time

    roles = [role for role in ("monitor", "proxy", "admin") if getattr(key, role)]
    models = "team's" if key.team else "all"
    if key.models is not None:
        models = ", ".join(key.models) or "none"
    expires = format_time(key.expires) if key.expires else "never"
    return {
        "name": key.name,
        "role": roles[0] if roles else "user",
        "models": "-" if key.monitor or key.proxy else models,
        "requests": key.requests or "-",
        "tokens": key.tokens or "-",
        "expires": f"{expires} (expired)" if key.is_expired else expires,
        "budget": key.budget or "-",
        "team": key.team or "-",
    }


def _note(text: str) -> None:
    print(text, file=sys.stderr)
