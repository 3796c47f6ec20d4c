"""Writes a side's answer and its errors without anything that names its model."""

import copy
from collections.abc import Awaitable, Callable
from typing import Any

from corral.errors import (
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

    def __init__(
        self, generation: Generation, label: str, on_answer: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(generation, streams_usage=False, model=label)
        self._on_answer = on_answer

    async def whole(self) -> dict[str, Any]:
        body = await super().whole()
        await self._on_answer()
        del body["usage"]
        return body

    async def closing(self) -> bytes:
        await self._on_answer()
        return await super().closing()
