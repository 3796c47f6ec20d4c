"""Renders chat templates. They are untrusted code, so they run sandboxed and within a budget."""

import json
import time
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corral.errors import InvalidRequest, SetupError, first_line
from corral.model.tokenizer import unescape
from corral.settings import Limits


class TemplateRefusal(InvalidRequest):
    """The template raised an error on these messages. It may take them in another shape."""


class Budget:
    """The time and size that rendering one prompt may take, over all attempts."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # CPU time, so that a busy gateway does not refuse what an idle one accepts.
        self._deadline = time.thread_time() + limits.max_template_seconds
        # Reading CPU time is a system call, and it cannot run out before the clock's time has.
        self._not_before = time.monotonic() + limits.max_template_seconds

    def check(self, size: int = 0) -> None:
        """Refuse the request if `size` is over the limit, or if the time has run out."""
        self._limits.check("max_template_chars", "The rendered prompt", size, "characters or more")
        if time.monotonic() >= self._not_before and time.thread_time() > self._deadline:
            raise InvalidRequest(
                "The chat template ran for more than "
                f"{self._limits.max_template_seconds:g} seconds (--max-template-seconds).",
                param="messages",
            )


_budget: ContextVar[Budget] = ContextVar("budget")


class Template:
    """A chat template that renders like `apply_chat_template`, without importing transformers."""

    def __init__(self, source: str, tokens: Mapping[str, str], name: str = "chat template") -> None:
        try:
            tree = _SANDBOX.parse(source)
            self.variables = frozenset(meta.find_undeclared_variables(tree))
            self._compiled = _SANDBOX.from_string(_with_checks(tree))
            # Not Jinja's chain of mappings, which is slow to copy for each prompt.
            self._compiled.globals = {**_SANDBOX.globals, **tokens}
        except Exception as error:  # One that is nested too deeply fails in Python's compiler.
            line = (
                f" on line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            )
            raise SetupError(
                f"The {name} has an error{line}: {first_line(error).rstrip('.')}. "
                "Pass a working one with --chat-template."
            ) from error

    def render(self, budget: Budget, variables: Mapping[str, Any]) -> str:
        _budget.set(budget)
        pieces, size = [], 0
        try:
            for piece in self._compiled.generate({"tools": None, "documents": None, **variables}):
                pieces.append(piece)
                size += len(piece)
                budget.check(size)
        except InvalidRequest:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            raise TemplateRefusal(unescape(first_line(error))[:300]) from error
        return "".join(pieces)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuse a huge result before it is built."""
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(value, str | list | tuple):
                _budget.get().check(len(value) * times)
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            _budget.get().check(left.bit_length() * right * 64)
        return super().call_binop(context, operator, left, right)


def _with_checks(tree: nodes.Template) -> nodes.Template:
    """Add a budget check wherever work can repeat or a value can grow."""

    def checked(value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, "within_budget", [], [], None, None, lineno=value.lineno)

    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = checked(assignment.node)  # type: ignore[arg-type]
    blocks: list[nodes.For | nodes.Macro] = [*tree.find_all(nodes.For), *tree.find_all(nodes.Macro)]
    for block in blocks:
        block.body.insert(0, nodes.ExprStmt(checked(nodes.Const(0, lineno=1)), lineno=1))
    tree.set_environment(_SANDBOX)
    return tree


@jinja2.pass_context  # Or Jinja would evaluate it once, when compiling.
def _within_budget(context: Context, value: Any) -> Any:
    _budget.get().check(len(value) if isinstance(value, str | list) else 0)
    return value


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Return JSON with no HTML escapes. Jinja's filter adds them, and models never saw those."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_SANDBOX.filters.update(tojson=_to_json, within_budget=_within_budget)
_SANDBOX.globals.update(
    raise_exception=_raise_exception, strftime_now=lambda layout: datetime.now().strftime(layout)
)
