"""Chooses the oldest turns to drop, for a request that asks to be made to fit the context."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.prompt.conversation import Conversation, Message
from corral.gateway.prompt.model import Parts

_USUAL_ANSWER = 4096


async def messages_to_drop(
    context: RequestContext,
    pool: Pool,
    messages: Sequence[Message],
    conversation_of: Callable[[Iterable[int]], Conversation],
    max_tokens: int | None,
) -> set[int]:
    """Return the indexes of the fewest old messages without which there is room for the answer.

    `conversation_of` makes a conversation of the messages with the indexes that it is given.
    """
    size = pool.context_length
    limit = size - (min(max_tokens, size // 2) if max_tokens else min(_USUAL_ANSWER, size // 8))
    turns = await context.threads.run_unless_small(lambda: _droppable_turns(messages))

    def fits_without(turn_count: int) -> bool:
        dropped = set(itertools.chain(*turns[:turn_count]))
        kept = conversation_of(index for index in range(len(messages)) if index not in dropped)
        return _has_at_most(limit, pool.model.chat_parts(kept, context.limits))

    # A binary search that first tries the whole, which usually fits.
    low, high, middle = 0, len(turns), 0
    while low < high:
        if await context.threads.run(functools.partial(fits_without, middle)):
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return set(itertools.chain(*turns[:low]))


def _has_at_most(limit: int, parts: Parts) -> bool:
    return all(total <= limit for total in itertools.accumulate(map(len, parts)))


def _droppable_turns(messages: Sequence[Message]) -> list[list[int]]:
    """Return the indexes of each turn that may be dropped, oldest first.

    A turn is a question with all that follows it. After the last question, which stays, it is one
    step of the assistant with its results. Instructions and the last turn stay too.
    """
    spoken = [at for at, each in enumerate(messages) if each.role not in ("system", "developer")]
    last_question = max((at for at in spoken if messages[at].role == "user"), default=-1)
    result_places = _result_places(messages)
    turns: list[list[int]] = []
    previous_role, awaited = "", -1
    for at in spoken:
        role = messages[at].role
        opener = "user" if at <= last_question else "assistant"
        if not turns or (role == opener != previous_role and at > awaited):
            turns.append([])
        turns[-1].append(at)
        previous_role, awaited = role, max(awaited, result_places.get(at, -1))
    return [turn for turn in turns[:-1] if last_question not in turn]


def _result_places(messages: Sequence[Message]) -> dict[int, int]:
    """Return, by the index of each message with calls, that of the last result of those."""
    callers: dict[str | None, int] = {}
    places = {}
    for at, message in enumerate(messages):
        callers.update((call.id, at) for call in message.calls)
        if message.call_id in callers:
            places[callers[message.call_id]] = at
    return places
