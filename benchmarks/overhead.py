"""What the vLLM worker adds to a step that is as quick as a GPU's: python -m benchmarks.overhead"""

import tempfile

from benchmarks.load import STORY, tokens_per_second
from benchmarks.peers import corral_on_vllm
from benchmarks.rounds import throughput_in_turn
from harness import models
from harness.random_models import make_random
from harness.servers import vllm_serve

THIN = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "max_position_embeddings": 4096,
}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "story", "schema": STORY}}
WORK = {
    "free text": {"ignore_eos": True},
    "a JSON Schema": {"response_format": SCHEMA},
    "seeds": {"ignore_eos": True, "temperature": 1, "seed": 1},
}


def compare(model, peer, ours):
    apis = {"vllm serve": peer, "Corral, vLLM": ours}
    for label, fields in WORK.items():
        for api in apis.values():
            tokens_per_second(api, clients=32, rounds=1, max_tokens=8, fields=fields)
        title = f"{model}, 32 clients, {label}"
        throughput_in_turn(title, apis, target=1.0, clients=32, rounds=3, fields=fields)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_random(folder, "llama", models.reference_tokenizer(models.GRANITE), **THIN)
        # On a CPU, vLLM 0.32 dies if it must split the prompt of a request with a seed.
        with (
            vllm_serve(folder, "--max-num-batched-tokens=8192") as peer,
            corral_on_vllm(folder, "--engine-arg=max_num_batched_tokens=8192") as ours,
        ):
            compare("A thin model", peer, ours)
