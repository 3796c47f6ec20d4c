"""The flags of `corral batch`, and its steps from the input to the report."""

import asyncio
import codecs
import math
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from corral.cli.batch.inputs import parse_contents, read_schema
from corral.cli.batch.output import OutputFile
from corral.cli.batch.requests import EMBEDDINGS, RequestBuilder, ServedModel
from corral.cli.batch.results import (
    SKIPPED,
    Column,
    Result,
    answer_columns,
    embedding_columns,
    free_names,
)
from corral.cli.batch.template import PromptTemplate
from corral.cli.files import (
    KINDS_OF_FILES,
    Encoding,
    InputFormat,
    Sheet,
    check_format_is_known,
    read_file,
)
from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl
from corral.cli.printing import note, show
from corral.errors import SetupError, quote
from corral.records import Contents, Record, RecordError, column_names, read_contents

if TYPE_CHECKING:
    from corral.cli.batch.runner import BatchRunner

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_SILENCE_SECONDS = 120
_FAILURES_NAMED = 5


def batch(
    file: Annotated[str, typer.Argument(help=KINDS_OF_FILES)],
    output: Annotated[str, typer.Option(help="The file to write: .jsonl, .ndjson, .csv or .tsv.")],
    prompt: Annotated[
        str | None,
        typer.Option(help="A template, as in 'Sum up: {review}'. Default: each record as it is."),
    ] = None,
    schema: Annotated[
        str | None, typer.Option(help="A file with a JSON Schema that each answer follows.")
    ] = None,
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[
        str | None, typer.Option(help="Default: the first that generates text.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy. Default: the model's.")
    ] = None,
    format: InputFormat = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    again: Annotated[
        bool, typer.Option("--again", help="Get new answers, instead of an earlier run's.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel the batch that the same command started.")
    ] = False,
) -> None:
    """Run each record of a file as a batch. Exits 1 if a record fails, and 2 on an error."""
    from corral.cli.batch.runner import BatchRunner
    from corral.cli.calls import call, client_for

    check_format_is_known([file], format)
    if temperature is not None and not math.isfinite(temperature):
        raise SetupError(f"--temperature is {temperature}; it should be a number, such as 0.7.")
    target = OutputFile(output, file)
    template = None if prompt is None else PromptTemplate(prompt)
    json_schema = None if schema is None else read_schema(schema)
    content = read_file(file)
    read = partial(read_contents, file, content, format, encoding, sheet=sheet)
    contents = parse_contents(file, read, template)

    client = client_for(url, api_key, _SILENCE_SECONDS)
    served = ServedModel.choose(call(client, "/status")["models"], model)
    builder = RequestBuilder(served, template, system, json_schema, max_tokens, temperature)
    try:
        records = [record for record in contents.records if builder.has_prompt(record)]
        lines = builder.lines(records)
    except RecordError as error:
        raise RecordError(f"{file}, {error}") from error
    if not records:
        raise RecordError(f"{file}: every record is empty, so there is nothing to send.")
    runner = BatchRunner(client, served, lines, builder.digest(lines), as_json=schema is not None)
    if cancel:
        _cancel(runner)
        return
    for remark in builder.notes(contents.records):
        note(f"{file}: {remark}")
    answers = iter(_run(runner, file, records, again))
    results = [next(answers) if builder.has_prompt(each) else SKIPPED for each in contents.records]

    columns = (
        embedding_columns(results)
        if served.endpoint == EMBEDDINGS
        else answer_columns(results, spread=json_schema if target.is_table else None)
    )
    # Without the mark, Excel would take the output for an old code page.
    is_from_spreadsheet = contents.is_table and contents.delimiter in ("", ";")
    is_marked = content.startswith(_BYTE_ORDER_MARKS)
    _write(target, contents, columns, bool(encoding) or is_marked or is_from_spreadsheet)
    failed = _report_problems(file, contents.records, results)
    show(f"{served.name} answered {len(records) - failed} of {len(records)} records. See {output}.")
    raise typer.Exit(1 if failed else 0)


def _cancel(runner: "BatchRunner") -> None:
    if asyncio.run(runner.cancel()):
        show(
            "Cancelled. The answers so far are kept, and a run without --cancel goes on from them."
        )
    else:
        show("No batch is running for this file with these flags, so none was cancelled.")


def _run(runner: "BatchRunner", file: str, records: list[Record], again: bool) -> list[Result]:
    from corral.cli.batch.runner import BatchFailed

    try:
        return asyncio.run(runner.run(again=again))
    except BatchFailed as error:
        place = file if error.index is None else _place(file, records, error.index)
        raise SetupError(f"{place}: {error}") from error
    except KeyboardInterrupt:
        note(
            "Interrupted. The batch goes on at the gateway. Run the same command"
            f"{' without --again' if again else ''} to get its answers, or add --cancel to stop it."
            if runner.has_batch
            else "Interrupted before a batch was started."
        )
        raise typer.Exit(130) from None


def _write(
    target: OutputFile, contents: Contents, columns: list[Column], byte_order_mark: bool
) -> None:
    records = contents.records
    own = column_names(records)
    names = free_names(columns, own)
    for name, (wanted, _) in zip(names, columns, strict=True):
        if name != wanted:
            note(f"The name {quote(wanted)} is taken, so the new column is {quote(name)}.")
    added = zip(*(values for _, values in columns), strict=True)
    rows = (
        {**record.fields, **dict(zip(names, values, strict=True))}
        for record, values in zip(records, added, strict=True)
    )
    # What was a cell of a text file goes back as it came. A workbook knew its text from formulas.
    exact = set(own) if contents.delimiter else set()
    target.write(
        [*own, *names],
        rows,
        byte_order_mark=byte_order_mark,
        exact=exact,
        with_semicolons=contents.delimiter == ";",
    )


def _report_problems(file: str, records: list[Record], results: list[Result]) -> int:
    """Name the first records that failed, and return how many did."""
    if cut := sum(result.finish_reason == "length" and not result.error for result in results):
        note(f"{cut} of {len(results)} answers were cut at the token limit. See --max-tokens.")
    if ignored := dict.fromkeys(name for result in results for name in result.ignored):
        note(f"The gateway did not use: {', '.join(ignored)}")
    failed = [index for index, result in enumerate(results) if result.error]
    for index in failed[:_FAILURES_NAMED]:
        note(f"{_place(file, records, index)}: {results[index].error}")
    if failed:
        note(
            f"{len(failed)} of {len(results)} records failed, and the output says why for each. "
            "Running this again retries only those."
        )
    return len(failed)


def _place(file: str, records: list[Record], index: int) -> str:
    # JSON may have all its records on one line.
    return f"{file}, line {records[index].line} (record {index + 1})"
