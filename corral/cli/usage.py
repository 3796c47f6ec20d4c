"""`corral usage`: who has used how much."""

from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl
from corral.cli.printing import show, show_data, show_json, text_cell
from corral.errors import SetupError

_COUNTS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "cost")


def usage(
    since: Annotated[
        str, typer.Option(help="The first day, in UTC: a date, today, yesterday, or such as 7d.")
    ] = "",
    until: Annotated[str, typer.Option(help="The last day.")] = "",
    by: Annotated[
        str, typer.Option(help="Some of key, person, team, model and day, with commas.")
    ] = "key,model",
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of a table.")] = False,
) -> None:
    """Show your requests, tokens and their cost, or to an admin everyone's."""
    from corral.cli.calls import call, client_for

    if json and csv:
        raise SetupError("Pass either --json or --csv.")
    query = urlencode({"since": since, "until": until, "by": by})
    reply = call(client_for(url, api_key), f"/usage?{query}")
    rows = reply["rows"]
    if json:
        show_json(reply)
    elif csv:
        show_data(_csv([*reply["by"], *_COUNTS], rows))
    else:
        show(*_table(rows) if rows else ["No usage is recorded."])
        if days := [f"{name} {reply[name]}" for name in ("since", "until") if reply[name]]:
            show(f"\nWhole days in UTC, {' '.join(days)}.")


def _csv(names: list[str], rows: list[dict[str, Any]]) -> str:
    lines = [names]
    for row in rows:
        lines.append(["" if row[name] is None else _plain(row[name]) for name in names])
    return "".join(",".join(map(text_cell, line)) + "\n" for line in lines)


def _plain(value: str | float) -> str:
    """Return a cell's text. A small cost has no exponent, which not every spreadsheet reads."""
    return format(Decimal(str(value)), "f") if isinstance(value, float) else str(value)


def _cell(name: str, value: Any) -> str:
    if name == "cost":
        return f"{value:,.4f}"
    return f"{value:,}" if name in _COUNTS else value or "-"


def _table(rows: list[dict[str, Any]]) -> list[str]:
    """Return the table's lines, with a total. Nothing is cut to fit a terminal."""
    names = list(rows[0])
    total = dict.fromkeys(names, " ") | {names[0]: "total"}
    totals = {name: sum(row[name] for row in rows) for name in _COUNTS}
    cells = [[name.replace("_", " ") for name in names]] + [
        [_cell(name, row[name]) for name in names] for row in (*rows, total | totals)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if name in _COUNTS else cell.ljust(width)
            for name, cell, width in zip(names, line, widths, strict=True)
        )
        for line in cells
    ]
