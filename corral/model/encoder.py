"""Turns texts into the input of an embedder or a reranker, as sentence-transformers does."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from corral.errors import InvalidRequest, quote
from corral.model.template import Budget, Template
from corral.model.tokenizer import count_shared, joined, load_tokenizer
from corral.protocol.profile import Profile
from corral.settings import Limits

# Two texts that share no token. What their inputs share is the template's own.
_FILLERS = ("0", "1 2 3 4")


class Purpose(NamedTuple):
    """What an input is for."""

    prompt: str = ""
    task: str | None = None
    """`query` or `document`, for a model that treats the two differently."""


@dataclass(frozen=True)
class Frame:
    """The tokens that stand around every text."""

    before: list[int]
    after: list[int]

    def __len__(self) -> int:
        return len(self.before) + len(self.after)


class Encoder:
    """A model's prompts, template and special tokens around the texts that it embeds or ranks."""

    def __init__(self, profile: Profile) -> None:
        self.settings = profile.encoder
        self._tokenizer = load_tokenizer(profile.tokenizer)
        self._lowercase = profile.lowercase
        self._texts_per_input = 2 if profile.kind == "rerank" else 1
        self._template = None
        if profile.chat_template and self.settings.message_format:
            self._template = Template(profile.chat_template, profile.template_tokens)
        self.has_template = self._template is not None
        self._specials = Frame([], [])
        if self.settings.adds_special_tokens:
            self._specials = Frame(self._tokenizer.bos_ids, self._tokenizer.eos_ids)

    def purpose(self, prompt_name: str | None = None, task: str | None = None) -> Purpose:
        """Return the purpose with the named prompt, or else the task's, or else the default."""
        prompts = self.settings.prompts
        if prompt_name is not None and prompt_name not in prompts:
            raise InvalidRequest(
                f"prompt_name is {quote(prompt_name)}; the model's prompts are: "
                f"{', '.join(prompts) or 'none'}.",
                param="prompt_name",
            )
        for name in (prompt_name, task, self.settings.default_prompt_name):
            if name is not None and name in prompts:
                return Purpose(prompts[name], task)
        return Purpose("", task)

    def parts(self, texts: Sequence[str], purpose: Purpose, limits: Limits) -> Iterator[list[int]]:
        """Yield the ids of one text or, with a template, of a query and a document."""
        if not self._template:
            (text,) = texts
            before, after = self._specials.before, self._specials.after
            return itertools.chain([before], self.text_parts(purpose.prompt + text), [after])
        rendered = self.render(texts, purpose, limits)
        added = self._specials_around(rendered)
        return itertools.chain([added.before], self.text_parts(rendered), [added.after])

    def text_parts(self, text: str) -> Iterator[list[int]]:
        """Tokenize a text with nothing around it."""
        return self._tokenizer.encode_in_parts(text.lower() if self._lowercase else text)

    def render(self, texts: Sequence[str], purpose: Purpose, limits: Limits) -> str:
        assert self._template
        roles = ["user"] if len(texts) == 1 else ["query", "document"]
        messages = list(map(self._message, roles, texts))
        if purpose.prompt:
            messages.insert(0, self._message("system", purpose.prompt))
        variables: dict[str, Any] = {"add_generation_prompt": False}
        if purpose.task:
            variables["task"] = purpose.task
        variables |= self.settings.template_variables
        return self._template.render(Budget(limits), variables | {"messages": messages})

    def frame(self, purpose: Purpose, limits: Limits) -> Frame:
        """Return the tokens around a text."""
        if not self._template:
            return self._specials
        inputs = ([filler] * self._texts_per_input for filler in _FILLERS)
        one, other = (joined(self.parts(texts, purpose, limits)) for texts in inputs)
        ending = count_shared(one[::-1], other[::-1]) if self.settings.restores_suffix else 0
        return Frame(one[: count_shared(one, other)], one[len(one) - ending :])

    def kept_frame(self, purpose: Purpose, limits: Limits) -> Frame:
        """Return the tokens at an input's ends that no cut drops.

        What a template writes before the text is not among them, as in sentence-transformers.
        """
        if not self._template:
            return self._specials
        rendered = self.render([_FILLERS[0]] * self._texts_per_input, purpose, limits)
        return Frame(self._specials_around(rendered).before, self.frame(purpose, limits).after)

    def prompt_length(self, purpose: Purpose) -> int:
        """Return how many of an input's first tokens a pooling takes for its prompt."""
        if self._template or not purpose.prompt:
            return 0
        ids = joined(self.parts([""], purpose, Limits()))
        return len(ids) - (ids[-1] in self.settings.named_special_ids) if ids else 0

    def holds_prompt(self, ids: list[int], purpose: Purpose, frame: Frame) -> bool:
        """Return whether an input that came as ids begins with the purpose's prompt."""
        # A space before the text may have become part of its first token.
        if self._template:
            start = frame.before[:-1]
        else:
            start = frame.before + joined(self.text_parts(purpose.prompt.rstrip()))
        return not purpose.prompt or ids[: len(start)] == start

    def foreign_trait(self, ids: list[int], frame: Frame, *, is_vouched_for: bool) -> str | None:
        """Describe why these ids may be another tokenizer's, if they may."""
        tokenizer = self._tokenizer
        if min(ids) < 0 or max(ids) >= len(tokenizer):
            stray = next(token_id for token_id in ids if not 0 <= token_id < len(tokenizer))
            return f"holds the token id {quote(stray)}; ids go from 0 to {len(tokenizer) - 1}"
        marks = [each for each in frame.before + frame.after if each in tokenizer.special_ids]
        if self._template:
            is_framed = set(marks) <= set(ids)
        else:
            ending = ids[len(ids) - len(frame.after) :]
            is_framed = ids[: len(frame.before)] == frame.before and ending == frame.after
        if not is_framed:
            pieces = " ".join(map(tokenizer.piece, dict.fromkeys(marks)))
            return f"lacks the tokens that this model has around every text, {pieces}"
        if is_vouched_for:
            return None
        if not marks:
            return (
                "is token ids, and this model has no special tokens by which to know its own. "
                "If they are its own, add own_token_ids: true"
            )
        # One special token may be there by chance.
        if len(marks) == 1 and not self._is_own_split(ids):
            return "is not how this model's tokenizer splits the text that those ids spell"
        return None

    def _specials_around(self, rendered: str) -> Frame:
        """Return the special tokens to add to a template's text, unless it has written them."""
        before = self._specials.before
        if before and rendered.startswith(self._tokenizer.piece(before[0])):
            return Frame([], [])
        return self._specials

    def _is_own_split(self, ids: list[int]) -> bool:
        tokenizer = self._tokenizer
        for is_special, group in itertools.groupby(ids, tokenizer.special_ids.__contains__):
            if is_special:
                continue
            run = list(group)
            text = b"".join(map(tokenizer.bytes_of, run)).decode(errors="replace")
            # SentencePiece puts a space before a text, though not always after a special token.
            is_start = run == tokenizer.encode(text.removeprefix(" "))
            if not (is_start or run == tokenizer.encode_continuation(text)):
                return False
        return True

    def _message(self, role: str, text: str) -> dict[str, Any]:
        is_flat = self.settings.message_format == "flat"
        return {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
