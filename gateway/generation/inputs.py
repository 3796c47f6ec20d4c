"""What every chat dialect does between its conversation and its generation."""

from dataclasses import dataclass
from typing import Any, Literal

from corral.errors import InvalidRequest, quote
from corral.gateway.constraints.outline import Thinking, ToolUse, outline
from corral.gateway.constraints.parts import Part
from corral.gateway.fleet.fleet import Pool
from corral.gateway.generation.context import Exchange
from corral.gateway.generation.request import Generation, Prompt, Reading, check_room
from corral.gateway.generation.run import Usage
from corral.gateway.output.parsing import END_THINK, THINK
from corral.gateway.output.text import Decoder
from corral.gateway.prompt.conversation import Conversation
from corral.protocol.wire import Sampling, Submit


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None
    """The tools that may be called, if not all."""
    parallel: bool = True


async def plan_turn(
    exchange: Exchange,
    conversation: Conversation,
    choice: ToolChoice,
    answer: Part | None,
    **settings: Any,
) -> Generation:
    """`settings` are the other fields of the `Generation`."""
    pool: Pool = settings["pool"]
    use = _tool_use(pool, conversation, choice)
    prompt = Prompt(await exchange.chat_ids(pool, conversation), conversation.ending == "continued")
    thinking = _thinking(pool, conversation, prompt)
    space_first = pool.model.tokenizer.drops_leading_space and not prompt.continued

    async def grammar_for(use: ToolUse | None) -> str | None:
        recipe = outline(answer, use, thinking, space_first=space_first)
        return await exchange.services.checker.grammar(recipe) if recipe else None

    grammar = await grammar_for(use)
    undecided = use if answer and use and not use.required and thinking == "never" else None
    if undecided and not await _wants_to_call(exchange, pool, prompt, undecided):
        use, grammar = None, await grammar_for(None)
    return Generation(
        prompts=[prompt],
        grammar=grammar,
        reading=Reading(answer, use, thinking),
        **settings,
    )


async def _wants_to_call(exchange: Exchange, pool: Pool, prompt: Prompt, use: ToolUse) -> bool:
    """Whether the model, left alone, would begin with a call.

    A model that wants to answer in prose finds both a call and the constrained answer unlikely.
    Left to pick between them, it often calls again, turn after turn.
    """
    check_room(pool, len(prompt.ids), needed=1)
    peek = Submit(prompt.ids, max_tokens=1, sampling=Sampling(temperature=0))
    ((_, output),) = await (
        await exchange.dispatch(pool, iter([peek]), Usage(len(prompt.ids)))
    ).receive()
    tokenizer, (first,) = pool.model.tokenizer, output.token_ids
    if first in tokenizer.hidden_ids:  # Such as Llama's <|python_tag|>.
        return first not in pool.model.stop_ids
    start, opener = tokenizer.bytes_of(first).strip(), (use.format.opener or "{").encode()
    return opener.startswith(start) or start.startswith(opener)


def _tool_use(pool: Pool, conversation: Conversation, choice: ToolChoice) -> ToolUse | None:
    offered: set[str] = set()
    for tool in conversation.tools:
        if tool.name in offered:
            raise InvalidRequest(
                f"tools has two functions named {quote(tool.name)}.", param="tools"
            )
        offered.add(tool.name)
    if unknown := [name for name in choice.names or () if name not in offered]:
        raise InvalidRequest(
            f"tool_choice names {quote(unknown[0])}, but tools has {quote(sorted(offered))}.",
            param="tool_choice",
        )
    tools = {
        f"tools[{index}]": tool
        for index, tool in enumerate(conversation.tools)
        if choice.names is None or tool.name in choice.names
    }
    if choice.mode == "required" and not tools:
        raise InvalidRequest(
            "tool_choice demands a call, but there are no tools.", param="tool_choice"
        )
    if choice.mode == "none" or not tools:
        return None
    for param, tool in tools.items():
        if (kind := (tool.parameters or {}).get("type", "object")) != "object":
            raise InvalidRequest(
                f'The parameters of {param} have the type {quote(kind)}, not "object".', param=param
            )
    form = pool.model.builder(with_tools=True).tool_format
    return ToolUse(form, tools, required=choice.mode == "required", parallel=choice.parallel)


def _thinking(pool: Pool, conversation: Conversation, prompt: Prompt) -> Thinking:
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
