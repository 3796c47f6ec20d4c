"""Turns recipes into grammars, and checks finished values.

It runs as a process of its own; see `pool`.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from corral.errors import InvalidRequest, first_line, quote
from corral.gateway.constraints import regex
from corral.gateway.constraints.arguments.parameters import arguments_lark
from corral.gateway.constraints.parts import (
    Arguments,
    Check,
    Checked,
    Choice,
    Compiled,
    CompilerRefusal,
    Criterion,
    Grammar,
    Part,
    Question,
    Recipe,
    Regex,
    Schema,
    TextCheck,
    TextInput,
    Verdict,
)
from corral.gateway.constraints.probing import accepts, find_fault, json_lark, means_unsatisfiable
from corral.gateway.constraints.schema.places import Unenforceable, locate
from corral.gateway.constraints.schema.rewrite import Rewritten, rewrite
from corral.gateway.constraints.schema.validation import find_violation
from corral.gateway.constraints.text_input import text_input_lark
from corral.runtime.helpers import answer_questions

_MAX_MEMORY = 2 * 2**30
_POSITION = re.compile(r"(?:at )?(?<!\d)(\d+)\((\d+)\): (?:failed to compile JSON schema: )?")
_ADVICE = re.compile(r"; either increase limits\..*")
# The group is the rest of a line on which one is not closed.
_LITERALS = re.compile(r'"(?:\\.|[^"\\\n])*+"|(?://|#).*|/(?:\\.|[^/\\\n])++/|(["/].*)')
_EXTENSIONS = re.compile(r"\b(?:max_tokens|stop)\s*=|%json|%lark|<[^<>\s]+>")


@dataclass(frozen=True)
class _Lark:
    """One part as Lark, and what that leaves out."""

    text: str
    checked: Criterion | None = None
    """What a finished value must be checked against, if the Lark is looser."""
    ignored: Sequence[str] = ()
    """JSON pointers into the part."""


def compile_recipe(recipe: Recipe) -> Compiled:
    """Return the recipe as one grammar for llguidance, or raise `InvalidRequest`."""
    larks = {name: _compile_part(part) for name, part in recipe.parts.items()}
    grammars = [{"lark_grammar": recipe.outline}]
    grammars += ({"name": name, "lark_grammar": lark.text} for name, lark in larks.items())
    grammar = json.dumps({"grammars": grammars})
    if fault := find_fault(grammar):
        raise InvalidRequest(f"The constraints cannot be enforced together: {_plain_words(fault)}")
    return Compiled(
        grammar,
        checked=[lark.checked for lark in larks.values() if lark.checked],
        ignored=[
            _field_name(part.param, pointer)
            for name, part in recipe.parts.items()
            for pointer in larks[name].ignored
        ],
    )


def _compile_part(part: Part) -> _Lark:
    """Return a part as Lark that llguidance takes, or refuse it with the place of its fault."""
    if isinstance(part, TextInput):
        arguments, check = text_input_lark(part, _compile_part(part.constraint).text)
        return _Lark(arguments, TextCheck(part.param, part.key, check))
    place = ""
    try:
        lark = _to_lark(part)
    except Unenforceable as error:
        place, fault = f" at {error.pointer}", str(error)
    except Exception as error:  # The GBNF reader raises plain exceptions.
        fault = first_line(error)
    else:
        # Rewriting a schema has already tried it.
        if isinstance(part, Schema) or not (located := find_fault(lark.text)):
            return lark
        fault = _plain_words(located)
        is_verbatim = isinstance(part, Grammar) and lark.text == part.text
        if is_verbatim and (position := _POSITION.match(located)):
            place = f" at line {position[1]}, column {position[2]}"
    raise InvalidRequest(
        f"{part.param} cannot be enforced{place[:300]}: {fault[:500]}", param=part.param
    )


def _to_lark(part: Choice | Regex | Schema | Grammar | Arguments) -> _Lark:
    match part:
        case Choice(options=options, case_sensitive=True):
            return _Lark(f"start: OPTION\nOPTION: {' | '.join(map(json.dumps, options))}")
        case Choice(options=options):
            return _Lark(f"start: /{'|'.join(map(regex.any_case, options))}/")
        case Regex(pattern=pattern):
            return _Lark(f"start: /{regex_to_lark(regex.translate(pattern), '')}/")
        case Schema():
            rewritten = _enforceable(part.schema)
            checked = part if rewritten.is_looser else None
            lark = json_lark(rewritten.schema, may_be_compact=part.may_be_compact)
            return _Lark(lark, checked, rewritten.ignored)
        case Arguments():
            rewritten = _enforceable(part.schema)
            lark = arguments_lark(part, rewritten.schema)
            return _Lark(lark, Schema(part.param, part.schema), rewritten.ignored)
        case Grammar(text=text):
            lark = any_to_lark(text)
            if extension := _EXTENSIONS.search(_LITERALS.sub(r"\1", lark)):
                raise ValueError(
                    f"{extension[0]} is not supported: with it, an answer could be invalid"
                )
            return _Lark(lark)


def _enforceable(schema: dict[str, Any]) -> Rewritten:
    """Return the schema as llguidance takes it, or raise `Unenforceable` with the fault's place."""
    rewritten = rewrite(schema)
    if not rewritten.fault:
        return rewritten

    def fails_alike(subschema: dict[str, Any]) -> bool:
        with contextlib.suppress(Unenforceable):  # It may refer to something around it.
            faults = rewrite(subschema).fault, rewritten.fault
            return faults[0] == faults[1] or all(map(means_unsatisfiable, faults))
        return False

    raise Unenforceable(locate(schema, fails_alike), _plain_words(rewritten.fault))


def _plain_words(fault: str) -> str:
    """Return a fault without its position, and without advice on llguidance's own options."""
    return _ADVICE.sub(": it is too complex", _POSITION.sub("", fault, count=1)).strip()


def _field_name(param: str, pointer: str) -> str:
    """Name a place within a part like any other field: `guided_json.items.format`."""
    return param + pointer.removeprefix("#").replace("/", ".")


def _violation(criterion: Criterion, text: str) -> str:
    if isinstance(criterion, Schema):
        return find_violation(criterion.schema, text)
    value = json.loads(text).get(criterion.key)
    is_valid = isinstance(value, str) and accepts(criterion.lark, value)
    return "" if is_valid else f"its grammar does not allow {quote(value)}"


def _answer(question: Question) -> Verdict:
    if isinstance(question, Check):
        return Checked(_violation(question.criterion, question.text))
    try:
        return compile_recipe(question)
    except InvalidRequest as error:
        return CompilerRefusal(str(error), error.param)


def _answer_line(line: bytes) -> object:
    return msgspec.to_builtins(_answer(msgspec.json.decode(line, type=Question)))


if __name__ == "__main__":
    answer_questions(_answer_line, _MAX_MEMORY)
