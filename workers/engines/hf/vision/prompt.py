"""What a sequence's images change for its tokens: their inputs, positions and attention."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from corral.protocol.wire import Image

Ints = NDArray[np.int64]
LayerKind = Literal["full", "sliding"]


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """What a model gives its language model for the tokens of an image's span."""

    embeddings: Any
    """A tensor of [layers, tokens, width]: the input, and what is added after each early layer."""
    positions: Ints | None
    """[axes, tokens + 1] from the span's start, if positions have axes. The last is for text."""
    ahead: dict[LayerKind, Ints]
    """How many later tokens each one sees, for each kind of layer in which any does."""
    token_types: dict[str, Ints]
    """The processor's outputs from which the stock model works that out, by name."""


class PromptImages:
    """A prompt's images, in order. All ranges are of the sequence's tokens."""

    def __init__(self, spans: Sequence[Image] = (), encoded: Sequence[EncodedImage] = ()) -> None:
        self._images = list(zip(spans, encoded, strict=True))

    def __bool__(self) -> bool:
        return bool(self._images)

    def within(self, start: int, end: int) -> Iterator[tuple[EncodedImage, slice, slice]]:
        """Yield each image in the range, with its place there and the part of it that is there."""
        for span, image in self._images:
            first, last = max(start, span.start), min(end, span.end)
            if first < last:
                own = slice(first - span.start, last - span.start)
                yield image, slice(first - start, last - start), own

    def positions(self, start: int, end: int) -> Ints:
        """Return the rotary positions of the range as [axes, tokens], or else as [1, tokens]."""
        places = np.arange(start, end)
        positions, shift = places[None], 0
        for span, image in self._images:
            if (own := image.positions) is not None:
                # Text goes on from the span's last position, so it is behind its place by more.
                inside = np.clip(places - span.start, 0, span.end - span.start)
                moved = span.start + shift + own[:, inside] + np.maximum(places - span.end, 0)
                positions = np.where(places >= span.start, moved, positions)
                shift += own[0, -1] - (span.end - span.start)
        return positions

    def ahead(self, start: int, end: int, *, is_sliding: bool) -> Ints:
        """Return how many later tokens each one of the range attends to."""
        counts = np.zeros(end - start, np.int64)
        for image, place, own in self.within(start, end):
            if (ahead := image.ahead.get("sliding" if is_sliding else "full")) is not None:
                counts[place] = ahead[own]
        return counts

    def chunk_end(self, end: int) -> int:
        """Return the first place from `end` at which a chunk has all that its tokens attend to."""
        images = self.within(end - 1, end)
        counts = (each[own.start] for image, _, own in images for each in image.ahead.values())
        return end + int(max(counts, default=0))


def join_positions(parts: list[Ints]) -> Ints:
    """Return ranges' positions in one row, as transformers takes them. Text's are on every axis."""
    axes = max(map(len, parts))
    joined = np.hstack([np.broadcast_to(part, (axes, part.shape[1])) for part in parts])
    return joined if axes == 1 else joined[:, None]
