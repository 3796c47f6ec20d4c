"""Tells whether two checkpoints hold the same weights."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from corral.model import hub
from corral.model.checkpoint import WEIGHTS, Checkpoint, weight_patterns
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
    for path in _files(checkpoint, [*WEIGHTS, _ADAPTER]):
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


def _weights(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the id that the hub gives, or would give, each file of weights that is loaded."""
    listed = hub.listed_blob_ids(checkpoint.model, checkpoint.commit) if checkpoint.commit else {}
    for form in WEIGHTS:
        patterns = weight_patterns(form)
        found = {
            name: blob_id
            for name, blob_id in listed.items()
            if any(fnmatch(name, pattern) for pattern in patterns)
        } or _blob_ids(checkpoint, _files(checkpoint, patterns))
        if any("/" not in name for name in found):
            return found
    return {"unknown": quick_identity(checkpoint)}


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
