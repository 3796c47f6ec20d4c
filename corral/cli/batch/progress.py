"""Shows how far a run is: as a bar on a terminal, and otherwise as an occasional line."""

import sys
import time
from typing import Self

from rich import progress as bars
from rich.console import Console

from corral.cli.printing import note

_SECONDS_BETWEEN_LINES = 15


class ProgressDisplay:
    """The progress of a run, on standard error, for the time of a `with` block."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._obstacle: str | None = None
        self._last_line = ""
        self._last_time = float("-inf")
        self._bar = bars.Progress(
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.description}"),
            bars.TimeRemainingColumn(),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
        )
        self._task = self._bar.add_task("", total=total)
        self._has_bar = sys.stderr.isatty() and self._bar.console.is_interactive

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def update(self, succeeded: int, failed: int) -> None:
        """Show how many records are done."""
        done = succeeded + failed
        failures = f"{failed} failed" if failed else ""
        line = ", ".join(filter(None, [f"{done} of {self._total} records done", failures])) + "."
        is_due = time.monotonic() - self._last_time >= _SECONDS_BETWEEN_LINES
        if self._has_bar:
            self._bar.update(self._task, completed=done, description=failures)
        elif line != self._last_line and (is_due or done == self._total):
            note(line)
            self._last_line = line
            self._last_time = time.monotonic()

    def waiting_for(self, obstacle: str | None) -> None:
        """Say why nothing moves, unless that was the last reason given."""
        if obstacle and obstacle != self._obstacle:
            note(f"Waiting: {obstacle}")
        self._obstacle = obstacle
