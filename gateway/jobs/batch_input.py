"""A batch's first stage: splits its file into rows, and fails the lines that are no requests."""

import codecs
import contextlib
import hashlib
import json
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from sqlalchemy import Connection, select

from corral.errors import InvalidRequest, quote
from corral.gateway.generation.services import Services
from corral.gateway.http.bodies import refuse_half_pairs
from corral.gateway.jobs.batch_output import encode_result, line_error
from corral.gateway.jobs.batch_state import Batch, LineError, save_batch
from corral.gateway.jobs.leases import Job, hold, set_models
from corral.gateway.storage.files import read_file
from corral.gateway.storage.tables import batch_lines, insert

_LINES_AT_ONCE = 500
_MAX_LISTED_ERRORS = 100
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.)*")')
_MAX_ID_BYTES = 2**16
_SHAPE = 'Each line is one object, such as {"custom_id": "1", "body": {...}}.'


class _Request(Struct, forbid_unknown_fields=True):
    """One line of a batch's file."""

    custom_id: str
    body: Raw
    method: str = "POST"
    url: str | None = None


class _Addressed(Struct):
    model: str | None = None


class _Line(NamedTuple):
    number: int
    body: bytes
    custom_id: str | None
    model: str | None = None
    error: LineError | None = None

    @property
    def custom_id_hash(self) -> bytes | None:
        if self.custom_id is None:
            return None
        return hashlib.sha256(self.custom_id.encode()).digest()[:16]


async def read_input(services: Services, job: Job, batch: Batch) -> None:
    """Store a row for each line, and begin the batch. It may have been tried before."""
    database = services.database.for_job(job.owner)
    longest = services.settings.limits.max_body_bytes
    most = services.settings.storage.max_batch_lines
    parts = read_file(database, batch.input_file_id, batch.input_bytes)
    models: set[str | None] = set()
    try:
        async for texts in _lines(parts, longest):
            batch.total += len(texts)
            if batch.total > most:
                raise InvalidRequest(f"The file has more than {most} lines (--max-batch-lines).")
            size = sum(len(text) for _, text in texts)
            parse = partial(_parse_all, texts, batch.endpoint, longest)
            lines = await services.job_threads.run(job.owner, size, parse)
            errors = await database.write(_add_lines, job, lines)
            models |= {line.model for line in lines if not line.error} & {None, *batch.served}
            batch.failed += len(errors)
            batch.errors += errors[: _MAX_LISTED_ERRORS - len(batch.errors)]
        if not batch.total:
            raise InvalidRequest(f"The file has no lines. {_SHAPE}")
    except InvalidRequest as error:
        batch.total = batch.failed = 0
        batch.errors = [LineError("invalid_file", str(error))]
        batch.enter("finalizing")
    else:
        # A line may leave out the model if there is only one.
        is_implied = None in models and len(batch.served) == 1
        batch.models = [name for name in batch.served if name in models or is_implied]
        batch.enter("in_progress")
    await database.write(_begin, job, batch)


async def _lines(
    parts: AsyncIterator[bytes], longest: int
) -> AsyncIterator[list[tuple[int, bytes]]]:
    """Yield the lines that are not blank with their numbers, some at a time.

    Of one that is too long, only enough is kept to tell so.
    """
    number, rest = 0, b""
    async for part in parts:
        encoding = "utf-8" if number or rest else json.detect_encoding(part)
        if not encoding.startswith("utf-8"):
            raise InvalidRequest(
                f"The file is in {encoding.upper()}, or is no text. Save it as UTF-8."
            )
        *whole, rest = (rest + part).split(b"\n")
        rest = rest[: longest + 1]
        for start in range(0, len(whole), _LINES_AT_ONCE):
            yield _numbered(whole[start : start + _LINES_AT_ONCE], number + start + 1)
        number += len(whole)
    yield _numbered([rest], number + 1)


def _numbered(texts: list[bytes], first: int) -> list[tuple[int, bytes]]:
    # Joining files leaves byte-order marks in the middle.
    numbered = enumerate(texts, first)
    return [
        (number, text) for number, text in numbered if text.removeprefix(codecs.BOM_UTF8).strip()
    ]


def _parse_all(texts: list[tuple[int, bytes]], endpoint: str, longest: int) -> list[_Line]:
    return [_parse(number, text, endpoint, longest) for number, text in texts]


def _parse(number: int, text: bytes, endpoint: str, longest: int) -> _Line:
    custom_id = _custom_id_of(text)

    def failed(code: str, problem: str, param: str | None = None) -> _Line:
        return _Line(number, b"", custom_id, error=line_error(number, code, problem, param))

    if len(text) > longest:
        return failed("body_too_large", f"it has more than {longest} bytes (--max-body-bytes).")
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        request = msgspec.json.decode(text.decode(), type=_Request)
    except UnicodeDecodeError as error:
        return failed("invalid_json_line", f"byte {error.start + 1} is not UTF-8. Save it as that.")
    except (msgspec.DecodeError, RecursionError) as error:
        try:
            refuse_half_pairs(text)
        except InvalidRequest as half:
            return failed("invalid_json_line", str(half), half.param)
        return failed("invalid_json_line", f"{str(error)[:200]}. {_SHAPE}")
    custom_id = request.custom_id
    if request.method.upper() != "POST":
        return failed("invalid_method", f"method is {quote(request.method)}, not POST.", "method")
    if request.url not in (None, endpoint):
        problem = f"url is {quote(request.url)}, but the batch's endpoint is {endpoint}."
        return failed("mismatched_url", problem, "url")
    model = None
    # Its route says what is wrong with a body.
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        model = msgspec.json.decode(request.body, type=_Addressed).model
    return _Line(number, bytes(request.body), custom_id, model)


def _custom_id_of(text: bytes) -> str | None:
    """Return the id that a line begins with, so that a client can tell whose error it is."""
    with contextlib.suppress(ValueError):
        if found := _CUSTOM_ID.search(text, endpos=_MAX_ID_BYTES):
            return msgspec.json.decode(found[1], type=str)
    return None


def _add_lines(connection: Connection, job: Job, lines: list[_Line]) -> list[LineError]:
    """Store the lines, and return the errors of those that have failed already."""
    hold(connection, job)
    columns, hashes = batch_lines.c, [line.custom_id_hash for line in lines]
    earlier = select(columns.custom_id_hash, columns.number).where(
        columns.id == job.id, columns.custom_id_hash.in_(hashes)
    )
    first_uses: dict[Any, int] = dict(connection.execute(earlier).all())
    rows, errors = [], []
    for line, digest in zip(lines, hashes, strict=True):
        error = line.error
        if not error and (first := first_uses.setdefault(digest, line.number)) != line.number:
            problem = f"custom_id {quote(line.custom_id)} is also that of line {first}."
            error = line_error(line.number, "duplicate_custom_id", problem, "custom_id")
        row: dict[str, Any] = dict.fromkeys(columns.keys())
        row |= {"id": job.id, "number": line.number, "has_failed": bool(error)}
        if error:
            errors.append(error)
            row["result"] = encode_result(line.number, line.custom_id, error=error)
        else:
            custom_id = (line.custom_id or "").encode()
            row |= {"custom_id": custom_id, "custom_id_hash": digest, "body": line.body}
        rows.append(row)
    if rows:
        connection.execute(insert(connection, batch_lines).on_conflict_do_nothing(), rows)
    return errors


def _begin(connection: Connection, job: Job, batch: Batch) -> None:
    hold(connection, job)
    set_models(connection, job, batch.models)
    save_batch(connection, batch)
