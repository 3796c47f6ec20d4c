"""The tools of the Responses API. The model sees each of them as a plain function."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import Field

from corral.errors import InvalidRequest, quote
from corral.gateway.api.fields.constraints import ClosedBody
from corral.gateway.generation.tools import ToolChoice
from corral.gateway.http.bodies import Body, invalid_field
from corral.gateway.prompt.conversation import TextGrammar, Tool

INPUT_KEY = "input"
"""The only parameter of the function that stands for a custom tool."""

_FIELDS = {
    "function": ("parameters", "strict"),
    "custom": ("format",),
    "namespace": ("tools",),
}
"""The types that the model can call, each with the fields that only it has."""

_MAX_NAMESPACE_CHARS = 256  # Each of its functions repeats it.


def function_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """Return a custom tool's input as the arguments of its function."""
    return json.dumps({INPUT_KEY: text}, ensure_ascii=False)


class InputFormat(ClosedBody):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    def grammar(self, param: str) -> TextGrammar | None:
        if self.type == "grammar" and self.syntax and self.definition is not None:
            return TextGrammar(self.syntax, self.definition)
        if self.type == "grammar" or self.syntax or self.definition is not None:
            raise InvalidRequest(
                f'{param}.syntax, {param}.definition and the type "grammar" go together.',
                param=param,
            )
        return None


class ResponsesTool(Body):
    """A function, a custom tool or a namespace of those. A tool of another type is left out."""

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat | None = None
    tools: list["ResponsesTool"] = []

    @property
    def is_hosted(self) -> bool:
        """Whether it is a tool of OpenAI's own. Those have no name."""
        return self.type not in _FIELDS and not self.name

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        if self.is_hosted:
            yield prefix + self.type
            return
        yield from super().unknown_fields(prefix)
        for kind, fields in _FIELDS.items():
            if kind != self.type:
                yield from (prefix + field for field in fields if getattr(self, field))

    def check(self, param: str, types: list[str]) -> None:
        if self.type not in types:
            raise invalid_field(
                f"{param}.type", f"is {quote(self.type)}; it should be one of {quote(types)}."
            )
        if not self.name:
            raise invalid_field(f"{param}.name", "is required. In this API it stands beside type.")

    def to_tool(self, param: str) -> Tool:
        """Return a function as it is, and a custom tool as a function of one string."""
        if self.type == "function":
            return Tool(self.name, self.description, self.parameters, self.strict, param)
        grammar = self.format.grammar(f"{param}.format") if self.format else None
        about = "The tool's whole input, as plain text."
        if grammar:
            kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
            about += f" It must match this {kind}:\n{grammar.definition}"
        text = {INPUT_KEY: {"type": "string", "description": about}}
        parameters = {"type": "object", "properties": text, "required": [INPUT_KEY]}
        return Tool(self.name, self.description, parameters, True, param, grammar=grammar)

    def echo(self) -> dict[str, Any]:
        """Return the tool as a response repeats it."""
        echoed: dict[str, Any] = {"type": self.type, "name": self.name}
        if self.type == "function":
            return echoed | self.model_dump(include={"description", "parameters", "strict"})
        echoed["description"] = self.description or ""
        if self.type == "custom" and self.format:
            echoed["format"] = self.format.model_dump(exclude_none=True)
        if self.type == "namespace":
            echoed["tools"] = [tool.echo() for tool in self.tools]
        return echoed


class NamedTool(Body):
    type: str = Field(description="`function` or `custom`.")
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]


ResponsesToolChoice = Literal["auto", "none", "required"] | AllowedTools | NamedTool


@dataclass(frozen=True)
class ToolOrigin:
    """The client's tool that a function stands for."""

    namespace: str | None
    name: str
    is_custom: bool


class ToolSet:
    """A request's tools as functions, and the way back from a function to the client's tool."""

    def __init__(self, tools: list[ResponsesTool]) -> None:
        self.origins: dict[str, ToolOrigin] = {}
        """By the name of each function."""
        self._by_own_name = defaultdict[str, list[str]](list)
        functions: list[Tool] = []
        for index, tool in enumerate(tools):
            if not tool.is_hosted:
                functions += self._functions(tool, f"tools[{index}]")
        # Descriptions and instructions often name a tool without its namespace.
        aliases = {
            names[0]: own_name
            for own_name, names in self._by_own_name.items()
            if len(names) == 1 and own_name not in self.origins
        }
        self.functions = tuple(replace(each, alias=aliases.get(each.name)) for each in functions)

    def choice(self, given: ResponsesToolChoice, *, parallel: bool) -> ToolChoice:
        """Return `tool_choice` in terms of the functions."""
        match given:
            case NamedTool(type="allowed_tools"):
                raise invalid_field(
                    "tool_choice", 'needs a list of tools, and the mode "auto" or "required".'
                )
            case NamedTool():
                return ToolChoice("required", (self._name(given, "tool_choice"),), parallel=False)
            case AllowedTools(mode=mode, tools=tools):
                # A hosted tool that is merely allowed is left out, like one that is offered.
                may_skip = mode == "auto" or any(tool.type in _FIELDS for tool in tools)
                names = tuple(
                    self._name(tool, f"tool_choice.tools[{index}]")
                    for index, tool in enumerate(tools)
                    if tool.type in _FIELDS or not may_skip
                )
                return ToolChoice(mode, names, parallel)
            case mode:
                return ToolChoice(mode, parallel=parallel)

    def _functions(self, tool: ResponsesTool, param: str) -> Iterator[Tool]:
        tool.check(param, list(_FIELDS))
        if tool.type != "namespace":
            yield self._function(None, tool, param)
            return
        if len(tool.name) > _MAX_NAMESPACE_CHARS:
            raise invalid_field(
                f"{param}.name",
                f"has {len(tool.name)} characters; "
                f"the limit for a namespace is {_MAX_NAMESPACE_CHARS}.",
            )
        if not tool.tools:
            raise invalid_field(f"{param}.tools", "needs at least one tool.")
        for index, member in enumerate(tool.tools):
            place = f"{param}.tools[{index}]"
            member.check(place, ["function", "custom"])
            function = self._function(tool.name, member, place)
            if index == 0 and tool.description:  # Once, because it can be long.
                about = f"About all {function_name(tool.name, '*')} functions: {tool.description}"
                description = "\n\n".join(filter(None, [function.description, about]))
                function = replace(function, description=description)
            yield function

    def _function(self, namespace: str | None, tool: ResponsesTool, param: str) -> Tool:
        name = function_name(namespace, tool.name)
        self.origins[name] = ToolOrigin(namespace, tool.name, tool.type == "custom")
        self._by_own_name[tool.name].append(name)
        return replace(tool.to_tool(param), name=name)

    def _name(self, named: NamedTool, param: str) -> str:
        """Return the function that a choice names, with its namespace or without."""
        if named.type not in ("function", "custom"):
            raise InvalidRequest(
                f"{param} demands a tool of the type {quote(named.type)}, but Corral hosts no "
                'tools. Name a "function" or a "custom" tool.',
                param=f"{param}.type",
            )
        if named.name is None:
            raise invalid_field(f"{param}.name", "is required.")
        name = function_name(named.namespace, named.name)
        if name in self.origins or name not in self._by_own_name:
            return name
        if len(self._by_own_name[name]) > 1:
            raise InvalidRequest(
                f"{param} names {quote(name)}, which several namespaces have. Add its namespace.",
                param=f"{param}.name",
            )
        return self._by_own_name[name][0]
