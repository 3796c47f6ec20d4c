"""Asks llguidance what it can enforce and what a grammar accepts, with bytes for tokens."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_BYTES = LLTokenizer("byte")
_QUOTED_SOURCE = re.compile(r"(\n +\d+ \| |\n +while processing |<backtrace>).*", re.DOTALL)
_EMPTY_DEFINITION = re.compile(r"Unsatisfiable schema.*\n +while processing \S*#/\$defs/(\w+)")
_TOKEN_ID = re.compile(r"<\[\d{3,}\]>")
_NO_TEXT = "no text satisfies it"


def json_lark(schema: dict[str, Any], *, may_be_compact: bool = False) -> str:
    """Return a Lark grammar for a schema's JSON."""
    return f"start: {json_rule(schema, may_be_compact=may_be_compact)}"


def json_rule(schema: dict[str, Any], *, may_be_compact: bool = False) -> str:
    """Return the body of a rule for a schema's JSON, on one line and spaced as by `json.dumps`.

    llguidance's flexible whitespace has no bound, and fixed punctuation can be fed in one step.
    """
    space = " ?" if may_be_compact else " "
    separators = {"item_separator": f",{space}", "key_separator": f":{space}"}
    options = {"whitespace_flexible": False, **separators}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def matcher_for(grammar: str) -> LLMatcher:
    """Return a matcher whose token ids are the values of bytes."""
    return LLMatcher(_BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def accepts(grammar: str, text: str) -> bool:
    """Return whether the text is a whole sentence of the grammar."""
    matcher, spelling = matcher_for(grammar), list(text.encode())
    return matcher.try_consume_tokens(spelling) == len(spelling) and matcher.is_accepting()


def find_fault(grammar: str) -> str:
    """Return why llguidance cannot enforce the grammar, or "" if it can."""
    # This tokenizer has only a few special tokens, and any will do.
    matcher = matcher_for(_TOKEN_ID.sub("<[256]>", grammar))
    if not matcher.is_error():
        matcher.compute_bitmask()
        if "NoExtension" in matcher.get_error():
            return _NO_TEXT
    return _QUOTED_SOURCE.sub("", matcher.get_error())


def schema_fault(schema: dict[str, Any]) -> str:
    """Return why llguidance cannot enforce the schema as it stands, or "" if it can."""
    return find_fault(json_lark(schema))


def empty_definition(schema: dict[str, Any]) -> str | None:
    """Return the name in `$defs` of a definition that fails because no value satisfies it."""
    found = _EMPTY_DEFINITION.search(matcher_for(json_lark(schema)).get_error())
    return found[1] if found else None


def means_unsatisfiable(fault: str) -> bool:
    """Return whether the fault is that no text is valid, and not a limit of llguidance."""
    return fault == _NO_TEXT or "Unsatisfiable schema" in fault
