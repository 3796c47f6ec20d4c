"""The tools of the Messages API, of which the deferred ones are shown only when referred to."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from corral.errors import InvalidRequest, quote
from corral.gateway.generation.tools import ToolChoice, check_distinct_names
from corral.gateway.http.bodies import Body, invalid_field
from corral.gateway.prompt.conversation import Tool


class AnthropicTool(Body):
    refused = {"parameters": ()}

    type: str = Field("custom", description="`custom`, or a tool search, which is left out.")
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_hosted_search(self) -> bool:
        return self.type.startswith("tool_search_tool_")

    def to_tool(self, param: str) -> Tool:
        if self.type != "custom":
            raise invalid_field(
                f"{param}.type",
                f'is {quote(self.type)}, but only "custom" is supported: Corral has '
                "none of Anthropic's own tools.",
            )
        return Tool(self.name, self.description, self.input_schema, self.strict, param)


def unused_fields(tools: list[AnthropicTool]) -> Iterator[str]:
    """Yield the fields of the tools that have no effect."""
    yield from (f"tools.{tool.type}" for tool in tools if tool.is_hosted_search)
    if any(tool.defer_loading for tool in tools) and not _can_defer(tools):
        yield "tools.defer_loading"


def _can_defer(tools: list[AnthropicTool]) -> bool:
    """Return whether the model may have a way to find a deferred tool."""
    is_search_hosted = any(tool.is_hosted_search for tool in tools)
    return not is_search_hosted and not all(tool.defer_loading for tool in tools)


class Toolbox:
    """The tools of a conversation, as its messages load and remove them.

    A tool is described where it is loaded, so the prompt before that place stays cached.
    """

    def __init__(self, given: list[AnthropicTool], demanded: str | None) -> None:
        can_defer = _can_defer(given)
        tools = []
        for index, tool in enumerate(given):
            if not tool.is_hosted_search:
                is_deferred = can_defer and tool.defer_loading and tool.name != demanded
                tools.append((tool.to_tool(f"tools[{index}]"), is_deferred))
        self.listed = tuple(tool for tool, is_deferred in tools if not is_deferred)
        """Those that the start of the prompt offers."""
        self.unlisted = {tool.name: tool for tool, is_deferred in tools if is_deferred}
        if self.unlisted:  # The listed ones are checked with every dialect's.
            check_distinct_names(tool for tool, _ in tools)
        self._by_name = {tool.name: tool for tool, _ in tools}
        self._described = {tool.name for tool in self.listed}
        self._removed: set[str] = set()

    def callable_names(self, *, only_described: bool) -> tuple[str, ...]:
        names = self._described if only_described else self._by_name.keys()
        return tuple(names - self._removed)

    def define(self, given: AnthropicTool, param: str) -> str:
        """Add or replace a tool, and return the text that tells the model of it."""
        tool = self._by_name[given.name] = given.to_tool(param)
        if self.listed:
            self.unlisted[tool.name] = tool
            self._described.discard(tool.name)
        else:  # A template says how to make a call only if it has a tool to list.
            self.listed = (tool,)
            self._described.add(tool.name)
        return self.load(tool.name)

    def load(self, name: str) -> str:
        """Return the text that tells the model of a tool."""
        self._removed.discard(name)
        if (tool := self._by_name.get(name)) is None:  # A client may have dropped it since.
            return _unavailable(name)
        if name in self._described:
            return f"You can call the function {name}."
        self._described.add(name)
        definition = json.dumps(tool.definition()["function"], ensure_ascii=False)
        return f"You can now call this function too:\n{definition}"

    def remove(self, name: str) -> str:
        """Withdraw a tool, and return the text that tells the model so."""
        self._removed.add(name)
        return _unavailable(name)


def _unavailable(name: str) -> str:
    return f"The function {name} is no longer available."


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def to_choice(self, toolbox: Toolbox) -> ToolChoice:
        if (self.type == "tool") != (self.name is not None):
            raise InvalidRequest(
                'tool_choice.name and the type "tool" go together.', param="tool_choice"
            )
        if self.type == "tool":
            return ToolChoice("required", (self.name or "",), parallel=False)
        mode = "required" if self.type == "any" else self.type
        # A model that must call something should not be led to a tool that it has never seen.
        names = toolbox.callable_names(only_described=mode == "required")
        return ToolChoice(mode, names, parallel=not self.disable_parallel_tool_use)
