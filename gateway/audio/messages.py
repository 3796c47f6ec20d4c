"""What a gateway and its reader of recordings say to each other."""

from msgspec import Struct


class DecodeRequest(Struct, frozen=True):
    """Decode the file at `source`, and write its samples to `target`."""

    source: str
    target: str
    max_seconds: int


class Window(Struct, frozen=True, array_like=True):
    """A stretch of a recording that a model hears at once. Its places count samples."""

    start: int
    end: int
    sound_end: int
    """From here to the end, it is quiet."""
    has_pitch: bool
    """Whether any of it has a pitch, as a vowel has and a click or a rustle has not."""


class Decoded(Struct, frozen=True, tag=True):
    """A recording's length in samples, and its windows. What lies between those is silent."""

    samples: int
    windows: list[Window]


class Refusal(Struct, frozen=True, tag=True):
    """Why a file cannot be used."""

    reason: str
    is_files_fault: bool = True
