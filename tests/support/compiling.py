"""Compiles the kernels for a GPU that is not here.

    python -m tests.support.compiling CAPABILITY SHARED_MEMORY usual|further

That finds what the interpreter hides: errors of type, and tiles that outgrow shared memory. It
prints each compiled kernel's name and its bytes of shared memory, as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from corral.protocol.wire import Submit
from corral.workers.engines.device import Card
from corral.workers.engines.hf.attention.interface import AttentionLayer, KVCache
from corral.workers.engines.hf.attention.triton_backend import TritonBackend
from corral.workers.engines.hf.models import gpu_kernels, matmul
from corral.workers.engines.hf.runner.batch import upload_arrays
from corral.workers.engines.hf.runner.dummy_steps import scored_sequences
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk
from corral.workers.sampling import triton_sampler
from corral.workers.sampling.history import TokenHistory


def attention(card, dtype, heads, size, is_invariant, sinks=False, **settings):
    sinks = torch.empty(heads[0], dtype=dtype) if sinks else None
    layer = AttentionLayer(heads[0], 0.1, sinks=sinks, **settings)
    cache, like = KVCache(8, 8), torch.empty(1, heads[1], size, dtype=dtype)
    keys, values = cache.layer(0, like, like)
    backend = TritonBackend([layer], cache, card, is_invariant=is_invariant)
    (sequence,) = scored_sequences([[0]], 8)
    # Long tiles, and short ones that programs share. Then short ones that they do not share.
    for rows in 32, 1024:
        plan = StepPlan.of([Chunk.of(sequence, 0, 1)], 8).padded(rows, 8)
        attend = backend.prepare(plan, upload_arrays(backend.index(plan), keys.device))
        attend(torch.empty(rows, heads[0], size, dtype=dtype), keys, values, layer)


def products(card, dtype, sizes):
    weights = torch.empty(4, 256, 512, dtype=dtype)
    for rows in sizes:
        inputs, order = torch.empty(rows, 512, dtype=dtype), torch.empty(4 * rows, dtype=torch.long)
        matmul.linear(inputs, weights[0], None, card)
        matmul.expert_linear(inputs, weights.mT.contiguous().mT, weights, order, order, card)
    matmul.product(inputs, weights[0].T, card)
    matmul.row_sums(inputs)


def fused_layers(dtype):
    norm = SimpleNamespace(weight=torch.empty(4096, dtype=dtype), variance_epsilon=1e-5)
    hidden, kernels = torch.empty(2, 4096, dtype=dtype), gpu_kernels.KERNELS
    kernels.norm(norm, 0.5)(hidden, hidden)
    kernels.silu_gate(hidden)
    projection = SimpleNamespace(out_features=1024)
    parts = dict.fromkeys(["q_proj", "k_proj", "v_proj"], projection)
    rotary = kernels.rotary(SimpleNamespace(head_dim=128, q_norm=norm, k_norm=norm, **parts))
    batch = SimpleNamespace(cache=KVCache(1, 8), slots=torch.empty(2, dtype=torch.long))
    rotary(torch.empty(2, 24, 128, dtype=dtype), (hidden, hidden), batch, 0)


def sampling():
    logits = torch.empty(1, 128256)
    tokens = triton_sampler.sample(logits, [TokenHistory(Submit([], 1), [])])
    triton_sampler.score(logits, tokens, 2)


def usual(card):
    attention(card, torch.bfloat16, (64, 8), 64, is_invariant=False, window=128, sinks=True)
    attention(card, torch.bfloat16, (32, 8), 128, is_invariant=True)
    attention(card, torch.bfloat16, (16, 8), 256, is_invariant=False, window=4096, softcap=50)
    products(card, torch.bfloat16, [1, 200, 300])
    fused_layers(torch.bfloat16)
    sampling()


def further(card):
    for is_invariant in False, True:
        for heads, size in ((71, 1), 64), ((28, 4), 128), ((8, 1), 256), ((16, 2), 512):
            attention(card, torch.float16, heads, size, is_invariant)
        for size in 64, 128, 256:
            attention(card, torch.float32, (8, 2), size, is_invariant)
    products(card, torch.float32, [1, 300])
    fused_layers(torch.float32)


def main(capability, shared_memory, variants):
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = self.__name__, kernel.metadata.shared

    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    variants(Card("absent", 0, 100, shared_memory))
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), {"usual": usual, "further": further}[sys.argv[3]])
