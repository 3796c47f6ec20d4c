"""Writes the grammar of a call whose only argument is a text in a grammar of its own."""

import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from corral.gateway.constraints import regex
from corral.gateway.constraints.arguments.parameters import arguments_lark
from corral.gateway.constraints.json_patterns import safe_in_json
from corral.gateway.constraints.lark_regex import regexes
from corral.gateway.constraints.parts import Arguments, Grammar, Regex, Schema, TextInput
from corral.gateway.constraints.probing import find_fault, json_lark
from corral.gateway.constraints.rehearsal import is_too_complex

_END_ANCHOR = re.compile(r"(\\.)|\$\Z", re.DOTALL)


def text_input_lark(part: TextInput, own_lark: str) -> tuple[str, str]:
    """Return the grammar of the arguments, and the one that their text is checked against.

    `own_lark` is the text's constraint as it stands.
    """
    patterns = _patterns(part.constraint) if _can_constrain_string(part.arguments) else ()
    for pattern, is_exact in patterns:
        text = {"type": "string", "pattern": f"^(?:{safe_in_json(pattern)})$"}
        lark = _arguments_lark(part, text)
        if not (find_fault(lark) or is_too_complex(lark)):
            # The regex has no lexer, and so takes some sentences that `own_lark` would miss.
            return lark, f"start: /{regex_to_lark(pattern, '')}/" if is_exact else own_lark
    return _arguments_lark(part, {"type": "string"}), own_lark


def _patterns(constraint: Regex | Grammar) -> Iterator[tuple[str, bool]]:
    if isinstance(constraint, Grammar):
        return regexes(constraint.text)
    return iter([(regex.translate(_unanchored(constraint.pattern)), True)])


def _unanchored(pattern: str) -> str:
    """Remove the anchors around a pattern, which llguidance refuses inside another."""
    return _END_ANCHOR.sub(r"\1", pattern.removeprefix("^"))


def _can_constrain_string(arguments: Schema | Arguments) -> bool:
    """Return whether a string under a pattern can hold any text. In Python's quotes it cannot."""
    if isinstance(arguments, Schema):
        return True
    markers = arguments.syntax.string
    return markers is not None and len(markers.closer.strip()) > 1


def _arguments_lark(part: TextInput, text: dict[str, Any]) -> str:
    arguments = part.arguments
    schema = arguments.schema | {"properties": {part.key: text}}
    if isinstance(arguments, Schema):
        return json_lark(schema, may_be_compact=arguments.may_be_compact)
    return arguments_lark(arguments, schema)
