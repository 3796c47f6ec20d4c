"""Keeps a server within its limit of open files, so that it can always accept a connection."""

import asyncio
import contextlib
import logging
import math
import resource
import time

log = logging.getLogger(__name__)

_WANTED = 2**16
# For links to workers, pipes to helpers and the like.
_SPARE_SHARE = 0.125
_LOG_SECONDS = 60


def raise_open_file_limit() -> int:
    """Raise the soft limit, which is often 1,024, as far as is allowed and useful. Return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED:  # Infinity is negative on Linux.
        with contextlib.suppress(ValueError):  # macOS may allow less than its hard limit.
            wanted = hard if 0 <= hard < _WANTED else _WANTED
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class ConnectionLimit:
    """Near the limit of open files, closes the connection that has kept us waiting longest."""

    def __init__(self, open_files: int) -> None:
        self._open_files = open_files
        self._most = open_files * (1 - _SPARE_SHARE) if open_files > 0 else math.inf
        self.waiting: dict[asyncio.Transport, None] = {}
        """The connections without a whole request, the oldest first."""
        self._next_log = 0.0

    def make_room(self, connections: int) -> None:
        """Close a waiting connection if this many are too many."""
        if connections <= self._most:
            return
        if (now := time.monotonic()) > self._next_log:
            self._next_log = now + _LOG_SECONDS
            log.warning(
                "%d connections are near the limit of %d open files, so idle ones are closed. "
                "Raise the hard limit (ulimit -Hn).",
                connections,
                self._open_files,
            )
        oldest = next(iter(self.waiting))
        del self.waiting[oldest]
        oldest.abort()
