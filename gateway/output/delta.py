"""The events of an answer, from which every dialect writes its reply."""

from typing import Literal

from msgspec import Struct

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
    finish: Literal["stop", "length", "tool_calls"] | None = None
    stop_string: str | None = None

    def __bool__(self) -> bool:
        return bool(self.text or self.tokens or self.reasoning or self.calls or self.finish)

    def extend(self, later: "Delta") -> None:
        """Add the same answer's next delta to this one."""
        self.text += later.text
        self.tokens += later.tokens
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.finish, self.stop_string = later.finish, later.stop_string
