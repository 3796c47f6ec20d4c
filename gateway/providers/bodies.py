"""Writes a conversation as the body of a chat completion, in the form that all providers take."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from corral.gateway.constraints.calls import ToolUse
from corral.gateway.constraints.parts import Schema
from corral.gateway.prompt.conversation import (
    Content,
    Conversation,
    ImagePart,
    Message,
    Thinking,
    Tool,
    ToolCall,
    parts_of,
)
from corral.gateway.providers.signatures import split_signature

Json = dict[str, Any]

# What Gemini takes as the signature of a call that another model has made.
_NO_SIGNATURE = "skip_thought_signature_validator"
_EFFORTS_BY_BUDGET = ((4096, "low"), (16384, "medium"))


def messages_of(conversation: Conversation, image_urls: Mapping[str, str]) -> list[Json]:
    """Return the messages. `image_urls` has a data URL for the URL of each image."""
    turns = conversation.messages
    last_question = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=-1)
    messages = []
    for is_tool, group in itertools.groupby(enumerate(turns), lambda each: each[1].role == "tool"):
        images: list[ImagePart] = []
        for place, turn in group:
            messages.append(_message(turn, image_urls, is_current=place > last_question))
            images += turn.image_parts() if is_tool else []
        if images:  # Only a user's message may have them, and nothing may stand between results.
            content: Content = ("These are the images of the tools' results.", *images)
            messages.append({"role": "user", "content": _content(content, image_urls)})
    return messages


def _message(turn: Message, image_urls: Mapping[str, str], *, is_current: bool) -> Json:
    if turn.role == "tool":
        call_id, _ = split_signature(turn.call_id or "")
        return {"role": "tool", "tool_call_id": call_id, "content": turn.text}
    role = "system" if turn.is_instruction else turn.role
    message: Json = {"role": role, "content": _content(turn.content, image_urls)}
    if turn.name:
        message["name"] = turn.name
    if turn.calls:
        message["content"] = turn.text or None
        message["tool_calls"] = [_call(call) for call in turn.calls]
        if turn.reasoning and is_current:  # Servers differ in which of the two they read.
            message["reasoning"] = message["reasoning_content"] = turn.reasoning
    return message


def _content(content: Content, image_urls: Mapping[str, str]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for part in parts_of(content):
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        elif isinstance(part, ImagePart):
            parts.append({"type": "image_url", "image_url": {"url": image_urls[part.url]}})
    return parts


def _call(call: ToolCall) -> Json:
    call_id, signature = split_signature(call.id)
    function = {"name": call.name, "arguments": call.arguments}
    written: Json = {"id": call_id, "type": "function", "function": function}
    if signature:
        written["extra_content"] = _signed(signature)
    return written


def _signed(signature: str) -> Json:
    return {"google": {"thought_signature": signature}}


def tool_fields(conversation: Conversation, use: ToolUse | None) -> Json:
    """Return the fields that offer the tools which may be called."""
    if not use:
        tools = [_tool(tool) for tool in conversation.tools]
        return {"tools": tools, "tool_choice": "none"} if tools else {}
    fields: Json = {"tools": [_tool(tool) for tool in use.tools.values()]}
    if use.required:
        first, *others = use.tools.values()
        named = {"type": "function", "function": {"name": first.name}}
        fields["tool_choice"] = "required" if others else named
    if not use.parallel:
        fields["parallel_tool_calls"] = False
    return fields


def _tool(tool: Tool) -> Json:
    definition = tool.definition()
    if tool.strict and _may_be_strict(tool.parameters or {}):
        definition["function"]["strict"] = True
    return definition


def response_format(schema: Schema) -> Json:
    if schema.schema == {"type": "object"}:
        return {"type": "json_object"}
    named = {"name": "response", "schema": schema.schema, "strict": _may_be_strict(schema.schema)}
    return {"type": "json_schema", "json_schema": named}


def _may_be_strict(schema: Json) -> bool:
    """Return whether OpenAI's strict mode could take a schema."""
    return schema.get("additionalProperties") is False


def reasoning_effort(thinking: Thinking) -> str | None:
    """Return the effort that comes closest to what a request says about thinking."""
    if thinking.enabled is False or thinking.budget == 0:
        return "none"
    if thinking.effort or thinking.budget is None:
        return thinking.effort
    return next((effort for most, effort in _EFFORTS_BY_BUDGET if thinking.budget <= most), "high")


def mend(body: Json, refusal: str) -> str | None:
    """Change what a provider has refused, if the request means the same without it.

    Return the field that was changed, or None. No field is changed twice.
    """
    if "max_tokens" in body and "max_completion_tokens" in refusal:
        body["max_completion_tokens"] = body.pop("max_tokens")
        return "max_tokens"
    if "reasoning_effort" in body and ("reasoning" in refusal or "think" in refusal):
        del body["reasoning_effort"]
        return "reasoning_effort"
    # The gateway checks the value in any case.
    if "schema" in refusal and (strict := [each for each in _schemas(body) if each.get("strict")]):
        for each in strict:
            each["strict"] = False
        return "strict"
    firsts = [each["tool_calls"][0] for each in body["messages"] if "tool_calls" in each]
    unsigned = [call for call in firsts if "extra_content" not in call]
    if "thought_signature" in refusal and unsigned:
        for call in unsigned:
            call["extra_content"] = _signed(_NO_SIGNATURE)
        return "messages"
    return None


def _schemas(body: Json) -> Iterator[Json]:
    yield body.get("response_format", {}).get("json_schema", {})
    yield from (tool["function"] for tool in body.get("tools", ()))
