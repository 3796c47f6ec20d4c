"""Writes the output file, as JSON Lines, CSV or TSV."""

import contextlib
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from corral.cli.batch.template import as_text
from corral.cli.printing import exact_cell, text_cell
from corral.errors import SetupError
from corral.records.exact_json import to_json_line

_DELIMITERS = {".jsonl": None, ".ndjson": None, ".csv": ",", ".tsv": "\t"}


class OutputFile:
    """The file that --output names. Making one checks that it can be written."""

    def __init__(self, name: str, input_name: str) -> None:
        self.name = name
        suffix = Path(name).suffix.lower()
        if suffix not in _DELIMITERS:
            raise SetupError(
                f"--output {name} should end in one of {', '.join(_DELIMITERS)}, "
                "which says what to write."
            )
        self._delimiter = _DELIMITERS[suffix]
        self.is_table = self._delimiter is not None
        self._path = Path(os.path.realpath(name))
        self._temporary = self._path.with_name(f".corral-batch-{os.getpid()}.tmp")
        with self._explaining("Pass another --output."):
            if self._path.exists():
                if _is_input(self._path, input_name):
                    raise SetupError(f"--output {name} is the input file. Choose another name.")
                if not (self._path.is_file() and os.access(self._path, os.W_OK)):
                    raise SetupError(f"--output {name} is read-only or not a file. Pass another.")
            self._temporary.touch()

    def write(
        self,
        header: list[str],
        rows: Iterable[Mapping[str, Any]],
        *,
        byte_order_mark: bool,
        exact: Collection[str] = (),
        with_semicolons: bool = False,
    ) -> None:
        """Replace the file in one step, so that it is never half written.

        In a table, only the columns in `exact` may hold what a spreadsheet takes for a formula.
        """
        lines: Iterable[str]
        if self._delimiter is None:
            lines = map(to_json_line, rows)
        else:
            delimiter = ";" if with_semicolons and self._delimiter == "," else self._delimiter
            lines = _table_lines(header, rows, delimiter, exact)
        encoding = "utf-8-sig" if byte_order_mark and self.is_table else "utf-8"
        with self._explaining("The gateway keeps the answers: mend that, and run this again."):
            with self._temporary.open(
                "w", encoding=encoding, errors="backslashreplace", newline=""
            ) as file:
                if self._path.exists():
                    shutil.copymode(self._path, self._temporary)
                file.writelines(lines)
            self._temporary.replace(self._path)

    @contextlib.contextmanager
    def _explaining(self, remedy: str) -> Iterator[None]:
        """Turn the system's error into a message, and leave no temporary file behind."""
        try:
            yield
        except OSError as error:
            raise SetupError(f"Cannot write {self.name}: {error.strerror}. {remedy}") from error
        finally:
            with contextlib.suppress(OSError):
                self._temporary.unlink()


def _is_input(path: Path, input_name: str) -> bool:
    try:
        source = os.fstat(sys.stdin.fileno()) if input_name == "-" else Path(input_name).stat()
    except OSError:
        return False
    return os.path.samestat(source, path.stat())


def _table_lines(
    header: list[str], rows: Iterable[Mapping[str, Any]], delimiter: str, exact: Collection[str]
) -> Iterator[str]:
    writers = {name: exact_cell if name in exact else text_cell for name in header}
    yield delimiter.join(writers[name](name) for name in header) + "\r\n"
    for row in rows:
        cells = (writers[name](as_text(row.get(name))) for name in header)
        yield delimiter.join(cells) + "\r\n"
