"""The Choose tab: how likely the model finds each option."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr
from pydantic import BaseModel
from starlette.responses import Response

from corral.client.gateway import with_spaces
from corral.errors import CorralError
from corral.webui import markup
from corral.webui.page import Page, component
from corral.webui.routing import new_router, result_stream
from corral.webui.typed import lines_in, trimmed, trimmed_end
from corral.webui.visitor import Asker, Visitor

_ANSWERS, _CONTINUES = "Each answers the question", "Each continues the text"
_SHOWN_OF_PROMPT = 24
_LOW_COVERAGE = 0.1

router = new_router()


class Form(BaseModel):
    model: str | None
    question: str | None
    options: str | None
    manner: str
    space: bool


def choose_tab(page: Page) -> None:
    model = component("picker", elem_id="choose-model")
    question = gr.Textbox(
        label="Question or text", max_lines=10, placeholder="The capital of France is"
    )
    options = gr.Textbox(label="Options", lines=3, placeholder="One on each line")
    manner = gr.Radio([_CONTINUES, _ANSWERS], value=_CONTINUES, label="How they follow")
    space = gr.Checkbox(True, label="Put a space before an option that continues the text")
    fields: dict[str, Any] = {"question": question, "options": options}
    fields |= {"manner": manner, "space": space}
    page.keep(**fields)
    button = gr.Button("Score", variant="primary", size="md")
    page.result("chart", "score", button.click, model=model, **fields)


@router.post("/score")
async def score(form: Form, visitor: Asker) -> Response:
    return result_stream(visitor, _score(visitor, form))


async def _score(visitor: Visitor, form: Form) -> AsyncIterator[str]:
    text, lines = form.question or "", lines_in(form.options or "")
    if not trimmed(text):
        raise CorralError("Question or text is empty.")
    if not lines:
        raise CorralError("Options is empty. Write one on each line.")
    yield markup.progress("Scoring the options…")
    options = [trimmed(line) for line in lines]
    body: dict[str, Any]
    if form.manner == _ANSWERS:
        body = {"messages": [{"role": "user", "content": trimmed_end(text)}], "options": options}
    elif form.space:
        prompt = trimmed_end(text)
        body = {"prompt": prompt, "options": with_spaces(prompt, options)}
    else:  # Whoever turns the space off places their own.
        body = {"prompt": text, "options": lines}
    body["model"] = (await visitor.model(form.model))["id"]
    yield _draw(body, await visitor.post("/v1/choose", body))


def _draw(request: dict[str, Any], reply: dict[str, Any]) -> str:
    """Return the chart. Each option stands after the end of the prompt, just as it was scored."""
    prompt = request.get("prompt", "")
    stem = f"…{prompt[-_SHOWN_OF_PROMPT:]}" if len(prompt) > _SHOWN_OF_PROMPT else prompt
    said = trimmed_end(stem)
    stem = said + stem[len(said) :].replace(" ", "␣").replace("\n", "↵")
    bars = "".join(
        f'<span class="scored">{markup.text(stem)}'
        f"<mark>{markup.text(option['text'].replace(' ', '␣'))}</mark></span>"
        f"{markup.bar(option['probability'])}<span>{option['probability']:.1%}</span>"
        for option in reply["options"]
    )
    verdict = (
        f"Coverage: these options hold {reply['coverage'] * 100:.3g}% of the probability of "
        f"{request['model']}."
    )
    if reply["coverage"] < _LOW_COVERAGE:
        verdict += " It would rather say something else."
    verdict += " The marked text was scored, and ␣ is a space."
    return f'<div class="chart">{bars}</div>{markup.remark(verdict)}'
