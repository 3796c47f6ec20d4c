"""The Fleet tab: models and workers, their load and latency, usage, and batches."""

import asyncio
import itertools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import gradio as gr
import pandas as pd

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.page import Page, component
from corral.webui.visitor import Visitor

_USAGE_DAYS = 14
_COLOURS = ("#14b8a6", "#f59e0b", "#8b5cf6", "#ef4444", "#3b82f6", "#84cc16", "#ec4899", "#a8a29e")


def fleet_tab(page: Page) -> None:
    ticker = component("ticker")
    fleet = markup.panel(elem_id="fleet")
    shared: dict[str, Any] = {"x": "time", "x_title": "Time", "color": "model"}
    shared |= {"height": 300, "min_width": 300}
    with gr.Row():
        load = gr.LinePlot(
            y="load", label="Load", y_title="Running or waiting", elem_id="load", **shared
        )
        latency = gr.ScatterPlot(
            y="first_token_p95",
            label="Time to first token",
            y_title="Seconds, p95",
            elem_id="latency",
            **shared,
        )
    legend, usage, batches = (markup.panel(elem_id=id) for id in ("legend", "usage", "batches"))

    async def refresh(key: str) -> list[Any]:
        visitor = Visitor(page.gateway, key)
        history, *sections = await asyncio.gather(
            _history(visitor),
            _section(visitor, "Models", "/status", _draw_fleet),
            _section(visitor, "Usage", f"/usage?by=day,key&since={_USAGE_DAYS - 1}d", _draw_usage),
            _section(visitor, "Batches", "/v1/batches", _draw_batches),
        )
        colours = dict(zip(sorted(set(history["model"])), itertools.cycle(_COLOURS)))
        plots = (_plot(history, column, colours) for column in (load.y, latency.y))
        return [*sections, *plots, _draw_legend(colours)]

    outputs: list[Any] = [fleet, usage, batches, load, latency, legend]
    ticker.change(refresh, page.key, outputs, show_progress="hidden")


def _plot(history: pd.DataFrame, column: str | None, colours: dict[str, str]) -> Any:
    """Return a plot's update. Both plots span the same time, and leave room above their points."""
    points = history[["time", "model", column]].dropna()
    times = [moment.timestamp() for moment in history["time"]] or [time.time()]
    top = 1.15 * max(points[column], default=0) or 1
    span = [min(times) - 5, max(times) + 5]
    return gr.update(value=points, color_map=colours, x_lim=span, y_lim=[0, top])


def _draw_legend(colours: dict[str, str]) -> str:
    entries = "".join(
        f'<span><span style="color: {colour}">●</span> {markup.text(model)}</span>'
        for model, colour in colours.items()
    )
    return f'<div class="legend">{entries}</div>'


async def _section(visitor: Visitor, title: str, path: str, draw: Callable[[Any], str]) -> str:
    """Return one section's HTML. Each fails by itself, as when the gateway has no database."""
    try:
        return markup.heading(title) + draw(await visitor.get(path))
    except CorralError as error:
        return markup.heading(title) + markup.remark(visitor.explain(error))


async def _history(visitor: Visitor) -> pd.DataFrame:
    try:
        points = (await visitor.get("/status/history"))["points"]
    except CorralError:
        points = []  # The sections give the cause.
    table = pd.DataFrame(points, columns=["time", "model", "running", "waiting", "first_token_p95"])
    return table.assign(
        time=pd.to_datetime(table["time"], unit="s", utc=True),
        load=table["running"] + table["waiting"],
    )


def _draw_fleet(status: dict[str, Any]) -> str:
    models = [
        (m["id"], _state(m), m["kind"], m["context_length"], m["workers"]) for m in status["models"]
    ]
    workers = [
        (
            *(worker[name] for name in ("id", "model", "engine", "state", "running", "waiting")),
            f"{worker['cached_tokens'] / worker['prompt_tokens']:.0%}"
            if worker["prompt_tokens"]
            else "–",
        )
        for worker in status["workers"]
    ]
    faults = [each["error"] for each in (*status["models"], *status["workers"]) if each["error"]]
    return (
        markup.table(["Model", "State", "Kind", "Context", "Ready workers"], models)
        + "".join(map(markup.notice, faults))
        + markup.heading("Workers")
        + markup.table(
            ["Worker", "Model", "Engine", "State", "Running", "Waiting", "Cache hits"], workers
        )
    )


def _state(model: dict[str, Any]) -> markup.Html:
    # A gateway of the first release reports no state.
    state = markup.text(model.get("state") or ("ready" if model["workers"] else "unavailable"))
    return markup.Html(f'<span class="state {state}">{state}</span>')


def _draw_usage(usage: dict[str, Any]) -> str:
    counts = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
    rows = [
        (row["day"], row["key"] or "anyone", *(row[name] for name in counts))
        for row in sorted(usage["rows"], key=lambda row: row["day"], reverse=True)
    ]
    headings = ["Day", "Person", "Requests", "Prompt tokens", "Of them cached", "Answer tokens"]
    return markup.table(headings, rows) + markup.remark(
        f"These are the last {_USAGE_DAYS} days, in UTC. Only an admin key sees other people's."
    )


def _draw_batches(listing: dict[str, Any]) -> str:
    if not (batches := listing["data"]):
        return markup.remark("You have no batches. Start one with corral batch, or the API.")
    headings = ["Batch", "Started (UTC)", "Model", "Status", "Progress", "", "Failed"]
    older = markup.remark(f"The newest {len(batches)} are shown.") if listing["has_more"] else ""
    return markup.table(headings, map(_batch_row, batches)) + older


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
