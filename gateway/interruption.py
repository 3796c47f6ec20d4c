"""How the reader of an answer has it go on with other tokens than the worker has sent."""

from typing import NamedTuple


class Interruption(NamedTuple):
    """Take back the last tokens of an output, and continue after these instead."""

    unread: int
    token_ids: list[int]
