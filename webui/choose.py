"""The Choose tab: how likely the model finds each option."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from corral.client.options import with_spaces
from corral.errors import CorralError
from corral.webui import markup
from corral.webui.page import Page, component
from corral.webui.settings import lines_in
from corral.webui.visitor import Visitor

_ANSWERS, _CONTINUES = "Each answers the question", "Each continues the text"
_SHOWN_OF_PROMPT = 24
_LOW_COVERAGE = 0.1


def choose_tab(page: Page) -> None:
    model = component("picker", elem_id="choose-model")
    question = gr.Textbox(
        label="Question or text", max_lines=10, placeholder="The capital of France is"
    )
    options = gr.Textbox(label="Options", lines=3, placeholder="One on each line")
    manner = gr.Radio([_CONTINUES, _ANSWERS], value=_CONTINUES, label="How they follow")
    space = gr.Checkbox(True, label="Put a space before an option that continues the text")
    page.keep(question=question, options=options, manner=manner, space=space)
    button = gr.Button("Score", variant="primary", size="md")
    chart = markup.panel(elem_id="chart")

    async def score(
        key: str, name: str, text: str | None, listed: str | None, how: str, is_spaced: bool
    ) -> AsyncIterator[str]:
        visitor, lines = Visitor(page.gateway, key), lines_in(listed or "")
        if not (text and text.strip()):
            yield markup.notice("Question or text is empty.")
        elif not lines:
            yield markup.notice("Options is empty. Write one on each line.")
        else:
            yield markup.progress("Scoring the options…")
            body: dict[str, Any] = (
                {"messages": [{"role": "user", "content": text}], "options": lines}
                if how == _ANSWERS
                else {"prompt": text, "options": with_spaces(text, lines) if is_spaced else lines}
            )
            try:
                body["model"] = (await visitor.model(name))["id"]
                yield _draw(body, await visitor.post("/v1/choose", body))
            except CorralError as error:
                yield markup.notice(visitor.explain(error))

    page.run_on(button.click, score, [model, question, options, manner, space], chart)


def _draw(request: dict[str, Any], reply: dict[str, Any]) -> str:
    """Return the chart. Each option stands after the end of the prompt, just as it was scored."""
    prompt = request.get("prompt", "")
    stem = "…" * (len(prompt) > _SHOWN_OF_PROMPT) + prompt[-_SHOWN_OF_PROMPT:]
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
    doubt = " It would rather say something else." * (reply["coverage"] < _LOW_COVERAGE)
    legend = " The marked text was scored, and ␣ is a space."
    return f'<div class="chart">{bars}</div>{markup.remark(verdict + doubt + legend)}'
