"""Learns how a template writes tool calls, by comparing its renderings of a few."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from corral.model.replies.formats import ID, INDEX, KEY, NAME, CallFormat, Markers, Parameters
from corral.model.replies.samples import (
    CALL_IDS,
    FUNCTIONS,
    REASONING,
    TEXT,
    SampleTurn,
    Unlearnable,
    call_of,
    shared_start,
    text_between,
)

Answer = Callable[[SampleTurn], str]
"""Returns what the template writes for a turn, after any reasoning."""

_KEY, _EARLIER_KEY, _VALUE = "zq7key", "zq7a", "zq7value"
_ONE_STRING = {_KEY: _VALUE}
_ARGUMENTS = "$ARGUMENTS"
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}"\s*:\s*"{_VALUE}"\s*\}}')
_OBJECT = re.compile(rf"\{{[^{{}}]*{re.escape(_ARGUMENTS)}[^{{}}]*\}}")
_NAME_KEY = re.compile(rf'"(\w+)"\s*:\s*"{re.escape(NAME)}"')
_ARGUMENTS_KEY = re.compile(rf'"(\w+)"\s*:\s*{re.escape(_ARGUMENTS)}')
_ID_IN_TAIL = re.compile(rf',\s*"\w+"\s*:\s*"{re.escape(ID)}"')
# A value of each type, and a pattern for the ways in which templates write it.
_OTHER_VALUES: list[tuple[Any, str]] = [
    (7707, "7707"),
    (77.07, r"77\.07"),
    (True, "true|True"),
    (None, "null|None"),
    ([7707], r"\[\s*7707\s*\]"),
    ({"zq7b": 7707}, r"\{[^{}]*zq7b[^{}]*\}"),
]
_NUMBER = re.compile(r"(?<![\w.])[0-2](?!\w)")


def learn_calls(answer: Answer, text: Markers) -> tuple[CallFormat, ...]:
    """Return the ways in which the template writes calls, or raise `Unlearnable`."""

    def marked(turn: SampleTurn) -> str:
        return _with_slots(answer(turn))

    one = marked(call_of(_ONE_STRING))
    if not (NAME in one and _VALUE in one):
        raise Unlearnable("it does not write a call's name and arguments")
    parameters, spelt = None, _JSON_ARGUMENTS
    if not spelt.search(one):
        parameters, sample = _learn_parameters(marked)
        spelt = re.compile(re.escape(sample))

    def skeleton(turn: SampleTurn) -> str:
        return spelt.sub(_ARGUMENTS, marked(turn))

    form = _learn_frame(skeleton(call_of(_ONE_STRING)), skeleton(call_of(_ONE_STRING, _ONE_STRING)))
    is_compact = f'"{_KEY}":"' in one
    form = replace(
        form, parameters=parameters, may_be_compact=is_compact, follows_text=not text.opener
    )
    forms = [form]
    after_reasoning = skeleton(call_of(_ONE_STRING, reasoning=REASONING)).partition(form.head)[0]
    if after_reasoning and REASONING not in after_reasoning:
        forms.append(replace(form, opener=after_reasoning))
    if after_text := text_between(skeleton(call_of(_ONE_STRING, text=TEXT)), TEXT, form.head):
        forms.append(replace(form, opener=after_text, follows_text=True))
    # A call's id is of no use to anyone, so a model that leaves out the last one is right too.
    forms += [replace(each, tail=_ID_IN_TAIL.sub("", each.tail)) for each in forms]
    # Some of Mistral's tokenizers put a space between the marker and the list.
    forms += [replace(each, opener=each.opener.replace("][", "] [")) for each in forms]
    distinct: dict[tuple[str, str], CallFormat] = {}
    for each in sorted(forms, key=lambda each: not each.follows_text):
        # A mere bracket is too common in text to start a call there.
        fitted = replace(each, follows_text=each.follows_text and len(each.opener.strip()) > 2)
        distinct.setdefault((each.opener.strip(), each.tail), fitted)
    return tuple(sorted(distinct.values(), key=lambda f: f.opener.strip() != form.opener.strip()))


def _with_slots(text: str) -> str:
    for function, call_id in zip(FUNCTIONS, CALL_IDS, strict=True):
        text = text.replace(function, NAME).replace(call_id, ID)
    return _NUMBER.sub(INDEX, text)


def _learn_frame(one: str, two: str) -> CallFormat:
    """Return all but the spelling of arguments, given the skeletons of one call and of two."""
    found, keys = _OBJECT.search(one), None
    name_key = found and one.count(NAME) == 1 and _NAME_KEY.search(found[0])
    if found and name_key and (arguments_key := _ARGUMENTS_KEY.search(found[0])):
        call, keys = found[0], (name_key[1], arguments_key[1])
    elif (middle := text_between(one, NAME, _ARGUMENTS)) is not None:
        call = NAME + middle + _ARGUMENTS
    else:
        raise Unlearnable("it writes a call's arguments before its name")
    head, _, tail = call.partition(_ARGUMENTS)
    opener, _, closer = one.partition(call)
    between = None
    if two.count(call) == 2:
        _, between, closer = two.split(call)
    return CallFormat(
        opener=opener, head=head, tail=tail, between=between, closer=closer, object_keys=keys
    )


def _learn_parameters(marked: Answer) -> tuple[Parameters, str]:
    """Return how arguments are written one by one, and how `_ONE_STRING` is."""

    def after_name(arguments: dict[str, Any]) -> str:
        return marked(call_of(arguments)).rpartition(NAME)[2]

    none, one = after_name({}), after_name(_ONE_STRING)
    if one.count(_KEY) != 1 or (opener := text_between(one, _KEY, _VALUE)) is None:
        raise Unlearnable("its arguments are not JSON, tagged values or keywords")
    to_key, to_end = one.partition(_KEY)[0], one.partition(_VALUE)[2]
    head = shared_start(to_key, none).rstrip()
    call_end = none.removeprefix(head).lstrip()

    def closer_in(rest: str) -> str:
        return rest.removesuffix(call_end).rstrip()

    lead = to_key.removeprefix(head)
    key, string = lead.lstrip(), Markers(opener, closer_in(to_end))
    two = after_name({_KEY: _VALUE, _EARLIER_KEY: _VALUE})
    sorts_keys = two.find(_EARLIER_KEY) < two.find(_KEY)
    to_next = text_between(two, _VALUE, _KEY if sorts_keys else _EARLIER_KEY) or ""
    others = []
    for value, spelling in _OTHER_VALUES:
        rest = after_name({_KEY: value}).partition(_KEY)[2]
        if written := list(re.finditer(spelling, rest)):
            # The last, because an attribute before it may name the type as `null`.
            others.append(
                Markers(rest[: written[-1].start()], closer_in(rest[written[-1].end() :]))
            )
    has_escapes = "\\\\" in after_name({_KEY: "a\\b"})
    parameters = Parameters(
        key=key + KEY,
        string=None if has_escapes else string,
        others=tuple(dict.fromkeys(others)),
        quote=_nested_quote(after_name({_KEY: [_VALUE]})),
        before=lead.removesuffix(key),
        between=to_next.removeprefix(string.closer).removesuffix(key),
        after=to_end.removeprefix(string.closer).removesuffix(call_end),
        empty=none.removeprefix(head).removesuffix(call_end),
        sorts_keys=sorts_keys,
    )
    return parameters, one.removeprefix(head).removesuffix(call_end)


def _nested_quote(text: str) -> str:
    """Return the quote around the string in a rendered list of one string."""
    if found := re.search(rf"\[\s*([^\[\]\s]+){_VALUE}\1", text):
        return found[1]
    raise Unlearnable("it does not write a list in brackets")
