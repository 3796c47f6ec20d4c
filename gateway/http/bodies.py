"""Reads a request's JSON into its model, and says what is wrong with it."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails

from corral.errors import InvalidRequest, quote
from corral.runtime.json_limits import check_values
from corral.settings import Limits
from corral.validation import field_name, main_fault

_SURROGATE = re.compile("[\ud800-\udfff]")


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Int = Annotated[int, BeforeValidator(_whole)]
"""An integer that may be written as 5.0: JSON does not tell that from 5, nor do some clients."""


Refused = Mapping[str, tuple[Any, ...]]


def invalid_field(param: str, problem: str) -> InvalidRequest:
    """Return the error for one field. Its message begins with the field's name."""
    return InvalidRequest(f"{param} {problem}", param=param)


def _stop_at_first_fault(schema: Any) -> None:
    """Make every list and dict in a pydantic schema stop validating at its first wrong item.

    An error takes about a kilobyte, and two bytes of JSON can cause one.
    """
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        # A default is a value, which may look like a schema.
        schema = [part for name, part in schema.items() if name != "default"]
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_fault(part)


class Body(BaseModel):
    """A request or a part of one. Null means absent, and unknown fields are kept for reporting."""

    model_config = ConfigDict(strict=True, extra="allow")

    refused: ClassVar[Refused] = {}
    """Other servers' fields that would change the answer, each with its harmless values."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_fault(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        """Yield the names of unknown fields at any depth. Raise for one that is `refused`."""
        for name, value in (self.model_extra or {}).items():
            if name in self.refused and value not in self.refused[name]:
                problem = f"is not supported, and would change the answer; it was {quote(value)}."
                raise invalid_field(prefix + name, problem)
            yield prefix + name
        given = self.model_fields_set
        for name, value in self.__dict__.items():
            if name not in given:
                continue
            if isinstance(value, Body):
                yield from value.unknown_fields(f"{prefix}{name}.")
            elif isinstance(value, list) and value and not isinstance(value[0], int):
                for part in value:
                    if isinstance(part, Body):
                        yield from part.unknown_fields(f"{prefix}{name}.")


B = TypeVar("B", bound=Body)


def read_body(raw: bytes, kind: type[B], limits: Limits) -> tuple[B, list[str]]:
    """Parse and validate a body. Return it with the names of its unknown fields."""
    containers = check_values(raw, "The request body", limits)
    try:
        data = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise InvalidRequest(
            "The request body is nested too deeply; "
            f"the limit is {limits.max_nesting} (--max-nesting)."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        refuse_half_pairs(raw)
        raise InvalidRequest(f"The request body is not valid UTF-8 JSON: {error}.") from error
    if not isinstance(data, dict):
        raise InvalidRequest(f"The request body must be a JSON object, not {quote(data)}.")
    if containers > limits.max_nesting:
        limits.check("max_nesting", "The request body", _depth(data), "levels of nesting")
    for name in ("messages", "inputs", "prompts"):
        # Before validation, which is slow on a million of them.
        if isinstance(data.get(name), list):
            limits.check("max_inputs", name, len(data[name]), "items")
    try:
        body = kind.model_validate(data)
    except ValidationError as error:
        raise explain(data, error.errors(include_url=False)) from error
    return body, list(body.unknown_fields())


def _depth(data: Any) -> int:
    depth, level = 0, [data]
    while level:
        depth += 1
        children = (
            c for parent in level for c in (parent.values() if type(parent) is dict else parent)
        )
        level = [child for child in children if type(child) in (dict, list)]
    return depth


def explain(data: Any, errors: list[ErrorDetails]) -> InvalidRequest:
    """Return pydantic's errors as one, which names the field, the demand and the value."""
    fault = main_fault(data, errors, mapping="an object")
    param = field_name(fault.location)
    if fault.kind == "missing":
        return invalid_field(param, "is required.")
    demand = " or ".join(fault.problems)
    return invalid_field(param, f"should {demand}; it was {quote(fault.value)}.")


def refuse_half_pairs(raw: bytes) -> None:
    """Name the first string with half a surrogate pair. msgspec's error hides field and cause."""
    try:
        data = json.loads(raw.decode("utf-8-sig"))  # Python's own parser takes such strings.
    except (ValueError, RecursionError):
        return
    location: list[str | int] = []
    for text in _strings(data, location):
        if half := _SURROGATE.search(text):
            param = field_name(location).encode(errors="backslashreplace").decode()
            raise invalid_field(
                param,
                f"has \\u{ord(half[0]):04x}, which is half of a UTF-16 surrogate pair. It is left "
                "when a string is cut in the middle of a character, such as an emoji.",
            )


def _strings(data: Any, location: list[str | int]) -> Iterator[str]:
    """Yield every string and key in JSON data, with `location` set to where it stands."""
    levels = [_members(data)]
    while levels:
        if (member := next(levels[-1], None)) is None:
            levels.pop()
            continue
        location[len(levels) - 1 :] = member[:1]
        yield from (each for each in member if isinstance(each, str))
        if isinstance(member[1], dict | list):
            levels.append(_members(member[1]))


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list) else ())
