"""`corral status`: the models and workers behind a gateway."""

import contextlib
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from corral.cli.cluster import connect
from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl
from corral.cli.printing import harmless, show_json
from corral.client.gateway import describe_workers
from corral.errors import CorralError


def status(
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    address: Annotated[
        str | None, typer.Option(help="Ask this Ray cluster instead, and list its replicas too.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    once: Annotated[
        bool, typer.Option("--once", help="Print and exit, also in a terminal.")
    ] = False,
) -> None:
    """Show the models and workers, live until Ctrl-C."""
    from corral.cli.calls import call, client_for

    client, console = client_for(url, api_key), Console()
    fetch = _from_ray(address) if address else lambda: call(client, "/status")
    report = fetch()
    if json:
        show_json(report)
    elif once or not console.is_terminal:
        console.print(_tables(report))
    else:
        with contextlib.suppress(KeyboardInterrupt), Live(_tables(report), console=console) as live:
            while True:
                time.sleep(1)
                try:
                    live.update(_tables(fetch()))
                except CorralError as error:
                    live.update(_text(error))


def _from_ray(address: str) -> Callable[[], dict[str, Any]]:
    connect(address)
    from corral.deploy import rollout

    return lambda: {
        "models": [],
        "workers": [],
        "file_errors": [],
        **(rollout.report() or {}),
        "replicas": rollout.replicas(),
    }


def _tables(report: dict[str, Any]) -> Group:
    if replicas := report.get("replicas"):
        columns = {"part": "part", "id": "replica", "node": "node", "state": "state"}
        return Group(_table(replicas, columns), "", _tables(report | {"replicas": None}))
    if not report["models"]:
        return Group("No model is registered. Start one with `corral worker MODEL`.")
    models = {
        "id": "model",
        "context_length": "context",
        "workers": "ready workers",
        "revision": "revision",
    }
    workers = {
        "id": "worker",
        **{key: key for key in ("model", "engine", "state", "running", "waiting")},
    }
    errors = [model["error"] for model in report["models"] if model["error"]]
    errors += report["file_errors"]
    rows = [model | {"workers": describe_workers(model)} for model in report["models"]]
    return Group(_table(rows, models), *map(_text, errors), "", _table(report["workers"], workers))


def _table(rows: list[dict[str, Any]], headings: dict[str, str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in headings.values():
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(_text(row[key]) for key in headings))
    return table


def _text(value: object) -> Text:
    return Text(harmless(str(value)))
