"""Builds chat prompts in which every message is sure to appear."""

import functools
import re
import secrets
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from corral.errors import InvalidRequest, quote
from corral.gateway.prompt import repairs
from corral.gateway.prompt.conversation import (
    Content,
    Conversation,
    LoadedImage,
    Message,
    Thinking,
    join_contents,
    parts_of,
)
from corral.gateway.prompt.probing import EFFORTS, Traits, probe
from corral.gateway.prompt.rendering import Renderer
from corral.gateway.prompt.reply_format import find_replies
from corral.model.template import Budget, Template, TemplateRefusal
from corral.model.tokenizer import Tokenizer
from corral.protocol.profile import Profile
from corral.runtime.json_limits import check_values
from corral.settings import Limits

_TAG = re.compile(r"zq7x(\d+)x")
_CUT = f"cut{secrets.token_hex(12)}"
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt"})
_MAX_PATTERNS = 256
# Stands for the example of a call until the prompt is rendered, so that its markers stay tokens.
_EXAMPLE = f"example{secrets.token_hex(12)}"

# The tokens of reasoning that an effort allows, where the template has no effort that is as low.
_EFFORT_BUDGETS = {"minimal": 256, "low": 2048, "medium": 8192}


class PromptBuilder:
    """Renders conversations with one chat template, and reshapes those that it cannot take."""

    def __init__(self, source: str, profile: Profile, tokenizer: Tokenizer) -> None:
        self._template = Template(source, profile.template_tokens)
        self._reserved = _RESERVED | profile.template_tokens.keys()
        self.traits = probe(Renderer(self._template, tokenizer))
        self._renderer = Renderer(self._template, tokenizer, self.traits.style)
        self.replies = find_replies(source, self._renderer, self.traits, profile)
        self._complete_patterns: set[Hashable] = set()

    @property
    def can_think(self) -> bool:
        traits = self.traits
        return bool(self.replies.syntax.form.thinks or traits.thinking_switches or traits.efforts)

    def render(self, conversation: Conversation, limits: Limits) -> str:
        """Return the prompt as text for `Tokenizer.encode`."""
        if clash := sorted(self._reserved & conversation.template_kwargs.keys()):
            raise InvalidRequest(
                f"chat_template_kwargs may not set {quote(clash[0])}.", param="chat_template_kwargs"
            )
        # Arguments are JSON inside strings, which the limits on the body did not look into.
        if arguments := [call.arguments for each in conversation.messages for call in each.calls]:
            check_values("".join(arguments).encode(), "arguments", limits)
        prepared = self._prepared(self._with_thinking(conversation))
        text = self._render_repaired(prepared, Budget(limits))
        return text.replace(_EXAMPLE, self.replies.example)

    def images_in_order(self, conversation: Conversation) -> list[LoadedImage]:
        """Return the images as the prompt has them. Only results change places in a repair."""
        return repairs.results_in_call_order(conversation).loaded_images()

    def unused(self, conversation: Conversation) -> Iterator[str]:
        """Yield the request's fields that this template has no use for."""
        for key in conversation.template_kwargs:
            if key not in self._template.variables:
                yield f"chat_template_kwargs.{key}"
        if not self.traits.shows_names and any(
            m.name and m.role != "tool" for m in conversation.messages
        ):
            yield "messages.name"
        if not self.traits.shows_reasoning and any(m.reasoning for m in conversation.messages):
            yield "messages.reasoning_content"
        thinking = conversation.thinking
        if (thinking.enabled or thinking.effort) and not self.can_think:
            yield thinking.param

    def _with_thinking(self, conversation: Conversation) -> Conversation:
        """Add the template's variables for thinking. Those that the request sets itself win."""
        kwargs = thinking_variables(conversation.thinking, self.traits)
        if not kwargs:
            return conversation
        return replace(conversation, template_kwargs=kwargs | conversation.template_kwargs)

    def _prepared(self, conversation: Conversation) -> Conversation:
        """Apply the repairs that the template is known to need."""
        conversation = repairs.results_in_call_order(conversation)
        if not self.traits.has_developer_role:
            conversation = repairs.developer_as_system(conversation)
        if not self.traits.keeps_later_system:
            conversation = repairs.later_system_into_neighbour(conversation)
        if not self.traits.takes_empty_turns:
            conversation = repairs.without_empty_turns(conversation)
        if not self.traits.takes_text_with_reasoning:
            conversation = repairs.text_into_reasoning(conversation)
        replies, form = self.replies, self.replies.calls_in_text
        needs_prompt = conversation.tools and replies.uses_generic_prompt
        if needs_prompt and not replies.is_templates_own and form in replies.syntax.form.calls:
            conversation = repairs.tools_as_text(conversation, form)
        elif needs_prompt:
            conversation = repairs.tools_in_system_message(conversation, _EXAMPLE)
        if not self.traits.writes_calls:
            conversation = repairs.calls_as_text(conversation, form)
        return conversation

    def _render_repaired(self, conversation: Conversation, budget: Budget) -> str:
        """Render the conversation with as few further repairs as the template needs.

        What a template takes often depends on the order of the turns, which no probe can cover.
        """
        outcome = self._attempt(conversation, budget)
        variant, applied = conversation, []
        for repair in repairs.fallbacks(self.replies.calls_in_text):
            if isinstance(outcome, TemplateRefusal) and (repaired := repair(variant)) != variant:
                outcome, variant = self._attempt(repaired, budget), repaired
                applied.append(repair)
        if isinstance(outcome, TemplateRefusal):
            raise InvalidRequest(
                f"The model's chat template cannot express these messages: {outcome}",
                param="messages",
            )
        # A needless repair would change earlier turns, and so cost their cache.
        for candidate in applied[:-1]:
            fewer = [repair for repair in applied if repair is not candidate]
            variant = functools.reduce(lambda so_far, repair: repair(so_far), fewer, conversation)
            text = self._attempt(variant, budget)
            if isinstance(text, str):
                outcome, applied = text, fewer
        return outcome

    def _attempt(self, conversation: Conversation, budget: Budget) -> str | TemplateRefusal:
        """Return the prompt, or why the template cannot write all of this conversation."""
        try:
            if (pattern := _pattern(conversation)) not in self._complete_patterns:
                self._check_complete(conversation, budget)
                if pattern and len(self._complete_patterns) < _MAX_PATTERNS:
                    self._complete_patterns.add(pattern)
            return self._render(conversation, budget)
        except TemplateRefusal as refusal:
            return refusal

    def _check_complete(self, conversation: Conversation, budget: Budget) -> None:
        """Raise `TemplateRefusal` if the template leaves out a message, a call or a tool.

        Templates drop things silently, so this renders a tag in place of each and looks for it.
        """
        labels: list[str] = []

        def tag(label: str) -> str:
            labels.append(label)
            return f"zq7x{len(labels) - 1}x"

        def tagged(message: Message) -> Content:
            parts = (
                tag(f"the {message.role} message {quote(part)}") if isinstance(part, str) else part
                for part in filter(None, parts_of(message.content))
            )
            return join_contents("", parts)

        messages = tuple(
            replace(
                message,
                content=tagged(message),
                calls=tuple(
                    replace(c, name=tag(f"the call of {quote(c.name)}")) for c in message.calls
                ),
            )
            for message in conversation.messages
        )
        tools = tuple(replace(t, name=tag(f"the tool {quote(t.name)}")) for t in conversation.tools)
        text = self._renderer.render(replace(conversation, messages=messages, tools=tools), budget)
        if missing := set(range(len(labels))) - set(map(int, _TAG.findall(text))):
            raise TemplateRefusal(f"it leaves out {labels[min(missing)]}.")

    def _render(self, conversation: Conversation, budget: Budget) -> str:
        if conversation.ending != "continued":
            return self._renderer.render(conversation, budget)
        *earlier, last = conversation.messages
        marked = replace(last, content=join_contents("", [last.content, f"{_CUT} "]))
        text = self._renderer.render(replace(conversation, messages=(*earlier, marked)), budget)
        prompt, found, rest = text.partition(_CUT)
        if not found:
            raise TemplateRefusal("it leaves out the message to continue.")
        # If the template trimmed our space, the model has never seen a turn end in whitespace.
        return prompt if rest.startswith(" ") else prompt.rstrip()


def _pattern(conversation: Conversation) -> Hashable:
    """Return a key under which to cache the completeness check, or None if there is none.

    For a chat of plain texts, only the roles and the ending are left once tags replace the texts.
    """
    messages = conversation.messages
    if conversation.tools or conversation.template_kwargs or len(messages) > _MAX_PATTERNS:
        return None
    if not conversation.images and all(
        each.content and each == Message(each.role, each.content) for each in messages
    ):
        return conversation.ending, *(each.role for each in messages)
    return None


def thinking_variables(thinking: Thinking, traits: Traits) -> dict[str, Any]:
    """Return the template's variables that switch thinking and set its effort."""
    variables = {} if thinking.enabled is None else traits.switched(on=thinking.enabled)
    is_switched_off = thinking.enabled is False and variables
    if thinking.effort and traits.efforts and not is_switched_off:
        variables["reasoning_effort"] = _nearest(thinking.effort, traits.efforts)
    return variables


def reasoning_budget(thinking: Thinking, traits: Traits) -> int | None:
    """Return the most tokens that the reasoning may take, or None for no bound."""
    if thinking.enabled is False and not traits.thinking_switches:
        return 0
    if thinking.budget is not None or thinking.effort in traits.efforts:
        return thinking.budget
    return _EFFORT_BUDGETS.get(thinking.effort or "")


def _nearest(effort: str, taken: tuple[str, ...]) -> str:
    """Return the next effort up that the template takes, or its highest. Unknown ones stay."""
    if effort not in ("none", *EFFORTS):
        return effort
    higher = EFFORTS if effort == "none" else EFFORTS[EFFORTS.index(effort) :]
    return next((each for each in higher if each in taken), taken[-1])
