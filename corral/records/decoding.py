"""Turns the bytes that an editor or a spreadsheet saved into the text that its user saw."""

import json
import re

from corral.errors import SetupError
from corral.records.record import RecordError

_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
# How ZIP (and so xlsx and docx), gzip, PDF, Parquet and old Office files begin.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"%PDF-", b"PAR1", b"\xd0\xcf\x11\xe0")
# A run of carriage returns is read only from its start, or a long one would take quadratic time.
_LINE_END = re.compile(r"(?<!\r)\r++\n|\r")
# Without spaces and line ends, UTF-16 has no NUL, but it has other bytes that no text does.
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x19]")


def decode(content: bytes, encoding: str | None = None) -> str:
    """Return a file's text with Unix line ends. A byte-order mark outranks `encoding`."""
    if content.startswith(_BINARY_SIGNATURES):
        raise RecordError.at(
            1, "this is an archive or a document, not text. Export it as text, CSV or JSON."
        )
    # No statistical detector is used, because those take some short files for UTF-16.
    detected = json.detect_encoding(content)
    is_guess = not encoding and detected not in _WITH_BYTE_ORDER_MARK
    if not encoding or detected in _WITH_BYTE_ORDER_MARK:
        encoding = detected.removesuffix("-sig")
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise SetupError(f"--encoding {encoding} is not a text encoding; cp1252 is one.") from error
    except UnicodeDecodeError as error:
        # Old code pages all decode without an error, and differently, so none is guessed.
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise RecordError.at(
            line,
            f"the byte 0x{content[error.start]:02X} is not {encoding}. "
            "Save the file as UTF-8, or name its encoding, as in --encoding cp1252.",
        ) from error
    text = with_unix_line_ends(text.lstrip("\ufeff").removesuffix("\x1a"))
    if "\0" in text:
        raise RecordError.at(
            text.count("\n", 0, text.index("\0")) + 1,
            "it holds a NUL, so it is not text, or it needs an --encoding such as utf-16-le.",
        )
    if is_guess:
        _check_guess(text, encoding)
    return text


def with_unix_line_ends(text: str) -> str:
    return _LINE_END.sub("\n", text)


def _check_guess(text: str, encoding: str) -> None:
    """Refuse UTF-16 without a byte-order mark that may have been read as something else."""
    if encoding == "utf-8":
        is_doubtful = bool(_CONTROL.search(text, 0, 20))
    else:  # In the wrong byte order, a text has neither spaces nor line ends.
        is_doubtful = not (" " in text or "\n" in text or text.isascii())
    if is_doubtful:
        raise RecordError.at(
            1,
            "this may be UTF-16 without a byte-order mark. Save the file as UTF-8, or name its "
            "encoding, as in --encoding utf-16-le.",
        )
