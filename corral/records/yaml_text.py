"""Loads YAML whose values are people's text: `no` or `1.10` is not a boolean or a number."""

import re
from typing import Any

import yaml

from corral.errors import quote
from corral.records.record import RecordError, without_repeats

# Aliases of aliases can make a few lines of YAML stand for gigabytes. Sizes are in characters.
_MOST_GROWTH, _FREE_GROWTH, _NODE_SIZE = 10, 10_000_000, 16
_NULLS = ("null", "Null", "NULL", "~")
# A comment is set off by two spaces before its sign and one after. Anything less may be text.
_MAYBE_TEXT = re.compile(r" #.*| ++#\S.*")
_NEXT_LINE = re.compile(r" *+\n( ++)(#\S.*)")
_INDENT = re.compile(r"[ -]{0,200}")


class _Mapping(dict[str, Any]):
    line: int


class _CutText(str):
    """A value without a part of its line, which YAML takes for a comment or a mark."""

    line: int
    left_out: str


def load_documents(text: str) -> list[Any]:
    """Return the documents that are not empty."""
    try:
        return _TextLoader(text).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RecordError.at(line, f"not valid YAML: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RecordError.at(line, f"not valid YAML: {error.reason}.") from error


def check_is_whole(value: Any) -> None:
    """Refuse a loaded value if a text in it may have lost a part of what its writer meant."""
    if isinstance(value, _CutText):
        raise RecordError.at(
            value.line,
            f"YAML does not take {quote(value.left_out)} for a part of the value. If it is, put "
            "the whole value in quotes. If it is not, put the rest in quotes.",
        )
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            check_is_whole(part)


class _TextLoader(yaml.BaseLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._size = 0
        """Of all that has been read, with each alias spelt out."""
        self._max_size = _MOST_GROWTH * len(text) + _FREE_GROWTH
        self._sizes: dict[Any, int] = {}
        self._unused_anchors: dict[Any, str] = {}

    def documents(self) -> list[Any]:
        documents = []
        try:
            while self.check_data():  # type: ignore[no-untyped-call]
                documents.append(self.get_data())
        except (ValueError, OverflowError) as error:  # Such as for the escape \UFFFFFFFF.
            raise RecordError.at(
                self.line + 1, "not valid YAML: a number is out of range."
            ) from error
        return list(filter(None, documents))

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        size_before = self._size
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            self._size += _NODE_SIZE + len(getattr(event, "value", ""))
            self._sizes[node] = self._size - size_before
            if event.anchor:
                self._unused_anchors[node] = f"&{event.anchor}"
            return node
        self._unused_anchors.pop(node, None)
        self._size += self._sizes.get(node, 0)
        if self._size > self._max_size:
            raise RecordError.at(
                self.line + 1,
                f"its aliases stand for more than {self._max_size} characters. Split the file.",
            )
        return node

    def construct_scalar(self, node: Any) -> Any:
        text = str(node.value).strip()
        if node.style:
            return text
        if left_out := self._left_out(node):
            cut = _CutText(text)
            cut.line, cut.left_out = node.end_mark.line + 1, left_out
            return cut
        return None if text in _NULLS else text

    def _left_out(self, node: Any) -> str:
        """Return what stands beside a value without quotes, and may have been meant as its text."""
        if node in self._unused_anchors:
            return self._unused_anchors[node]
        if node.tag.startswith("!"):
            return str(node.tag)
        comment = _MAYBE_TEXT.match(self._text, node.end_mark.index)
        if comment:
            return comment[0].strip()
        # A text that was wrapped goes on under itself, and a comment stands under the key.
        wrapped = _NEXT_LINE.match(self._text, node.end_mark.index)
        line_start = node.start_mark.index - node.start_mark.column
        indent = _INDENT.match(self._text, line_start)
        if wrapped and indent and len(wrapped[1]) > len(indent[0]):
            return wrapped[2]
        return ""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = _Mapping()
        mapping.line = node.start_mark.line + 1
        pairs = [(str(key), value) for key, value in self.construct_pairs(node, deep)]
        own = without_repeats(pairs, mapping.line)
        merged = own.get("<<")
        defaults = merged if isinstance(merged, list) else [merged]
        if all(isinstance(each, dict) for each in defaults):
            own.pop("<<")
            for each in reversed(defaults):
                mapping.update(each)
        mapping.update(own)
        return mapping
