"""Prepares the model's input from a conversation or from raw prompts: token ids and a grammar."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from corral.gateway.constraints.outline import Thinking, ToolUse, outline
from corral.gateway.constraints.parts import Part
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.compiling import model_input
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.request import ModelInput
from corral.gateway.generation.run import evaluate
from corral.gateway.generation.tools import ToolChoice, allowed_calls
from corral.gateway.output.options import AnswerFormat
from corral.gateway.output.parsing import END_THINK, THINK
from corral.gateway.output.stream import Usage
from corral.gateway.output.text import Decoder
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.prompt.encoding import Prompt, encode_chat
from corral.gateway.prompt.model import Parts
from corral.protocol.wire import Sampling, Submit

T = TypeVar("T")


async def chat_tokens(
    context: RequestContext, pool: Pool, conversation: Conversation, gather: Callable[[Parts], T]
) -> T:
    """Return what `gather` makes of a conversation's prompt, such as its ids or their count.

    Counting and generating both call this, so a count equals the usage.
    """
    context.ignore(pool.model.unused(conversation))
    return await encode_chat(pool.model, conversation, context.limits, context.threads, gather)


async def chat_input(
    context: RequestContext,
    pool: Pool,
    conversation: Conversation,
    tool_choice: ToolChoice,
    constraint: Part | None,
) -> ModelInput:
    """Return the input for the next turn of a conversation."""
    use = allowed_calls(pool.model, conversation, tool_choice)
    ids = await chat_tokens(context, pool, conversation, pool.gather)
    prompt = Prompt(ids, conversation.ending == "continued")
    form = AnswerFormat(constraint, use, _thinking(pool, conversation, prompt))
    space_first = pool.model.tokenizer.drops_leading_space and not prompt.continued
    prepared = await _prepare(context, [prompt], form, space_first=space_first)
    undecided = (
        use if constraint and use and not use.required and form.thinking == "never" else None
    )
    if undecided and not await _wants_to_call(context, pool, prompt, undecided):
        form = replace(form, tool_use=None)
        return await _prepare(context, [prompt], form, space_first=space_first)
    return prepared


async def completion_input(
    context: RequestContext, prompts: list[Prompt], constraint: Part | None
) -> ModelInput:
    """Return the input for continuing raw prompts."""
    return await _prepare(context, prompts, AnswerFormat(constraint), space_first=False)


async def _prepare(
    context: RequestContext, prompts: list[Prompt], form: AnswerFormat, *, space_first: bool
) -> ModelInput:
    thinking = form.thinking or "never"
    recipe = outline(form.constraint, form.tool_use, thinking, space_first=space_first)
    return await model_input(context, prompts, form, recipe)


async def _wants_to_call(context: RequestContext, pool: Pool, prompt: Prompt, use: ToolUse) -> bool:
    """Return whether the model, left alone, would begin with a call.

    A model that wants to answer in prose finds both a call and the constrained answer unlikely.
    Left to pick between them, it often calls again, turn after turn.
    """
    pool.check_room(len(prompt.ids), needed=1)
    peek = Submit(prompt.ids, max_tokens=1, sampling=Sampling(temperature=0))
    (first,) = await evaluate(
        context, pool, iter([peek]), Usage(len(prompt.ids)), lambda output: output.token_ids[0]
    )
    tokenizer = pool.model.tokenizer
    if first in tokenizer.hidden_ids:  # Such as Llama's <|python_tag|>.
        return first not in pool.model.stop_ids
    start, opener = tokenizer.bytes_of(first).strip(), (use.format.opener or "{").encode()
    return opener.startswith(start) or start.startswith(opener)


def _thinking(pool: Pool, conversation: Conversation, prompt: Prompt) -> Thinking:
    """Return whether the prompt has opened the reasoning, lets the model open it, or neither."""
    if prompt.continued:
        begun = conversation.messages[-1].content
        return "opened" if begun.lstrip().startswith(THINK) and END_THINK not in begun else "never"
    tokenizer = pool.model.tokenizer
    end = Decoder(tokenizer).decode(prompt.ids[-8:]).rstrip()
    # A user's message can end in the tag too, but a template's turn does not end with the message.
    if conversation.ending == "new_turn" and end.endswith(THINK):
        return "opened"
    thinks = pool.model.builder(with_tools=bool(conversation.tools)).knows_thinking
    return "optional" if thinks and not end.endswith(END_THINK) else "never"
