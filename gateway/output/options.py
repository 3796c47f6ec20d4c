"""What a request says about how its answers are read."""

from dataclasses import dataclass

from corral.gateway.constraints.outline import Thinking, ToolUse
from corral.gateway.constraints.parts import Choice, Part


@dataclass(frozen=True)
class Stops:
    """The token ids and the strings that end an answer."""

    ids: frozenset[int]
    strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer's text may hold: a constrained value, tool calls and reasoning."""

    constraint: Part | None = None
    tool_use: ToolUse | None = None
    thinking: Thinking | None = None
    """None outside chat, where <think> is only text."""

    @property
    def is_constrained(self) -> bool:
        """Whether the client relies on the answer's form.

        A choice of one only dictates what the model says, which is then read like any output.
        """
        dictated = isinstance(self.constraint, Choice) and len(self.constraint.options) == 1
        return self.constraint is not None and not dictated

    @property
    def must_be_whole(self) -> bool:
        """Whether an answer that a stop string cuts is incomplete."""
        return self.is_constrained or (self.tool_use is not None and self.tool_use.required)

    @property
    def may_have_reasoning(self) -> bool:
        """Whether a <think> opens reasoning. In a grammar with no place for that, it is data."""
        return self.thinking is not None and not (self.thinking == "never" and self.is_constrained)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The settings that all answers of one request are read with."""

    format: AnswerFormat
    stops: Stops
    min_tokens: int
    """No stop string counts before this many tokens."""
    echo: bool
    with_logprobs: bool
