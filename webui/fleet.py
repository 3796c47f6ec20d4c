"""The Fleet tab, and the model lists and the banner, which follow the same report."""

from typing import Any

import gradio as gr

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.errors import NO_MODEL
from corral.webui.page import NO_PROGRESS, Page


def fleet_tab(page: Page, banner: gr.HTML, timer: gr.Timer) -> None:
    """Build the Fleet tab, and refresh it, the banner and the model pickers from `/status`."""
    tables, listed = markup.panel(elem_id="fleet"), gr.State(None)
    pickers = [page.model, *page.model_pickers]

    async def refresh(key: str, before: list[str] | None, *picked: str | None) -> dict[Any, Any]:
        try:
            status = await page.status(key)
        except CorralError as error:
            asking = {page.key: gr.update(visible=True)} if error.code == "invalid_api_key" else {}
            return {banner: markup.failure(error), tables: "", **asking}
        names = [
            model["id"]
            for model in status["models"]
            if (model["workers"] or model.get("on_demand")) and model["kind"] == "generation"
        ]
        update: dict[Any, Any] = {tables: _draw(status), listed: names, banner: ""}
        if not names:
            update[banner] = markup.notice(NO_MODEL)
        elif picked[0] and picked[0] not in names:
            update[banner] = markup.notice(
                f"{picked[0]} has no ready worker. Wait, or pick another model."
            )
        if names != before:  # Only on a change, because an update closes an open list.
            defaults = [*names[:1] * 2, *names[-1:]] or [None] * len(pickers)
            for picker, value, default in zip(pickers, picked, defaults, strict=True):
                update[picker] = gr.update(choices=names, value=value or default)
        return update

    triggers = [page.blocks.load, timer.tick, page.key.submit]
    gr.on(
        triggers,
        refresh,
        [page.key, listed, *pickers],
        [banner, tables, listed, page.key, *pickers],
        **NO_PROGRESS,
    )


def _unloaded(model: dict[str, Any]) -> str:
    return "on demand" if model.get("on_demand") else "0"


def _draw(status: dict[str, Any]) -> str:
    models = [
        (m["id"], m["kind"], f"{m['context_length']:,}", m["workers"] or _unloaded(m))
        for m in status["models"]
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
    return markup.table(["Model", "Kind", "Context", "Ready workers"], models) + markup.table(
        ["Worker", "Model", "Engine", "State", "Running", "Waiting", "Cache hits"], workers
    )
