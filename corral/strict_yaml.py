"""Reads the YAML that configures Corral, and refuses whatever a slip of the hand could explain.

Every scalar is read as it is spelt, and the file's model converts it. YAML's own rules would make
1.10 the number 1.1, 0123 the number 83, and `no` false.
"""

import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from corral.errors import SetupError, quote
from corral.validation import Fault, Location, main_fault

M = TypeVar("M", bound=BaseModel)

_STANDARD_TAG = "tag:yaml.org,2002:"
_MERGE, _NULL = f"{_STANDARD_TAG}merge", f"{_STANDARD_TAG}null"
# Anything longer that stands where a key should may be a secret.
_KEY = re.compile(r"[\w./-]{1,32}")
# What is left of 1.800, or of 128,009 between brackets.
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}\.\d00|0\d\d")
_NUMBER = re.compile(r"-?[\d.]{1,20}")


class YamlError(SetupError):
    """A fault at one line of a file. Whoever has opened the file puts its name in front."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Parses with libyaml, but builds the nodes in Python, which lets other threads run."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)


class _FreeFormConstructor(yaml.constructor.SafeConstructor):
    """Gives values YAML's own types, except that what looks like a date is text."""


_FreeFormConstructor.add_constructor(f"{_STANDARD_TAG}timestamp", lambda _, node: node.value)


def compose(text: str) -> yaml.Node | None:
    """Return a text's nodes with their places in it, or None if it has none."""
    try:
        return _Loader(text).get_single_node()
    except yaml.YAMLError as error:
        raise _syntax_error(error, text) from None
    except RecursionError:
        raise YamlError(1, "it is nested too deeply.") from None


class YamlDocument:
    """A file's data and the line of each part. No key is repeated, and no value is empty.

    Below a key in `free_form`, values have YAML's types and may be an explicit null. A key in
    `may_be_empty` counts as left out if it has no value.
    """

    def __init__(
        self, text: str, *, free_form: Collection[str] = (), may_be_empty: Collection[str] = ()
    ) -> None:
        self._free_form = free_form
        self._may_be_empty = may_be_empty
        self._lines: dict[Location, int] = {}
        self._collections: dict[yaml.Node, Any] = {}
        root = compose(text)
        try:
            self.data = {} if root is None or root.tag == _NULL else self._read(root, ())
        except RecursionError:
            raise YamlError(1, "it refers to itself, or is nested too deeply.") from None

    def validate(
        self,
        model: type[M],
        *,
        advice: Callable[[Fault], str],
        is_secret: Callable[[Fault], bool],
    ) -> M:
        """Return the data as a model. `advice` may add a sentence to the error of a fault."""
        try:
            return model.model_validate(self.data)
        except ValidationError as error:
            fault = main_fault(self.data, error.errors(), mapping="a mapping")
        problem = _problem(fault, shows_value=not is_secret(fault))
        raise YamlError(self.line_of(fault.location), f"{problem}. {advice(fault)}".strip())

    def line_of(self, location: Location) -> int:
        """Return the line of a key or item, or else of the nearest one that holds it."""
        while location and location not in self._lines:
            location = location[:-1]
        return self._lines.get(location, 1)

    def _read(self, node: yaml.Node, location: Location) -> Any:
        if not node.tag.startswith(_STANDARD_TAG):
            raise YamlError(_line(node), "a value begins with !, so put it in quotes.")
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, location)
        if node not in self._collections:  # An alias is read only once.
            read = self._mapping if isinstance(node, yaml.MappingNode) else self._sequence
            self._collections[node] = read(node, location)
        return self._collections[node]

    def _scalar(self, node: yaml.ScalarNode, location: Location) -> Any:
        is_plain = not node.style
        if is_plain and node.start_mark.line != node.end_mark.line:
            raise YamlError(
                node.end_mark.line + 1,
                f"this would go on with the value in line {_line(node)}. "
                "Check its indentation, its dash, and the space after its colon.",
            )
        is_written = bool(node.value) or not is_plain
        if is_written and any(key in self._free_form for key in location[:-1]):
            try:
                return _FreeFormConstructor().construct_object(node)
            except (yaml.YAMLError, ValueError):
                return node.value
        if node.tag == _NULL or not node.value.strip():
            raise YamlError(self.line_of(location), _emptiness(location))
        if is_plain and _GROUPED_DIGITS.fullmatch(node.value):
            problem = f"{node.value} looks like thousands with a separator. Leave that out."
            raise YamlError(_line(node), f"{problem} If it is a name, put it in quotes.")
        return node.value

    def _sequence(self, node: yaml.Node, location: Location) -> list[Any]:
        items = []
        for index, item in enumerate(node.value):
            self._lines[*location, index] = _line(item)
            items.append(self._read(item, (*location, index)))
        return items

    def _mapping(self, node: yaml.Node, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        seen = set()
        for key_node, value in node.value:
            key, line = key_node.value, _line(key_node)
            if not isinstance(key, str):
                raise YamlError(line, "a list or a mapping stands where a key should.")
            if key in seen:
                hint = " Is a dash missing?" if location and isinstance(location[-1], int) else ""
                raise YamlError(line, f"{_spelling(key)} is given twice.{hint}")
            seen.add(key)
            self._lines[*location, key] = line
            if key_node.tag == _MERGE:
                merged = _merged(self._read(value, location), line)
            elif not (key in self._may_be_empty and value.tag == _NULL):
                own[key] = self._read(value, (*location, key))
        return merged | own


def key_of(location: Location) -> str:
    """Return the innermost key of a location."""
    return next((key for key in reversed(location) if isinstance(key, str)), "the file")


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _spelling(key: str) -> str:
    return key if _KEY.fullmatch(key) else "a key"


def _merged(sources: Any, line: int) -> dict[str, Any]:
    """Return what `<<` brings in. Of several mappings, the first one wins."""
    merged: dict[str, Any] = {}
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise YamlError(line, "<< should refer to a mapping.")
        merged = source | merged
    return merged


def _emptiness(location: Location) -> str:
    """Return what to say of a missing value. Inside braces, a slip makes a key without one."""
    key = key_of(location)
    if location and isinstance(location[-1], int):
        return f"an item of {_spelling(key)} is empty."
    if ":" in key:
        return f"{_spelling(key.partition(':')[0])} needs a space after its colon."
    if key.isdigit():
        return f"{_spelling(key)} stands alone. Write a number without commas."
    return f"{_spelling(key)} has no value. Give it one, or remove the key."


def _problem(fault: Fault, *, shows_value: bool) -> str:
    key = key_of(fault.location)
    match fault.kind:
        case "unknown":
            return f"{quote(key) if _KEY.fullmatch(key) else 'this'} is not a known key"
        case "missing":
            return f"{key_of(fault.location[:-1])} needs {key}"
        case "inconsistent":
            return f"{key} {fault.problems[0]}"
    if not shows_value:
        return f"{key} should {fault.problems[0]}"
    is_number = isinstance(fault.value, str) and _NUMBER.fullmatch(fault.value)
    value = fault.value if is_number else quote(fault.value)
    return f"{key} should {fault.problems[0]}; it is {value}"


def _syntax_error(error: yaml.YAMLError, text: str) -> YamlError:
    """Say what is wrong without quoting the line, and name the characters that nobody can see."""
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        return YamlError(line, "not valid YAML: it has a control character.")
    lines = text.split("\n")
    mark = getattr(error, "problem_mark", None)
    line = min(mark.line + 1, len(lines)) if mark else 1
    if "\t" in lines[line - 1]:
        return YamlError(line, "not valid YAML: it has a tab. Indent with spaces.")
    problem = f"not valid YAML: {getattr(error, 'problem', 'a stray character')}."
    if getattr(error, "context", None) == "while scanning an alias":
        problem += " Put quotes around a value that begins with *."
    for number in range(line, 0, -1):
        if "\N{NBSP}" in lines[number - 1]:
            problem += f" Line {number} has a no-break space; type a plain one."
            break
    return YamlError(line, problem)
