"""Tells whether two checkpoints hold the same weights."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from corral.errors import SetupError
from corral.model import hub
from corral.model.checkpoint import Checkpoint
from corral.model.weights import FORMS, find_weights, form_of, matching
from corral.protocol.profile import Profile

_SHA256 = re.compile(r"[0-9a-f]{64}")
_ADAPTER = "adapter_model.*"


def quick_identity(checkpoint: Checkpoint) -> str:
    """Return the hub commit or, for a folder, a digest of samples of the weights.

    A profile's revision is made from this, so a change would part new workers from released ones.
    """
    if checkpoint.commit:
        return checkpoint.commit
    # Training changes whole tensors, so a thousand samples across each file tell two apart.
    digest = hashlib.sha256()
    for path in _sampled_files(checkpoint):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 1000, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()


def content_digest(checkpoint: Checkpoint, profile: Profile, *, with_code: bool) -> str:
    """Return a digest of everything that decides a model's answers, wherever it came from.

    A hub model's weights need not be downloaded for this. A folder's are read once.
    """
    # The settings of an embedding model's further layers, and of an adapter.
    others = ["[0-9]_*/*.json", "adapter_config.json", _ADAPTER, *(["*.py"] if with_code else [])]
    parts = [
        profile.sources | {"weights": _weights(checkpoint)},
        _blob_ids(checkpoint, _files(checkpoint, others)),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _sampled_files(checkpoint: Checkpoint) -> list[Path]:
    """Return the weights of the usual names, as released workers do, or else an index's files."""
    if _files(checkpoint, list(FORMS)):
        return _files(checkpoint, [*FORMS, _ADAPTER])
    loaded = [checkpoint.folder / name for name in _loaded_names(checkpoint)]
    return [*loaded, *_files(checkpoint, [_ADAPTER])]


def _weights(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the id that the hub gives, or would give, each file of the form that is loaded."""
    if not (loaded := _loaded_names(checkpoint)):
        return {"unknown": quick_identity(checkpoint)}
    # Other files of that form count too. They always have, and a digest must not change.
    names = {*loaded, *matching(checkpoint.file_sizes(), form_of(loaded[0]))}
    if checkpoint.commit and (listed := hub.listed_files(checkpoint.model, checkpoint.commit)):
        return {file.path: file.blob_id for file in listed if file.path in names}
    return _blob_ids(checkpoint, [checkpoint.folder / name for name in names])


def _loaded_names(checkpoint: Checkpoint) -> list[str]:
    try:
        return list(find_weights(checkpoint).sizes)
    except SetupError:  # Counting and the synthetic engine need no weights.
        return []


def _files(checkpoint: Checkpoint, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in checkpoint.folder.glob(pattern))


def _blob_ids(checkpoint: Checkpoint, paths: list[Path]) -> dict[str, str]:
    names = [path.relative_to(checkpoint.folder).as_posix() for path in paths]
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(_blob_id, paths), strict=True))


def _blob_id(path: Path) -> str:
    """Return the id under which Git LFS, and so the hub, lists a large file."""
    target = path.resolve()
    if target.parent.name == "blobs" and _SHA256.fullmatch(target.name):
        sha256 = target.name  # The hub's cache names a large file by its hash.
    else:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    size = path.stat().st_size
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
