"""Corral on a GPU, with random weights and no download: python -m benchmarks.gpu [DEVICE]"""

import functools
import importlib.util
import sys
import tempfile
import time

import torch
import transformers
from transformers import AutoModelForCausalLM

from benchmarks import overhead
from benchmarks.hybrids import HYBRIDS
from benchmarks.rounds import in_turn, throughput
from harness.api import served
from harness.random_models import make_random
from harness.servers import official_vllm_serve

LLAMA = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
}


def generate_speed(model, clients, _seed):
    """transformers' `generate` on one batch of the workload's size, with no server around it."""
    prompts = torch.randint(3, 8000, (clients, 80), device=model.device)
    start = time.perf_counter()
    model.generate(prompts, attention_mask=prompts > 0, max_new_tokens=64, min_new_tokens=64).cpu()
    return clients * 64 / (time.perf_counter() - start)


def hf_engine(architecture, folder, device):
    stock = AutoModelForCausalLM.from_pretrained(folder).to(device)
    # A random model repeats one token, which drafts would guess.
    flags = ["--engine-arg=draft_tokens=0", "--engine-arg=gpu_memory_utilization=0.5"]
    with served(folder, "--engine=hf", f"--device={device}", *flags) as api:
        assert "stock cache" not in api.process.output, api.process.output
        throughput(api, None, clients=2, rounds=1)
        for clients in (1, 16, 64):
            generate_speed(stock, clients, None)  # Its attention may plan once for each shape.
            contenders = {
                "transformers' generate": functools.partial(generate_speed, stock, clients),
                "Corral, HF": functools.partial(throughput, api, clients=clients, rounds=1),
            }
            in_turn(f"A random {architecture}, {clients} at once", "tokens/s", contenders)


def vllm_engine(folder):
    with (
        official_vllm_serve(folder, "--gpu-memory-utilization=0.4") as peer,
        served(folder, "--engine=vllm", "--engine-arg=gpu_memory_utilization=0.4") as ours,
    ):
        overhead.compare("A random llama", peer, ours)


device = sys.argv[1] if sys.argv[1:] else "cuda"
card = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
for architecture, config in {"llama": LLAMA, **HYBRIDS}.items():
    with tempfile.TemporaryDirectory() as folder:
        make_random(folder, architecture, dtype="bfloat16", **config)
        if architecture == "llama" and importlib.util.find_spec("vllm"):
            vllm_engine(folder)
        hf_engine(architecture, folder, device)
