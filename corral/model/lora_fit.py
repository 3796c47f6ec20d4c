"""Finds how the model that an adapter was made for differs from the one that is to serve it."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import stated_text_config
from corral.model.lora import CONFIG_FILE, AdapterError, Lora, short_name
from corral.model.weights import find_weights

_LAYER = re.compile(r"(?:layers|h)\.(\d+)\.")
_HIDDEN_INPUT = ("self_attn.q_proj", "self_attn.qkv_proj", "mlp.gate_proj", "mlp.up_proj")
_HIDDEN_OUTPUT = ("self_attn.o_proj", "mlp.down_proj")
# What the names of one model's mirrors and quantized copies differ in.
_AFFIXES = re.compile(
    r"^meta-|([-_.](unsloth|bnb|[48]bit|awq|gptq|(nv|mx)?fp[48]|bf16|int[48]|w\d+a\d+|dynamic|hf"
    r"|quantized))+$"
)
# A relative folder is spelt like a hub id, so the usual ones are known by name.
_USUAL_FOLDERS = re.compile(r"(models?|checkpoints?|outputs?|runs|weights|data|pretrained)/")


def check_fit(lora: Lora, base: Checkpoint) -> None:
    """Refuse an adapter that the base's files show to be another model's.

    The base's weights need not be downloaded. An engine also compares its own layers.
    """
    _check_architecture(lora, base)
    _check_sizes(lora, base)
    if shapes := _stored_shapes(base):
        _check_shapes(lora, shapes, may_be_packed="quantization_config" in stated_text_config(base))
        _check_no_layer_is_left(lora, shapes, _stated_depth(base))
    _check_stated_folder(lora, base)
    _check_hub_id(lora, base)


def other_base(difference: str) -> AdapterError:
    """Return the error for an adapter whose base differs from the model in this way."""
    return AdapterError(
        f"it was made for another model: {difference}. Serve it on the model it was trained on."
    )


def other_shape(module: str, adapted: tuple[int, ...], actual: tuple[int, ...]) -> AdapterError:
    return other_base(f"its {module} has the shape {list(adapted)}, and the model's {list(actual)}")


def stated_hub_id(lora: Lora) -> str | None:
    """Return the hub id of the base that an adapter names, unless it names only a folder."""
    stated = lora.config.base_model_name_or_path or ""
    if cached := re.search(r"models--([^/]+)--([^/]+)/snapshots/", stated):
        return "/".join(cached.groups())
    is_folder = _USUAL_FOLDERS.match(stated) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", stated)
    return None if is_folder else stated


def same_name(first: str, second: str) -> bool:
    """Return whether two ids or folders name one model, or a mirror or quantized copy of it."""
    names = (each.rstrip("/").rpartition("/")[2].lower() for each in (first, second))
    return len({_AFFIXES.sub("", name) for name in names}) == 1


def _check_architecture(lora: Lora, base: Checkpoint) -> None:
    stated = str((lora.config.auto_mapping or {}).get("base_model_class", ""))
    actual = stated_text_config(base).get("architectures") or []
    actual += base.read_json("config.json").get("architectures") or []
    if "For" in stated and actual and _family(stated) not in map(_family, actual):
        raise other_base(f"its base is a {stated}, and the model a {actual[0]}")


def _family(architecture: str) -> str:
    return architecture.partition("For")[0].lower()


def _stated_depth(base: Checkpoint) -> int | None:
    config = stated_text_config(base)
    return config.get("num_hidden_layers") or config.get("n_layer")


def _check_sizes(lora: Lora, base: Checkpoint) -> None:
    config, depth = stated_text_config(base), _stated_depth(base)
    if depth and _depth(lora.layers) > depth:
        raise other_base(f"its base has {_depth(lora.layers)} layers or more, the model {depth}")
    for module, layer in lora.layers.items():
        if _LAYER.match(short_name(module)) and module.endswith(_HIDDEN_INPUT + _HIDDEN_OUTPUT):
            width = layer.shape[1 if module.endswith(_HIDDEN_INPUT) else 0]
            actual = config.get("hidden_size", width)
            if width != actual:
                raise other_base(f"its base has the hidden size {width}, and the model {actual}")


def _check_shapes(lora: Lora, shapes: dict[str, tuple[int, ...]], *, may_be_packed: bool) -> None:
    # transformers renames some modules as it loads them, so only a name's last part is certain.
    kinds = {name.rpartition(".")[2] for name in shapes}
    for module, layer in lora.layers.items():
        if module.rpartition(".")[2] not in kinds:
            raise other_base(f"the model has no {module}")
        stored = shapes.get(short_name(module), layer.shape)
        # GPT-2 stores its matrices transposed.
        if not may_be_packed and layer.shape not in (stored, stored[::-1]):
            raise other_shape(module, layer.shape, stored)


def _check_no_layer_is_left(
    lora: Lora, shapes: dict[str, tuple[int, ...]], stated_depth: int | None
) -> None:
    """Refuse an adapter that targets every layer, and ends before the model does."""
    config = lora.config
    if config.layers_to_transform is None and not config.exclude_modules:
        targets = config.target_modules if isinstance(config.target_modules, list) else []
        endings = tuple(f".{target}" for target in targets)
        depth = _depth(name for name in shapes if name.endswith(endings))
        # Some checkpoints store a further layer, which predicts several tokens and is not loaded.
        depth = min(depth, stated_depth or depth)
        own_depth = _depth([*lora.layers, *lora.untouched])
        if 0 < own_depth < depth:
            raise other_base(f"its base has {own_depth} layers, and the model {depth}")


def _check_stated_folder(lora: Lora, base: Checkpoint) -> None:
    """Compare the two configs, if the folder that the adapter was trained on is still here."""
    folder = Path(lora.config.base_model_name_or_path or "")
    try:
        stated = stated_text_config(Checkpoint("", folder, None)) if folder.is_absolute() else {}
    except (SetupError, ValueError):
        return
    actual = stated_text_config(base)
    for key in ("model_type", "num_hidden_layers"):
        if key in stated and key in actual and stated[key] != actual[key]:
            raise other_base(f"its base has the {key} {stated[key]}, and the model {actual[key]}")


def _check_hub_id(lora: Lora, base: Checkpoint) -> None:
    # A folder may be a copy of any model, so only two hub ids can be told apart.
    if base.commit and (stated := stated_hub_id(lora)) and not same_name(stated, base.model):
        raise AdapterError(
            f"it was made for {stated}, and the model is {base.model}. Serve it on {stated}. If "
            f"you mean it for {base.model}, put that as base_model_name_or_path in its "
            f"{CONFIG_FILE}."
        )


def _depth(modules: Iterable[str]) -> int:
    """Return the number of the last decoder layer that has one of these modules, from 1."""
    matches = (_LAYER.match(short_name(module)) for module in modules)
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def _stored_shapes(base: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Return the shape of each module's weight, or nothing unless all files are here and whole."""
    with contextlib.suppress(SetupError, OSError, SafetensorError):
        shapes = {}
        for file_name in find_weights(base).sizes:
            with safe_open(base.folder / file_name, framework="numpy") as file:
                for name in file.offset_keys():
                    module, _, kind = short_name(name).rpartition(".")
                    if kind == "weight" or module not in shapes:
                        shapes[module] = tuple(file.get_slice(name).get_shape())
        return shapes
    return {}
