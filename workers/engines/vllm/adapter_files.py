"""Writes an adapter's layers in peft's format, under the names that vLLM knows them by."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from corral.model.lora import CONFIG_FILE, WEIGHTS_FILE, LoraLayer, Matrix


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
