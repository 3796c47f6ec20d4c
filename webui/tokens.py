"""The Tokens tab: how a text is split, and below that, which records fit."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr
from pydantic import BaseModel
from starlette.responses import Response

from corral.webui import markup
from corral.webui.fitting import fitting_section
from corral.webui.page import Page, component
from corral.webui.routing import new_router, result_stream
from corral.webui.typed import trimmed
from corral.webui.visitor import Asker, Visitor

_SHOWN_TOKENS = 2000

router = new_router()


class Form(BaseModel):
    model: str | None
    source: str | None
    reading: str


def tokens_tab(page: Page) -> None:
    model = component("picker", elem_id="tokens-model")
    source = gr.Textbox(
        label="Text to split",
        lines=4,
        max_lines=14,
        placeholder="Any text, or a conversation as a JSON list",
    )
    reading = gr.Radio(
        ["Raw text", "One user turn", "Conversation (JSON)"], value="Raw text", label="Read it as"
    )
    page.keep(source=source, reading=reading)
    page.live_result("split", "split", model=model, source=source, reading=reading)
    fitting_section(page, model)


@router.post("/split")
async def split(form: Form, visitor: Asker) -> Response:
    return result_stream(visitor, _split(visitor, form))


async def _split(visitor: Visitor, form: Form) -> AsyncIterator[str]:
    if not form.source:
        yield ""
        return
    known = await visitor.model(form.model)
    given = _input(visitor, form.source, form.reading)
    options = {"model": form.model, "with_pieces": True, "return_token_strs": False}
    yield _draw(await visitor.post("/tokenize", given | options), known)


def _input(visitor: Visitor, text: str, kind: str) -> dict[str, Any]:
    if kind == "Raw text":
        return {"prompt": text}
    if kind == "One user turn":
        return {"messages": [{"role": "user", "content": text}]}
    parsed = visitor.read_json(trimmed(text), "Text to split")
    if not isinstance(parsed, dict):
        return {"messages": parsed}
    # The route would take the content of a single message for a raw prompt.
    return parsed if "messages" in parsed else {"messages": [parsed]}


def _token(token: int, piece: str, *, is_stop: bool) -> str:
    classes = "piece stop" if is_stop else "piece"
    text = markup.text(piece.replace("\n", "↵")) or "⋯"
    html = f'<span class="{classes}"><span>{text}</span><small>{token}</small></span>'
    return f"{html}<br>" if piece.endswith("\n") else html


def _draw(reply: dict[str, Any], model: dict[str, Any]) -> str:
    stop_ids = model["stop_ids"]
    shown = zip(reply["tokens"][:_SHOWN_TOKENS], reply["pieces"], strict=False)
    tokens = "".join(_token(token, piece, is_stop=token in stop_ids) for token, piece in shown)
    facts = (
        f"{reply['count']:,} of {reply['max_model_len']:,} tokens of {model['id']} · stop ids: "
        f"{', '.join(map(str, stop_ids))}"
    )
    if reply["count"] > _SHOWN_TOKENS:
        facts += f" · the first {_SHOWN_TOKENS:,} are shown"
    prompt = markup.text("".join(reply["pieces"]))
    return (
        f"{markup.remark(facts)}<div>{tokens}</div><details><summary>Rendered prompt</summary>"
        f'<pre class="data">{prompt}</pre></details>'
    )
