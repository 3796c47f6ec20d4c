"""The Choose tab: how likely the model finds each option."""

import gradio as gr

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.answers import options_in
from corral.webui.errors import require_model
from corral.webui.page import NO_PROGRESS, Page

_ANSWERS, _CONTINUES = "Each answers the question", "Each continues the text"


def choose_tab(page: Page) -> None:
    question = gr.Textbox(
        label="Question or text", max_lines=10, placeholder="The capital of France is"
    )
    options = gr.Textbox(label="Options", lines=3, placeholder="One on each line")
    manner = gr.Radio([_CONTINUES, _ANSWERS], value=_CONTINUES, label="How they follow")
    button = gr.Button("Score", variant="primary", size="md")
    chart = markup.panel(elem_id="chart")

    async def score(key: str, model: str, text: str | None, listed: str | None, how: str) -> str:
        lines = options_in(listed or "")
        if not (text and text.strip() and lines):
            return markup.notice("Write a text, and at least one option.")
        if how == _ANSWERS:
            body = {"messages": [{"role": "user", "content": text}], "options": lines}
        else:
            body = {"prompt": text if text[-1].isspace() else f"{text} ", "options": lines}
        try:
            reply = await page.gateway.call(
                "/v1/choose", {"model": require_model(model), **body}, api_key=key
            )
        except CorralError as error:
            return markup.failure(error)
        bars = "".join(
            f"<span>{markup.text(option['text'])}</span>{markup.bar(option['probability'])}<span>{option['probability']:.1%}</span>"
            for option in reply["options"]
        )
        verdict = (
            f"Coverage: these options hold {reply['coverage'] * 100:.3g}% of the model's "
            "probability."
        )
        doubt = " The model would rather say something else." * (reply["coverage"] < 0.1)
        return f'<div class="chart">{bars}</div>{markup.remark(verdict + doubt)}'

    button.click(score, [page.key, page.model, question, options, manner], chart, **NO_PROGRESS)
