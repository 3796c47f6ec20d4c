"""Reads a LoRA adapter in peft's format, and refuses all that the engines would not apply."""

import hashlib
import math
import mmap
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corral.errors import CorralError, quote
from corral.model.weights import LFS_POINTER

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
MERGE = "Merge it into its base with peft's merge_and_unload, and serve the result."

_COPY_AGAIN = "Download, copy or save it again."
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_OUTPUT_LAYERS = ("lm_head", "embed_out")
_EMBEDDINGS = ("embed_tokens", "embed_in", "tok_embeddings", "word_embeddings", "wte")
# The tensors that an adapter may hold whole, by the last two parts of their names.
_WHOLE = {
    **{(layer, "weight"): "embeddings" for layer in _EMBEDDINGS},
    **{(layer, "weight"): "head" for layer in _OUTPUT_LAYERS},
    **{(layer, "bias"): "head_bias" for layer in _OUTPUT_LAYERS},
}
# Each type's integer of the same width, and the bits that are all set in an infinity or a NaN.
_FLOATS = {"F32": ("<i4", 0x7F800000), "F16": ("<i2", 0x7C00), "BF16": ("<i2", 0x7F80)}
# The others, such as PiSSA, also change the base's weights when peft loads the adapter.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal")
# These matter only in training, or the tensors show what came of them.
_HARMLESS_SETTINGS = {
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "modules_to_save",
    "modules_to_tie",
    "runtime_config",
}

Rank = Annotated[int, msgspec.Meta(gt=0)]


class AdapterError(CorralError):
    """An adapter cannot be used. The message calls it "it" and holds no path."""


class LoraConfig(msgspec.Struct, frozen=True):
    """The settings in adapter_config.json that Corral reads, with peft's defaults."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    init_lora_weights: bool | str = True
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    base_model_name_or_path: str | None = None
    auto_mapping: dict[str, Any] | None = None


@dataclass(frozen=True)
class Matrix:
    """A matrix of floats, held as their bits because numpy has no bfloat16."""

    bits: NDArray[Any]
    dtype: str
    """As safetensors names it."""

    @property
    def is_zero(self) -> bool:
        return not (self.bits << 1).any()  # The shift drops the sign.


@dataclass(frozen=True)
class LoraLayer:
    """What an adapter adds to one linear layer's output: `scale` times B A x."""

    a: Matrix
    b: Matrix
    scale: float

    @property
    def rank(self) -> int:
        return len(self.a.bits)

    @property
    def shape(self) -> tuple[int, int]:
        """The linear layer's outputs and inputs."""
        return len(self.b.bits), self.a.bits.shape[1]


@dataclass(frozen=True)
class Lora:
    """An adapter's settings and weights, in memory."""

    digest: str
    config: LoraConfig
    layers: dict[str, LoraLayer]
    """By the name of the base's module."""
    untouched: frozenset[str]
    """The modules that its targets matched, and that training left as they were."""
    whole: dict[str, Matrix]
    """Its own `embeddings`, `head` and `head_bias`, as far as it replaces the model's."""

    @property
    def parameters(self) -> int:
        return sum(layer.rank * sum(layer.shape) for layer in self.layers.values())

    @property
    def rank(self) -> int:
        return max((layer.rank for layer in self.layers.values()), default=0)


class _StoredTensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def read_lora(folder: Path) -> Lora:
    """Read the adapter in a folder. The digest is of the very bytes that are returned."""
    settings = _read_file(folder, CONFIG_FILE)
    config = _parse_config(bytes(settings))
    weights = _read_file(folder, WEIGHTS_FILE)
    digest = hashlib.sha256(hashlib.sha256(settings).digest())
    digest.update(weights)
    matrices = _parse_weights(weights)
    if not matrices:
        raise AdapterError(f"its {WEIGHTS_FILE} holds no weights. {_COPY_AGAIN}")
    whole = {}
    for name in list(matrices):
        if part := _whole_part(name):
            if part in whole:
                raise _unsupported_tensor(name)
            whole[part] = matrices.pop(name)
    layers = _pair_up(matrices, config)
    # Such as those of a vision part, after training on text alone.
    untouched = frozenset(name for name, layer in layers.items() if layer.b.is_zero)
    trained = {name: layer for name, layer in layers.items() if name not in untouched}
    return Lora(digest.hexdigest()[:32], config, trained, untouched, whole)


def short_name(module: str) -> str:
    """Return a module's name without the wrappers that differ between a model's classes."""
    return re.sub(r"^((model|language_model|text_model|transformer)\.)+", "", module)


def _read_file(folder: Path, name: str) -> mmap.mmap:
    """Return a copy of a file, in memory that goes back to the system when it is dropped."""
    try:
        with (folder / name).open("rb") as file:
            content = mmap.mmap(-1, max((folder / name).stat().st_size, 1))
            file.readinto(content)
    except FileNotFoundError:
        raise AdapterError(
            f"it has no {name}. Pass what peft's save_pretrained writes. "
            "An older adapter_model.bin must be loaded and saved again."
        ) from None
    except OSError as error:
        raise AdapterError(f"its {name} is unreadable ({error.strerror}). {_COPY_AGAIN}") from error
    return content


def _parse_config(content: bytes) -> LoraConfig:
    try:
        stated = msgspec.json.decode(content, type=dict[str, Any])
        if (kind := stated.get("peft_type")) != "LORA":
            raise AdapterError(f"its peft_type is {quote(kind)}, and only LORA is applied. {MERGE}")
        config = msgspec.convert(stated, LoraConfig)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise AdapterError(f"its {CONFIG_FILE} is damaged ({error}). {_COPY_AGAIN}") from error
    if (task := stated.get("task_type")) not in (None, "CAUSAL_LM"):
        raise AdapterError(f"its task_type is {quote(task)}. Pass an adapter for CAUSAL_LM.")
    for key, value in stated.items():
        if _is_unsupported(key, value):
            raise AdapterError(f"it has {key} {quote(value)}, which is not supported. {MERGE}")
    return config


def _is_unsupported(key: str, value: object) -> bool:
    if key == "bias":
        return value != "none"
    if key == "init_lora_weights":
        return str(value).lower() not in _PLAIN_INITS
    if key in _HARMLESS_SETTINGS or key in LoraConfig.__struct_fields__:
        return False
    # peft turns each variant on with a flag or a section, so this refuses future ones too.
    return isinstance(value, bool | list | dict) and bool(value)


def _parse_weights(content: mmap.mmap) -> dict[str, Matrix]:
    """Return the matrices of a safetensors file, as views of its bytes."""
    if content[: len(LFS_POINTER)] == LFS_POINTER:
        raise AdapterError(f"its {WEIGHTS_FILE} is a Git LFS pointer. Run `git lfs pull`.")
    data_start = 8 + int.from_bytes(content[:8], "little")
    try:
        header = msgspec.json.decode(content[8:data_start], type=dict[str, Any])
        header.pop("__metadata__", None)
        data = memoryview(content)[data_start:]
        tensors = msgspec.convert(header, dict[str, _StoredTensor])
        wanted = [name for name in tensors if not _is_extra_copy(name, tensors)]
        return {name: _matrix(name, tensors[name], data) for name in wanted}
    except (msgspec.DecodeError, ValueError) as error:
        raise AdapterError(f"its {WEIGHTS_FILE} is damaged or cut short. {_COPY_AGAIN}") from error


def _is_extra_copy(name: str, names: Collection[str]) -> bool:
    """With `save_embedding_layers`, peft also writes the parts of a whole layer's wrapper."""
    own = re.sub(r"\.(modules_to_save|original_module)\.(?=\w+$)", ".", name)
    return own != name and own in names


def _whole_part(name: str) -> str | None:
    module, _, kind = name.rpartition(".")
    return _WHOLE.get((module.rpartition(".")[2], kind))


def _unsupported_tensor(name: str) -> AdapterError:
    return AdapterError(
        f"it holds {name.removeprefix('base_model.model.')}. Only LoRA on the linear layers "
        "inside a model is supported, and modules_to_save for the embeddings and the output "
        f"layer. {MERGE}"
    )


def _matrix(name: str, stored: _StoredTensor, data: memoryview) -> Matrix:
    match = _TENSOR_NAME.fullmatch(name)
    is_factor = match and len(stored.shape) == 2 and not match[1].endswith(_OUTPUT_LAYERS)
    if not (is_factor or _whole_part(name)):
        raise _unsupported_tensor(name)
    if stored.dtype not in _FLOATS:
        raise AdapterError(f"it holds {stored.dtype} numbers. Save it in float32 or in 16 bits.")
    integer, exponent = _FLOATS[stored.dtype]
    bits = np.frombuffer(data[slice(*stored.data_offsets)], integer).reshape(stored.shape)
    if (bits & exponent).max() == exponent:
        module = match[1] if match else name
        raise AdapterError(f"its weights for {module} are not all numbers. Train it again.")
    return Matrix(bits, stored.dtype)


def _pair_up(matrices: dict[str, Matrix], config: LoraConfig) -> dict[str, LoraLayer]:
    halves: dict[str, dict[str, Matrix]] = {}
    for name, matrix in matrices.items():
        module, half = _TENSOR_NAME.findall(name)[0]
        halves.setdefault(module, {})[half] = matrix
    layers = {}
    for module, pair in halves.items():
        rank = int(_setting_for(module, config.rank_pattern, config.r))
        if len(pair) < 2 or (len(pair["A"].bits), pair["B"].bits.shape[1]) != (rank, rank):
            raise AdapterError(
                f"its weights for {module} are no pair of rank {rank}, which its {CONFIG_FILE} "
                f"states. {_COPY_AGAIN}"
            )
        alpha = _setting_for(module, config.alpha_pattern, config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        layers[module] = LoraLayer(pair["A"], pair["B"], scale)
    return layers


def _setting_for(module: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """Return the value of the first pattern that matches the end of a module's name."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        except re.error as error:
            raise AdapterError(
                f"its pattern {quote(pattern)} is no regular expression. Correct its {CONFIG_FILE}."
            ) from error
    return default
