"""The content of a message: a text, or texts and images in order."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ImagePart:
    """An image as a request gives it."""

    url: str = field(repr=False)
    param: str
    """Its place in the request."""


@dataclass(frozen=True, slots=True)
class LoadedImage:
    """An image's file, and what stands for it in a prompt."""

    data: bytes = field(repr=False)
    digest: str
    placeholder: str
    """What the chat template writes."""
    expansion: str = field(repr=False)
    """What the model's processor puts in its place."""


Content = str | tuple[str | ImagePart, ...]
"""A tuple holds at least one image, no empty text, and no two texts in a row."""


def parts_of(content: Content) -> tuple[str | ImagePart, ...]:
    return (content,) if isinstance(content, str) else content


def join_contents(separator: str, contents: Iterable[Content | ImagePart]) -> Content:
    """Join contents. The separator goes only between texts: a template sets images apart itself."""
    parts = (part for each in contents for part in (each if isinstance(each, tuple) else (each,)))
    joined: list[str | ImagePart] = []
    for are_texts, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += [separator.join(map(str, run))] if are_texts else run
    if any(isinstance(part, ImagePart) for part in joined):
        return tuple(filter(None, joined))
    return "".join(map(str, joined))
