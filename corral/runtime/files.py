"""Tells whether a file has been saved again."""

import contextlib
from pathlib import Path

Stamp = tuple[int, int, int, int] | None


def stamp_of(path: Path) -> Stamp:
    """Return a value that changes with the file and its access, or None if it is missing."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
    return None
