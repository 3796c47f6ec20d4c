"""Records the calls of torch and Triton, which shows on a CPU what a CUDA graph would hold."""

import contextlib
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.jit import KernelInterface

# Each takes values from the host, or gives a result whose size the host must wait for.
_WAITING = ("lift_fresh", "nonzero", "masked_select", "unique", "bincount", "aten.where.default")


class Call(NamedTuple):
    function: Any
    arguments: tuple
    options: dict
    result: Any = None
    grid: tuple | None = None
    """Only a Triton kernel has one."""

    @property
    def waits(self):
        """Whether on a GPU the host would wait for the device."""
        name = str(self.function)
        inputs = tree_leaves(self.arguments[1:])
        has_mask = any(isinstance(each, Tensor) and each.dtype == torch.bool for each in inputs)
        return (
            isinstance(self.result, int | float)
            or any(part in name for part in _WAITING)
            or (name.startswith("aten.index") and has_mask)
        )

    def repeat(self):
        """Make the call again, from the same memory and to the same memory."""
        function = self.function if self.grid is None else self.function[self.grid]
        result = function(*self.arguments, **self.options)
        for old, new in zip(tree_leaves(self.result), tree_leaves(result), strict=True):
            if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)

    def variant(self):
        """What Triton compiles a kernel anew for."""
        settings = self.function.kwargs if hasattr(self.function, "kwargs") else vars(self.function)
        unspecialized = [
            *(settings["do_not_specialize"] or ()),
            *(settings["do_not_specialize_on_alignment"] or ()),
        ]
        named = dict(zip(self.function.arg_names, self.arguments, strict=False)) | self.options

        def kind(name, value):
            if isinstance(value, Tensor):
                return value.dtype, name in unspecialized or value.data_ptr() % 16 == 0
            if name in unspecialized:
                return type(value)
            is_constant = name.isupper() or name.startswith("num_") or not isinstance(value, int)
            return value if is_constant else (value == 1, value % 16 == 0)

        return self.function.__name__, *((name, kind(name, each)) for name, each in named.items())


@contextlib.contextmanager
def triton_launches(calls, run=True):
    """Append each launch of a kernel to a list."""

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            calls.append(Call(kernel, arguments, options, grid=grid))
            if run:
                with _disable_current_modes():  # The interpreter makes calls of its own.
                    kernel.run(*arguments, grid=grid, warmup=False, **options)

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        yield calls


def record(function, run_kernels=True):
    """Return the calls that a function makes. Raise if it takes a tensor's values to Python."""
    calls = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(Call(func, args, kwargs or {}, func(*args, **kwargs or {})))
            return calls[-1].result

    refusals = dict.fromkeys(["tolist", "numpy", "cpu"], mock.Mock(side_effect=AssertionError))
    with triton_launches(calls, run_kernels), mock.patch.multiple(Tensor, **refusals), Noting():
        function()
    return calls


def signatures(calls):
    """Return all of each call that a graph fixes: shapes, scalars, grids and inputs' addresses."""
    made, described = {}, []

    def describe(value):
        if not isinstance(value, Tensor):
            return value
        address = value.untyped_storage().data_ptr()
        return made.get(address, address), value.storage_offset(), value.dtype, value.stride()

    for number, call in enumerate(calls):
        inputs = call.arguments, call.options
        tensors = [each for each in tree_leaves(inputs) if isinstance(each, Tensor)]
        # A kernel is given only a tensor's address.
        shapes = call.grid or [each.shape for each in tensors]
        described.append((call.function, shapes, tree_map(describe, inputs)))
        given = {each.untyped_storage().data_ptr() for each in tensors}
        for result in tree_leaves(call.result):
            if isinstance(result, Tensor) and result.untyped_storage().data_ptr() not in given:
                made[result.untyped_storage().data_ptr()] = f"the result of call {number}"
    return described


class CpuRecorder:
    """Stands in for `graphs.Recorder`. A replay repeats the calls, and runs none of the Python."""

    def record(self, function):
        calls = record(function, run_kernels=False)
        if waiting := [call.function for call in calls if call.waits]:
            raise RuntimeError(f"{waiting[0]} waits for the device")
        return lambda: [call.repeat() for call in calls]
