"""The part of the Tokens tab that says which records of a table or a file fit."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import gradio as gr

from corral.errors import CorralError, quote
from corral.records import Record, read_records
from corral.records.inputs import in_batches, locate
from corral.records.record import make_record
from corral.webui import markup
from corral.webui.page import Page, component
from corral.webui.visitor import Visitor

_SHOWN = 2000


def fitting_section(page: Page, model: gr.HTML) -> None:
    markup.panel(value=markup.heading("Which records fit?"))
    limit = gr.Textbox(label="Limit in tokens", placeholder="The model's context", max_lines=1)
    page.keep(limit=limit)
    with gr.Tab("A table", render_children=True):
        table = component("records")
        check_table = gr.Button("Check the table", variant="primary", size="md")
        table_verdicts = markup.panel(elem_id="table-verdicts")
    with gr.Tab("A file", render_children=True):
        file = gr.File(label="Text, JSON, JSON Lines, CSV, TSV or YAML", height=150)
        check_file = gr.Button("Check the file", variant="primary", size="md")
        file_verdicts = markup.panel(elem_id="file-verdicts")

    def checker(read: Callable[[str], list[Record]], place: str) -> Callable[..., object]:
        async def check(key: str, name: str, most: str | None, given: str) -> AsyncIterator[str]:
            visitor = Visitor(page.gateway, key)
            try:
                yield markup.progress("Reading the records…")
                tokens, records = _read_limit(most), await asyncio.to_thread(read, given)
                async for shown in _judge(visitor, name, tokens, records, place):
                    yield shown
            except CorralError as error:
                yield markup.notice(visitor.explain(error))

        return check

    page.run_on(check_table.click, checker(_in_table, "Row"), [model, limit, table], table_verdicts)
    page.run_on(check_file.click, checker(_in_file, "Line"), [model, limit, file], file_verdicts)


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


def _in_file(uploaded: str | None) -> list[Record]:
    if not uploaded:
        raise CorralError("Choose a file first.")
    return read_records(Path(uploaded).name, Path(uploaded).read_bytes())


async def _judge(
    visitor: Visitor, name: str, limit: int | None, records: list[Record], place: str
) -> AsyncIterator[str]:
    """Yield the progress of counting, and then the verdicts."""
    model, counts = await visitor.model(name), list[int]()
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
    if len(rows) > _SHOWN:
        rows = sorted(rows, key=lambda row: -row[2])[:_SHOWN]
        facts += f" The {_SHOWN:,} longest are shown."
    return markup.remark(facts) + markup.table([place, "Begins", "Tokens", "Fits"], rows)
