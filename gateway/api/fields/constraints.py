"""The request fields that constrain an answer, in every API's spelling."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from corral.errors import InvalidRequest, quote
from corral.gateway.constraints.parts import Choice, Grammar, Part, Regex, Schema
from corral.gateway.http.bodies import Body, invalid_field
from corral.settings import Limits

Options = Annotated[list[str], Field(min_length=1)]
SchemaOrText = dict[str, Any] | str


class ClosedBody(Body):
    """An object that refuses unknown fields.

    Such a field may be a constraint, and a constraint is never ignored.
    """

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        for name in self.model_extra or ():
            known = ", ".join(field.alias or key for key, field in type(self).model_fields.items())
            raise invalid_field(prefix + name, f"is not a known field. Known: {known}.")
        return super().unknown_fields(prefix)


class NamedSchema(ClosedBody):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = Field(default=True, description="A schema is always enforced.")

    def schema_part(self, param: str) -> Schema:
        if self.definition is None:
            raise invalid_field(f"{param}.schema", "is required.")
        return Schema(f"{param}.schema", self.definition)


class ResponseFormat(ClosedBody):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] | None = Field(
        default=None, alias="schema", description="With json_object, as llama.cpp spells it."
    )

    def parts(self) -> Iterator[Part]:
        if self.definition is not None and self.type != "json_object":
            raise invalid_field(
                "response_format.schema",
                f'needs the type "json_object"; it was {quote(self.type)}. '
                'With "json_schema", the schema goes in response_format.json_schema.schema.',
            )
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest(
                'response_format.json_schema and the type "json_schema" go together; '
                f"the type was {quote(self.type)}.",
                param="response_format",
            )
        if self.json_schema:
            yield self.json_schema.schema_part("response_format.json_schema")
        elif self.definition is not None:
            yield _object_part("response_format.schema", self.definition)
        elif self.type == "json_object":
            yield Schema("response_format", {"type": "object"})


class FlatFormat(NamedSchema):
    """The format of the answer, as the Responses and Anthropic APIs spell it."""

    type: Literal["text", "json_object", "json_schema"]

    def parts(self, param: str) -> Iterator[Part]:
        if self.type == "json_schema":
            yield self.schema_part(param)
        elif self.definition is not None and self.type == "json_object":
            yield _object_part(f"{param}.schema", self.definition)
        elif self.definition is not None:
            raise InvalidRequest(
                f'{param}.schema needs the type "json_schema"; it was {quote(self.type)}.',
                param=param,
            )
        elif self.type == "json_object":
            yield Schema(param, {"type": "object"})


class StructuredOutputs(ClosedBody):
    """A constraint on the answer, as vLLM spells it. Set only one kind."""

    choice: Options | None = None
    case_sensitive: bool = True
    regex: str | None = None
    json_schema: SchemaOrText | None = Field(None, alias="json")
    json_object: bool = False
    grammar: str | None = None

    def parts(self, prefix: str) -> Iterator[Part]:
        if self.choice:
            yield Choice(f"{prefix}choice", self.choice, self.case_sensitive)
        elif not self.case_sensitive:
            raise invalid_field(f"{prefix}case_sensitive", "goes only with choice.")
        if self.regex is not None:
            yield Regex(f"{prefix}regex", self.regex)
        if self.json_schema is not None:
            yield Schema(f"{prefix}json", _as_object(self.json_schema, f"{prefix}json"))
        if self.json_object:
            yield Schema(f"{prefix}json_object", {"type": "object"})
        if self.grammar is not None:
            yield Grammar(f"{prefix}grammar", self.grammar)


class ConstraintFields(Body):
    """The constraint fields that every dialect takes."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_choice: Options | None = None
    guided_regex: str | None = None
    guided_json: SchemaOrText | None = None
    guided_grammar: str | None = None

    def constraint(self, limits: Limits, *own: Part) -> Part | None:
        """Return the request's constraint, if any, and refuse a request that has several.

        `own` holds the constraints from the dialect's own fields.
        """
        for name in self.model_extra or ():
            is_constraint = name.startswith(("guided_", "structured_", "structural_"))
            if is_constraint and name != "guided_decoding_backend":
                raise invalid_field(name, "is not a known constraint. See structured_outputs.")
        parts = list(own)
        if self.response_format:
            parts += self.response_format.parts()
        if self.structured_outputs:
            parts += self.structured_outputs.parts("structured_outputs.")
        parts += self._guided_parts()
        if len(parts) > 1:
            raise InvalidRequest(
                f"{parts[0].param} and {parts[1].param} are both set; keep one.",
                param=parts[1].param,
            )
        if parts and isinstance(parts[0], Choice):
            limits.check("max_constraint_options", parts[0].param, len(parts[0].options), "options")
        return parts[0] if parts else None

    def _guided_parts(self) -> Iterator[Part]:
        """Yield the constraints that are given in vLLM's older spelling."""
        if self.guided_choice:
            yield Choice("guided_choice", self.guided_choice)
        if self.guided_regex is not None:
            yield Regex("guided_regex", self.guided_regex)
        if self.guided_json is not None:
            yield Schema("guided_json", _as_object(self.guided_json, "guided_json"))
        if self.guided_grammar is not None:
            yield Grammar("guided_grammar", self.guided_grammar)


def _object_part(param: str, schema: dict[str, Any]) -> Schema:
    """Return the schema beside `json_object`. An empty one still asks for an object."""
    return Schema(param, schema or {"type": "object"})


def _as_object(schema: SchemaOrText, param: str) -> dict[str, Any]:
    if not isinstance(schema, str):
        return schema
    try:
        return msgspec.json.decode(schema, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise invalid_field(param, f"is not a JSON object: {error}.") from error
