"""Reads the files that commands are given. The name `-` stands for standard input."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from corral.errors import SetupError
from corral.records import Format, RecordError

KINDS_OF_FILES = "Text, JSON, JSON Lines, CSV, TSV, YAML, .xlsx or .ods; - is standard input."

InputFormat = Annotated[
    Format | None, typer.Option(help="Of the input. Default: by its ending.", case_sensitive=False)
]
Encoding = Annotated[
    str | None, typer.Option(help="For files that are not Unicode, such as cp1252.")
]
Sheet = Annotated[
    str | None, typer.Option(help="Of a workbook. Default: the only one that has the columns.")
]


def check_format_is_known(names: Collection[str], format: str | None) -> None:
    if "-" in names and not format:
        raise SetupError(
            "Standard input has no file ending to go by. Say what it holds with --format."
        )


def read_file(name: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise RecordError(f"Cannot read {name}: {error.strerror}.") from error
