"""The Compare tab: one prompt, two models or two settings."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.answers import Answer, request_for, settings_controls
from corral.webui.page import NO_PROGRESS, Page, model_picker


def compare_tab(page: Page) -> None:
    prompt = gr.Textbox(label="Prompt for both", max_lines=10)
    with gr.Row(elem_classes="toolbar"):
        run = gr.Button("Run both", variant="primary", size="md", min_width=90)
        stop = gr.Button("Stop both", size="md", min_width=90)
    controls, panels = list[Any](), []
    with gr.Row():
        for side in "AB":
            with gr.Column(min_width=300):
                page.model_pickers.append(model_picker(f"Side {side}"))
                with gr.Accordion(f"Sampling of {side}", open=False):
                    controls += [page.model_pickers[-1], *settings_controls()]
                panels.append(markup.panel(elem_id=f"side-{side}"))

    async def compare(
        visitor: gr.Request, key: str, text: str, *values: Any
    ) -> AsyncIterator[list[str]]:
        messages, half = [{"role": "user", "content": text or ""}], len(values) // 2
        try:
            answers = [
                Answer(request_for(side[0], messages, *side[1:]))
                for side in (values[:half], values[half:])
            ]
        except CorralError as error:
            yield [markup.failure(error), ""]
            return
        async for _ in page.streams.frames(visitor, "compare", key, answers):
            yield list(map(_draw, answers))
        yield list(map(_draw, answers))

    async def halt(visitor: gr.Request) -> None:
        page.streams.stop(visitor, "compare")

    gr.on([run.click, prompt.submit], compare, [page.key, prompt, *controls], panels, **NO_PROGRESS)
    stop.click(halt, **NO_PROGRESS)


def _draw(answer: Answer) -> str:
    if not answer.error:
        return markup.answer(answer.message)
    return ("" if answer.is_empty else markup.answer(answer.message)) + markup.failure(answer.error)
