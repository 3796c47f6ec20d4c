"""Reads the YAML file that lists keys, and adds to it."""

import io
import re
import shutil
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corral.errors import SetupError, first_line
from corral.gateway.accounts.keys import Key

# The `---` that may open a file, with the comments above it.
_OPENING = re.compile(rb"(?:#.*\n|\r?\n)*---\r?\n")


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
            return msgspec.yaml.decode(path.read_bytes(), type=cls)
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


def add_key(path: Path, entry: dict[str, Any]) -> None:
    """Add a key's entry to the file, which is made if need be and keeps its comments."""
    listed = KeyFile.read(path).keys if path.exists() else None
    try:
        key = msgspec.convert(entry, Key)
        wanted = KeyFile(1, [*(listed or ()), key])  # Refuses a name that is taken.
        content = _with_key(path.read_bytes() if path.exists() else b"version: 1", key)
        if msgspec.yaml.decode(content, type=KeyFile) != wanted:
            raise ValueError("rewriting it would change its other keys")
        _replace(path.resolve(), content)  # A link may lead to another file system.
    except (ValueError, msgspec.DecodeError, YAMLError, OSError) as error:
        raise SetupError(f"Cannot add {entry['name']} to {path}: {first_line(error)}.") from error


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
