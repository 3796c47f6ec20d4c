"""Reads the YAML file that lists keys."""

import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from corral.errors import CorralError, SetupError
from corral.gateway.accounts.keys import Key
from corral.records.decoding import decode
from corral.strict_yaml import YamlDocument, YamlError
from corral.validation import Fault

_COMMENT = re.compile(r"#.*")
_LISTED_HASH = re.compile(r"""sha256["']?\s*+:\s*+["']?([0-9a-f]{64})\b""")


class KeyFile(BaseModel):
    """The contents of a key file. No two keys share a name, a hash or an owner."""

    model_config = ConfigDict(extra="forbid")

    version: int = Field(ge=1, le=1)
    keys: list[Key] = []

    @classmethod
    def read(cls, path: Path) -> "KeyFile":
        try:
            return cls.parse(read_bytes(path))
        except YamlError as error:
            raise SetupError(f"{path} is not a valid key file: {error}") from None

    @classmethod
    def parse(cls, content: bytes) -> "KeyFile":
        # Revoking the last key leaves `keys:` empty, which grants nothing.
        document = YamlDocument(text_of(content), may_be_empty=["keys"])
        # No value is quoted, because the key itself may have been put there.
        file = document.validate(cls, advice=_advice, is_secret=lambda _: True)
        seen: set[tuple[str, str]] = set()
        for index, key in enumerate(file.keys):
            marks = {("name", key.name), ("hash", key.sha256), ("hash", key.owner_id)}
            if marks & seen:
                line = document.line_of(("keys", index))
                raise YamlError(line, "an earlier key has the same name, hash or owner.")
            seen |= marks
        return file


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(
            f"Cannot read {path}: {error.strerror}. `corral key NAME --keys {path}` makes it."
        ) from error


def text_of(content: bytes) -> str:
    try:
        return decode(content)
    except CorralError:
        raise YamlError(1, "it is not Unicode text. Save it as UTF-8.") from None


def listed_hashes(path: Path) -> set[str]:
    """Return the hashes that a file still gives as a `sha256`, however broken it is."""
    try:
        content = path.read_bytes()
    except OSError:
        return set()
    # Hashes are ASCII, so without its NULs any encoding reads as Latin-1.
    text = content.replace(b"\0", b"").replace(b"\r", b"\n").decode("latin-1")
    return set(_LISTED_HASH.findall(_COMMENT.sub("", text)))


def _advice(fault: Fault) -> str:
    if fault.kind != "unknown":
        return ""
    section = Key if len(fault.location) > 1 else KeyFile
    return f"Known here: {', '.join(section.model_fields)}."
