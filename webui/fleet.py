"""What the Fleet tab shows: models and workers, their load and latency, usage, and batches."""

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from corral.client.gateway import describe_workers
from corral.errors import CorralError
from corral.webui import markup
from corral.webui.routing import new_router
from corral.webui.visitor import Asker, Visitor

_USAGE_DAYS = 14

router = new_router()


@router.post("/fleet")
async def report(visitor: Asker) -> dict[str, Any]:
    """Return the HTML of each section, and the points of the plots."""
    history, fleet, usage, batches = await asyncio.gather(
        _history(visitor),
        _section(visitor, "Models", _draw_fleet, "/status"),
        _section(
            visitor, "Usage", _draw_usage, f"/usage?by=day,person,key&since={_USAGE_DAYS - 1}d"
        ),
        _section(visitor, "Batches", _draw_batches, "/v1/batches", "/status"),
    )
    return {"history": history, "fleet": fleet, "usage": usage, "batches": batches}


async def _section(visitor: Visitor, title: str, draw: Callable[..., str], *paths: str) -> str:
    """Return one section's HTML. Each fails by itself, as when the gateway has no database."""
    try:
        replies = [await visitor.get(path) for path in paths]
        return markup.heading(title) + draw(*replies)
    except CorralError as error:
        return markup.heading(title) + markup.remark(visitor.explain(error))


async def _history(visitor: Visitor) -> list[dict[str, Any]]:
    try:
        points = (await visitor.get("/status/history"))["points"]
    except CorralError:
        return []  # The sections give the cause.
    return [
        {
            "time": point["time"],
            "model": point["model"],
            "load": point["running"] + point["waiting"],
            "latency": point["first_token_p95"],
        }
        for point in points
    ]


def _draw_fleet(status: dict[str, Any]) -> str:
    models = [
        (m["id"], _state(m), m["kind"], m["context_length"], describe_workers(m))
        for m in status["models"]
    ]
    columns = ("id", "model", "engine", "state", "running", "waiting")
    workers = [(*(each[name] for name in columns), _hits(each)) for each in status["workers"]]
    faults = [each["error"] for each in (*status["models"], *status["workers"]) if each["error"]]
    return (
        markup.table(["Model", "State", "Kind", "Context", "Ready workers"], models)
        + "".join(map(markup.notice, [*status["file_errors"], *faults]))
        + markup.heading("Workers")
        + markup.table(
            ["Worker", "Model", "Engine", "State", "Running", "Waiting", "Cache hits"], workers
        )
    )


def _hits(worker: dict[str, Any]) -> str:
    cached, total = worker["cached_tokens"], worker["prompt_tokens"]
    return f"{cached / total:.0%}" if total else "–"


def _state(model: dict[str, Any]) -> markup.Html:
    state = markup.text(model["state"])
    return markup.Html(f'<span class="state {state}">{state}</span>')


def _draw_usage(usage: dict[str, Any]) -> str:
    counts = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
    rows = [
        (row["day"], _caller(row), *(row[name] for name in counts))
        for row in sorted(usage["rows"], key=lambda row: row["day"], reverse=True)
    ]
    headings = ["Day", "Person", "Requests", "Prompt tokens", "Of them cached", "Answer tokens"]
    return markup.table(headings, rows) + markup.remark(
        f"These are the last {_USAGE_DAYS} days, in UTC. Only an admin key sees other people's."
    )


def _caller(row: dict[str, Any]) -> str:
    if row["person"] and row["key"]:
        return f"{row['person']} ({row['key']})"
    return str(row["person"] or row["key"] or "anyone")


def _draw_batches(listing: dict[str, Any], status: dict[str, Any]) -> str:
    if not (batches := listing["data"]):
        return markup.remark("You have no batches. Start one with corral batch, or the API.")
    headings = ["Batch", "Started (UTC)", "Model", "Status", "Progress", "", "Failed", "Why"]
    older = markup.remark(f"The newest {len(batches)} are shown.") if listing["has_more"] else ""
    served = {model["id"] for model in status["models"]}
    rows = [(*_batch_row(batch), _cause(batch, served) or "–") for batch in batches]
    return markup.table(headings, rows) + older


def _cause(batch: dict[str, Any], served: set[str]) -> str:
    """Return why a batch waits, or why it or some of its lines have failed."""
    if batch.get("waiting_for"):
        return f"It waits: {batch['waiting_for']}"
    model = batch.get("model")
    if batch["status"] == "in_progress" and model and model not in served:
        return f"It waits: {model} is not served."
    causes = []
    if batch["status"] == "expired":
        causes.append("Its time ran out.")
    if batch.get("errors"):
        causes.append(batch["errors"]["data"][0]["message"])
    if batch.get("error_file_id"):
        causes.append(f"The file {batch['error_file_id']} has each line's error.")
    return " ".join(causes)


def _batch_row(batch: dict[str, Any]) -> tuple[object, ...]:
    counts = batch["request_counts"]
    done = counts["completed"] + counts["failed"]
    return (
        batch["id"],
        f"{datetime.fromtimestamp(batch['created_at'], UTC):%Y-%m-%d %H:%M}",
        batch.get("model", "–"),
        batch["status"].replace("_", " "),
        f"{done:,} of {counts['total']:,}",
        markup.bar(done / (counts["total"] or 1)),
        counts["failed"],
    )
