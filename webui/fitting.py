"""The part of the Tokens tab that says which records of a table or a file fit."""

from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

import gradio as gr
from pydantic import BaseModel
from starlette.responses import Response

from corral.errors import CorralError, quote
from corral.records.inputs import locate
from corral.webui import markup
from corral.webui.page import Page, component
from corral.webui.parsers import RecordToCount
from corral.webui.routing import new_router, result_stream
from corral.webui.typed import trimmed
from corral.webui.visitor import Asker, Visitor

_SHOWN_RECORDS = 2000

router = new_router()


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
    return result_stream(visitor, _judge(visitor, form, "table", "Row"))


@router.post("/check-file")
async def check_file(form: Form, visitor: Asker) -> Response:
    return result_stream(visitor, _judge(visitor, form, "file", "Line"))


def _read_limit(typed: str | None) -> int | None:
    typed = trimmed(typed or "")
    if not typed:
        return None
    if not (typed.isdecimal() and len(typed) < 20 and int(typed)):
        raise CorralError(
            f"Limit in tokens should be a whole number above 0; it is {quote(typed)}."
        )
    return int(typed)


class _Counted(NamedTuple):
    line: int
    opening: str
    tokens: int


class _Tally:
    """The verdicts on a file's records. Of a long file, only the longest records are kept."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = self.fitting = 0
        self.uncounted: dict[str, None] = {}
        self.shown: list[_Counted] = []

    def add(self, records: list[RecordToCount], counts: list[int]) -> None:
        for record, tokens in zip(records, counts, strict=True):
            self.total += 1
            self.fitting += tokens <= self.limit
            self.uncounted |= dict.fromkeys(record.uncounted)
            self.shown.append(_Counted(record.line, record.opening, tokens))
        if self.total > _SHOWN_RECORDS:
            self.shown = sorted(self.shown, key=lambda each: -each.tokens)[:_SHOWN_RECORDS]


async def _judge(
    visitor: Visitor, form: Form, kind: Literal["table", "file"], place: str
) -> AsyncIterator[str]:
    """Yield the progress of reading and counting, and then the verdicts."""
    yield markup.progress("Reading the records…")
    limit = _read_limit(form.limit)
    model = await visitor.model(form.model)
    total, batches = await visitor.parsers.records(
        visitor.tenant, kind, form.given or "", plain=not model["chat"]
    )
    tally = _Tally(limit or model["context_length"])
    for batch in batches:
        yield markup.progress(f"Counted {tally.total:,} of {total:,} records…", tally.total / total)
        inputs = [record.input for record in batch]
        try:
            reply = await visitor.post("/tokenlen", {"model": model["id"], "inputs": inputs})
        except CorralError as error:
            index, problem = locate(error)
            if index is None:
                raise
            raise CorralError(f"{place} {batch[index].line}: {problem}") from error
        tally.add(batch, [result["count"] for result in reply["results"]])
    yield _draw(tally, model["id"], place)


def _draw(tally: _Tally, model: str, place: str) -> str:
    limit = tally.limit
    facts = f"{tally.fitting:,} of {tally.total:,} fit in {limit:,} tokens of {model}."
    if tally.uncounted:
        facts += f" Not counted: {', '.join(tally.uncounted)}."
    if tally.total > _SHOWN_RECORDS:
        facts += f" The {_SHOWN_RECORDS:,} longest are shown."
    rows = [
        (*each, "yes" if each.tokens <= limit else f"no, {each.tokens - limit} over")
        for each in tally.shown
    ]
    return markup.remark(facts) + markup.table([place, "Begins", "Tokens", "Fits"], rows)
