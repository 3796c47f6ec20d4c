"""The Tokens tab: how a text is split, and which records fit."""

import asyncio
import json
from pathlib import Path
from typing import Any

import gradio as gr

from corral.errors import CorralError
from corral.records import Record, read_records
from corral.records.record import make_record
from corral.webui import markup
from corral.webui.errors import require_model
from corral.webui.page import NO_PROGRESS, Page

_SHOWN = 2000
_BATCH = 500


def tokens_tab(page: Page) -> None:
    gateway = page.gateway
    source = gr.Textbox(
        label="Text to split",
        lines=4,
        max_lines=14,
        placeholder="Any text, or a conversation as a JSON list",
    )
    reading = gr.Radio(
        ["Raw text", "One user turn", "Conversation (JSON)"], value="Raw text", label="Read it as"
    )
    split = markup.panel(elem_id="split")
    gr.HTML("<h3>Which records fit?</h3>")
    rows = gr.Dataframe(
        [["", "", ""]],
        headers=["context", "question", "answer"],
        type="array",
        interactive=True,
        wrap=True,
    )
    with gr.Row(elem_classes="toolbar"):
        limit = gr.Number(
            None,
            precision=0,
            placeholder="Limit in tokens (default: the context)",
            label="Limit",
            container=False,
            scale=2,
        )
        check = gr.Button("Check the table", variant="primary", size="md", min_width=140)
        upload = gr.UploadButton("Check a file", size="md", min_width=140)
    verdicts = markup.panel(elem_id="verdicts")

    async def describe(key: str, model: str) -> dict[str, Any]:
        name = require_model(model)
        known = {each["id"]: each for each in (await page.status(key))["models"]}
        if name not in known:
            raise CorralError(f"The model {name} is not served.")
        return dict(known[name])

    async def tokenize(key: str, model: str, text: str, kind: str) -> str:
        if not text:
            return ""
        try:
            body = _input(text, kind) | {
                "model": require_model(model),
                "with_pieces": True,
                "return_token_strs": False,
            }
            return _draw_tokens(
                await gateway.call("/tokenize", body, api_key=key),
                (await describe(key, model))["stop_ids"],
            )
        except CorralError as error:
            return markup.failure(error)

    async def judge(key: str, model: str, most: int | None, records: list[Record]) -> str:
        if not records:
            raise CorralError("Fill in a row first.")
        known, counts = await describe(key, model), list[int]()
        for start in range(0, len(records), _BATCH):
            inputs = [
                record.as_input(plain=not known["chat"])
                for record in records[start : start + _BATCH]
            ]
            reply = await gateway.call("/tokenlen", {"model": model, "inputs": inputs}, api_key=key)
            counts += [result["count"] for result in reply["results"]]
        return _draw_verdicts(records, counts, most or known["context_length"])

    async def check_table(key: str, model: str, most: int | None, table: list[list[Any]]) -> str:
        names = ("context", "question", "answer")
        cells = [dict(zip(names, (str(cell or "") for cell in row), strict=False)) for row in table]
        try:
            return await judge(
                key,
                model,
                most,
                [make_record(row, at) for at, row in enumerate(cells, 1) if any(row.values())],
            )
        except CorralError as error:
            return markup.failure(error)

    async def check_file(key: str, model: str, most: int | None, uploaded: str) -> str:
        path = Path(uploaded)
        try:
            return await judge(
                key,
                model,
                most,
                await asyncio.to_thread(lambda: read_records(path.name, path.read_bytes())),
            )
        except CorralError as error:
            return markup.failure(error)

    changes = [source.change, reading.change, page.model.change]
    gr.on(
        changes,
        tokenize,
        [page.key, page.model, source, reading],
        split,
        trigger_mode="always_last",
        **NO_PROGRESS,
    )
    check.click(check_table, [page.key, page.model, limit, rows], verdicts, **NO_PROGRESS)
    upload.upload(check_file, [page.key, page.model, limit, upload], verdicts, **NO_PROGRESS)


def _input(text: str, kind: str) -> dict[str, Any]:
    if kind == "Raw text":
        return {"prompt": text}
    if kind == "One user turn":
        return {"messages": [{"role": "user", "content": text}]}
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CorralError(f"That is not valid JSON: {error}.") from error
    return parsed if isinstance(parsed, dict) else {"messages": parsed}


def _draw_tokens(reply: dict[str, Any], stop_ids: list[int]) -> str:
    tokens = "".join(
        f'<span class="token{" stop" * (token in stop_ids)}">'
        f"<span>{markup.text(piece.replace(chr(10), '↵')) or '⋯'}</span><small>{token}</small>"
        f"</span>{'<br>' * piece.endswith(chr(10))}"
        for token, piece in zip(reply["tokens"][:_SHOWN], reply["pieces"], strict=False)
    )
    facts = (
        f"{reply['count']:,} of {reply['max_model_len']:,} tokens · stop ids: "
        f"{', '.join(map(str, stop_ids))}"
    )
    facts += f" · the first {_SHOWN:,} are shown" * (reply["count"] > _SHOWN)
    prompt = markup.text("".join(reply["pieces"]))
    return (
        f"{markup.remark(facts)}<div>{tokens}</div><details><summary>Rendered prompt</summary>"
        f'<pre class="data">{prompt}</pre></details>'
    )


def _draw_verdicts(records: list[Record], counts: list[int], limit: int) -> str:
    rows = [
        (number, record.opening(), count, "yes" if count <= limit else f"no, {count - limit} over")
        for number, (record, count) in enumerate(zip(records, counts, strict=True), 1)
    ]
    facts = f"{sum(count <= limit for count in counts):,} of {len(rows):,} fit in {limit:,} tokens."
    if uncounted := dict.fromkeys(name for record in records for name in record.uncounted):
        facts += f" Not counted: {', '.join(uncounted)}."
    if len(rows) > _SHOWN:
        rows = sorted(rows, key=lambda row: -row[2])[:_SHOWN]
        facts += f" The {_SHOWN:,} longest are shown."
    return markup.remark(facts) + markup.table(["Record", "Begins", "Tokens", "Fits"], rows)
