"""Reads a provider's embeddings."""

import base64
import math
from array import array

from msgspec import Struct, json

from corral.gateway.providers.answers import token_count


class _Embedding(Struct):
    embedding: list[float] | str
    index: int | None = None
    """Gemini leaves out a zero, and others all."""


class _Usage(Struct):
    prompt_tokens: int | None = None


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
    ordered = sorted(reply.data, key=lambda each: each.index or 0)
    places = [each.index or 0 for each in ordered]
    is_unnumbered = all(each.index is None for each in ordered)
    if len(ordered) != count or not (is_unnumbered or places == list(range(count))):
        raise ValueError(f"not one vector for each of the {count} inputs")
    vectors = []
    for each in ordered:
        given = each.embedding
        vectors.append(array("f", base64.b64decode(given) if isinstance(given, str) else given))
    if any(len(vector) != (dimensions or len(vectors[0])) for vector in vectors):
        raise ValueError("vectors of another size than was asked for")
    if not all(vector and math.isfinite(sum(vector)) for vector in vectors):
        raise ValueError("a vector that is empty or not finite")
    return vectors, token_count(reply.usage and reply.usage.prompt_tokens)
