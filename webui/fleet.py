"""The Fleet tab: models and workers, their load and latency, usage, and batches."""

import asyncio
import itertools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import gradio as gr
from gradio.components.native_plot import PlotData

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.page import Page
from corral.webui.routing import new_router
from corral.webui.visitor import Asker, Visitor

_USAGE_DAYS = 14
_COLOURS = ("#14b8a6", "#f59e0b", "#8b5cf6", "#ef4444", "#3b82f6", "#84cc16", "#ec4899", "#a8a29e")

router = new_router()


def fleet_tab(page: Page) -> None:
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
    page.poll("fleet", fleet, usage, batches, load, latency, legend)


@router.post("/fleet")
async def fleet_updates(visitor: Asker) -> list[Any]:
    history, *sections = await asyncio.gather(
        _history(visitor),
        _section(visitor, "Models", "/status", _draw_fleet),
        _section(visitor, "Usage", f"/usage?by=day,key&since={_USAGE_DAYS - 1}d", _draw_usage),
        _section(visitor, "Batches", "/v1/batches", _draw_batches),
    )
    models = sorted({point["model"] for point in history})
    colours = dict(zip(models, itertools.cycle(_COLOURS)))
    load = _plot(history, "load", "line", colours)
    latency = _plot(history, "first_token_p95", "point", colours)
    return [*sections, load, latency, _draw_legend(colours)]


def _plot(history: list[dict[str, Any]], column: str, mark: str, colours: dict[str, str]) -> Any:
    """Return a plot's update. Both plots span the same time, and leave room above their points."""
    points = [point for point in history if point[column] is not None]
    value = PlotData(
        columns=["time", "model", column],
        data=[[1000 * point["time"], point["model"], point[column]] for point in points],
        datatypes={"time": "temporal", "model": "nominal", column: "quantitative"},
        mark=mark,
    )
    times = [point["time"] for point in history] or [time.time()]
    top = 1.15 * max((point[column] for point in points), default=0) or 1
    span = [min(times) - 5, max(times) + 5]
    # Gradio applies these one by one, and may miss a limit that comes after the value.
    return gr.update(y_lim=[0, top], color_map=colours, x_lim=span, value=value.model_dump())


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


async def _history(visitor: Visitor) -> list[dict[str, Any]]:
    try:
        points = (await visitor.get("/status/history"))["points"]
    except CorralError:
        return []  # The sections give the cause.
    return [point | {"load": point["running"] + point["waiting"]} for point in points]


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
