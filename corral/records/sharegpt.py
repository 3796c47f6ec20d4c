"""Converts ShareGPT's turns and tools to OpenAI's shape."""

from collections import deque
from typing import Any

from corral.errors import quote
from corral.settings import json_or_text

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def from_sharegpt(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the turns as messages, or raise `ValueError`. Those without `from` already are."""
    messages = []
    call_count = 0
    unanswered: deque[str] = deque()
    for turn in turns:
        if "from" not in turn:
            messages.append(turn)
        elif turn["from"] == "function_call":
            # ShareGPT has no ids: results come in the order of their calls.
            calls = [
                {"id": f"call{number:05}", "type": "function", "function": function}
                for number, function in enumerate(_functions(turn.get("value")), call_count)
            ]
            call_count += len(calls)
            unanswered += (str(call["id"]) for call in calls)
            messages.append({"role": "assistant", "tool_calls": calls})
        else:
            role = _ROLES.get(str(turn["from"]), turn["from"])
            messages.append({"role": role, "content": turn.get("value")})
            if role != "tool":
                unanswered.clear()
            elif unanswered:
                messages[-1]["tool_call_id"] = unanswered.popleft()
    return messages


def wrap_tools(tools: Any) -> Any:
    """Return the tools in OpenAI's shape. ShareGPT lists bare functions."""
    if not isinstance(tools, list):
        return tools
    return [{"type": "function", "function": tool} if _is_bare(tool) else tool for tool in tools]


def _is_bare(tool: Any) -> bool:
    is_named = isinstance(tool, dict) and "name" in tool
    return is_named and not tool.keys() & {"function", "input_schema"}


def _functions(value: Any) -> list[dict[str, Any]]:
    """Return the calls of a `function_call` turn, which holds one or a list of them as JSON."""
    given = json_or_text(value) if isinstance(value, str) else value
    calls = given if isinstance(given, list) and given else [given]
    if not all(
        isinstance(call, dict) and "name" in call and call.keys() <= {"name", "arguments"}
        for call in calls
    ):
        raise ValueError(
            f"a function_call should be JSON with a name and arguments; it is {quote(value)}."
        )
    return calls
