"""Writes a reply format's fixed text in llguidance's Lark."""

import json
import re
from collections.abc import Mapping

from corral.model.replies.formats import ID, INDEX, KEY, SLOT

ANYTHING = "(?s:.*)"
ANY_KEY = r"""[^\n"'<>=:,(){}\[\]]{1,64}"""

_SLOTS = {ID: "/[A-Za-z0-9_.:-]{1,64}/", INDEX: "/[0-9]{1,9}/"}


def escape(text: str) -> str:
    """Return a regex that matches just the text."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def either(choices: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


class Lark:
    """Collects the rules of one grammar, in which hidden markers are named by their token ids."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        longest_first = sorted(marker_ids, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body or '""'

    def rule(self, kind: str, body: str, *, lazy: bool = False) -> str:
        """Return the name of a rule with this body. A kind in capitals makes it a terminal."""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}_{len(self._names)}"
            self.define(f"{name}[lazy]" if lazy else name, body)
        return self._names[kind, body]

    def text(self, start: str, *options: str) -> str:
        """Return the whole grammar."""
        rules = (f"{name}: {body}" for name, body in self._rules.items())
        return "\n".join([f"start: {start}", *rules, *options])

    def exactly(self, text: str) -> str:
        """Return the items that spell a text, with its hidden markers as tokens."""
        pieces = filter(None, self._marker.split(text))
        return " ".join(
            f"<[{self._marker_ids[piece]}]>" if piece in self._marker_ids else json.dumps(piece)
            for piece in pieces
        )

    def literal(self, text: str, slots: Mapping[str, str] | None = None) -> str:
        """Like `exactly`, for a piece of a format. Its slots are filled, or take any id."""
        pieces = [""]
        for piece in SLOT.split(text):
            if piece in _SLOTS:
                pieces += [piece, ""]
            else:
                pieces[-1] += (slots or {}).get(piece, piece)
        return " ".join(
            filter(None, (_SLOTS.get(piece) or self.exactly(piece) for piece in pieces))
        )

    def with_any_key(self, text: str) -> str:
        """Like `exactly`, for a text whose key may be any."""
        return " ".join(
            f"/{ANY_KEY.join(map(escape, piece.split(KEY)))}/"
            if KEY in piece
            else self.exactly(piece)
            for piece in self._marker.split(text)
        )

    def has_token(self, text: str) -> bool:
        return bool(self._marker.search(text))

    def before_token(self, text: str) -> tuple[str, str]:
        """Split a text where its first hidden marker starts."""
        plain = self._marker.split(text)[0]
        return plain, text.removeprefix(plain)

    def through(self, marker: str, text: str = f"/{ANYTHING}/") -> str:
        """Return the items for a text and the marker that first ends it."""
        plain, rest = self.before_token(marker)
        body = f"{text} {json.dumps(plain)}" if plain else text
        if rest:  # No text can hold a token, so the token ends it.
            return f"{self.rule('TEXT', body)} {self.literal(rest)}"
        return self.rule("text", body, lazy=True)
