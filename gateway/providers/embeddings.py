"""Reads a provider's embeddings."""

import base64
from array import array

from msgspec import Struct, json


class _Embedding(Struct):
    embedding: list[float] | str
    index: int = 0
    """Gemini leaves out a zero."""


class _Usage(Struct):
    prompt_tokens: int = 0


class _Reply(Struct):
    data: list[_Embedding]
    usage: _Usage | None = None


def read_embeddings(
    content: bytes, count: int, dimensions: int | None
) -> tuple[list["array[float]"], int]:
    """Return the vectors in the inputs' order, and their tokens or 0. Raise `ValueError` if not.

    Some providers drop an input, or pay no heed to `dimensions`.
    """
    reply = json.decode(content, type=_Reply)
    ordered = sorted(reply.data, key=lambda each: each.index)
    if [each.index for each in ordered] != list(range(count)):
        raise ValueError(f"not one vector for each of the {count} inputs")
    vectors = []
    for each in ordered:
        given = each.embedding
        vectors.append(array("f", base64.b64decode(given) if isinstance(given, str) else given))
    if any(len(vector) != (dimensions or len(vectors[0])) for vector in vectors):
        raise ValueError("vectors of another size than was asked for")
    return vectors, max(reply.usage.prompt_tokens, 0) if reply.usage else 0
