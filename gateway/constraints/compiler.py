"""Turns recipes into checked grammars. It runs as a process of its own; see `pool`."""

import contextlib
import json
import re
import resource
import signal
import sys
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from corral.errors import InvalidRequest, first_line
from corral.gateway.constraints import regex, schema
from corral.gateway.constraints.parts import Choice, Grammar, Part, Recipe, Regex, Schema

_BYTES = LLTokenizer("byte")
_MAX_MEMORY = 2 * 2**30
_POSITION = re.compile(r"(?:at )?(\d+)\((\d+)\): (?:failed to compile JSON schema: )?")
_QUOTED_SOURCE = re.compile(r"(\n +\d+ \| |<backtrace>).*", re.DOTALL)
_LITERALS = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\\n])+/')
_EXTENSIONS = re.compile(r"\b(?:max_tokens|stop)\s*=|%json|%lark|<[^<>\s]+>")


def compile_recipe(recipe: Recipe) -> str:
    """Return the recipe as one grammar for llguidance, or raise `InvalidRequest`."""
    grammars = [{"lark_grammar": recipe.outline}]
    grammars += (
        {"name": name, "lark_grammar": _checked(part)} for name, part in recipe.parts.items()
    )
    grammar = json.dumps({"grammars": grammars})
    if fault := _fault(grammar):
        raise InvalidRequest(
            f"The constraints cannot be enforced together: {_without_position(fault)}"
        )
    return grammar


def _checked(part: Part) -> str:
    """Return a part as Lark, or refuse it with the place of its fault."""
    place = ""
    try:
        lark = _to_lark(part)
    except schema.Unenforceable as error:
        place, fault = f" at {error.args[0]}", error.args[1]
    except Exception as error:  # The GBNF reader raises plain exceptions.
        fault = first_line(error)
    else:
        if not (located := _fault(lark)):
            return lark
        fault = _without_position(located)

        def fails_alike(subschema: dict[str, Any]) -> bool:
            return _without_position(_fault(schema.to_lark(subschema))) == fault

        if isinstance(part, Schema):
            place = f" at {schema.locate(part.schema, fails_alike)}"
        elif (
            isinstance(part, Grammar)
            and lark == part.text
            and (position := _POSITION.match(located))
        ):
            place = f" at line {position[1]}, column {position[2]}"
    raise InvalidRequest(
        f"{part.param} cannot be enforced{place[:300]}: {fault[:500]}", param=part.param
    )


def _to_lark(part: Part) -> str:
    match part:
        case Choice(options=options, case_sensitive=True):
            return f"start: OPTION\nOPTION: {' | '.join(map(json.dumps, options))}"
        case Choice(options=options):
            return f"start: /{'|'.join(map(regex.any_case, options))}/"
        case Regex(pattern=pattern):
            return f"start: /{regex_to_lark(regex.translate(pattern), '')}/"
        case Schema():
            schema.prepare(part.schema)
            return schema.to_lark(part.schema)
        case Grammar(text=text):
            lark = any_to_lark(text)
            if extension := _EXTENSIONS.search(_LITERALS.sub("", lark)):
                raise ValueError(
                    f"{extension[0]} is not supported: with it, an answer could be invalid"
                )
            return lark


def _fault(grammar: str) -> str:
    """Return why llguidance cannot enforce the grammar, or "" if it can."""
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()
        if "NoExtension" in matcher.get_error():
            return "no text satisfies it"
    return _QUOTED_SOURCE.sub("", matcher.get_error())


def _without_position(fault: str) -> str:
    return _POSITION.sub("", fault, count=1).strip()


def main() -> None:
    """For each line with a recipe, print one with [grammar, error, the error's param].

    The argument is the CPU time that one recipe may take. After it, SIGPROF ends the process.
    """
    cpu_seconds = max(float(sys.argv[1]), 1e-6)
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = [compile_recipe(msgspec.json.decode(line, type=Recipe)), None, None]
        except InvalidRequest as error:
            verdict = [None, str(error), error.param]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
