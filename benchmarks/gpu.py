"""Corral on a GPU against the card's floor, and against `vllm serve` where it is installed.

    python -m benchmarks.gpu [--cpu] [fused] [stock] [invariant] [vllm] [worker]

The model has random weights of Llama 3.1 8B's shape, so nothing is downloaded. `--cpu` tries this
script on a thin one. The servers take the card in turn, and every figure is through their HTTP API.
"""

import importlib.util
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks import overhead
from benchmarks.load import measure
from benchmarks.rounds import ROUNDS
from corral.bench.driver import prose
from harness.api import served
from harness.random_models import make_random, trained_tokenizer
from harness.servers import official_vllm_serve

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 16384,
}
THIN = LLAMA | {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
# Clients, tokens of context, and the target for the share of the floor's speed.
DECODING = [(1, 200, 0.8), (64, 1000, 0.7), (256, 1000, 0.7), (16, 8000, 0.7)]
PROMPT_TOKENS, STEPS = 8000, 200
SAMPLINGS = {
    "top-p": {"ignore_eos": True, "temperature": 1, "top_p": 0.9},
    "a JSON Schema": {"response_format": overhead.SCHEMA},
}


class Floor:
    """The least time that steps can take, by the rates at which this card copies and multiplies."""

    def __init__(self, config, device):
        size = 8192 if device == "cuda" else 512
        source = torch.empty(32 * size**2, dtype=torch.uint8, device=device)
        target, matrix = source.clone(), torch.randn(size, size, device=device).bfloat16()
        self.bandwidth = 2 * len(source) / seconds(lambda: target.copy_(source))
        self.arithmetic = 2 * size**3 / seconds(lambda: matrix @ matrix.T)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        self._head = model.lm_head.weight.numel()
        self._read = model.num_parameters() - self._head  # Of the embeddings, only a few rows.
        layer_heads = config.num_hidden_layers * config.head_dim
        self._token_bytes = 4 * layer_heads * config.num_key_value_heads
        self._pair_arithmetic = 4 * layer_heads * config.num_attention_heads
        self._memory = torch.cuda.mem_get_info()[1] if device == "cuda" else 2**34

    def holds(self, tokens):
        return tokens * self._token_bytes < 0.7 * (self._memory - 2 * (self._read + self._head))

    def decoding(self, clients, context):
        weights = max(2 * self._read / self.bandwidth, 2 * self._read * clients / self.arithmetic)
        return weights + clients * context * self._token_bytes / self.bandwidth

    def prefill(self, tokens):
        products = 2 * (self._read - self._head) * tokens
        return (products + self._pair_arithmetic * tokens**2 / 2) / self.arithmetic


def seconds(run):
    """The median time of a device's work, without that of launching it."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(10):
            result = run()
        result.flatten()[0].item()
        times.append((time.perf_counter() - start) / 10)
    return statistics.median(times)


def tokenizer_of_size(size):
    """With a word for every id, so that each token that a random model draws is sent."""
    from tokenizers import Tokenizer

    trained = trained_tokenizer()
    saved = json.loads(trained.backend_tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"Ġword{number}": number for number in range(len(vocabulary), size)}
    return transformers.TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)),
        eos_token=trained.eos_token,
        chat_template=trained.chat_template,
    )


def as_unfused(folder, copy):
    """The same weights as a SmolLM3, which is a Llama that the engine has no fused layers for."""
    copy.mkdir()
    for path in folder.iterdir():
        if path.name != "config.json":
            (copy / path.name).symlink_to(path)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "pad_token_id": 0}
    config["no_rope_layers"] = [1] * config["num_hidden_layers"]
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def words_for(tokens):
    return tokens * 20_000 // len(trained_tokenizer().encode(prose(20_000)))


def decoding_step(api, clients, context, fields=None):
    """Return a step's seconds and its context, from how much longer a longer answer takes.

    The prompts are cached by then, so that all clients decode together.
    """
    work = {"clients": clients, "chats": clients, "prompt_words": words_for(context - STEPS // 2)}
    work["seed"] = random.getrandbits(32)
    measure(api, max_tokens=1, **work)
    times = []
    for _ in range(ROUNDS):
        short = measure(api, fields, max_tokens=16, **work)
        long = measure(api, fields, max_tokens=16 + STEPS, **work)
        steps = (long["output_tokens"] - short["output_tokens"]) / clients
        times.append((long["seconds"] - short["seconds"]) / steps)
    return statistics.median(times), long["prompt_tokens"] / clients + 16 + STEPS / 2


def report(what, took, least, target):
    line = f"  {what:<46}{took * 1000:8.2f} ms  share {least / took:.2f}"
    if target:
        line += f"; target {target} {'met' if least / took >= target else 'MISSED'}"
    print(line, flush=True)


def against_floor(api, floor, has_targets):
    for clients, context, target in DECODING:
        what = f"a step of {clients} at {context:,} tokens"
        if floor.holds(clients * (context + STEPS)):
            took, context = decoding_step(api, clients, context)
            report(what, took, floor.decoding(clients, context), has_targets and target)
        else:
            print(f"  {what} does not fit this card")
    first = measure(api, chats=ROUNDS + 1, prompt_words=words_for(PROMPT_TOKENS), max_tokens=1)
    least = floor.prefill(first["prompt_tokens"] / first["requests"])
    took = first["whole_answer_ms"]["p50"] / 1000
    report(f"the first token after {PROMPT_TOKENS:,}", took, least, has_targets and 0.7)

    greedy = decoding_step(api, 64, 200)[0]
    for name, fields in SAMPLINGS.items():
        took = decoding_step(api, 64, 200, fields)[0]
        report(f"{name}, against greedy at 64 clients", took, greedy, has_targets and 0.9)
    return greedy


def main(parts, device, scratch):
    folder = scratch / "llama"
    shape, vocabulary = (LLAMA, 128256) if device == "cuda" else (THIN, 8192)
    with torch.device(device):
        make_random(folder, "llama", tokenizer_of_size(vocabulary), dtype="bfloat16", **shape)
    floor = Floor(transformers.AutoConfig.from_pretrained(folder), device)
    torch.cuda.empty_cache()
    card = torch.cuda.get_device_name() if device == "cuda" else "A CPU"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Copies {floor.bandwidth / 1e12:.2f} TB/s, does {floor.arithmetic / 1e12:.0f} TFLOP/s")

    def hf_engine(title, model, *arguments):
        print(title, flush=True)
        # A random model repeats itself, which drafts would guess.
        flags = [f"--engine-arg={each}" for each in ("draft_tokens=0", *arguments)]
        return served(model, "--engine=hf", f"--device={device}", *flags)

    def check(api):
        assert "The model runs" not in api.process.output, api.process.output

    if "fused" in parts or "invariant" in parts:
        with hf_engine("Corral", folder) as api:
            check(api)
            is_whole = "fused" in parts
            greedy = against_floor(api, floor, True) if is_whole else decoding_step(api, 64, 200)[0]
    if "invariant" in parts:
        with hf_engine("Corral, batch_invariant", folder, "batch_invariant=true") as api:
            check(api)
            report("against greedy at 64 clients", decoding_step(api, 64, 200)[0], greedy, 0.9)
    if "stock" in parts:
        with hf_engine("Corral, stock layers", as_unfused(folder, scratch / "unfused")) as api:
            check(api)
            took, context = decoding_step(api, 1, 200)
            report("a step of 1 at 200 tokens", took, floor.decoding(1, context), 0.55)
    if "vllm" in parts:
        print("vllm serve", flush=True)
        with official_vllm_serve(folder, "--max-model-len=16384") as api:
            against_floor(api, floor, has_targets=False)
    if "worker" in parts:
        with (
            official_vllm_serve(folder, "--gpu-memory-utilization=0.4") as peer,
            served(folder, "--engine=vllm", "--engine-arg=gpu_memory_utilization=0.4") as ours,
        ):
            overhead.compare("Corral's vLLM worker", peer, ours)


if __name__ == "__main__":
    on_cpu = "--cpu" in sys.argv
    default = ["fused", "stock"] if on_cpu else ["fused", "invariant", "stock"]
    if importlib.util.find_spec("vllm"):
        default.append("vllm")
    chosen = [each for each in sys.argv[1:] if each != "--cpu"]
    with tempfile.TemporaryDirectory() as scratch:
        main(chosen or default, "cpu" if on_cpu else "cuda", Path(scratch))
