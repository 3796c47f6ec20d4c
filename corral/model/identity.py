"""Gives a model its revision, which is a digest of all that changes its answers."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from corral.errors import SetupError
from corral.model import hub
from corral.model.checkpoint import Checkpoint
from corral.model.weights import find_weights
from corral.protocol.profile import Profile
from corral.settings import EngineSettings, json_or_text

_SHA256 = re.compile(r"[0-9a-f]{64}")
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".gguf")
# All other arguments decide only how fast a model runs, or how its floating-point numbers round.
_ARGUMENTS_THAT_CHANGE_ANSWERS = {
    "cache_type_k",
    "cache_type_v",
    "calculate_kv_scales",
    "disable_sliding_window",
    "hf_config_path",
    "hf_overrides",
    "kv_cache_dtype",
    "load_format",
    "mm_processor_kwargs",
    "model_weights",
    "override_generation_config",
    "pooler_config",
    "quantization",
    "quantization_config",
}
_USUAL_VALUES = {"auto", "null", "None", "bfloat16", "float16", "f16", "hf", "pt", "safetensors"}


def digest(content: object) -> str:
    """Return a short digest of bytes, or of a value as JSON."""
    if not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def with_sources(profile: Profile, more: dict[str, str]) -> Profile:
    """Return the profile with further sources, and the revision that they all make."""
    sources = profile.sources | more
    return replace(profile, sources=sources, revision=digest(sources))


def weight_sources(checkpoint: Checkpoint, *, with_code: bool) -> dict[str, str]:
    """Return the identity of a model's weights and further layers, wherever they came from.

    A hub model's weights need not be downloaded for this. A folder's are read once.
    """
    if checkpoint.gguf:  # A file is the same model under any name.
        ids = _file_ids(checkpoint, set(checkpoint.gguf.sizes))
        return {"weights": digest([ids[name] for name in checkpoint.gguf.sizes])}
    names = set(checkpoint.file_sizes())
    small = checkpoint.folder.rglob("*.json")
    names |= {path.relative_to(checkpoint.folder).as_posix() for path in small}
    modules = _module_folders(checkpoint)
    others = {
        name
        for name in names
        if name.startswith(("adapter_config.", "adapter_model."))
        or (name.startswith(modules) and name.endswith((".json", *_WEIGHT_ENDINGS)))
        or (with_code and name.endswith(".py"))
    }
    sources = {"weights": _files_digest(checkpoint, _weight_names(checkpoint))}
    if others:
        sources["further layers and code"] = _files_digest(checkpoint, _once_each(others))
    return sources


def engine_sources(settings: EngineSettings) -> dict[str, str]:
    """Return those of an engine's settings that change a model's answers."""
    sources: dict[str, str] = {}
    if settings.engine == "synthetic":
        sources["--engine"] = settings.engine
    if settings.quantize:
        sources["--quantize"] = settings.quantize
    for pair in settings.engine_arg:
        key, _, value = pair.partition("=")
        key = key.strip().lstrip("-").replace("-", "_")
        value = value.strip()
        if key.partition(".")[0] in _ARGUMENTS_THAT_CHANGE_ANSWERS and value not in _USUAL_VALUES:
            sources[f"--engine-arg {key}"] = digest(json_or_text(value))  # It may hold a path.
    return sources


def _weight_names(checkpoint: Checkpoint) -> set[str]:
    try:
        return set(find_weights(checkpoint).sizes)
    except SetupError:  # The remote and synthetic engines need no weights.
        return set()


def _module_folders(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Return the folders of the layers that sentence-transformers runs around the model."""
    try:
        modules = json.loads((checkpoint.folder / "modules.json").read_bytes())
        return tuple(f"{module['path']}/" for module in modules if module["path"])
    except (OSError, ValueError, TypeError, KeyError):  # Loading says what is wrong with it.
        return ()


def _once_each(names: set[str]) -> set[str]:
    """Leave out the pickled weights of a folder that has safetensors, as loading does."""
    safe = {Path(name).parent for name in names if name.endswith(".safetensors")}
    return {name for name in names if not (name.endswith(".bin") and Path(name).parent in safe)}


def _files_digest(checkpoint: Checkpoint, names: set[str]) -> str:
    return digest(_file_ids(checkpoint, names))


def _file_ids(checkpoint: Checkpoint, names: set[str]) -> dict[str, str]:
    """Return the ids that the hub gives to files, or would give them."""
    listed = hub.listed_files(checkpoint.model, checkpoint.commit) if checkpoint.commit else []
    large = {name for name in names if name.endswith(_WEIGHT_ENDINGS)}
    ids = {file.path: file.blob_id for file in listed if file.path in large}
    unlisted = sorted(names - ids.keys())
    with ThreadPoolExecutor() as threads:
        found = threads.map(_blob_id, (checkpoint.folder / name for name in unlisted))
        return ids | dict(zip(unlisted, found, strict=True))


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
