"""Builds `kernels.c`, and wraps it as a fused decoder's products, small kernels and attention."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from corral.workers.engines.hf.attention.interface import (
    Attend,
    AttentionLayer,
    cut_into_tiles,
    visible_positions,
)
from corral.workers.engines.hf.models.fused import Kernels, head_counts, head_norms
from corral.workers.engines.hf.models.projection import Kernel
from corral.workers.engines.hf.runner.batch import ForwardBatch
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.vision.prompt import Ints

# As in the C file.
LANES = 16
COLUMNS = 48
LARGEST_HEAD = 256

# With gcc, the kernels run on the OpenMP threads that torch has started.
_FLAGS = ["-O2", "-march=native", "-fopenmp", "-fno-strict-aliasing", "-fno-math-errno", "-w"]
# How many pointers, integers and floats each function takes, in that order.
_ARGUMENTS = {
    "linear": (4, 3, 0),
    "add_and_norm": (4, 2, 2),
    "silu_gate": (2, 2, 0),
    "rotate_and_store": (9, 4, 1),
    "attend": (8, 6, 1),
}


@functools.cache
def library() -> Any:
    """Return the kernels, built for this processor. Raise `OSError` if that is not possible."""
    if not shutil.which("gcc"):
        raise OSError("gcc is not installed")
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("kernels.c"), Path(folder, "kernels.so")
        command = ["gcc", *_FLAGS, "-shared", "-fPIC", str(source), "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise OSError(f"gcc failed: {result.stderr}")
        loaded = ctypes.CDLL(str(built))
    for name, (pointers, integers, floats) in _ARGUMENTS.items():
        function = getattr(loaded, name)
        function.restype = None
        function.argtypes = (
            [ctypes.c_void_p] * pointers + [ctypes.c_long] * integers + [ctypes.c_float] * floats
        )
    return loaded


def fits(model: Any) -> bool:
    """Return whether a model that can be fused has sizes that the kernels take."""
    layers = model.get_decoder().layers
    attention = layers[0].self_attn
    query_heads, key_heads, _ = head_counts(attention)
    depths = [each.in_features for each in layers.modules() if isinstance(each, torch.nn.Linear)]
    return (
        all(each.dtype == torch.bfloat16 for each in model.get_decoder().parameters())
        and all(depth % LANES == 0 for depth in depths)
        and attention.head_dim % (2 * LANES) == 0
        and attention.head_dim <= LARGEST_HEAD
        and query_heads // key_heads <= COLUMNS
    )


def linear_kernel(weight: Tensor, bias: Tensor | None) -> Kernel:
    """Lay the weight out in panels of columns, in the order in which a product reads them."""
    columns, depth = weight.shape
    spare = -columns % COLUMNS
    in_pairs = pad(weight, (0, 0, 0, spare)).view(torch.int32)
    panels = in_pairs.view(-1, COLUMNS, depth // 2).mT.contiguous()
    biases = pad(torch.zeros(columns) if bias is None else bias.float(), (0, spare))
    linear = library().linear

    def kernel(rows: Tensor) -> Tensor:
        count = rows.shape[0]
        out = rows.new_empty(count, columns)
        linear(*_addresses(rows, panels, biases, out), count, columns, depth // 2)
        return out

    return kernel


class NativeBackend:
    """Attention that reads the cache in place, for prompts, drafts and single tokens alike."""

    def __init__(self, group: int) -> None:
        """`group` is how many query heads share a key head."""
        self._group = group

    def index(self, plan: StepPlan) -> dict[str, Ints]:
        tiles = cut_into_tiles(plan, np.arange(len(plan.counts)), COLUMNS // self._group)
        return {**visible_positions(plan), "tiles": tiles, "block_tables": plan.block_tables}

    def prepare(self, plan: StepPlan, uploaded: Mapping[str, Tensor]) -> Attend:
        return functools.partial(self._attend, uploaded, plan.block_size)

    def _attend(
        self,
        uploaded: Mapping[str, Tensor],
        block_size: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: AttentionLayer,
    ) -> Tensor:
        out = torch.empty_like(query)
        tiles = uploaded["tiles"]
        last_visible = uploaded["last_visible_in_window" if layer.window else "last_visible"]
        _, key_heads, size = keys.shape
        library().attend(
            *_addresses(query, keys, values, out, tiles),
            *_addresses(uploaded["block_tables"], uploaded["positions"], last_visible),
            tiles.shape[0],
            key_heads,
            self._group,
            size,
            block_size,
            layer.window or 0,
            layer.scale,
        )
        return out


class _Norm:
    def __init__(self, stock: Any, update_scale: float) -> None:
        self._weight = stock.weight.detach()
        self._scalars = update_scale, stock.variance_epsilon

    def __call__(self, hidden: Tensor, update: Tensor | None = None) -> Tensor:
        out = torch.empty_like(hidden)
        addresses = _addresses(hidden, update, self._weight, out)
        library().add_and_norm(*addresses, *hidden.shape, *self._scalars)
        return out


class _Rotary:
    order: Tensor | slice = slice(None)

    def __init__(self, attention: Any) -> None:
        self._query_heads, self._key_heads, _ = head_counts(attention)
        self._like_a_key = torch.empty(0, self._key_heads, attention.head_dim, dtype=torch.bfloat16)
        self._norms, self._epsilon = head_norms(attention)

    def __call__(
        self, heads: Tensor, angles: tuple[Tensor, Tensor], batch: ForwardBatch, number: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, _, size = heads.shape
        keys, values = batch.cache.layer(number, self._like_a_key, self._like_a_key)
        query = heads.new_empty(tokens, self._query_heads, size)
        addresses = _addresses(heads, *angles, *self._norms, batch.slots, query, keys, values)
        sizes = tokens, self._query_heads, self._key_heads, size
        library().rotate_and_store(*addresses, *sizes, self._epsilon)
        return query, keys, values


def _silu_gate(gate_up: Tensor) -> Tensor:
    rows, both = gate_up.shape
    out = gate_up.new_empty(rows, both // 2)
    library().silu_gate(*_addresses(gate_up, out), rows, both // 2)
    return out


def _addresses(*tensors: Tensor | None) -> list[int | None]:
    """The fused decoder makes only contiguous tensors."""
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


KERNELS = Kernels(_Norm, _Rotary, _silu_gate)
