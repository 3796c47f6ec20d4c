"""Finds a model's reply format from its chat template, and checks it by reading samples back."""

import json
from dataclasses import dataclass, replace
from typing import Any

from corral.model.replies.builtin import HARMONY, THINK
from corral.model.replies.formats import ReplyFormat
from corral.model.replies.learn_calls import learn_calls
from corral.model.replies.learn_text import (
    answer_of,
    fit_to_prompts,
    guess_reasoning,
    learn_reasoning,
    learn_texts,
)
from corral.model.replies.parser import Expectation, ReplyParser, Syntax
from corral.model.replies.samples import (
    FUNCTIONS,
    TEXT,
    Samples,
    SampleTurn,
    Unlearnable,
    call_of,
)
from corral.model.replies.value_types import type_of
from corral.model.tokenizer import Tokenizer

_AWKWARD: dict[str, Any] = {
    "digits": "007",
    "lines": 'a "b"\n  c',
    "nested": {"list": ["d", 1.5, False]},
    "number": 7,
    "yes": True,
}
_SCHEMA = {"properties": {key: {"type": type_of(value)} for key, value in _AWKWARD.items()}}


@dataclass(frozen=True)
class Learnt:
    """What a template has shown of its model's replies."""

    form: ReplyFormat
    why_no_calls: str | None = None


def learn(samples: Samples, source: str, tokenizer: Tokenizer) -> Learnt:
    """Return the format of the template with this source. Only what reads back whole is kept."""
    if HARMONY.texts[0].opener + TEXT in samples.reply(SampleTurn(text=TEXT)):
        return Learnt(_until_stops(HARMONY, samples))
    own = learn_reasoning(samples)
    thinks = own or guess_reasoning([source])
    reasoning = fit_to_prompts(samples, thinks or guess_reasoning(tokenizer.marker_ids) or THINK)
    texts = learn_texts(samples, reasoning, tokenizer.marker_ids)
    form = ReplyFormat(reasoning=reasoning, thinks=bool(thinks), texts=texts)
    try:
        calls = learn_calls(lambda turn: answer_of(samples, turn, reasoning), texts[0])
        _check(replace(form, calls=calls), samples, tokenizer)
    except Unlearnable as reason:
        return Learnt(form, str(reason))
    return Learnt(replace(form, calls=calls))


def _check(form: ReplyFormat, samples: Samples, tokenizer: Tokenizer) -> None:
    """Raise `Unlearnable` unless the template's own calls are read back whole."""
    syntax = Syntax(form, tokenizer, stop_ids=())
    arguments = [_AWKWARD] if form.calls[0].between is None else [_AWKWARD, {}]
    turn = call_of(*arguments)
    answer = answer_of(samples, turn, form.reasoning)
    if _read_back(syntax, answer) != turn:
        raise Unlearnable("a call that it wrote was not read back whole")


def _read_back(syntax: Syntax, answer: str) -> SampleTurn | None:
    parser = ReplyParser(syntax, Expectation(tools=dict.fromkeys(FUNCTIONS, _SCHEMA)))
    pieces = parser.feed(syntax.symbols.encode(answer)) + parser.end(cut=False)
    texts, calls = {"reasoning": "", "text": ""}, []
    for piece in pieces:
        if piece.kind == "call":
            calls.append([piece.text, ""])
        elif piece.kind == "arguments":
            calls[-1][1] += piece.text
        else:
            texts[piece.kind] += piece.text
    if parser.has_broken_call:
        return None
    return SampleTurn(
        **texts, calls=tuple((name, json.loads(arguments)) for name, arguments in calls)
    )


def _until_stops(form: ReplyFormat, samples: Samples) -> ReplyFormat:
    """Return the format without the closers at which this checkpoint stops generating."""
    return replace(
        form,
        texts=tuple(replace(text, closer=samples.until_stop(text.closer)) for text in form.texts),
        calls=tuple(replace(call, closer=samples.until_stop(call.closer)) for call in form.calls),
    )
