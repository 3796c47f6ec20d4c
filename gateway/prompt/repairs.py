"""Rewrites a conversation into a shape that a stricter template takes. No rewrite loses content."""

import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import replace

from corral.gateway.prompt.conversation import (
    Content,
    Conversation,
    Message,
    ToolCall,
    join_contents,
    parts_of,
)
from corral.gateway.prompt.rendering import parse_arguments
from corral.model.replies.formats import CallFormat

TOOL_PROMPT = """\
You can call these functions:
{definitions}

To call one, write this:
{example}"""
_RESULTS_PROMPT = "Each result will come back between <tool_response> tags."
_IMAGE_NOTE = "(An image, which is shown below.)"


def developer_as_system(conversation: Conversation) -> Conversation:
    messages = conversation.messages
    return _with(
        conversation, (replace(m, role="system") if m.role == "developer" else m for m in messages)
    )


def results_in_call_order(conversation: Conversation) -> Conversation:
    """Sort tool results into the order of their calls.

    Most templates show no ids, so only a result's place says which call it answers.
    """
    messages: list[Message] = []
    for are_results, run in itertools.groupby(conversation.messages, lambda m: m.role == "tool"):
        if are_results:
            earlier = (message for message in reversed(messages) if not message.is_instruction)
            turn = [*itertools.takewhile(lambda m: m.role == "assistant", earlier)]
            ids = [call.id for message in reversed(turn) for call in message.calls]
            places: dict[str | None, int] = {call_id: at for at, call_id in enumerate(ids)}
            messages += sorted(run, key=lambda result: places.get(result.call_id, len(places)))
        else:
            messages += run
    return _with(conversation, messages)


def describe_tools(conversation: Conversation) -> Conversation:
    """Give every tool a description and parameters, empty ones where it has none."""
    tools = (
        replace(
            tool,
            description=tool.description or "",
            parameters=tool.parameters or {"type": "object", "properties": {}},
        )
        for tool in conversation.tools
    )
    return replace(conversation, tools=tuple(tools))


def without_empty_turns(conversation: Conversation) -> Conversation:
    """Leave out the assistant's turns that hold nothing, other than one that is to be continued."""
    *earlier, last = conversation.messages
    kept = (m for m in earlier if m.role != "assistant" or m.content or m.calls or m.reasoning)
    return _with(conversation, [*kept, last])


def images_after_results(conversation: Conversation) -> Conversation:
    """Move the images of tools' results into a user message that follows those results."""
    messages: list[Message] = []
    for are_results, group in itertools.groupby(conversation.messages, lambda m: m.role == "tool"):
        run = list(group)
        if are_results and (images := [part for each in run for part in each.image_parts()]):
            messages += [*map(_with_notes_for_images, run), Message("user", tuple(images))]
        else:
            messages += run
    return _with(conversation, messages)


def merge_neighbours(conversation: Conversation) -> Conversation:
    """Merge consecutive messages of the same role, other than calls and their results."""

    def kind(message: Message) -> object:
        return object() if message.calls or message.role == "tool" else message.role

    merged = []
    for _, group in itertools.groupby(conversation.messages, kind):
        run = list(group)
        content = join_contents("\n\n", (message.content for message in run if message.content))
        reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
        merged.append(replace(run[0], content=content, reasoning=reasoning or None))
    return _with(conversation, merged)


def later_system_into_neighbour(conversation: Conversation) -> Conversation:
    """Make each system message after the opening part of the user's turn or the result beside it.

    After a result it does not become a turn of its own, because a template takes that for a new
    question, and removes all reasoning before it.
    """
    turns: list[tuple[Message, list[Content]]] = []  # Each with what is added to it.
    is_opening, was_moved = True, False
    for message in _instructions_after_results(conversation.messages):
        is_opening &= message.is_instruction
        is_moved = message.is_instruction and not is_opening
        continues_moved = was_moved and message.role == "user" and not message.name
        last_role = turns[-1][0].role if turns else None
        if is_moved and last_role == "tool":
            turns[-1][1].append(f"<system>\n{message.text}\n</system>")
        elif last_role == "user" and (is_moved or continues_moved):
            turns[-1][1].append(message.content)
        else:
            turns.append((replace(message, role="user") if is_moved else message, []))
        was_moved = is_moved
    return _with(conversation, itertools.starmap(_extended, turns))


def later_system_as_user(conversation: Conversation) -> Conversation:
    """Turn every system message but a leading one into a user message."""
    first, *rest = merge_neighbours(developer_as_system(conversation)).messages
    return merge_neighbours(_with(conversation, [first, *map(_system_as_user, rest)]))


def one_call_per_turn(conversation: Conversation) -> Conversation:
    """Split a turn with several calls, so that each call is followed by its own result."""
    messages: list[Message] = []
    pending: list[Message] = []
    for message in conversation.messages:
        if message.role != "tool":
            messages += pending
            pending = [Message("assistant", "", (call,)) for call in message.calls[1:]]
            messages.append(replace(message, calls=message.calls[:1]))
            continue
        ids = [turn.calls[0].id for turn in pending]
        due = ids.index(message.call_id) + 1 if message.call_id in ids else 0
        messages += [*pending[:due], message]
        del pending[:due]
    return _with(conversation, messages + pending)


def text_apart_from_calls(conversation: Conversation) -> Conversation:
    """Split a message that has both text and calls into two."""
    messages = []
    for message in conversation.messages:
        if message.calls and message.content:
            messages += [replace(message, calls=()), Message("assistant", "", message.calls)]
        else:
            messages.append(message)
    return _with(conversation, messages)


def text_into_reasoning(conversation: Conversation) -> Conversation:
    """Add the text beside a call to the call's reasoning, in the turns since the last question.

    It is for a template that takes only one of them, and writes either as reasoning.
    """
    messages = list(conversation.messages)
    for at, message in reversed(list(enumerate(messages))):
        if message.role == "user":
            break
        if message.calls and message.content and message.reasoning:
            reasoning = f"{message.reasoning}\n\n{message.text}"
            messages[at] = replace(message, content="", reasoning=reasoning)
    return _with(conversation, messages)


def system_as_user(conversation: Conversation) -> Conversation:
    return merge_neighbours(_with(conversation, map(_system_as_user, conversation.messages)))


def user_first(conversation: Conversation) -> Conversation:
    """Insert an empty user turn if the first turn after the system message is not the user's."""
    messages = list(conversation.messages)
    first = int(messages[0].role == "system")
    if first == len(messages) or messages[first].role != "user":
        messages.insert(first, Message("user", ""))
    return _with(conversation, messages)


def calls_as_text(conversation: Conversation, form: CallFormat) -> Conversation:
    """Write calls into the assistant's text, and turn their results into user messages."""
    messages: list[Message] = []
    for are_results, run in itertools.groupby(conversation.messages, lambda m: m.role == "tool"):
        if are_results:
            results = (("<tool_response>\n", each.content, "\n</tool_response>") for each in run)
            content = join_contents("\n", (join_contents("", result) for result in results))
            messages.append(Message("user", content))
        else:
            messages += (_spell_calls(message, form) for message in run)
    return _with(conversation, messages)


def tools_as_text(conversation: Conversation, form: CallFormat) -> Conversation:
    """Write tools, calls and results as text, for a template that knows none of them."""
    example = form.spell([("the function's name", '{"a parameter": "its value"}')])
    return tools_in_system_message(
        calls_as_text(conversation, form), f"{example}\n{_RESULTS_PROMPT}"
    )


def tools_in_system_message(conversation: Conversation, example: str) -> Conversation:
    """Describe the tools in the system message, with an example of a call."""
    definitions = (
        json.dumps(t.definition()["function"], ensure_ascii=False) for t in conversation.tools
    )
    prompt = TOOL_PROMPT.format(definitions="\n".join(definitions), example=example)
    first, *rest = conversation.messages
    if first.is_instruction:
        opening = [replace(first, content=f"{first.text}\n\n{prompt}")]
    else:
        opening = [Message("system", prompt), first]
    return replace(conversation, messages=(*opening, *rest), tools=())


def fallbacks(form: CallFormat) -> list[Callable[[Conversation], Conversation]]:
    """Return the repairs, mildest first, to apply cumulatively until the template accepts."""
    return [
        describe_tools,
        images_after_results,
        merge_neighbours,
        later_system_as_user,
        one_call_per_turn,
        text_apart_from_calls,
        system_as_user,
        user_first,
        lambda conversation: user_first(merge_neighbours(calls_as_text(conversation, form))),
    ]


def _with(conversation: Conversation, messages: Iterable[Message]) -> Conversation:
    return replace(conversation, messages=tuple(messages))


def _instructions_after_results(messages: Iterable[Message]) -> list[Message]:
    """Move the instructions that stand between calls and their first result to after it."""
    ordered: list[Message] = []
    held: list[Message] = []
    for message in messages:
        if message.is_instruction and ordered and ordered[-1].calls:
            held.append(message)
        else:
            ordered += [message, *held] if message.role == "tool" else [*held, message]
            held = []
    return ordered + held


def _extended(message: Message, added: list[Content]) -> Message:
    return replace(message, content=join_contents("\n\n", filter(None, [message.content, *added])))


def _with_notes_for_images(message: Message) -> Message:
    parts = (part if isinstance(part, str) else _IMAGE_NOTE for part in parts_of(message.content))
    return replace(message, content="\n".join(parts))


def _system_as_user(message: Message) -> Message:
    return replace(message, role="user") if message.role == "system" else message


def _spell_calls(message: Message, form: CallFormat) -> Message:
    if not message.calls:
        return message
    calls = form.spell([(call.name, _evenly_spaced(call)) for call in message.calls])
    return replace(message, content="\n".join(filter(None, [message.text, calls])), calls=())


def _evenly_spaced(call: ToolCall) -> str:
    arguments = parse_arguments(call)
    return call.arguments if arguments is None else json.dumps(arguments, ensure_ascii=False)
