"""Writes a side's answer and its errors without anything that names its model."""

import copy
from typing import Any

from corral.errors import (
    Conflict,
    ContextLengthExceeded,
    CorralError,
    InvalidRequest,
    QuotaSpent,
    StoreUnavailable,
)
from corral.gateway.api.openai.chat import ChatWriter
from corral.gateway.generation.run import Generation


def conceal(error: CorralError, label: str) -> CorralError:
    """Return the error in words that fit any model. The log keeps the original's."""
    match error:
        case QuotaSpent() | StoreUnavailable():
            return error
        case Conflict():
            message = f"{label} has been replaced. Start a new battle."
        case ContextLengthExceeded():
            message = f"The conversation is too long for {label}."
        case InvalidRequest():
            message = f"{label} cannot take this request. Check {error.param or 'its messages'}."
        case _:
            message = f"{label} cannot answer now. Try again, or start a new battle."
    concealed = copy.copy(error)
    concealed.args = (message,)
    return concealed


class BlindWriter(ChatWriter):
    """Writes a chat completion under a side's label. It leaves out usage, which is a telltale."""

    def __init__(self, generation: Generation, label: str) -> None:
        super().__init__(generation, streams_usage=False, model=label)

    async def whole(self) -> dict[str, Any]:
        body = await super().whole()
        del body["usage"]
        return body
