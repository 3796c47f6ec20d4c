"""The formats that are written down, because a flag names them or no template shows them whole."""

from dataclasses import replace

from corral.model.replies.formats import ID, NAME, REST, CallFormat, Markers, Reasoning, ReplyFormat

THINK = Reasoning(opener="<think>\n", closer="\n</think>\n\n")
KNOWN_REASONING = (THINK, Reasoning(opener="<|channel>thought\n", closer="\n<channel|>"))
"""Markers that some templates only ever remove: the usual ones, and Gemma's."""

HERMES = CallFormat(
    opener="<tool_call>\n",
    head=f'{{"name": "{NAME}", "arguments": ',
    tail="}",
    between="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
    object_keys=("name", "arguments"),
)
_MISTRAL = replace(HERMES, opener="[TOOL_CALLS][", between=", ", closer="]")
_LLAMA = CallFormat(
    head=f'{{"name": "{NAME}", "parameters": ',
    tail="}",
    object_keys=("name", "parameters"),
    follows_text=False,
)

TOOL_FORMATS = {
    "hermes": (HERMES,),
    "mistral": tuple(
        replace(_MISTRAL, opener=opener, tail=tail)
        for opener in ("[TOOL_CALLS][", "[TOOL_CALLS] [")
        for tail in ("}", f', "id": "{ID}"}}')
    ),
    "llama-3": (_LLAMA,),
}
"""The values of --tool-format."""


def name_of(form: CallFormat) -> str | None:
    """Return the value of --tool-format that reads calls of this format, if one does."""

    def essence(form: CallFormat) -> tuple[object, ...]:
        return "".join(form.opener.split()), form.object_keys

    names = (name for name, (named, *_) in TOOL_FORMATS.items() if essence(named) == essence(form))
    return next(names, None)


def _harmony_call(opener: str, after_name: str) -> CallFormat:
    head = f"{NAME}{after_name}<|message|>"
    return CallFormat(
        opener=opener, head=head, may_be_compact=True, closer="<|call|>", follows_text=False
    )


_NEXT_MESSAGE = "<|end|><|start|>assistant"

HARMONY = ReplyFormat(
    reasoning=Reasoning(
        opener="<|channel|>analysis<|message|>", closer=_NEXT_MESSAGE, closer_starts_turns=True
    ),
    thinks=True,
    texts=(
        Markers("<|channel|>final<|message|>", "<|return|>"),
        Markers("<|channel|>final <|constrain|>json<|message|>", "<|return|>"),
        Markers(f"<|channel|>final{REST}<|message|>", "<|return|>"),
        Markers("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
    ),
    calls=(
        *(
            _harmony_call(opener, channel + content_type)
            for opener, channel in (
                ("<|channel|>commentary to=functions.", ""),
                ("<|channel|>analysis to=functions.", ""),
                (" to=functions.", "<|channel|>commentary"),
            )
            for content_type in (" <|constrain|>json", " json", " code", REST)
        ),
        _harmony_call("<|channel|>commentary to=", REST),
    ),
)
"""gpt-oss names a function before or after its channel, but its template shows only one order."""
