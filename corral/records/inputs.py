"""Sends records to `/tokenlen` in batches, and traces an error back to its record."""

import re
from collections.abc import Iterator, Sequence

from corral.errors import CorralError
from corral.records.record import Record

_BATCH_RECORDS = 200
_BATCH_CHARS = 1_000_000
_INPUT = re.compile(r"^inputs\[(\d+)\](: |\.)?")


def in_batches(records: Sequence[Record]) -> Iterator[list[Record]]:
    """Yield the records in batches that each make a request of a modest size."""
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text or str(record.messages))
        if len(batch) == _BATCH_RECORDS or size > _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def locate(error: CorralError) -> tuple[int | None, str]:
    """Return the index of the input that an error is about, if any, and the rest of its message."""
    found = _INPUT.match(str(error))
    return (int(found[1]), str(error)[found.end() :].strip()) if found else (None, str(error))
