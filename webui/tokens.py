"""The Tokens tab: how a text is split, and below that, which records fit."""

import json
from typing import Any

import gradio as gr

from corral.errors import CorralError
from corral.webui import markup
from corral.webui.fitting import fitting_section
from corral.webui.page import Page, component
from corral.webui.visitor import Visitor

_SHOWN = 2000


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
    split = markup.panel(elem_id="split")
    fitting_section(page, model)

    async def tokenize(key: str, name: str, text: str, kind: str) -> str:
        if not text:
            return ""
        visitor = Visitor(page.gateway, key)
        try:
            known = await visitor.model(name)
            options = {"model": name, "with_pieces": True, "return_token_strs": False}
            return _draw(await visitor.post("/tokenize", _input(text, kind) | options), known)
        except CorralError as error:
            return markup.notice(visitor.explain(error))

    inputs: list[Any] = [page.key, model, source, reading]
    changes = [each.change for each in inputs]
    gr.on(changes, tokenize, inputs, split, trigger_mode="always_last", show_progress="minimal")


def _input(text: str, kind: str) -> dict[str, Any]:
    if kind == "Raw text":
        return {"prompt": text}
    if kind == "One user turn":
        return {"messages": [{"role": "user", "content": text}]}
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorralError(f"Text to split is not valid JSON: {error}.") from error
    return parsed if isinstance(parsed, dict) else {"messages": parsed}


def _draw(reply: dict[str, Any], model: dict[str, Any]) -> str:
    stop_ids = model["stop_ids"]
    tokens = "".join(
        f'<span class="piece{" stop" * (token in stop_ids)}">'
        f"<span>{markup.text(piece.replace(chr(10), '↵')) or '⋯'}</span><small>{token}</small>"
        f"</span>{'<br>' * piece.endswith(chr(10))}"
        for token, piece in zip(reply["tokens"][:_SHOWN], reply["pieces"], strict=False)
    )
    facts = (
        f"{reply['count']:,} of {reply['max_model_len']:,} tokens of {model['id']} · stop ids: "
        f"{', '.join(map(str, stop_ids))}"
    )
    facts += f" · the first {_SHOWN:,} are shown" * (reply["count"] > _SHOWN)
    prompt = markup.text("".join(reply["pieces"]))
    return (
        f"{markup.remark(facts)}<div>{tokens}</div><details><summary>Rendered prompt</summary>"
        f'<pre class="data">{prompt}</pre></details>'
    )
