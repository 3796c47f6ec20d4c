"""Learns the markers around a turn's reasoning and around its text."""

import re
from collections.abc import Collection
from dataclasses import replace

from corral.model.replies.builtin import KNOWN_REASONING
from corral.model.replies.formats import TAG, Markers, Reasoning
from corral.model.replies.samples import (
    FUNCTIONS,
    REASONING,
    TEXT,
    Samples,
    SampleTurn,
    call_of,
    shared_end,
    shared_start,
    text_between,
    units,
)

_CLOSING_TAG = re.compile(r"[<\[◁]/[\w:|]{0,16}(?:think|thought|reason)[\w:]{0,16}[>\]▷]", re.I)


def learn_reasoning(samples: Samples) -> Reasoning | None:
    """Return the markers that the template writes around reasoning, or None if it writes none."""
    with_text = samples.reply(SampleTurn(REASONING, TEXT))
    with_call = samples.reply(call_of({}, reasoning=REASONING))
    to_text = text_between(with_text, REASONING, TEXT)
    to_call = text_between(with_call, REASONING, FUNCTIONS[0])
    if to_text and to_text.strip():
        opener = with_text.partition(REASONING)[0]
        closer = _without_text_opener(samples, to_text, to_call)
    elif to_call and (tag := TAG.search(to_call)):
        opener = with_call.partition(REASONING)[0]
        closer = to_call.removesuffix(to_call[tag.end() :].lstrip())
    else:
        return _emptied_reasoning(samples)
    if not opener.strip():
        opener = _opener_in_prompt(samples, closer.strip()) + opener
    return Reasoning(opener=opener, closer=closer) if opener.strip() else None


def guess_reasoning(spellings: Collection[str]) -> Reasoning | None:
    """Return the markers of reasoning by their usual names, if one of the texts has such a tag.

    Some templates only ever remove reasoning, or only open it.
    """
    for text in spellings:
        if known := [each for each in KNOWN_REASONING if each.closer.strip() in text]:
            return known[0]
        if tag := _CLOSING_TAG.search(text):
            return Reasoning(opener=tag[0].replace("/", "", 1), closer=tag[0])
    return None


def fit_to_prompts(samples: Samples, reasoning: Reasoning) -> Reasoning:
    """Add to the markers what the template's prompts show about them."""
    closer = reasoning.closer.strip()
    gap = samples.render(SampleTurn(text=TEXT), False).partition(TEXT)[0].rpartition(closer)[2]
    prompt_gap = samples.render(None, False).rpartition(closer)[2]
    return replace(
        reasoning,
        gap_when_off=gap.removeprefix(prompt_gap) if gap.isspace() else "",
        closer_starts_turns=samples.prompt.endswith(closer)
        and reasoning.opener not in samples.prompt,
    )


def learn_texts(
    samples: Samples, reasoning: Reasoning, markers: Collection[str]
) -> tuple[Markers, ...]:
    """Return what stands around an answer's text, and around a text before a call if that differs.

    Most templates have nothing there. `markers` are the tokenizer's.
    """
    opener, found, closer = answer_of(samples, SampleTurn(text=TEXT), reasoning).partition(TEXT)
    # Some templates end every rendering with the prompt, whether asked to or not.
    if not (found and opener.strip()) or samples.prompt.rstrip().endswith(opener.strip()):
        # Alone, and in plain text, a closer is the turn's end in a tokenizer that lacks that token.
        if any(marker in closer for marker in markers):
            return (Markers("", closer.rstrip()),)
        return (Markers("", closer if "\n" in closer and closer.isspace() else ""),)
    other, found, _ = answer_of(samples, call_of({}, text=TEXT), reasoning).partition(TEXT)
    differs = found and other.strip() not in ("", opener.strip()) and FUNCTIONS[0] not in other
    usual = Markers(opener, closer.rstrip())
    return (usual, Markers(other)) if differs else (usual,)


def answer_of(samples: Samples, turn: SampleTurn, reasoning: Reasoning) -> str:
    """Return the reply of a turn without its reasoning, which templates also write when empty."""
    reply, opener = samples.reply(turn), reasoning.opener.strip()
    before, found, answer = reply.partition(reasoning.closer.strip())
    thought = before.strip().removeprefix(opener).strip()
    # The prompt may hold the first part of the opener.
    is_reasoning = thought == turn.reasoning or opener.endswith(thought)
    return answer if found and is_reasoning else reply


def _without_text_opener(samples: Samples, to_text: str, to_call: str | None) -> str:
    """Return the reasoning's closer, given all that stands between reasoning and text."""
    lead = samples.reply(SampleTurn(text=TEXT)).partition(TEXT)[0]
    if units(to_text.strip())[0] in lead:  # It writes an empty reasoning, so this shows nothing.
        closer = shared_start(to_text, to_call or to_text)
        return to_text if closer.strip() in ("", to_text.strip()) else closer
    opener = shared_end(to_text, lead)
    return to_text.removesuffix(opener) if opener.strip() else to_text


def _opener_in_prompt(samples: Samples, closer: str) -> str:
    """Return the reasoning's opener, of a template whose prompt already has it."""
    prompt = samples.prompt.removesuffix(closer)
    for other in filter(
        None, (samples.render(None, False), samples.render(SampleTurn(text=TEXT), True))
    ):
        if (rest := prompt.removeprefix(shared_start(prompt, other))).strip():
            return rest
    last = units(prompt.rstrip())[-1:]
    return prompt[prompt.rindex(last[0]) :] if last else ""


def _emptied_reasoning(samples: Samples) -> Reasoning | None:
    """Return the markers that the prompt gains with thinking off, where it closes them at once."""
    off = samples.render(None, False)
    gained = off.removeprefix(samples.prompt) if off.startswith(samples.prompt) else ""
    tags = list(TAG.finditer(gained))
    if len(tags) != 2 or _CLOSING_TAG.search(gained):  # Those are known better by their names.
        return None
    return Reasoning(opener=gained[: tags[1].start()], closer=gained[tags[1].start() :])
