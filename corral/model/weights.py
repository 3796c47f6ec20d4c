"""Finds the files that hold a checkpoint's weights, as transformers does, and fetches them."""

import glob
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import PurePosixPath

from safetensors import SafetensorError, safe_open

from corral.errors import SetupError
from corral.model import hub
from corral.model.checkpoint import Checkpoint

# Best first. A repository often holds the same weights in several of these forms.
FORMS = ("model*.safetensors", "pytorch_model*.bin")
_INDEX = ".index.json"
LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Weights:
    """The files of a checkpoint's weights, whether or not they are downloaded."""

    entry: str | None
    """The file that transformers opens: the only one, or an index. vLLM can do without."""
    sizes: dict[str, int]
    """The bytes of each file, by its name."""

    @property
    def size(self) -> int:
        return sum(self.sizes.values())


def find_weights(checkpoint: Checkpoint) -> Weights:
    """Return the files of the weights. Refuse a checkpoint that lacks some or all of them."""
    sizes = checkpoint.file_sizes()
    if refusal := adapter_refusal(checkpoint):
        raise refusal
    stated = checkpoint.read_json("config.json").get("transformers_weights")
    usual = [form.replace("*", "") + ending for form in FORMS for ending in ("", _INDEX)]
    entry = str(stated) if stated else next((name for name in usual if name in sizes), None)
    if entry is None:
        names = matching(sizes, FORMS[0]) or matching(sizes, FORMS[1])
    elif entry.endswith(_INDEX) and entry in sizes:
        names = _shards(checkpoint, entry)
    else:
        names = [entry]
    if not names:
        raise SetupError(
            f"{checkpoint.model} has no weights (model.safetensors, pytorch_model.bin, or an index "
            "of either). Corral serves no ONNX, and a GGUF file only if you name that file."
        )
    if missing := [name for name in names if name not in sizes]:
        remedy = "Try another --revision" if checkpoint.commit else "Download or copy it again"
        raise SetupError(
            f"{checkpoint.model} lacks {len(missing)} of its {len(names)} files of weights, "
            f"such as {missing[0]}. {remedy}."
        )
    # Embedding models keep their further layers in numbered folders, perhaps in another form.
    for form in dict.fromkeys([form_of(names[0]), *FORMS]):
        filled = {name.rpartition("/")[0] for name in names}
        further = matching(sizes, f"[0-9]_*/{form}") + matching(sizes, f"[0-9]_*/*/{form}")
        names += [name for name in further if name.rpartition("/")[0] not in filled]
    return Weights(entry, {name: sizes[name] for name in names})


def fetch_weights(checkpoint: Checkpoint) -> None:
    """Download the weights if the model is from the hub. Refuse missing or damaged ones."""
    if checkpoint.commit and not hub.listed_files(checkpoint.model, checkpoint.commit):
        # The small files came from an old cache. Any download brings the commit's listing.
        hub.download(checkpoint.model, checkpoint.commit, ["*.json"])
    weights = find_weights(checkpoint)
    if checkpoint.commit:
        hub.download(checkpoint.model, checkpoint.commit, list(map(glob.escape, weights.sizes)))
    check_intact(checkpoint, weights)


def check_intact(checkpoint: Checkpoint, weights: Weights) -> None:
    """Refuse a file that is here but is cut short or is no weights. Only headers are read."""
    for name in filter(checkpoint.has, weights.sizes):
        path = checkpoint.folder / name
        problem = f"Cannot load the weights of {checkpoint.model}"
        try:
            with path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise SetupError(f"{problem}: {name} is a Git LFS pointer. Run `git lfs pull`.")
            if path.suffix == ".safetensors":
                safe_open(path, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise SetupError(
                f"{problem}: {name} is unreadable ({error}). Download or copy it again."
            ) from error


def adapter_refusal(checkpoint: Checkpoint) -> SetupError | None:
    """Return the error for a checkpoint that holds an adapter and no model, or None."""
    if not checkpoint.has("adapter_config.json"):
        return None
    # Some trainers save the base's config.json beside an adapter.
    if checkpoint.has("config.json") and any(
        name.endswith((".safetensors", ".bin"))
        and not name.endswith(("adapter_model.safetensors", "adapter_model.bin", "_args.bin"))
        for name in checkpoint.file_sizes()
    ):
        return None
    base = checkpoint.read_json("adapter_config.json").get("base_model_name_or_path")
    pair = f"{PurePosixPath(checkpoint.model).name or 'NAME'}={checkpoint.model}"
    return SetupError(
        f"{checkpoint.model} is an adapter{f' for {base}' if base else ''}, not a whole model. "
        "Give its base as the model, and the adapter with --lora, as in: "
        f"corral serve {shlex.quote(str(base or 'BASE'))} --lora {shlex.quote(pair)}"
    )


def form_of(name: str) -> str:
    """Return the pattern of the usual names for weights in this file's format."""
    return FORMS[0] if name.endswith(".safetensors") else FORMS[1]


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Return the file names that match a pattern, in which `*` matches no slash."""
    return sorted(
        name for name in names if fnmatch(name, pattern) and name.count("/") == pattern.count("/")
    )


def _shards(checkpoint: Checkpoint, index: str) -> list[str]:
    """Return the files that an index names."""
    weight_map = checkpoint.read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise SetupError(
            f"{index} of {checkpoint.model} has no weight_map from tensors to files. "
            "Download or save the model again."
        )
    return sorted({PurePosixPath(name).as_posix() for name in set(names)})
