"""The part of the Tokens tab that says which records of a table or a file fit."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Callable

import gradio as gr
from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from corral.errors import CorralError, quote
from corral.records import Record, read_records
from corral.records.inputs import in_batches, locate
from corral.records.record import make_record
from corral.webui import markup
from corral.webui.page import Page, component
from corral.webui.streams import result_stream
from corral.webui.visitor import Asker, Visitor

_SHOWN_RECORDS = 2000

router = APIRouter()


class Form(BaseModel):
    model: str | None
    limit: str | None
    given: str | None
    """The value of `static/records.js` or `static/upload.js`."""


def fitting_section(page: Page, model: gr.HTML) -> None:
    markup.panel(value=markup.heading("Which records fit?"))
    limit = gr.Textbox(label="Limit in tokens", placeholder="The model's context", max_lines=1)
    page.keep(limit=limit)
    for kind, source in (("table", "records"), ("file", "upload")):
        with gr.Tab(f"A {kind}", render_children=True):
            fields = {"model": model, "limit": limit, "given": component(source)}
            button = gr.Button(f"Check the {kind}", variant="primary", size="md")
            page.result(f"{kind}-verdicts", f"check-{kind}", button.click, **fields)


@router.post("/check-table")
async def check_table(form: Form, visitor: Asker) -> Response:
    return result_stream(visitor, _judge(visitor, form, _in_table, "Row"))


@router.post("/check-file")
async def check_file(form: Form, visitor: Asker) -> Response:
    return result_stream(visitor, _judge(visitor, form, _in_file, "Line"))


def _read_limit(typed: str | None) -> int | None:
    if not (typed := (typed or "").strip()):
        return None
    if not (typed.isdecimal() and len(typed) < 20 and int(typed)):
        raise CorralError(
            f"Limit in tokens should be a whole number above 0; it is {quote(typed)}."
        )
    return int(typed)


def _in_table(rows: str) -> list[Record]:
    filled = [(at, row) for at, row in enumerate(json.loads(rows), 1) if any(row.values())]
    if not filled:
        raise CorralError("Fill in a row first.")
    return [make_record(row, at) for at, row in filled]


def _in_file(upload: str) -> list[Record]:
    if not upload:
        raise CorralError("Choose a file first.")
    file = json.loads(upload)
    return read_records(file["name"], base64.b64decode(file["data"]))


async def _judge(
    visitor: Visitor, form: Form, read: Callable[[str], list[Record]], place: str
) -> AsyncIterator[str]:
    """Yield the progress of reading and counting, and then the verdicts."""
    yield markup.progress("Reading the records…")
    limit, records = _read_limit(form.limit), await asyncio.to_thread(read, form.given or "")
    model, counts = await visitor.model(form.model), list[int]()
    name = model["id"]
    for batch in in_batches(records):
        done = f"Counted {len(counts):,} of {len(records):,} records…"
        yield markup.progress(done, len(counts) / len(records))
        inputs = [record.as_input(plain=not model["chat"]) for record in batch]
        try:
            reply = await visitor.post("/tokenlen", {"model": name, "inputs": inputs})
        except CorralError as error:
            index, problem = locate(error)
            if index is None:
                raise
            raise CorralError(f"{place} {batch[index].line}: {problem}") from error
        counts += [result["count"] for result in reply["results"]]
    yield _draw(records, counts, limit or model["context_length"], name, place)


def _draw(records: list[Record], counts: list[int], limit: int, model: str, place: str) -> str:
    rows = [
        (
            record.line,
            record.opening(),
            size,
            "yes" if size <= limit else f"no, {size - limit} over",
        )
        for record, size in zip(records, counts, strict=True)
    ]
    fitting = sum(size <= limit for size in counts)
    facts = f"{fitting:,} of {len(rows):,} fit in {limit:,} tokens of {model}."
    if uncounted := dict.fromkeys(name for record in records for name in record.uncounted):
        facts += f" Not counted: {', '.join(uncounted)}."
    if len(rows) > _SHOWN_RECORDS:
        rows = sorted(rows, key=lambda row: -row[2])[:_SHOWN_RECORDS]
        facts += f" The {_SHOWN_RECORDS:,} longest are shown."
    return markup.remark(facts) + markup.table([place, "Begins", "Tokens", "Fits"], rows)
