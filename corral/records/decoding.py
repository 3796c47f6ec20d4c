"""From the bytes that an editor or a spreadsheet saved to the text that its user saw."""

import codecs
import re

from corral.errors import SetupError
from corral.records.record import RecordError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LINE_END = re.compile(r"\r+\n|\r")


def decode(content: bytes, encoding: str | None) -> str:
    if content.startswith((b"PK\x03\x04", b"\x1f\x8b", b"%PDF-", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise RecordError.at(
            1, "this is an archive or a document, not text. Export it as text, CSV or JSON."
        )
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    encoding = marked or encoding or _unmarked(content)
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
    text = _LINE_END.sub("\n", text.lstrip("\ufeff").removesuffix("\x1a"))
    if "\0" in text:
        raise RecordError.at(
            text.count("\n", 0, text.index("\0")) + 1, "it holds a NUL, so it is not text."
        )
    return text


def _unmarked(content: bytes) -> str:
    """UTF-16 without a mark shows in the zero byte beside every Latin letter."""
    start = content[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
