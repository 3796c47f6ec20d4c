"""Prints text so that it stays text, in a terminal and in a spreadsheet.

Commands print through this module alone, since most of what they show was written by others.
"""

import json
import re
import sys

# All control characters but the tab and the line break. Every escape sequence begins with one.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Those that json leaves as they are, line separators, and what UTF-8 cannot hold.
_UNSAFE_IN_JSON = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# Spreadsheets may skip leading space, and in East Asian locales they take the wide signs too.
_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[-=+@－＝＋＠]")
_NUMBER = re.compile(r" *[-+](\d+([.,]\d+)*|\.\d+)([eE][-+]?\d+)?%?", re.ASCII)
# Wider than the csv module's rule: a spreadsheet may also split at a semicolon or a tab, and what
# followed one would begin a cell.
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')


def harmless(text: str) -> str:
    r"""Return the text with each control character spelt out, such as `\x1b`."""
    return _CONTROL.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def show(*lines: str) -> None:
    """Print lines for a person. A pipe may end in a terminal too, so it gets the same."""
    print(*map(harmless, lines), sep="\n")  # noqa: T201


def note(line: str) -> None:
    """Print a line for a person on standard error."""
    print(harmless(line), file=sys.stderr, flush=True)  # noqa: T201


def show_data(text: str) -> None:
    """Print a piece of a command's result: exactly, unless it goes to a terminal."""
    sys.stdout.write(harmless(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def show_json(value: object) -> None:
    show(as_json(value, indent=2))


def as_json(value: object, indent: int | None = None) -> str:
    """Return JSON that has letters as they are, and an escape for every control character."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda unsafe: f"\\u{ord(unsafe[0]):04x}", text)


def text_cell(text: str) -> str:
    """Return text as a table's cell. An apostrophe keeps it from being read as a formula."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return exact_cell(text)


def exact_cell(text: str) -> str:
    """Return a table's cell that holds exactly this text."""
    if not _NEEDS_QUOTES.search(text):
        return text
    return '"{}"'.format(text.replace('"', '""'))
