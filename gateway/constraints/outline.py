"""Joins thinking, tool calls and the answer's own constraint into the grammar of a whole turn."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from corral.gateway.constraints.parts import Grammar, Part, Recipe, Schema
from corral.gateway.prompt.conversation import Tool
from corral.model.tool_formats import ToolFormat

Thinking = Literal["never", "optional", "opened"]

_ANYTHING = "/(?s:.*)/"


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may, or must, make."""

    format: ToolFormat
    tools: dict[str, Tool]
    """The tools that may be called, by their place in the request, such as `tools[0]`."""
    required: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        return (
            self.required or not self.parallel or any(tool.strict for tool in self.tools.values())
        )


def outline(
    answer: Part | None, use: ToolUse | None, thinking: Thinking, *, space_first: bool
) -> Recipe | None:
    """Return the recipe for a whole turn's grammar, or None if the turn is unconstrained.

    `space_first` is for SentencePiece tokenizers, whose decoder drops one leading space.
    """
    if answer is None and not (use and use.needs_grammar):
        return None
    parts: dict[str, Part] = {}
    replies = ["calls"] if use else []
    rules = _call_rules(use, parts) if use else []
    if answer:
        parts["answer"] = answer  # Checked even where a required call leaves no room for it.
    if answer and not (use and use.required):
        replies.append("@answer")
    elif use and not use.required:
        replies.append("prose")
        rules += _prose_rules(use)
    # The decoder drops one leading space, so an answer's own must come after another.
    spaced = (f'" " {reply}' if reply == "@answer" else f'" "? {reply}' for reply in replies)
    direct = " | ".join(spaced if space_first else replies)
    thought = f'thought "\\n\\n" ({" | ".join(replies)})'
    opening = '" "? "<think>"' if space_first else '"<think>"'
    start = {"never": direct, "opened": thought, "optional": f"{direct} | {opening} {thought}"}[
        thinking
    ]
    if thinking != "never":
        rules.append(f'thought[lazy]: {_ANYTHING} "</think>"')
    if isinstance(answer, Grammar):
        # Such a grammar can force text without end, which llguidance would follow for ever.
        rules.append('%llguidance {"no_forcing": true}')
    return Recipe("\n".join([f"start: {start}", *rules]), parts)


def _call_rules(use: ToolUse, parts: dict[str, Part]) -> list[str]:
    """Return the rules for tool calls, and add each tool's schema to `parts`."""
    form, bodies = use.format, []
    for index, (param, tool) in enumerate(use.tools.items()):
        schema = _arguments_schema(tool) if use.required or tool.strict else {"type": "object"}
        parts[f"arguments{index}"] = Schema(param, schema)
        head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{form.arguments_key}": '
        bodies.append(f'{json.dumps(head)} @arguments{index} "}}"')
    opener, before, between, after = map(
        json.dumps, (form.opener, form.before, form.between, form.after + form.closer)
    )
    more = f"({between} call)*" if use.parallel and form.between else ""
    # Some of Mistral's tokenizers put a space after the opener.
    space = '" "?' if form.opener and not form.closer else ""
    return [
        f"calls: {opener} opened_calls",
        f"opened_calls: {space} {before} call {more} {after}",
        f"call: {' | '.join(bodies)}",
    ]


def _prose_rules(use: ToolUse) -> list[str]:
    """Return the rules for free text, up to the point where it becomes a call."""
    if not use.format.opener:
        return [r"prose: /\s*([^{\s](?s:.*))?/"]
    return [
        f"prose: {_ANYTHING} | lead_in opened_calls",
        f"lead_in[lazy]: {_ANYTHING} {json.dumps(use.format.opener)}",
    ]


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """Return the schema of a tool's arguments.

    It allows only the listed parameters, unless the tool's own schema says otherwise.
    """
    schema: dict[str, Any] = {"type": "object", **(tool.parameters or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    combined = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}
    well_formed = isinstance(listed, dict) and isinstance(required, list)
    if well_formed and not combined and all(str(name) in schema["properties"] for name in required):
        schema.setdefault("additionalProperties", False)
    return schema
