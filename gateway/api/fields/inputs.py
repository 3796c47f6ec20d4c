"""OpenAI's four spellings of input: text or token ids, one or many."""

from typing import cast

from corral.errors import InvalidRequest
from corral.settings import Limits

Inputs = str | list[str] | list[int] | list[list[int]]


def each_input(inputs: Inputs, param: str, limits: Limits) -> list[str | list[int]]:
    """Return the inputs as a list in which each item is one text or one list of token ids."""
    if inputs == []:
        raise InvalidRequest(f"{param} is an empty list; it needs text or token ids.", param=param)
    if isinstance(inputs, str):
        return [inputs]
    if isinstance(inputs[0], int):
        return [inputs]
    limits.check("max_inputs", param, len(inputs), "items")
    return cast(list[str | list[int]], inputs)
