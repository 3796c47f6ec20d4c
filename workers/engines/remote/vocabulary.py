"""Checks that token ids mean the same to a server as to the model's tokenizer.

How the server would split a text does not matter, because it is never sent one.
"""

from collections.abc import Awaitable, Callable

from corral.errors import quote
from corral.model.tokenizer import Tokenizer

Detokenize = Callable[[list[int]], Awaitable[str]]

_IDS_AT_ONCE = 8192


async def find_difference(tokenizer: Tokenizer, size: int, detokenize: Detokenize) -> str | None:
    """Describe the first of `size` tokens that the server spells otherwise, if there is one."""
    # A part of a character has no text to compare.
    ids = [token for token, text in enumerate(tokenizer.token_bytes[:size]) if _is_text(text)]
    # Decoders treat the first token of a text specially, so a plain one goes before the others.
    lead = tokenizer.encode("a")[-1:]

    def ours(part: list[int]) -> str:
        return b"".join(map(tokenizer.bytes_of, part)).decode()

    async def agrees(part: list[int]) -> bool:
        return _without_spaces(await detokenize(part)) == _without_spaces(ours(part))

    async def describe(token: int) -> str:
        theirs = await detokenize([token])
        spelling = quote(theirs) if theirs else "missing"
        return f"token {token} is {quote(ours([token]))} in the model, and {spelling} in the server"

    if not await agrees(lead):
        return await describe(lead[0])
    for start in range(0, len(ids), _IDS_AT_ONCE):
        part = ids[start : start + _IDS_AT_ONCE]
        if not await agrees(lead + part):
            while half := len(part) // 2:
                part = part[half:] if await agrees(lead + part[:half]) else part[:half]
            return await describe(part[0])
    return None


def _is_text(spelling: bytes) -> bool:
    return bool(spelling) and spelling.decode(errors="ignore").encode() == spelling


def _without_spaces(text: str) -> str:
    """Decoders differ in how they tidy spaces."""
    return "".join(text.replace("▁", " ").split())
