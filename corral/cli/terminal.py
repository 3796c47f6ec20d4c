"""Sets up the commands' output, logging and signal handling."""

import asyncio
import contextlib
import io
import json
import logging
import signal
import sys
from typing import TYPE_CHECKING

from corral.cli import printing

if TYPE_CHECKING:
    from corral.runtime.server import Stop


def set_up_output() -> None:
    """Make standard output and standard error write UTF-8."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Answers hold emoji whatever the locale says.
            stream.reconfigure(encoding="utf-8", errors="replace")


def set_up_logging(*, as_json: bool) -> None:
    """Log to standard error, as text or as JSON.

    A record's `fields` become keys of its JSON, or `key=value` after its text.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(
        _JsonFormatter()
        if as_json
        else _TextFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("corral").setLevel(logging.INFO)


def stop_on_signal() -> "Stop":
    """Return an event that Ctrl-C and SIGTERM set. A second Ctrl-C ends the process at once.

    Ctrl-Z suspends the process once it is inside the event's `suspend_guards`.
    """
    from corral.runtime.server import Stop

    stop, loop = Stop(), asyncio.get_running_loop()

    def interrupt() -> None:
        stop.immediate = True
        stop.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    async def suspend() -> None:
        async with contextlib.AsyncExitStack() as guards:
            for guard in stop.suspend_guards:
                await guards.enter_async_context(guard())
            signal.raise_signal(signal.SIGSTOP)

    suspending: list[asyncio.Task[None]] = []

    def suspend_once() -> None:
        if all(task.done() for task in suspending):
            suspending[:] = [loop.create_task(suspend())]

    loop.add_signal_handler(signal.SIGTSTP, suspend_once)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    return stop


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printing.harmless(super().format(record))

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (
            f"{key}={_as_word(value)}" for key, value in getattr(record, "fields", {}).items()
        )
        return " ".join([super().formatMessage(record), *fields])


def _as_word(value: object) -> str:
    """Return a field's value so that it cannot be taken for another field or line."""
    text = ",".join(value) if isinstance(value, list) else str(value)
    return text if text.isprintable() and " " not in text else printing.as_json(text)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": round(record.created, 3),
            "level": record.levelname,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))
