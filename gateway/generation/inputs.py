"""Prepares the model's input from a conversation or from raw prompts: token ids and a grammar."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from corral.errors import InvalidRequest
from corral.gateway.constraints.outline import ChatTurn, outline
from corral.gateway.constraints.parts import Part
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.images import with_files
from corral.gateway.generation.request import ModelInput
from corral.gateway.generation.run import evaluate
from corral.gateway.generation.tools import ToolChoice, allowed_calls
from corral.gateway.output.options import AnswerFormat
from corral.gateway.output.stream import Usage
from corral.gateway.output.text import Decoder
from corral.gateway.prompt.builder import reasoning_budget
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.prompt.encoding import Prompt, locate_images
from corral.gateway.prompt.model import Parts
from corral.model.replies.parser import Start, Syntax
from corral.protocol.wire import Sampling, Submit
from corral.settings import Limits

T = TypeVar("T")

# Enough of a prompt's end to hold any marker, even one that is spelt in many tokens.
_END_TOKENS = 48
_EVENT_LOOP_SECONDS = 0.002


async def chat_tokens(
    context: RequestContext, pool: Pool, conversation: Conversation, gather: Callable[[Parts], T]
) -> T:
    """Return what `gather` makes of a conversation's prompt, such as its ids or their count."""
    return await _encode(context, pool, await with_files(context, pool, conversation), gather)


async def chat_prompt(context: RequestContext, pool: Pool, conversation: Conversation) -> Prompt:
    """Return a conversation's prompt, with the place of each image in it."""
    model = pool.model
    if conversation.image_parts():
        await context.check_quotas()
    conversation = await with_files(context, pool, conversation, must_fit=True)
    ids = await _encode(context, pool, conversation, pool.gather)
    prompt = Prompt(ids, conversation.ending == "continued")
    if not conversation.images:
        return prompt
    images = model.builder_for(conversation).images_in_order(conversation)
    located = await context.threads.run(lambda: locate_images(ids, images, model.tokenizer))
    return replace(prompt, images=located)


async def chat_input(
    context: RequestContext,
    pool: Pool,
    conversation: Conversation,
    tool_choice: ToolChoice,
    constraint: Part | None,
) -> ModelInput:
    """Return the input for the next turn of a conversation."""
    use = allowed_calls(conversation, tool_choice)
    prompt = await chat_prompt(context, pool, conversation)
    builder = pool.model.builder_for(conversation)
    syntax = builder.replies.syntax
    turn = ChatTurn(syntax, _start(pool, syntax, conversation, prompt))
    is_dictated = turn.dictated_by(constraint, use) is not None
    budget = reasoning_budget(conversation.thinking, builder.traits)
    form = AnswerFormat(
        constraint,
        use,
        turn,
        reasoning_budget=None if is_dictated else budget,
        earlier_calls=sum(len(message.calls) for message in conversation.messages),
    )
    prepared = await model_input(context, pool, [prompt], form)
    # After reasoning, or with a marker for each, a model makes the choice well by itself.
    chooses_itself = is_dictated or turn.has_room_for_reasoning or syntax.form.texts[0].opener
    if not (constraint and use) or use.required or chooses_itself:
        return prepared

    async def without_calls_unless_wanted(wants_to_call: bool | None) -> ModelInput:
        if wants_to_call is None:
            wants_to_call = await _wants_to_call(context, pool, prompt, syntax)
        if wants_to_call:
            return prepared
        return await model_input(context, pool, [prompt], replace(form, tool_use=None))

    return replace(prepared, choose_call_or_answer=without_calls_unless_wanted)


async def model_input(
    context: RequestContext, pool: Pool, prompts: list[Prompt], form: AnswerFormat
) -> ModelInput:
    """Return the input for these prompts, with a grammar if their answers' format needs one."""
    # Before a grammar is written and compiled, which can take seconds.
    for prompt in prompts:
        pool.check_room(len(prompt.ids), needed=0)
    space_first = pool.model.tokenizer.drops_leading_space and not prompts[0].continued
    recipe = outline(form.constraint, form.tool_use, form.turn, space_first=space_first)
    if recipe is None:
        return ModelInput(prompts, form, grammar=None)
    await context.check_quotas()
    compiled = await context.services.compilers.compile(recipe, context.tenant)
    context.ignore(compiled.ignored)
    checked = {criterion.param: criterion for criterion in compiled.checked}
    return ModelInput(prompts, form, compiled.grammar, checked)


async def _encode(
    context: RequestContext, pool: Pool, conversation: Conversation, gather: Callable[[Parts], T]
) -> T:
    """Render and tokenize a prompt, on the event loop if that is quick and else in a thread.

    Counting and generating both call this, so a count equals the usage.
    """
    model, limits, threads = pool.model, context.limits, context.threads
    context.ignore(model.unused(conversation))
    text = None
    if threads.is_small:
        with contextlib.suppress(InvalidRequest):  # The template may only need more time.
            text = model.chat_text(conversation, _for_the_event_loop(limits))
    if text is None:
        return await threads.run(lambda: gather(model.chat_parts(conversation, limits)))
    parts = model.rendered_parts(conversation, text)
    if model.tokenizer.is_quick_with(text):
        return gather(parts)
    return await threads.run(lambda: gather(parts))


@functools.cache
def _for_the_event_loop(limits: Limits) -> Limits:
    seconds = min(limits.max_template_seconds, _EVENT_LOOP_SECONDS)
    return replace(limits, max_template_seconds=seconds)


async def _wants_to_call(
    context: RequestContext, pool: Pool, prompt: Prompt, syntax: Syntax
) -> bool:
    """Return whether the model, left alone, would begin with a call.

    A model that wants to answer in prose finds both a call and the constrained answer unlikely.
    Left to pick between them, it often calls again, turn after turn.
    """
    pool.check_room(len(prompt.ids), needed=1)
    own = pool.model.sampling
    greedy = Sampling(temperature=0, logit_bias=own.logit_bias, rules=own.rules)
    peek = Submit(prompt.ids, max_tokens=1, sampling=greedy, images=prompt.images)
    (first,) = await evaluate(
        context, pool, iter([peek]), Usage(len(prompt.ids)), lambda output: output.token_ids[0]
    )
    tokenizer = pool.model.tokenizer
    if first in tokenizer.hidden_ids:  # Such as Llama's <|python_tag|>.
        return first not in pool.model.stop_ids
    start = tokenizer.bytes_of(first).strip()
    openers = [form.start.encode() for form in syntax.form.calls]
    return any(opener.startswith(start) or start.startswith(opener) for opener in openers)


def _start(pool: Pool, syntax: Syntax, conversation: Conversation, prompt: Prompt) -> Start:
    """Return where in its turn the prompt leaves the model."""
    if prompt.continued:
        begun, markers = conversation.messages[-1].text, syntax.form.reasoning
        has_opened = begun.lstrip().startswith(markers.opener.strip())
        return "reasoning" if has_opened and markers.closer.strip() not in begun else "text"
    # A user's message can end in a marker too, but a template's turn does not end with the message.
    if conversation.ending == "closed":
        return "turn"
    return syntax.start_after(Decoder(pool.model.tokenizer).decode(prompt.ids[-_END_TOKENS:]))
