"""Chooses the oldest turns to drop, for a request that asks to be made to fit the context."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from corral.errors import InvalidRequest
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.images import with_files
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
    groups = await context.threads.run_unless_small(lambda: _droppable_groups(messages))

    def without(group_count: int) -> Conversation:
        dropped = set(itertools.chain(*groups[:group_count]))
        return conversation_of(index for index in range(len(messages)) if index not in dropped)

    async def fits_without(group_count: int) -> bool:
        kept = await context.threads.run_unless_small(lambda: without(group_count))
        kept = await with_files(context, pool, kept)
        return await context.threads.run(
            lambda: _has_at_most(limit, pool.model.chat_parts(kept, context.limits))
        )

    async def fewest_for_the_images() -> int:
        """Load images from the newest back, and return how many groups they rule out."""
        staying = sorted(set(range(len(messages))).difference(*groups))
        images = tokens = 0
        for number, group in reversed(list(enumerate([*groups, staying], 1))):
            turns = Conversation(tuple(messages[index] for index in group))
            images += len(turns.image_parts())
            try:
                if images <= context.limits.max_images:
                    tokens += await _image_tokens(context, pool, turns)
            except InvalidRequest:
                if group is staying or await fits_without(number):
                    raise
                return number  # An image that is dropped need not be sound.
            if images > context.limits.max_images or tokens > limit:
                return min(number, len(groups))
        return 0

    # A binary search that first tries the most that may fit, which usually does.
    has_images = Conversation(tuple(messages)).image_parts()
    low = middle = await fewest_for_the_images() if has_images else 0
    high = len(groups)
    while low < high:
        if await fits_without(middle):
            high = middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return set(itertools.chain(*groups[:low]))


async def _image_tokens(context: RequestContext, pool: Pool, conversation: Conversation) -> int:
    if not (images := (await with_files(context, pool, conversation)).loaded_images()):
        return 0
    encode = pool.model.tokenizer.encode
    return await context.threads.run(lambda: sum(len(encode(each.expansion)) for each in images))


def _has_at_most(limit: int, parts: Parts) -> bool:
    return all(total <= limit for total in itertools.accumulate(map(len, parts)))


def _droppable_groups(messages: Sequence[Message]) -> list[list[int]]:
    """Return the indexes of the messages that are dropped together, in the order of dropping.

    A question goes with the last step that answers it. The last question and the last turn stay.
    """

    def is_question(turn: list[int]) -> bool:
        return messages[turn[0]].role == "user"

    last_question = max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)
    groups: list[list[int]] = []
    question: list[int] = []
    for turn, following in itertools.pairwise(_turns(messages)):
        if last_question in turn:
            continue
        if is_question(following):
            groups.append(question + turn)
            question = []
        elif is_question(turn):
            question = turn
        else:
            groups.append(turn)
    return groups


def _turns(messages: Sequence[Message]) -> list[list[int]]:
    """Return the indexes of each question, and of each step of the assistant with its results."""
    result_places = _result_places(messages)
    turns: list[list[int]] = []
    previous_role, last_awaited = "", -1
    for at, message in enumerate(messages):
        if message.is_instruction:
            continue
        begins_turn = message.role == "user" or message.role == "assistant" != previous_role
        if not turns or (begins_turn and at > last_awaited):
            turns.append([])
        turns[-1].append(at)
        previous_role, last_awaited = message.role, max(last_awaited, result_places.get(at, -1))
    return turns


def _result_places(messages: Sequence[Message]) -> dict[int, int]:
    """Return, by the index of each message with calls, that of the last result of those."""
    callers: dict[str | None, int] = {}
    places = {}
    for at, message in enumerate(messages):
        callers.update((call.id, at) for call in message.calls)
        if message.call_id in callers:
            places[callers[message.call_id]] = at
    return places
