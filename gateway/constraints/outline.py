"""Joins reasoning, tool calls and the answer's own constraint into the grammar of a whole turn."""

from dataclasses import dataclass

from corral.gateway.constraints.calls import CallRules, ToolUse
from corral.gateway.constraints.lark import ANYTHING, Lark, either, escape
from corral.gateway.constraints.parts import Choice, Grammar, Part, Recipe, Schema
from corral.model.replies.formats import REST
from corral.model.replies.parser import Start, Syntax

# A client's grammar can force text without end, which llguidance would follow for ever.
_NO_FORCING = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class ChatTurn:
    """The format of a chat's next turn, and where in it the prompt leaves off."""

    syntax: Syntax
    start: Start = "turn"

    @property
    def has_room_for_reasoning(self) -> bool:
        return self.start == "reasoning" or (self.start == "turn" and self.syntax.form.thinks)

    def dictated_by(self, answer: Part | None, use: ToolUse | None) -> str | None:
        """Return the text of a choice of one, if it is a whole turn with the format's markers."""
        if not (isinstance(answer, Choice) and answer.is_dictation) or (use and use.required):
            return None
        (text,), form = answer.options, self.syntax.form
        markers = [form.reasoning.closer, *self.syntax.symbols.marker_ids]
        markers += (each.opener for each in form.texts if each.opener)
        return text if any(marker.strip() in text for marker in markers) else None


def outline(
    answer: Part | None, use: ToolUse | None, turn: ChatTurn | None, *, space_first: bool
) -> Recipe | None:
    """Return the recipe for a whole reply's grammar, or None if the reply is unconstrained.

    `turn` is None outside chat. `space_first` is for SentencePiece tokenizers, whose decoder drops
    one leading space.
    """
    if answer is None and not (use and use.needs_grammar):
        return None
    # The answer's part is checked even where a required call leaves no room for it.
    parts = {"answer": answer} if answer else {}
    lark = Lark(turn.syntax.symbols.marker_ids if turn else {})
    space = '" "' if space_first else ""
    if turn is None:
        start = f"{space} @answer"
    elif dictated := turn.dictated_by(answer, use):
        start = f"{space} {lark.exactly(dictated)}"
    else:
        rules = _TurnRules(lark, turn, answer, use)
        start = rules.whole(space)
        if rules.calls:
            parts |= rules.calls.parts
    options = [_NO_FORCING] if isinstance(answer, Grammar) else []
    return Recipe(lark.text(start, *options), parts)


class _TurnRules:
    """The rules for a turn: perhaps reasoning, and then calls, the answer or free text."""

    def __init__(
        self, lark: Lark, turn: ChatTurn, answer: Part | None, use: ToolUse | None
    ) -> None:
        self._lark, self._turn, self._form = lark, turn, turn.syntax.form
        self.calls = CallRules(lark, use, turn.syntax) if use else None
        self._answer = answer
        self._must_call = bool(use and use.required)

    def whole(self, space: str) -> str:
        lark, reasoning, start = self._lark, self._form.reasoning, self._turn.start
        maybe_space = space and f"{space}?"
        if start == "answer":
            return self._replies(space, reasoning.gap_when_off, after_reasoning=True)
        if not self._turn.has_room_for_reasoning:
            return self._replies(space)
        closer = reasoning.closer.strip()
        gap = reasoning.closer.partition(closer)[2]
        thought = f"{lark.through(closer)} {self._replies('', gap, after_reasoning=True)}"
        if start == "reasoning":
            return thought
        openers = [
            lark.literal(each) for each in (reasoning.opener.rstrip(), reasoning.opener.strip())
        ]
        return f"{self._replies(space)} | {maybe_space} {either(openers)} {thought}"

    def _replies(self, space: str, gap: str = "", *, after_reasoning: bool = False) -> str:
        """Return the choices that follow any reasoning. `gap` comes before a text."""
        lark, maybe_space = self._lark, space and f"{space}?"
        choices = []
        if self.calls:
            choices.append(f"{maybe_space} {self.calls.direct(after_layout=after_reasoning)}")
        if self._must_call:
            return either(choices)
        if self._answer:
            text = self._form.texts[0]
            opener = "" if self._turn.start == "text" else text.opener
            closer = text.closer.strip() and f"({lark.literal(text.closer)})?"
            # The parser drops the gap, so an answer that may start like it must come after it.
            before = lark.literal(gap)
            before += "?" if gap and _starts_in_print(self._answer) else ""
            # The decoder drops one leading space, so an answer's own must come after another.
            lead = maybe_space if opener else space
            choices.append(f"{lead} {before} {lark.literal(opener)} @answer {closer}")
        elif self.calls:
            choices.append(self._prose(self.calls, gap, is_open=self._turn.start == "text"))
        return either(choices)

    def _prose(self, calls: CallRules, gap: str, *, is_open: bool) -> str:
        """Return the items for free text, which may end in calls."""
        lark, form = self._lark, self._form
        free = f"/{ANYTHING}/"
        if not (form.calls[0].follows_text or form.texts[0].opener):
            first = escape(form.calls[0].start[0])  # At the start, that character begins a call.
            free = rf"/\s*([^{first}\s]{ANYTHING})?/"
        openers = [
            lark.literal(text.opener)
            for text in form.texts
            if text.opener and REST not in text.opener
        ]
        endings = [free, *calls.after_text()]
        closers = [text.closer.strip() for text in form.texts]
        for closer in dict.fromkeys(filter(None, closers)):
            further = [calls.direct(after_layout=False), *(f"{each} prose" for each in openers)]
            endings.append(f"{lark.through(closer)} {either(further)}?")
        lark.define("prose", " | ".join(endings))
        return "prose" if is_open or not openers else f"{lark.literal(gap)} {either(openers)} prose"


def _starts_in_print(answer: Part) -> bool:
    """Return whether the answer is sure not to start with whitespace."""
    if isinstance(answer, Choice):
        return not any(option[:1].isspace() for option in answer.options)
    return isinstance(answer, Schema)
