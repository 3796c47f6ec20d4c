"""Adds, rotates and removes the entries of a key file, and leaves the rest of it as it is."""

import contextlib
import fcntl
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corral.errors import SetupError, first_line
from corral.gateway.accounts.key_file import KeyFile, read_bytes
from corral.gateway.accounts.keys import Key
from corral.strict_yaml import YamlError, compose, key_of
from corral.validation import main_fault

# The `---` that may open a file, with the comments above it.
_OPENING = re.compile(rb"(?:#.*\n|\r?\n)*---\r?\n")
_DASH_LINE = re.compile(r"^ *-\s", re.MULTILINE)


@contextlib.contextmanager
def editing(path: Path) -> Iterator[None]:
    """Keep other commands from changing a key file, or one of two changes would be lost."""
    with contextlib.ExitStack() as stack:
        # The folder is locked, because the file is replaced. A missing one fails the edit itself.
        with contextlib.suppress(OSError):
            folder = os.open(path.resolve().parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def add_key(path: Path, entry: dict[str, Any]) -> None:
    """Add a key's entry to the file, which is made if need be."""
    listed = KeyFile.read(path).keys if path.exists() else []
    failure = f"Cannot add {entry['name']} to {path}"
    if any(key.name == entry["name"] for key in listed):
        raise SetupError(
            f"{failure}: it has a key of the same name. Choose another name, or give that key a "
            "new secret with --rotate."
        )
    try:
        key = Key.model_validate(entry)
    except ValidationError as error:
        fault = main_fault(entry, error.errors(), mapping="a mapping")
        raise SetupError(f"{failure}: {key_of(fault.location)} {fault.problems[0]}.") from None
    try:
        content = _with_key(path.read_bytes() if path.exists() else b"version: 1", key)
        _replace_keys(path, content, [*listed, key])
    except (ValueError, YamlError, YAMLError, OSError) as error:
        raise SetupError(f"{failure}: {first_line(error).rstrip('.')}.") from error


def rotate_key(path: Path, name: str, sha256: str) -> Key:
    """Give a key another hash under the same owner, and return the key."""
    listed, source = KeyFile.read(path).keys, _Source(path)
    index = source.index_of(name)
    old = listed[index]
    listed[index] = old.model_copy(update={"sha256": sha256, "owner": old.owner_id})
    try:
        content = source.with_hash(index, sha256, owner=None if old.owner else old.sha256)
        _replace_keys(path, content, listed)
    except (ValueError, YamlError, OSError) as error:
        raise SetupError(
            f"Cannot rotate {name} in {path}: {first_line(error).rstrip('.')}."
        ) from error
    return listed[index]


def remove_key(path: Path, name: str) -> None:
    """Remove a key's entry from the file, even if another entry is not valid."""
    by_hand = "Delete it by hand: gateways refuse a key whose sha256 has left the file."
    try:
        source = _Source(path)
    except YamlError as error:
        raise SetupError(f"Cannot revoke {name} in {path}, {error} {by_hand}") from None
    index = source.index_of(name)
    try:
        content = source.without_entry(index)
        others = source.outline()
        del others[index]
        if _Source(path, content).outline() != others:
            raise ValueError
        _replace(path, content)
    except OSError as error:
        raise SetupError(f"Cannot revoke {name} in {path}: {first_line(error)}.") from error
    except (ValueError, YamlError) as error:
        raise SetupError(
            f"Cannot revoke {name} in {path} without changing its other keys, which may refer to "
            f"that entry, or have lost their dash. {by_hand}"
        ) from error


class _Source:
    """A key file's text, with the place of each entry.

    Edits cut the text, because a YAML editor would drop the comments that follow an entry.
    """

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        content = read_bytes(path) if content is None else content
        self._path = path
        self._encoding = json.detect_encoding(content)
        try:
            self._text = content.decode(self._encoding)
        except UnicodeDecodeError:
            raise YamlError(1, "it is not Unicode text.") from None
        lists = [value for _, value in _fields(compose(self._text), "keys")]
        self._list = next((each for each in lists if isinstance(each, yaml.SequenceNode)), None)
        self._entries: list[yaml.Node] = self._list.value if self._list else []

    def index_of(self, name: str) -> int:
        for index, entry in enumerate(self._entries):
            if any(value.value == name for _, value in _fields(entry, "name")):
                return index
        raise SetupError(
            f"{self._path} has no key named {name}. "
            f"`corral key --list --keys {self._path}` shows its keys."
        )

    def outline(self) -> list[str]:
        """Return what each entry holds, in a form that can be compared."""
        return [repr(entry) for entry in self._entries]

    def with_hash(self, index: int, sha256: str, owner: str | None) -> bytes:
        text, entry = self._text, self._entries[index]
        assert isinstance(entry, yaml.MappingNode)
        ((key, value),) = _fields(entry, "sha256")
        start, end = key.start_mark.index, value.end_mark.index
        fields = text[start:end].replace(value.value, sha256)
        if owner:
            newline = "\r\n" if "\r\n" in text else "\n"
            separator = ", " if entry.flow_style else newline + " " * key.start_mark.column
            fields += f"{separator}owner: {owner}"
        return (text[:start] + fields + text[end:]).encode(self._encoding)

    def without_entry(self, index: int) -> bytes:
        text, entry = self._text, self._entries[index]
        assert self._list
        if len(_fields(entry, "name")) > 1:
            raise ValueError("it holds another key")
        if self._list.flow_style:
            rest = re.sub(r"\A\s*, *", "", text[entry.end_mark.index :])
            return (text[: entry.start_mark.index] + rest).encode(self._encoding)
        # An entry's text runs from the line of its dash to that of the next entry's.
        dash_lines = [found.start() for found in _DASH_LINE.finditer(text)]
        start, end, *_ = [
            max(line for line in dash_lines if line < each.start_mark.index)
            for each in self._entries[index : index + 2]
        ] + [self._list.end_mark.index]
        lines = text[start:end].splitlines(keepends=True)
        comments = "".join(line for line in lines if line.strip()[:1] in ("", "#"))
        return (text[:start] + comments + text[end:]).encode(self._encoding)


def _fields(node: yaml.Node | None, name: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return a mapping's keys of this name with their values. Any other node has none."""
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return [(key, value) for key, value in pairs if key.value == name]


def _with_key(content: bytes, key: Key) -> bytes:
    """Return the file's content with the key appended."""
    editor, edited = YAML(), io.BytesIO()
    editor.preserve_quotes, editor.width = True, 4096
    document = editor.load(content)
    # Through PyYAML, which puts quotes around a name that other programs would take for `false`.
    entries = editor.load(yaml.safe_dump([key.model_dump(exclude_defaults=True)], sort_keys=False))
    if document.get("keys"):
        document["keys"].extend(entries)
    else:
        document["keys"] = entries
    if opening := _OPENING.match(content):  # The editor would drop it.
        edited.write(opening[0])
    editor.dump(document, edited)
    return edited.getvalue()


def _replace_keys(path: Path, content: bytes, expected: list[Key]) -> None:
    if KeyFile.parse(content).keys != expected:
        raise ValueError("rewriting it would change its other keys")
    _replace(path, content)


def _replace(path: Path, content: bytes) -> None:
    """Write a file in one step, because running gateways read it. It keeps its owner and mode."""
    path = path.resolve()  # A link may lead to another file system.
    draft, exists = path.with_name(f".{path.name}.new"), path.exists()
    draft.unlink(missing_ok=True)
    try:
        # Private from the start, because whoever opens it early can still read it after a chmod.
        draft.touch(0o600 if exists else 0o666, exist_ok=False)
        draft.write_bytes(content)
        if exists and not _copy_access(path, draft):
            path.write_bytes(content)  # Only the file itself can then keep its owner.
        else:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(source: Path, target: Path) -> bool:
    """Give a file another's owner, group, mode and ACL. Return False if this user may not."""
    status = source.stat()
    try:
        os.chown(target, status.st_uid, status.st_gid)
    except PermissionError:
        return False
    shutil.copystat(source, target)
    os.utime(target)
    return True
