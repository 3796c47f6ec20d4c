"""`corral bench`: a load test for any OpenAI-compatible server."""

import asyncio
import contextlib
import math
import time
from dataclasses import asdict
from json import loads
from typing import Annotated, Any

import typer
import uvloop

from corral.cli.flags import DEFAULT_URL, ApiKey, GatewayUrl, check_key, gateway_root
from corral.cli.printing import harmless, show, show_json
from corral.errors import SetupError, quote

_TIMES = {
    "first_token_ms": "to first token",
    "between_tokens_ms": "between tokens, by event",
    "per_token_ms": "per token, each answer's mean",
    "whole_answer_ms": "whole answer",
}


def bench(
    url: GatewayUrl = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that is served.")] = None,
    clients: Annotated[
        int | None, typer.Option(min=1, help="Chats that run at once. Default: 4.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(help="Start this many chats a second, in place of --clients.")
    ] = None,
    chats: Annotated[
        int | None, typer.Option(min=1, help="Default: 4 for each client, or 10 seconds of --rate.")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="Requests in each chat.")] = 1,
    prompt_words: Annotated[int, typer.Option(min=1, help="Words in each user message.")] = 42,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each answer, at most.")] = 64,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Make every answer that long, where supported.")
    ] = False,
    fields: Annotated[str, typer.Option(help="A JSON object to add to every request.")] = "{}",
    seed: Annotated[int | None, typer.Option(help="Send the same prompts as another run.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds of silence that fail a request.")] = 300,
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure throughput and latency. Exits 1 if a request failed."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    from corral.bench.driver import Workload, drive, first_model
    from corral.bench.report import Sample, summarize
    from corral.client.gateway import GatewayClient

    if clients and rate is not None:
        raise SetupError("--clients waits for answers and --rate does not. Give one of them.")
    for flag, value in (("--rate", rate), ("--timeout", timeout)):
        if value is not None and not 0 < value <= 1e6:
            raise SetupError(f"{flag} is {value:g}; it must be a number above 0, up to a million.")
    added = _parse_fields(fields) | ({"ignore_eos": True} if ignore_eos else {})
    server = GatewayClient(
        gateway_root(url), check_key(api_key), connect_seconds=timeout, silence_seconds=timeout
    )
    clients = clients or 4
    work = Workload(
        model or uvloop.run(first_model(server)),
        chats or (math.ceil(rate * 10) if rate else clients * 4),
        clients,
        rate,
        turns,
        prompt_words,
        max_tokens,
        seed,
        added,
    )

    samples: list[Sample] = []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task(escape(harmless(work.model)), total=work.chats * turns)

        def record(sample: Sample) -> None:
            samples.append(sample)
            progress.advance(bar, turns - sample.turn if sample.error else 1)

        start = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
            uvloop.run(drive(server, work, record))
        report = summarize(samples, time.perf_counter() - start)
        report["interrupted"] = not progress.finished
    if json:
        show_json({"version": 1, "workload": asdict(work), **report})
    else:
        _print_table(report)
    raise typer.Exit(130 if report["interrupted"] else 1 if report["failures"] else 0)


def _parse_fields(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        fields = loads(text)
        if isinstance(fields, dict):
            return fields
    raise SetupError(f"--fields {quote(text)} is not a JSON object such as '{{\"top_k\": 5}}'.")


def _print_table(report: dict[str, Any]) -> None:
    show(
        "{requests} requests in {seconds:.1f} s: {output_tokens_per_second:,.1f} output tokens/s, "
        "{requests_per_second:,.2f} requests/s\n{output_tokens:,} output tokens; "
        "{prompt_tokens:,} prompt tokens, {cached_tokens:,} of them cached".format(**report)
    )
    rows = {label: report[key] for key, label in _TIMES.items()}
    by_turn = report["first_token_ms_by_turn"]
    if len(by_turn) > 1:
        rows |= {f"to first token, turn {turn}": row for turn, row in enumerate(by_turn, 1)}
    if header := report["first_token_ms"]:
        show(f"\n{'milliseconds':<30}" + "".join(f"{name:>10}" for name in header))
        for label, row in rows.items():
            cells = [f"{row[name]:,.1f}" if row else "-" for name in header]
            show(f"{label:<30}" + "".join(f"{cell:>10}" for cell in cells))
    if count := report["requests_without_usage"]:
        show(f"\n{count} replies had no usage, so each of their events counts as one token.")
    for cause, count in report["failures"].items():
        show(f"\n{count} failed: {cause}")
    if report["interrupted"]:
        show("\nInterrupted: requests that were still running are not counted.")
