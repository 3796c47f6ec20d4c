"""The description of a reply's format. It is data, which the parser and the grammar both read."""

import re
from dataclasses import dataclass

# What a description has where a reply has a function's name, a call's id or number, or a key.
NAME, ID, INDEX, KEY = "$NAME", "$ID", "$INDEX", "$KEY"
REST = "$REST"
"""The rest of a header, whatever it says. A grammar never offers a form that has this."""
SLOT = re.compile(r"(\$(?:NAME|ID|INDEX|KEY|REST))")

TAG = re.compile(r"<[^<>\n$]+>|\[/?[A-Z_][A-Z_ ]+\]")
"""The usual spelling of a marker."""


@dataclass(frozen=True)
class Markers:
    """The text before and after something. Either may be empty."""

    opener: str = ""
    closer: str = ""


@dataclass(frozen=True, kw_only=True)
class Reasoning:
    """How reasoning is set apart from the answer."""

    opener: str
    closer: str
    """With the line breaks that come before the answer."""
    gap_when_off: str = ""
    """What comes before the answer where the prompt has closed the reasoning itself."""
    closer_starts_turns: bool = False
    """Every prompt ends in the closer, which therefore does not mean that thinking is off."""


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Arguments that are written one by one, as tags or as `key=value`, and not as JSON.

    They read `before PARAMETER between PARAMETER after`, or `empty`. A parameter is its `key`, and
    then its value between the markers of its type.
    """

    key: str
    string: Markers | None
    """Around a string, which stands as it is. None if strings are escaped like nested ones."""
    others: tuple[Markers, ...]
    """Around any other value. If a string has the same markers, only the schema tells its type."""
    quote: str = '"'
    """Around a string in a list or an object. With any but Python's two, keys have no quotes."""
    before: str = ""
    between: str = ""
    after: str = ""
    empty: str = ""
    sorts_keys: bool = False

    @property
    def has_own_quote(self) -> bool:
        return self.quote not in ("'", '"')


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """One way to write tool calls: `opener CALL between CALL closer`.

    Each call is its `head`, its arguments and its `tail`.
    """

    opener: str = ""
    head: str
    parameters: Parameters | None = None
    """None if the arguments are a JSON object."""
    may_be_compact: bool = False
    """Whether that JSON may lack the spaces after its commas and colons."""
    tail: str = ""
    between: str | None = None
    """None if the model makes one call at a time."""
    closer: str = ""
    object_keys: tuple[str, str] | None = None
    """If a whole call is one JSON object, the keys of its name and of its arguments."""
    follows_text: bool = True
    """Whether the opener also counts in the middle of a text."""

    @property
    def start(self) -> str:
        """The first text of the calls."""
        return self.opener.strip() or self.head[0]

    @property
    def betweens(self) -> list[str]:
        """What may part two calls. Where each has two tags around it, models drop the outer one."""
        if self.between is None:
            return []
        return [self.between, re.sub(r"(?<=>)\s*</([^<>]+)>\s*<\1>", "", self.between)]

    def own_id(self, name: str, index: int) -> str | None:
        """Return a call's id, in a format that makes it of the function's name and a number."""
        prefix = re.search(r"[\w.]*\Z", self.opener)
        is_numbered = prefix and self.head.startswith(f"{NAME}:{INDEX}")
        return f"{prefix[0]}{name}:{index}" if prefix and is_numbered else None

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """Return the text of calls, each a name and its arguments as they are to be written."""
        text = ""
        for index, (name, arguments) in enumerate(calls):
            lead = (self.between or "\n") if index else self.opener.lstrip()
            head, tail = (
                part.replace(ID, f"call{index:05}").replace(INDEX, str(index)).replace(NAME, name)
                for part in (lead + self.head, self.tail)
            )
            text += head + arguments + tail
        return text + self.closer


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """How a model writes one turn. Of several ways to write a part, the first is the usual one."""

    reasoning: Reasoning
    thinks: bool
    """Whether the model is known to reason. If not, it still may, but no grammar leaves room."""
    texts: tuple[Markers, ...] = (Markers(),)
    calls: tuple[CallFormat, ...] = ()

    def literals(self) -> str:
        """Return all of the format's fixed text, a piece on each line."""
        pieces = [self.reasoning.opener, self.reasoning.closer]
        pairs = list(self.texts)
        for form in self.calls:
            pieces += [form.opener, form.head, form.tail, form.between or "", form.closer]
            if parameters := form.parameters:
                pieces += [parameters.key, parameters.quote, parameters.between]
                pairs += [parameters.string or Markers(), *parameters.others]
        return "\n".join([*pieces, *(f"{pair.opener}\n{pair.closer}" for pair in pairs)])
