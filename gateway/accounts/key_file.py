"""Reads the YAML file that lists keys, and adds and removes its entries."""

import contextlib
import fcntl
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
import yaml
from msgspec import Struct
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corral.errors import SetupError, first_line
from corral.gateway.accounts.expiry import parse_time
from corral.gateway.accounts.keys import Key

# The `---` that may open a file, with the comments above it.
_OPENING = re.compile(rb"(?:#.*\n|\r?\n)*---\r?\n")
_DASH_LINE = re.compile(r"^ *-\s", re.MULTILINE)


class KeyFile(Struct, forbid_unknown_fields=True):
    """The contents of a key file. No two keys may share a name or a hash."""

    version: Literal[1]
    keys: list[Key] | None = None
    """Null once the last entry is deleted."""

    def __post_init__(self) -> None:
        keys = self.keys or []
        if any(
            len({getattr(key, field) for key in keys}) < len(keys) for field in ("name", "sha256")
        ):
            raise ValueError("two keys have the same name or the same hash")

    @classmethod
    def read(cls, path: Path) -> "KeyFile":
        try:
            return _decode(path.read_bytes())
        except OSError as error:
            raise SetupError(
                f"Cannot read {path}: {error.strerror}. `corral key NAME --keys {path}` makes it."
            ) from error
        except msgspec.ValidationError as error:
            raise SetupError(f"{path} is not a valid key file: {error}.") from error
        except msgspec.DecodeError as error:
            # Not the parser's message, which quotes a line that may hold a key.
            line = getattr(getattr(error.__cause__, "problem_mark", None), "line", 0) + 1
            raise SetupError(f"{path} is not valid YAML, at line {line}.") from None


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
    """Add a key's entry to the file, which is made if need be and keeps its comments."""
    listed = KeyFile.read(path).keys if path.exists() else None
    if any(key.name == entry["name"] for key in listed or ()):
        raise SetupError(
            f"Cannot add {entry['name']} to {path}: it has a key of the same name. Choose another "
            "name, or remove that key with --revoke."
        )
    try:
        key = msgspec.convert(entry, Key)
        wanted = KeyFile(1, [*(listed or ()), key])
        content = _with_key(path.read_bytes() if path.exists() else b"version: 1", key)
        if _decode(content) != wanted:
            raise ValueError("rewriting it would change its other keys")
        _replace(path.resolve(), content)  # A link may lead to another file system.
    except (ValueError, msgspec.DecodeError, YAMLError, OSError) as error:
        raise SetupError(f"Cannot add {entry['name']} to {path}: {first_line(error)}.") from error


def remove_key(path: Path, name: str) -> None:
    """Remove a key's entry from the file, and leave the rest of its text as it is."""
    listed = KeyFile.read(path).keys or []
    names = [key.name for key in listed]
    if name not in names:
        raise SetupError(
            f"{path} has no key named {name}. `corral key --list --keys {path}` shows its keys."
        )
    try:
        content = _without_entry(path.read_bytes(), names.index(name))
        if (_decode(content).keys or []) != [key for key in listed if key.name != name]:
            raise ValueError("rewriting it would change its other keys")
        _replace(path.resolve(), content)
    except OSError as error:
        raise SetupError(f"Cannot revoke {name} in {path}: {first_line(error)}.") from error
    except (ValueError, LookupError, msgspec.DecodeError, yaml.YAMLError) as error:
        raise SetupError(
            f"Cannot revoke {name} in {path} without changing its other keys, which may refer to "
            "that entry. Delete it by hand."
        ) from error


def _decode(content: bytes) -> KeyFile:
    """Return a file's keys. Each `expires` may be a YAML date or time, or a text."""
    try:
        document = msgspec.yaml.decode(content)
    except (msgspec.DecodeError, ValueError) as error:
        if isinstance(error.__cause__, yaml.YAMLError):
            raise
        # YAML takes 2031-02-30 for a date, and then fails to make one without saying where.
        raise msgspec.ValidationError("it has a date, time or number that does not exist") from None
    entries = document.get("keys") if isinstance(document, dict) else None
    for index, entry in enumerate(entries if isinstance(entries, list) else ()):
        if isinstance(entry, dict) and entry.get("expires") is not None:
            try:
                entry["expires"] = parse_time(entry["expires"])
            except ValueError:
                raise msgspec.ValidationError(
                    "Expected a date such as 2031-01-31, or a time such as 2031-01-31T18:00:00Z "
                    f"- at `$.keys[{index}].expires`"
                ) from None
    return msgspec.convert(document, KeyFile)


def _without_entry(content: bytes, index: int) -> bytes:
    """Return the file's content without one of its entries.

    It cuts the text, because a YAML editor would drop the comments that follow the entry too.
    """
    encoding = json.detect_encoding(content)
    text = content.decode(encoding)
    document = yaml.compose(text)
    assert document  # It has been read as a key file.
    entries = {field.value: value for field, value in document.value}["keys"]
    if entries.flow_style:
        entry = entries.value[index]
        rest = re.sub(r"\A\s*, *", "", text[entry.end_mark.index :])
        return (text[: entry.start_mark.index] + rest).encode(encoding)
    # An entry's text runs from the line of its dash to that of the next entry's.
    dash_lines = [found.start() for found in _DASH_LINE.finditer(text)]
    start, end, *_ = [
        max(line for line in dash_lines if line < entry.start_mark.index)
        for entry in entries.value[index : index + 2]
    ] + [entries.end_mark.index]
    lines = text[start:end].splitlines(keepends=True)
    comments = "".join(line for line in lines if line.strip()[:1] in ("", "#"))
    return (text[:start] + comments + text[end:]).encode(encoding)


def _with_key(content: bytes, key: Key) -> bytes:
    """Return the file's content with the key appended."""
    editor, edited = YAML(), io.BytesIO()
    editor.preserve_quotes, editor.width = True, 4096
    document = editor.load(content)
    # Through the library that gateways read with, which needs quotes around a name like `no`.
    entries = editor.load(msgspec.yaml.encode([key]))
    if document.get("keys"):
        document["keys"].extend(entries)
    else:
        document["keys"] = entries
    if opening := _OPENING.match(content):  # The editor would drop it.
        edited.write(opening[0])
    editor.dump(document, edited)
    return edited.getvalue()


def _replace(path: Path, content: bytes) -> None:
    """Write a file in one step, because running gateways read it. It keeps its permissions."""
    draft, exists = path.with_name(f".{path.name}.new"), path.exists()
    draft.unlink(missing_ok=True)
    try:
        # Private from the start, because whoever opens it early can still read it after a chmod.
        draft.touch(0o600 if exists else 0o666, exist_ok=False)
        draft.write_bytes(content)
        if exists:
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
