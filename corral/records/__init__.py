"""Reads the files in which people keep prompts, conversations and question-and-answer records."""

from pathlib import Path

from corral.records.decoding import decode
from corral.records.record import Record, RecordError
from corral.records.structured import read_json, read_yaml
from corral.records.tables import read_table

__all__ = ["FORMATS", "Record", "RecordError", "read_records"]


def _read_text(text: str) -> list[Record]:
    return [Record(line=1, text=text)]


_READERS = {"text": _read_text, "json": read_json, "yaml": read_yaml, "csv": read_table}
FORMATS = tuple(_READERS)
_SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
}
# How ZIP (and so xlsx and docx), gzip, PDF, Parquet and old Office files begin.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"%PDF-", b"PAR1", b"\xd0\xcf\x11\xe0")


def read_records(
    name: str, content: bytes, format: str | None = None, encoding: str | None = None
) -> list[Record]:
    """Return the records of the file called `name`. A file of an unknown kind is one text."""
    if content.startswith(_BINARY_SIGNATURES):
        raise RecordError(
            f"{name}, line 1: this is an archive or a document, not text. "
            "Export it as text, CSV or JSON."
        )
    read = _READERS[format or _SUFFIXES.get(Path(name).suffix.lower(), "text")]
    try:
        records = read(decode(content, encoding))
    except RecordError as error:
        raise RecordError(f"{name}, {error}") from error
    except RecursionError as error:
        raise RecordError(f"{name} is nested too deeply to be a file of records.") from error
    if not records:
        raise RecordError(f"{name} holds no records.")
    return records
