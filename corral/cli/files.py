"""Reads the files that commands are given. The name `-` stands for standard input."""

import sys
from collections.abc import Collection
from pathlib import Path

from corral.errors import SetupError
from corral.records import RecordError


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
