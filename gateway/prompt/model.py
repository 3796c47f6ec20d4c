"""A model as the gateway knows it: a profile made ready for use."""

import itertools
from collections.abc import Iterator

from corral.errors import InvalidRequest, quote
from corral.gateway.prompt.builder import PromptBuilder
from corral.gateway.prompt.conversation import Conversation
from corral.gateway.prompt.infill import Infill
from corral.model.encoder import Encoder, Purpose
from corral.model.named_templates import FORMATS
from corral.model.tokenizer import load_tokenizer
from corral.protocol.profile import UNSTATED_CONTEXT, Profile
from corral.settings import Limits

Parts = Iterator[list[int]]
"""A prompt's token ids, a part at a time. Each part is tokenized when it is asked for."""


class Model:
    """A model's tokenizer, prompt builders and defaults, made from its profile.

    It is slow to build, so that is done off the event loop.
    """

    def __init__(self, profile: Profile) -> None:
        self.revision = profile.revision
        self.kind = profile.kind
        self.own_context_length = profile.context_length or UNSTATED_CONTEXT
        # An embedder's or a reranker's template is for no chat.
        self.can_chat = bool(profile.chat_template) and self.kind == "generation"
        self.tokenizer = load_tokenizer(profile.tokenizer)
        self.encoder = Encoder(profile)
        self.speech = profile.speech
        self.stop_ids = frozenset(profile.stop_ids)
        self.stop_strings = tuple(profile.stop_strings)
        self.sampling = profile.sampling
        self.answer_ends = profile.answer_ends
        self._infill = Infill.of(self.tokenizer)
        self.can_see = bool(profile.processor_files)
        self.processor_files = (
            profile.processor_files | {"tokenizer.json": profile.tokenizer} if self.can_see else {}
        )
        self._chat, self._chat_with_tools, self._chat_with_images = (
            PromptBuilder(source, profile, self.tokenizer) if source else None
            for source in (profile.chat_template, profile.tool_template, profile.image_template)
        )

    def builder(self, *, with_tools: bool) -> PromptBuilder:
        """Return the prompt builder for a chat. Refuse if the model has no chat template."""
        builder = (self._chat_with_tools if with_tools else None) or self._chat
        if builder is None:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or start it with "
                f"--chat-template and a Jinja file or one of: {', '.join(FORMATS)}.",
                param="model",
            )
        return builder

    def builder_for(self, conversation: Conversation) -> PromptBuilder:
        if self._chat_with_images and conversation.image_parts():
            return self._chat_with_images
        return self.builder(with_tools=bool(conversation.tools))

    def infill(self) -> Infill:
        """Return the format for a prompt with a suffix. Refuse if the model has none."""
        if self._infill is None:
            raise InvalidRequest(
                "suffix needs a model that can fill in the middle, and this model's tokenizer has "
                "no markers for that, such as <|fim_prefix|>.",
                param="suffix",
            )
        return self._infill

    def raw_parts(self, text: str) -> Parts:
        """Tokenize a text with only the tokenizer's special tokens, as a completion's prompt is."""
        tokenizer = self.tokenizer
        if self.kind == "generation":
            return tokenizer.encode_prompt_in_parts(text)
        inner = self.encoder.text_parts(text)
        return itertools.chain([tokenizer.bos_ids], inner, [tokenizer.eos_ids])

    def input_parts(self, text: str, purpose: Purpose | None, limits: Limits) -> Parts:
        """Tokenize a text as it is counted: an embedder's with its prompt and its template."""
        if self.kind != "embedding":
            return self.raw_parts(text)
        return self.encoder.parts([text], purpose or self.encoder.purpose(), limits)

    def completion_parts(self, prompt: str | list[int], suffix: str, *, with_bos: bool) -> Parts:
        """Tokenize a completion's prompt, which fills in the middle if there is a suffix."""
        if suffix:
            return self.infill().parts(prompt, suffix, with_bos=with_bos)
        if isinstance(prompt, list):
            return iter([prompt])
        return self.raw_parts(prompt) if with_bos else self.tokenizer.encode_in_parts(prompt)

    def chat_parts(self, conversation: Conversation, limits: Limits) -> Parts:
        return self.rendered_parts(conversation, self.chat_text(conversation, limits))

    def rendered_parts(self, conversation: Conversation, text: str) -> Parts:
        """Tokenize a conversation's `chat_text`.

        A tokenizer's template writes its own BOS. A processor's, such as LLaVA's, need not.
        """
        has_only_one = self.can_see and not self._chat_with_images
        if has_only_one or conversation.images:
            return self.tokenizer.encode_prompt_in_parts(text)
        return self.tokenizer.encode_in_parts(text)

    def chat_text(self, conversation: Conversation, limits: Limits) -> str:
        return self.builder_for(conversation).render(conversation, limits)

    def unused(self, conversation: Conversation) -> Iterator[str]:
        """Yield the conversation's fields that the chat template has no use for."""
        return self.builder_for(conversation).unused(conversation)

    def check_ids(self, token_ids: list[int], param: str) -> list[int]:
        """Return the ids unchanged, or refuse them if one is outside the vocabulary."""
        size = len(self.tokenizer)
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < size:
            stray = next(token_id for token_id in token_ids if not 0 <= token_id < size)
            raise InvalidRequest(
                f"{param} holds the token id {quote(stray)}; ids go from 0 to {size - 1}.",
                param=param,
            )
        return token_ids
