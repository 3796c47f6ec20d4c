"""Sizes vLLM's room for LoRA adapters, and puts adapters into it."""

import asyncio
import itertools
import json
import logging
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import stated_text_config
from corral.model.lora import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    AdapterError,
    Lora,
    LoraLayer,
    Matrix,
    short_name,
)
from corral.model.lora_fit import other_base
from corral.workers.engines.adapters import AdapterLimits

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Room for adapters that come later. On a CPU, every adapter is as slow as one of the largest rank.
_LEAST_RANK, _LEAST_RANK_ON_CPU = 64, 16
_USUAL_SLOTS, _MOST_SLOTS = 8, 32
# So many that Corral's bound on bytes decides which adapters stay.
_MOST_LOADED = 1024

# vLLM warns that it will not use an adapter's tokenizer. It uses none at all here.
logging.getLogger("vllm.v1.engine.input_processor").addFilter(
    lambda record: "tokenizers for different LoRAs" not in str(record.msg)
)


def lora_arguments(
    base: Checkpoint, ranks: Sequence[int], most_bytes: int, given: dict[str, Any]
) -> dict[str, Any]:
    """Return the engine arguments for adapters of these ranks, and for some that come later.

    vLLM allocates `max_loras` slots at start, each for all layers at `max_lora_rank`.
    """
    on_cpu = current_platform.is_cpu()
    wanted = max([_LEAST_RANK_ON_CPU if on_cpu else _LEAST_RANK, *ranks])
    rank = _given_count(given, "max_lora_rank") or next(
        (each for each in _RANKS if each >= wanted), _RANKS[-1]
    )
    affordable = most_bytes // (rank * _parameters_per_rank(base) * (4 if on_cpu else 2))
    usable = min(max(len(ranks), _USUAL_SLOTS), max(affordable, 1), _MOST_SLOTS)
    slots = _given_count(given, "max_loras") or min(
        usable + _spare_slots(), _given_count(given, "max_cpu_loras") or _MOST_LOADED
    )
    if slots <= _spare_slots():
        raise SetupError("On a CPU, vLLM needs a max_loras of at least 2, because one stays empty.")
    return {
        "enable_lora": True,
        "max_lora_rank": rank,
        "max_loras": slots,
        "max_cpu_loras": max(slots, _MOST_LOADED),
        "worker_extension_cls": "corral.workers.engines.vllm.lora_layers.LoraLayers",
    }


def _spare_slots() -> int:
    """Return how many of vLLM's slots must stay empty.

    On a CPU, vLLM 0.32 applies whatever is in the last slot to the base's rows of a mixed batch.
    """
    return 1 if current_platform.is_cpu() else 0


def _given_count(given: dict[str, Any], key: str) -> int:
    """Return a positive --engine-arg, or 0. vLLM itself refuses any other value."""
    value = given.get(key)
    return max(value, 0) if isinstance(value, int) else 0


def _parameters_per_rank(base: Checkpoint) -> int:
    """Estimate an adapter's size for each unit of rank, as if the model were a Llama."""
    config = stated_text_config(base)
    hidden = config.get("hidden_size") or 1024
    inner = config.get("intermediate_size")
    layer = 10 * hidden + 3 * (inner if isinstance(inner, int) else 4 * hidden)
    return int((config.get("num_hidden_layers") or 32) * layer)


class VllmAdapterStore:
    """Gives vLLM a private copy of each adapter.

    vLLM may read an adapter again in the middle of a step, and ends if that fails. So it never
    reads the user's folder, which may have changed.
    """

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._config = llm.vllm_config.lora_config
        self._folder = tempfile.TemporaryDirectory(prefix="corral-adapters-")
        self._ids = itertools.count(1)
        self.requests: dict[str, Any] = {}
        """What names each loaded adapter to vLLM, by its digest."""

    def close(self) -> None:
        self._folder.cleanup()

    def limits(self, most_bytes: int) -> AdapterLimits:
        # Beyond its slots, vLLM passes over an adapter for as long as the others' requests come.
        slots = self._config.max_loras - _spare_slots()
        # It fills the first free slot, so the last stays empty while it knows fewer adapters.
        return AdapterLimits(most_bytes, loaded=slots if _spare_slots() else math.inf, held=slots)

    async def measure(self, lora: Lora) -> int:
        if lora.whole:
            raise AdapterError(
                "it has embeddings or an output layer of its own, which vLLM does not apply. "
                "Use --engine hf."
            )
        if lora.rank > self._config.max_lora_rank:
            enough = next((each for each in _RANKS if each >= lora.rank), None)
            remedy = f"--engine-arg max_lora_rank={enough}" if enough else "--engine hf"
            raise AdapterError(
                f"its rank is {lora.rank}, and vLLM was started for at most "
                f"{self._config.max_lora_rank}. Start the worker with {remedy}."
            )
        await self._find_layers(lora)
        return int(lora.parameters * self._config.lora_dtype.itemsize)

    async def add(self, lora: Lora) -> None:
        if not lora.layers:  # It changes nothing, and vLLM takes no such adapter.
            self.requests[lora.digest] = None
            return
        names = await self._find_layers(lora)
        folder = Path(self._folder.name) / lora.digest
        # vLLM keeps cached blocks apart by the name and the path.
        request = LoRARequest(lora.digest, next(self._ids), str(folder))
        self.requests[lora.digest] = request
        try:
            await asyncio.to_thread(
                save_layers, {names[name]: layer for name, layer in lora.layers.items()}, folder
            )
            await self._llm.add_lora(request)
        except Exception:
            await self.remove(lora.digest)  # vLLM may have taken part of it.
            raise

    async def remove(self, digest: str) -> None:
        request = self.requests.pop(digest)
        if request is None:
            return
        await self._llm.remove_lora(request.lora_int_id)
        await asyncio.to_thread(shutil.rmtree, request.lora_path, ignore_errors=True)

    async def _find_layers(self, lora: Lora) -> dict[str, str]:
        """Return the name under which vLLM takes each layer.

        Refuse weights that it would skip, or pad, without a word.
        """
        spellings = {name: _spellings(name) for name in lora.layers}
        asked = [each for own in spellings.values() for each in own]
        shapes: dict[str, list[int]] = {}
        for found in await self._llm.collective_rpc("corral_lora_shapes", args=(asked,)):
            shapes |= found
        names = {}
        for name, layer in lora.layers.items():
            known = next((each for each in spellings[name] if each in shapes), None)
            if known is None:
                raise AdapterError(
                    f"vLLM has no layer {name} to apply it to. "
                    "Check that it was trained on this model, or try --engine hf."
                )
            for side, own, actual in zip(("out", "in"), layer.shape, shapes[known], strict=True):
                if actual and own != actual:
                    raise other_base(f"its {name} has {own} {side}puts, and the model's {actual}")
            names[name] = known
        return names


def _spellings(name: str) -> list[str]:
    """Return a layer's name, and those that it has with a vision part around it, or without."""
    wrappers = ("model", "model.language_model", "language_model.model", "model.text_model")
    return [name, *(f"{wrapper}.{short_name(name)}" for wrapper in wrappers)]


def save_layers(layers: dict[str, LoraLayer], folder: Path) -> None:
    """Write only what Corral has read, so that both engines apply the same."""
    folder.mkdir(exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(_config(layers)))
    matrices = {}
    for name, layer in layers.items():
        matrices[f"base_model.model.{name}.lora_A.weight"] = layer.a
        matrices[f"base_model.model.{name}.lora_B.weight"] = layer.b
    _save_matrices(matrices, folder / WEIGHTS_FILE)


def _config(layers: dict[str, LoraLayer]) -> dict[str, Any]:
    settings = {name: (layer.rank, layer.scale * layer.rank) for name, layer in layers.items()}
    usual = Counter(settings.values()).most_common(1)[0][0]
    others = {re.escape(name): own for name, own in settings.items() if own != usual}
    return {
        "peft_type": "LORA",
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        "r": usual[0],
        "lora_alpha": usual[1],
        "rank_pattern": {pattern: rank for pattern, (rank, _) in others.items()},
        "alpha_pattern": {pattern: alpha for pattern, (_, alpha) in others.items()},
    }


def _save_matrices(matrices: dict[str, Matrix], path: Path) -> None:
    """Write a safetensors file. That library would need torch for bfloat16."""
    # The widest numbers come first, so that all are aligned.
    ordered = sorted(matrices.items(), key=lambda pair: -pair[1].bits.itemsize)
    entries, end = {}, 0
    for name, matrix in ordered:
        start, end = end, end + matrix.bits.nbytes
        shape = matrix.bits.shape
        entries[name] = {"dtype": matrix.dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, matrix in ordered:
            file.write(matrix.bits.data)
