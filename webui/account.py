"""What the Account panel shows: a person's limits, their usage with its cost, and their keys."""

import asyncio
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.chats import Id
from corral.webui.errors import duration
from corral.webui.routing import new_router
from corral.webui.visitor import Asker, Visitor

_USAGE_DAYS = 30

router = new_router()


class NewKey(BaseModel):
    name: str
    expires: str = ""


class KeyId(BaseModel):
    id: Id


@router.post("/account")
async def account(visitor: Asker) -> dict[str, str]:
    """Return the HTML of the person's limits and of their usage."""
    me = await visitor.get("/me")
    groups = ("person", "team", "model", "day") if me["admin"] else ("model", "day")
    tables = await asyncio.gather(*(_usage_by(visitor, group) for group in groups))
    whose = "everyone's" if me["admin"] else "your"
    note = markup.remark(f"This is {whose} usage in the last {_USAGE_DAYS} days, in UTC.")
    return {"limits": _draw_limits(me), "usage": note + "".join(dict.fromkeys(tables))}


@router.post("/list-keys")
async def list_keys(visitor: Asker) -> str:
    """Return the HTML of the keys that the person may revoke."""
    keys = (await visitor.get("/keys"))["data"]
    if not keys:
        return markup.remark("There are no keys yet.")
    rows = [
        (key["name"], key["person"], _date(key["created"]), _date(key["expires"]), _revoker(key))
        for key in keys
    ]
    return markup.table(["Key", "Person", "Made (UTC)", "Expires (UTC)", ""], rows)


@router.post("/make-key")
async def make_key(key: NewKey, visitor: Asker) -> Any:
    return await visitor.post("/keys", {"name": key.name, "expires": key.expires or None})


@router.post("/revoke-key")
async def revoke_key(key: KeyId, visitor: Asker) -> Any:
    return await visitor.call("DELETE", f"/keys/{key.id}")


def _draw_limits(me: dict[str, Any]) -> str:
    role = ", as an admin" if me["admin"] else ""
    teams = markup.remark(f"You are in {', '.join(me['teams'])}{role}.")
    if not me["limits"]:
        return teams + markup.remark("You have no limits.")
    rows = [_limit_row(limit) for limit in me["limits"]]
    return teams + markup.table(["Limit", "Whose", "Left", "", "Renews in"], rows)


def _limit_row(limit: dict[str, Any]) -> tuple[object, ...]:
    whose = {"key": "This key's", "person": "Your own", "team": f"Shared by {limit['team']}"}
    left = max(limit["remaining"], 0)
    return (
        f"{limit['unit'].capitalize()}: {limit['quota']}",
        whose[limit["of"]],
        _money(left) if limit["unit"] == "budget" else int(left),
        markup.bar(left / (limit["limit"] or 1)),
        duration(limit["renews_in"]),
    )


async def _usage_by(visitor: Visitor, group: str) -> str:
    try:
        usage = await visitor.get(f"/usage?by={group}&since={_USAGE_DAYS - 1}d")
    except CorralError as error:
        return markup.notice(visitor.explain(error))
    if not usage["rows"]:
        return markup.remark("Nothing has been used yet.")
    order = "day" if group == "day" else "cost"
    counts = ("requests", "prompt_tokens", "completion_tokens")
    rows = [
        (row[group] or "–", *(row[name] for name in counts), _money(row["cost"]))
        for row in sorted(usage["rows"], key=lambda row: row[order], reverse=True)
    ]
    headings = [group.capitalize(), "Requests", "Prompt tokens", "Answer tokens", "Cost"]
    return markup.table(headings, rows)


def _revoker(key: dict[str, Any]) -> markup.Html:
    data = f'data-id="{markup.text(key["id"])}" data-name="{markup.text(key["name"])}"'
    return markup.Html(f'<button class="action plain" {data}>Revoke</button>')


def _money(amount: float) -> str:
    """Return an amount in the unit of the prices. A small one keeps enough digits to be seen."""
    if 0 < amount < 1:
        return f"{amount:.6f}".rstrip("0").ljust(len("0.00"), "0")
    return f"{amount:,.2f}"


def _date(time: str | None) -> str:
    return f"{datetime.fromisoformat(time):%Y-%m-%d %H:%M}" if time else "never"
