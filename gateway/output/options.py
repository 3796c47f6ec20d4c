"""What a request says about how its answers are read."""

from dataclasses import dataclass

from corral.gateway.constraints.calls import ToolUse
from corral.gateway.constraints.outline import ChatTurn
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
    turn: ChatTurn | None = None
    """None outside chat, where every marker is only text."""
    reasoning_budget: int | None = None
    earlier_calls: int = 0
    """How many calls the conversation has, for formats that number them."""

    @property
    def is_constrained(self) -> bool:
        """Whether the client relies on the answer's form."""
        dictated = isinstance(self.constraint, Choice) and self.constraint.is_dictation
        return self.constraint is not None and not dictated

    @property
    def must_be_whole(self) -> bool:
        """Whether an answer that a stop string cuts is incomplete."""
        return self.is_constrained or (self.tool_use is not None and self.tool_use.required)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The settings that all answers of one request are read with."""

    format: AnswerFormat
    stops: Stops
    min_tokens: int
    """No stop string counts before this many tokens."""
    echo: bool
    with_logprobs: bool
    logprobs_of_text_alone: bool = False
    """Whether to leave out those of reasoning, calls and markers."""
    call_seed: str | None = None
    """With one, the calls of an answer that is read again get the same ids."""
