"""The helper process that renders Markdown and reads visitors' files.

Pygments' patterns and the parsers of JSON and CSV hold the GIL, so in a thread they would stop
every stream of the gateway that shares the UI's process.
"""

import base64
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from corral.errors import CorralError
from corral.records import Record, RecordError, read_records
from corral.records.decoding import decode
from corral.records.inputs import in_batches
from corral.records.record import make_record
from corral.runtime.helpers import answer_questions
from corral.webui.markdown import render_blocks
from corral.webui.typed import trimmed

T = TypeVar("T")

MAX_MEMORY = 2**30


class _Upload(msgspec.Struct):
    name: str
    data: bytes


def _render(text: str) -> tuple[list[str], float]:
    began = time.process_time()
    return render_blocks(text), time.process_time() - began


def _text(name: str, data: str) -> str:
    try:
        return decode(base64.b64decode(data))
    except RecordError as error:
        raise RecordError(f"{name}, {error}") from error


def _table(rows: str, plain: bool) -> tuple[int, list[str]]:
    filled = []
    for at, row in enumerate(_decode(rows, list[dict[str, str]]), 1):
        cells = {name: text if trimmed(text) else "" for name, text in row.items()}
        if any(cells.values()):
            filled.append((at, cells))
    if not filled:
        raise CorralError("Fill in a row first.")
    return _batches([make_record(row, at) for at, row in filled], plain)


def _file(upload: str, plain: bool) -> tuple[int, list[str]]:
    if not upload:
        raise CorralError("Choose a file first.")
    file = _decode(upload, _Upload)
    return _batches(read_records(file.name, file.data), plain)


def _decode(given: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(given.encode(errors="replace"), type=kind)
    except msgspec.DecodeError as error:
        raise CorralError("That is not what the page sends. Reload it.") from error


def _batches(records: list[Record], plain: bool) -> tuple[int, list[str]]:
    """Return the number of records, and each batch as JSON, to be parsed when its turn comes."""
    batches = []
    for batch in in_batches(records):
        rows = [
            (each.line, each.opening(), each.uncounted, each.as_input(plain=plain))
            for each in batch
        ]
        batches.append(json.dumps(rows, default=str))
    return len(records), batches


_TASKS: dict[str, Callable[..., Any]] = {
    "render": _render,
    "text": _text,
    "table": _table,
    "file": _file,
}


def _answer(line: bytes) -> dict[str, Any]:
    task, *arguments = json.loads(line)
    try:
        return {"result": _TASKS[task](*arguments)}
    except CorralError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    answer_questions(_answer, MAX_MEMORY)
