"""The helper process that reads documents. A file's kind is told by its bytes, not by its name.

It is a process because parsers read untrusted files, hold the GIL, and may take gigabytes.
"""

import csv
import io
import zipfile
from xml.sax.saxutils import quoteattr

import msgspec

from corral.errors import SetupError, first_line
from corral.gateway.documents.messages import (
    Answer,
    Document,
    DocumentRefusal,
    ReadRequest,
    Unreadable,
    check_size,
)
from corral.records.decoding import decode
from corral.records.record import RecordError
from corral.records.workbooks import hidden_sheets, read_sheets
from corral.runtime.helpers import answer_questions

MAX_MEMORY = 2 * 2**30

_MAX_UNPACKED_BYTES = 2**29
_ZIP, _COMPOUND_FILE = b"PK\x03\x04", bytes.fromhex("d0cf11e0a1b11ae1")
_IMAGES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")
_KINDS = "PDF, Word (.docx), spreadsheet and text files are read"


def _read(request: ReadRequest) -> Document:
    data = request.data
    if not data:
        raise Unreadable("it is empty")
    if data.startswith(_ZIP):
        return _read_archive(request)
    if data.startswith(_COMPOUND_FILE):
        return _read_compound_file(data)
    if _is_pdf(data):
        from corral.gateway.documents.pdf import read_pdf

        return read_pdf(request)
    if data.startswith(_IMAGES):
        raise Unreadable("it is an image, so send it as one")
    if data.startswith(b"{\\rtf"):
        raise Unreadable("it is in the Rich Text Format. Save it as .docx or as a PDF")
    try:
        return Document([decode(data).rstrip("\n")])
    except RecordError:
        raise Unreadable(f"it is neither a document nor UTF-8 text. {_KINDS}") from None


def _is_pdf(data: bytes) -> bool:
    """Readers allow anything before the header, which a text may also merely mention."""
    return data.startswith(b"%PDF-") or (b"%PDF-" in data[:1024] and b"%%EOF" in data[-1024:])


def _read_archive(request: ReadRequest) -> Document:
    with zipfile.ZipFile(io.BytesIO(request.data)) as archive:
        members = {member.filename: member for member in archive.infolist()}
        kind = archive.open("mimetype").read(100) if "mimetype" in members else b""
    # Pictures and films are never unpacked.
    size = sum(each.file_size for name, each in members.items() if name.endswith((".xml", ".bin")))
    if size > _MAX_UNPACKED_BYTES:
        raise Unreadable(f"it unpacks to {size} bytes, and the limit is {_MAX_UNPACKED_BYTES}")
    folders = {name.partition("/")[0] for name in members}
    if "word" in folders:
        from corral.gateway.documents.word import read_word

        return read_word(request.data)
    if "xl" in folders or kind.endswith(b".spreadsheet"):
        has_images = any(
            name.startswith(("xl/media/", "xl/charts/", "Pictures/")) for name in members
        )
        return Document([_sheets_as_text(request.data)], has_images)
    raise Unreadable(f"it is of another kind. {_KINDS}, so save it as a PDF")


def _read_compound_file(data: bytes) -> Document:
    """Read an old Excel file. The same container holds old Word files, and all that are locked."""
    if "EncryptedPackage".encode("utf-16-le") in data:
        raise Unreadable("it is locked with a password. Save a copy without one")
    if "Workbook".encode("utf-16-le") not in data:
        raise Unreadable("it is in an old Office format. Save it as .docx or as a PDF")
    return Document([_sheets_as_text(data)])


def _sheets_as_text(data: bytes) -> str:
    """Return each visible sheet as CSV, without its empty rows."""
    text = io.StringIO()
    # An amount that stood in each of its rows would be added up several times.
    for sheet in read_sheets(data, fills_spans=False):
        text.write(f"<sheet name={quoteattr(sheet.name)}>\n")
        writer = csv.writer(text, lineterminator="\n")
        for _, cells in sheet.rows():
            if any(cells):
                writer.writerow(cells)
        text.write("</sheet>\n")
    if not text.tell():
        raise Unreadable("its sheets are empty")
    for name in hidden_sheets(data):
        text.write(f"[The hidden sheet {name} is not shown.]\n")
    return text.getvalue().removesuffix("\n")


def answer(request: ReadRequest) -> Answer:
    """Return a file's content, or why it has none."""
    try:
        document = _read(request)
        check_size(document.size, request)
    except (Unreadable, RecordError) as error:
        return DocumentRefusal(str(error).removesuffix("."))
    except ModuleNotFoundError:
        return DocumentRefusal(str(SetupError.missing_extra("reading it", "documents")))
    except MemoryError:
        raise
    except Exception as error:  # Each parser has its own errors for a broken file.
        return DocumentRefusal(f"it is damaged ({first_line(error)[:200].rstrip('.')})")
    return document


def _answer_line(line: bytes) -> object:
    return msgspec.to_builtins(answer(msgspec.json.decode(line, type=ReadRequest)))


if __name__ == "__main__":
    answer_questions(_answer_line, MAX_MEMORY)
