"""What batching gains on hybrid models of about 150M weights: python -m benchmarks.hybrids"""

import functools
import tempfile

from benchmarks.load import measure
from benchmarks.rounds import in_turn, throughput
from harness.api import served
from harness.random_models import make_random

_BODY = {
    "vocab_size": 49152,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def _layers(recurrent, attention):
    return [recurrent, recurrent, recurrent, attention] * 4


# Heads and states have the sizes that the real families have.
HYBRIDS = {
    "qwen3_5_text": _BODY
    | {
        "layer_types": _layers("linear_attention", "full_attention"),
        "head_dim": 64,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
    },
    "granitemoehybrid": _BODY
    | {
        "layer_types": _layers("mamba", "attention"),
        "intermediate_size": 1536,
        "shared_intermediate_size": 1536,
        "num_local_experts": 0,
        "mamba_n_heads": 24,
        "mamba_d_state": 128,
    },
    "lfm2": _BODY
    | {"layer_types": _layers("conv", "full_attention"), "block_auto_adjust_ff_dim": False},
}


def compare(architecture, api):
    throughput(api, None, clients=2, rounds=1, max_tokens=8)
    contenders = {
        "1 client": functools.partial(throughput, api, clients=1, rounds=2),
        # With other prompts, because those of the one client may be cached.
        "16 clients": lambda seed: throughput(api, seed + 1, clients=16, rounds=1),
    }
    in_turn(f"A random {architecture}", "tokens/s", contenders, target=3.0)
    turns = measure(api, chats=3, turns=2, prompt_words=400)["first_token_ms_by_turn"]
    print(
        f"  first token of turn 2, with twice the prompt: {turns[1]['p50'] / turns[0]['p50']:.2f}"
    )


if __name__ == "__main__":
    for architecture, config in HYBRIDS.items():
        with tempfile.TemporaryDirectory() as folder:
            make_random(folder, architecture, dtype="bfloat16", **config)
            # A random model repeats one token, which drafts would guess.
            with served(folder, "--engine-arg=draft_tokens=0") as api:
                compare(architecture, api)
