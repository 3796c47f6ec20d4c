"""OpenAI's four spellings of input: text or token ids, one or many."""

from typing import Annotated, TypeVar, cast

from pydantic import Field

from corral.errors import InvalidRequest
from corral.settings import Limits

T = TypeVar("T")

# Validation stops at the first bad item. Otherwise each of a million items would be reported once
# for every member of the union that it does not match.
Many = Annotated[list[T], Field(fail_fast=True)]

Inputs = str | Many[str] | Many[int] | Many[Many[int]]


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
