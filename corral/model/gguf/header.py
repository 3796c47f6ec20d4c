"""Parses the header of a GGUF file, which holds its metadata and lists its tensors.

The reader of the `gguf` package takes many seconds over a vocabulary and that of transformers
imports torch. Neither reads from a stream, as a file on the hub is read here.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from corral.errors import SetupError
from corral.model.gguf.names import MAGIC

Value = TypeVar("Value")

_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # As `struct` calls them.
_LENGTH = struct.Struct("<Q")
# Far above any real file's. A damaged count must not have all of the weights read.
_MAX_HEADER_BYTES, _MAX_COUNT, _MAX_DIMENSIONS = 2**28, 2**22, 4

# fmt: off
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 16: (256, 66),
    17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82),
    23: (256, 136), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17),
}
"""For each type of weights, the values and the bytes of one block."""
# fmt: on


@dataclass(frozen=True)
class Header:
    """What one GGUF file says of itself."""

    file: str
    """What messages call the file."""
    metadata: dict[str, Any]
    tensor_count: int

    def get(self, key: str, kind: type[Value]) -> Value | None:
        """Return a value of the metadata, or None if there is none."""
        value = self.metadata.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.damaged(f"{key} is of the wrong type")
        return value

    def get_list(self, key: str, kind: type[Value]) -> list[Value]:
        """Return an array of the metadata, or an empty list if there is none."""
        values = self.get(key, list) or []
        if values and not isinstance(values[0], kind):
            raise self.damaged(f"{key} is of the wrong type")
        return values

    def damaged(self, problem: str) -> SetupError:
        return _damaged(self.file, problem)


def read_header(stream: IO[bytes], size: int, file: str) -> Header:
    """Read the header of a file of `size` bytes. Refuse a file that is damaged or cut short."""
    if stream.read(len(MAGIC)) != MAGIC:
        raise SetupError(
            f"{file} is not a GGUF file. It may be a Git LFS pointer, or a download that failed."
        )
    reader = _Reader(stream, size, file)
    version = reader.number("I")
    if version not in _VERSIONS:
        raise SetupError(f"{file} has version {version} of GGUF, and Corral reads 2 and 3.")
    tensor_count, entry_count = reader.count(), reader.count()
    metadata = {}
    for _ in range(entry_count):
        key = reader.string()
        metadata[key] = reader.value(reader.number("I"))
    header = Header(file, metadata, tensor_count)

    if tensor_count:
        data_bytes = max(reader.tensor_end() for _ in range(tensor_count))
        padding = -reader.position % (header.get("general.alignment", int) or 32)
        needed = reader.position + padding + data_bytes
        if size < needed:
            raise _damaged(file, f"it is cut short, at {size:,} of {needed:,} bytes")
    return header


class _Reader:
    """Reads the values of a header, one after the other."""

    def __init__(self, stream: IO[bytes], size: int, file: str) -> None:
        self.position = len(MAGIC)
        self._stream = stream
        self._limit = min(size, _MAX_HEADER_BYTES)
        self._file = file

    def number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def count(self, most: int = _MAX_COUNT, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > most:
            raise _damaged(self._file, f"its header has a count of {count:,}")
        return count

    def string(self) -> str:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        try:
            return self._take(length).decode()
        except UnicodeDecodeError:
            raise _damaged(self._file, "its header has a text that is not UTF-8") from None

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._values(self.number("I"), self.count())
        return self._values(kind, 1)[0]

    def tensor_end(self) -> int:
        """Read a tensor's entry, and return where in the data the tensor ends."""
        self.string()
        shape = self._numbers("Q", self.count(_MAX_DIMENSIONS, "I"))
        kind = self.number("I")
        offset: int = self.number("Q")
        # Of a rare or newer type only the start is checked here, and llama.cpp checks the rest.
        block_values, block_bytes = BLOCKS.get(kind, (1, 0))
        return offset + int(math.prod(shape)) // block_values * block_bytes

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise _damaged(self._file, f"its header has a value of the unknown type {kind}")
        return self._numbers(_NUMBERS[kind], count)

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _take(self, length: int) -> bytes:
        self.position += length
        taken = self._stream.read(length) if self.position <= self._limit else b""
        if len(taken) < length:
            raise _damaged(self._file, "its header is cut short")
        return taken


def _damaged(file: str, problem: str) -> SetupError:
    return SetupError(f"{file} is damaged: {problem}. Download or copy it again.")
