"""The events of an answer, from which every dialect writes its reply."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from corral.gateway.prompt.conversation import ToolCall
from corral.protocol.wire import Logprob


class ScoredToken(Struct, frozen=True, gc=False):
    """A token with its log-probability."""

    id: int
    offset: int
    """Where in the answer's text it starts."""
    logprob: Logprob | None
    """None for a prompt's first token, which nothing predicts."""
    is_stop: bool = False


class Delta(Struct, gc=False):
    """What is new in one answer. It is false if nothing is."""

    index: int
    text: str = ""
    tokens: list[ScoredToken] = []
    """Empty unless log-probabilities were asked for."""
    reasoning: str = ""
    calls: list[ToolCall] = []
    """Each with the part of its arguments that is new. A call's parts have the same id."""
    late: "Delta | None" = None
    """With the finish: the text that followed a call, and reasoning that followed either.

    It is kept apart so that streamed and unstreamed replies have their parts in the same order.
    """
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None
    is_models_slip: bool = False
    """The finish is `length` only because the model broke a call that no grammar guided."""

    def __bool__(self) -> bool:
        return bool(self.text or self.tokens or self.reasoning or self.calls or self.finish)

    def extend(self, later: "Delta") -> None:
        """Add the same answer's next delta to this one."""
        self.text += later.text
        self.tokens += later.tokens
        self.reasoning += later.reasoning
        for call in later.calls:
            self.add_call(call)
        self.finish, self.stop_string, self.late = later.finish, later.stop_string, later.late
        self.is_models_slip = later.is_models_slip

    def add_call(self, part: ToolCall) -> None:
        """Add a new call, or more of the last one's arguments."""
        if self.calls and self.calls[-1].id == part.id:
            part = ToolCall(part.id, part.name, self.calls.pop().arguments + part.arguments)
        self.calls.append(part)

    def with_late_parts(self) -> "Delta":
        """Return the delta with its late parts added, for a reply that has no order of parts."""
        if not (late := self.late):
            return self
        return replace(self, text=self.text + late.text, reasoning=self.reasoning + late.reasoning)
