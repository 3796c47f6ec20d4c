"""`corral count`: whether each record of a file fits a model's context."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from corral.cli.files import (
    KINDS_OF_FILES,
    Encoding,
    InputFormat,
    Sheet,
    check_format_is_known,
    read_file,
)
from corral.cli.flags import ApiKey
from corral.cli.printing import note, show, show_json
from corral.errors import CorralError, SetupError
from corral.records import Record, RecordError, read_records
from corral.records.inputs import in_batches, locate
from corral.settings import DEFAULT_MODEL, ProfileSettings

if TYPE_CHECKING:
    from corral.cli.counters import Counter


def count(
    profile: ProfileSettings,
    files: Annotated[list[str], typer.Argument(help=KINDS_OF_FILES)],
    url: Annotated[
        str | None, typer.Option(help="Ask this gateway. Default: load the tokenizer here.")
    ] = None,
    api_key: ApiKey = None,
    model: Annotated[
        str | None, typer.Option(help=f"Default: the gateway's only one, or {DEFAULT_MODEL}.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Tokens that fit. Default: the model's context.")
    ] = None,
    plain: Annotated[
        bool, typer.Option("--plain", help="Count questions and answers without the chat template.")
    ] = False,
    format: InputFormat = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Count each record's tokens. Exits 1 if one is over the limit, and 2 on an error."""
    from corral.cli.calls import client_for
    from corral.cli.counters import LocalCounter, RemoteCounter

    if url and profile != ProfileSettings():
        raise SetupError(
            "With --url, the gateway's own template is used. Leave out the flags that change it."
        )
    check_format_is_known(files, format)
    errors: list[RecordError] = []
    contents = []
    for name in files:
        with _noting(errors):
            records = read_records(name, read_file(name), format, encoding, sheet=sheet)
            contents.append((name, records))
    if not contents:
        raise typer.Exit(2)
    counter = (
        RemoteCounter(client_for(url, api_key), model)
        if url
        else LocalCounter.open(model or DEFAULT_MODEL, profile)
    )
    limit = limit or counter.context_length
    rows: list[dict[str, Any]] = []
    with contextlib.closing(counter):
        for name, records in contents:
            with _noting(errors):
                rows += _rows(counter, name, records, limit, plain or not counter.has_template)
    if not rows:
        raise typer.Exit(2)
    over = sum(not row["fits"] for row in rows)
    with contextlib.suppress(BrokenPipeError):  # `| head` must not change the exit code.
        if json:
            report = {"model": counter.model, "limit": limit, "over": over, "records": rows}
            report |= {"errors": list(map(str, errors))} if errors else {}
            show_json(report)
        else:
            show(*_table(rows))
            show(f"\n{len(rows) - over} of {len(rows)} fit in {limit} tokens of {counter.model}.")
    if errors:
        note(f"{len(errors)} of {len(files)} files could not be counted.")
    raise typer.Exit(2 if errors else 1 if over else 0)


@contextlib.contextmanager
def _noting(errors: list[RecordError]) -> Iterator[None]:
    """Print and keep the error of one file, so that the other files are still counted."""
    try:
        yield
    except RecordError as error:
        note(f"Error: {error}")
        errors.append(error)


def _rows(
    counter: "Counter", name: str, records: list[Record], limit: int, plain: bool
) -> list[dict[str, Any]]:
    if uncounted := dict.fromkeys(field for record in records for field in record.uncounted):
        note(f"{name}: not counted: {', '.join(uncounted)}")
    counts = _counts(counter, name, records, plain)
    if sys.stderr.isatty():
        console = Console(stderr=True)
        counts = iter(track(counts, "Counting", len(records), console=console, transient=True))
    return [
        {
            "file": name,
            "record": number,
            "count": size,
            "limit": limit,
            "fits": size <= limit,
            "opening": record.opening(),
        }
        for number, (record, size) in enumerate(zip(records, counts, strict=True), 1)
    ]


def _counts(counter: "Counter", name: str, records: list[Record], plain: bool) -> Iterator[int]:
    for batch in in_batches(records):
        inputs = [record.as_input(plain=plain) for record in batch]
        try:
            yield from counter.count(inputs)
        except SetupError:
            raise
        except CorralError:
            # Count them one by one, to find the record that failed.
            for record, given in zip(batch, inputs, strict=True):
                try:
                    yield from counter.count([given])
                except CorralError as error:
                    _, problem = locate(error)
                    raise RecordError(f"{name}, line {record.line}: {problem}") from error


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the table's lines. Rich is not used, because it takes a minute over 100,000 rows."""
    width = max(len("file"), *(len(row["file"]) for row in rows))
    layout = (
        f"{{file:<{width}}}  {{record:>6}}  {{count:>8}}  {{limit:>7}}  {{fits:<4}}  {{opening}}"
    )
    yield layout.format_map({key: key for key in rows[0]})
    for row in rows:
        yield layout.format_map(row | {"fits": "yes" if row["fits"] else "NO"}).rstrip()
