"""Builds and loads `kernels.c`."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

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
