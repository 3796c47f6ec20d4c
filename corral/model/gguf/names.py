"""How a GGUF model is named: as a file, as split files, or as `owner/repository:QUANTIZATION`."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from corral.errors import SetupError

MAGIC = b"GGUF"

_TAGGED = re.compile(r"(\w[\w.-]*/[\w.-]+):(.+)")
_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?(\.gguf)$", re.IGNORECASE)
# These are stored beside a model, in its format.
_COMPANIONS = ("mmproj", "imatrix")
_DEFAULT_TAG = "Q4_K_M"


def split_tag(model: str) -> tuple[str, str | None]:
    """Return a model without what follows the colon of a hub id, and that tag."""
    tagged = _TAGGED.fullmatch(model)
    if tagged and not os.path.exists(model):  # noqa: PTH110 (it does not raise)
        return tagged[1], tagged[2]
    return model, None


def is_gguf_file(model: str) -> bool:
    """Return whether a model is named as a GGUF file, which may be missing or damaged."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (it does not raise)
    try:
        if split_tag(model)[1] or path.is_dir():
            return False
        if path.is_file() and not _ENDING.search(model):
            with path.open("rb") as file:  # Ollama's files have no ending.
                return file.read(len(MAGIC)) == MAGIC
    except OSError:
        pass
    return bool(_ENDING.search(model))


def names_gguf(model: str) -> bool:
    """Return whether the name alone shows that a model is in GGUF files."""
    return bool(split_tag(model)[1]) or is_gguf_file(model)


def default_name(model: str) -> str:
    """Return the name that clients ask for, unless another is given. A file's has no folder."""
    if is_gguf_file(model):
        return _stem(Path(model).name) or "model"
    return model


def check_distinct_names(models: Collection[str]) -> None:
    """Refuse files from different folders that would get the same name."""
    named: dict[str, str] = {}
    for model in models:
        name = default_name(model)
        if named.setdefault(name, model) != model:
            raise SetupError(f"{named[name]} and {model} would both be named {name}. Rename one.")


def parts_of(name: str) -> list[str]:
    """Return the names of all the files of a split model, given any of them."""
    ending = _ENDING.search(name)
    if not (ending and ending[1] and int(ending[1])):
        return [name]
    numbers = range(1, int(ending[1]) + 1)
    return [f"{_stem(name)}-{number:05}-of-{ending[1]}{ending[2]}" for number in numbers]


def models_among(names: Collection[str]) -> list[str]:
    """Return the first file of each GGUF model among these files."""
    found = set()
    for name in filter(_ENDING.search, names):
        if not any(word in PurePosixPath(name).name.lower() for word in _COMPANIONS):
            found.add(parts_of(name)[0])
    return sorted(found)


def choose_file(place: str, names: Collection[str], tag: str | None) -> str:
    """Return the file that a tag stands for. The tag is a quantization or a file's name."""
    if tag and tag in names:
        return tag
    models = models_among(names)
    if not models:
        raise SetupError(f"{place} has no GGUF file. Name it without :{tag}.")
    if not tag and len(models) == 1:
        return models[0]
    wanted = tag or _DEFAULT_TAG
    # Q4_K is not Q4_K_M, and F16 is not BF16.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)", re.IGNORECASE)
    matches = [name for name in models if word.search(PurePosixPath(name).name)]
    if len(matches) == 1:
        return matches[0]
    raise SetupError(
        f"{place} has {len(matches) or 'no'} GGUF files for {wanted}. Name one of these by its "
        f"path, or on the hub as REPOSITORY:FILE: {', '.join(matches or models)}."
    )


def _stem(name: str) -> str:
    return _ENDING.sub("", name)
