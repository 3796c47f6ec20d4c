"""Works out which tool calls an answer may make, from a request's tools and its choice of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from corral.errors import InvalidRequest, quote
from corral.gateway.constraints.calls import ToolUse
from corral.gateway.prompt.conversation import Conversation, Tool


@dataclass(frozen=True)
class ToolChoice:
    """A request's `tool_choice`, in no dialect's spelling."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None
    """The tools that may be called, if not all."""
    parallel: bool = True


def check_distinct_names(tools: Iterable[Tool]) -> None:
    seen: set[str] = set()
    for tool in tools:
        if tool.name in seen:
            raise InvalidRequest(
                f"tools has two functions named {quote(tool.name)}.", param="tools"
            )
        seen.add(tool.name)


def allowed_calls(conversation: Conversation, choice: ToolChoice) -> ToolUse | None:
    """Return the calls that an answer may or must make, or None if it may make none."""
    check_distinct_names(conversation.tools)
    offered = {tool.name: tool for tool in conversation.tools + conversation.unlisted_tools}
    if unknown := [name for name in choice.names or () if name not in offered]:
        raise InvalidRequest(
            f"tool_choice names {quote(unknown[0])}, but tools has {quote(sorted(offered))}.",
            param="tool_choice",
        )
    allowed = set(offered if choice.names is None else choice.names)
    tools = {
        tool.param or f"tools[{index}]": tool
        for index, tool in enumerate(offered.values())
        if tool.name in allowed
    }
    if choice.mode == "required" and not tools:
        raise InvalidRequest(
            "tool_choice demands a call, but there are no tools.", param="tool_choice"
        )
    if choice.mode == "none" or not tools:
        return None
    for param, tool in tools.items():
        if (kind := (tool.parameters or {}).get("type", "object")) != "object":
            raise InvalidRequest(
                f'The parameters of {param} have the type {quote(kind)}, not "object".', param=param
            )
    return ToolUse(tools, required=choice.mode == "required", parallel=choice.parallel)
