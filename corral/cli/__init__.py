"""The `corral` command. Commands import what they need when they run, so that `--help` is quick."""

import contextlib
import gc
import os
import sys
from typing import Annotated, NoReturn

import typer

from corral import __version__
from corral.cli import (
    batch,
    bench,
    chat,
    choose,
    cluster,
    count,
    describe,
    forget,
    inspect,
    key,
    roles,
    serve,
    standby,
    status,
    ui,
    usage,
)
from corral.cli.flags import register
from corral.cli.printing import note, show
from corral.cli.terminal import set_up_output
from corral.errors import CorralError
from corral.runtime.child import exit_with_parent, tell_parent

app = typer.Typer(
    help="Serve language models behind one OpenAI-compatible address.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
register(
    app,
    serve.serve,
    roles.controller,
    roles.worker,
    roles.gateway,
    status.status,
    forget.forget,
    chat.chat,
    choose.choose,
    count.count,
    batch.batch,
    inspect.inspect,
    bench.bench,
    key.key,
    usage.usage,
    ui.ui,
    cluster.up,
    cluster.scale,
    cluster.down,
)
register(app, describe.describe, standby.standby, hidden=True)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        show(f"corral {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> NoReturn:
    """Run the command line, and print a `CorralError` as a message with exit code 2."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # At the default threshold of 700, garbage collection takes a tenth of torch's import time.
    gc.set_threshold(20_000)
    set_up_output()
    exit_with_parent()
    code = 0
    try:
        app(prog_name="corral")
    except* CorralError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        note(f"Error: {error}")
        tell_parent("error", str(error))
        code = 2
    except* SystemExit as exits:
        code = exits.exceptions[0].code  # type: ignore[union-attr, assignment]
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
    sys.stderr.flush()
    # Python would wait for threads, and one may be hours into a download that nobody wants now.
    os._exit(code or 0)
