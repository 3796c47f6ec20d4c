"""The parameters that run a test on a GPU, where there is one."""

import os

import pytest
import torch

_NEEDS_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
CUDA = pytest.param("cuda", marks=_NEEDS_CUDA)

PIPELINES = [
    pytest.param("cpu", "async_scheduling=false", id="cpu"),
    pytest.param("cpu", "async_scheduling=true", id="cpu-overlapped"),
    pytest.param("cuda", "async_scheduling=true", id="cuda", marks=_NEEDS_CUDA),
]
"""A device, and the engine argument that says whether its steps overlap."""

_INTERPRETS = pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "1", reason="there is a GPU")
TRITON = [pytest.param("cpu", id="interpreter", marks=_INTERPRETS), CUDA]
"""Where the Triton kernels run. A process either interprets all of them, or compiles all."""

TRITON_DTYPES = [
    pytest.param("cpu", torch.float32, id="interpreter-float32", marks=_INTERPRETS),
    # The interpreter computes with numpy, which has no bfloat16.
    pytest.param("cpu", torch.float16, id="interpreter-float16", marks=_INTERPRETS),
    pytest.param("cuda", torch.float32, id="cuda-float32", marks=_NEEDS_CUDA),
    pytest.param("cuda", torch.bfloat16, id="cuda-bfloat16", marks=_NEEDS_CUDA),
]
