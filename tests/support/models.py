"""The models and tokenizers that tests use, and transformers as the reference."""

import ctypes
import functools
import gc
import json
import os
import platform
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from huggingface_hub import constants

from corral.model.tokenizer import load_tokenizer
from corral.model.weights import fetch_weights
from harness.models import (
    GPT2,
    GRANITE,
    MINILM,
    RERANKER,
    SMOL,
    SMOLVLM,
    checkpoint,
    profile,
    reference_tokenizer,
)
from harness.random_models import make_random

__all__ = [
    "GPT2",
    "GRANITE",
    "MINILM",
    "RERANKER",
    "SMOL",
    "SMOLVLM",
    "checkpoint",
    "profile",
    "reference_tokenizer",
]

HF_HOME = constants.HF_HOME

_SMALL = {
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    # Large enough that the context, and not only the last token, decides the next one.
    "initializer_range": 0.4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_WINDOWED = {
    "head_dim": 8,
    "sliding_window": 10,
    "layer_types": ["sliding_attention", "full_attention"],
}
TINY = {
    "llama": _SMALL,
    "qwen2": _SMALL,
    "granite": _SMALL
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "qwen3": _SMALL | {"head_dim": 16},
    "mistral": _SMALL | {"sliding_window": 10},
    "gemma2": _SMALL | _WINDOWED | {"attn_logit_softcapping": 2.0, "tie_word_embeddings": False},
    "gemma3_text": _SMALL | _WINDOWED | {"tie_word_embeddings": False},
    "gpt2": _SMALL | {"tie_word_embeddings": False},
    "lfm2": _SMALL | {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False},
    "granitemoehybrid": _SMALL
    | {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
        "num_local_experts": 2,
        "shared_intermediate_size": 32,
    },
    "qwen3_5_text": _SMALL
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gpt_oss": _SMALL | _WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "qwen3_moe": _SMALL | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "bloom": _SMALL | {"tie_word_embeddings": False},
}


def test_data(path):
    found = Path(os.environ.get("CORRAL_TEST_DATA", "../shared")) / path
    if not found.exists():
        pytest.skip(f"{path} is not in the folder that CORRAL_TEST_DATA names")
    return found


test_data.__test__ = False


def template_source(name):
    source = test_data(f"templates/{name}.jinja").read_text()
    # This one is laid out for reading, and its author says to remove the layout.
    return source.replace("    ", "").replace("\n", "") if name == "llama2_community" else source


@functools.cache
def reference_model(model):
    import torch
    from transformers import AutoModelForCausalLM

    fetch_weights(checkpoint(model))
    return AutoModelForCausalLM.from_pretrained(checkpoint(model).folder, dtype=torch.float32)


def free_references():
    """Give back the reference models' memory, which servers in other processes need."""
    reference_model.cache_clear()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def reference_ids(model, prompt_ids, max_tokens, **options):
    return reference_batch(model, [prompt_ids], max_tokens, **options)[0]


def reference_batch(model, prompts, max_tokens, **options):
    """Greedy answers to prompts of one length."""
    import torch

    ids = torch.tensor(prompts)
    output = reference_model(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        **options,
    )
    return output[:, ids.shape[1] :].tolist()


def reference_logprobs(model, ids):
    """A row of log-probabilities after each of the ids."""
    import torch

    with torch.no_grad():
        return reference_model(model)(torch.tensor([ids])).logits[0].log_softmax(-1)


def chat_ids(model, messages, **options):
    return reference_tokenizer(model).apply_chat_template(
        messages, return_dict=False, **{"add_generation_prompt": True} | options
    )


def make_tiny(folder, architecture, seed=0):
    """A random model with SmolLM2's tokenizer."""
    tokenizer = reference_tokenizer(SMOL)
    return make_random(folder, architecture, tokenizer, seed=seed, **TINY[architecture])


def make_offline(folder, architecture, **changes):
    """A random model with a tokenizer that needs no download."""
    return make_random(folder, architecture, **TINY[architecture] | changes)


def make_sharded(folder, seed=0, name="layers-{}.safetensors".format):
    """A tiny Llama in two shards, which only its index can find."""
    from safetensors.torch import load_file, save_file

    whole = make_tiny(folder, "llama", seed) / "model.safetensors"
    tensors = load_file(whole)
    weight_map = {key: name(int("layers.1." in key)) for key in tensors}
    for shard in set(weight_map.values()):
        part = {key: tensor for key, tensor in tensors.items() if weight_map[key] == shard}
        save_file(part, folder / shard, {"format": "pt"})
    whole.unlink()
    edit_json(folder / "model.safetensors.index.json", metadata={}, weight_map=weight_map)
    return folder


def edit_tensors(folder, edit):
    """Replace a model's tensors with those that `edit` makes of them."""
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = edit(load_file(path))
    path.unlink()
    save_file(tensors, path, {"format": "pt"})


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(content | changes))


def make_llama3(folder):
    """Meta's tokenizer, with the configs of the first release: only 128001 is an end."""
    from llama_models.llama3.tokenizer import Tokenizer
    from tokenizers.processors import TemplateProcessing
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    meta = Tokenizer.get_instance()
    converted = TikTokenConverter(
        str(files("llama_models") / "llama3/tokenizer.model"),
        pattern=meta.pat_str,
        extra_special_tokens=list(meta.special_tokens),
    ).converted()
    bos = "<|begin_of_text|>"
    converted.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 128000)])
    TokenizersBackend(
        tokenizer_object=converted, bos_token=bos, eos_token="<|end_of_text|>"
    ).save_pretrained(folder)
    edit_json(
        folder / "config.json",
        model_type="llama",
        eos_token_id=128001,
        max_position_embeddings=8192,
    )
    return folder


def make_sentencepiece(folder):
    """Mistral's first tokenizer: byte fallback, a leading space and a BOS."""
    shutil.copy(files("mistral_common") / "data/tokenizer.model.v1", folder / "tokenizer.model")
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizer",
        add_bos_token=True,
        legacy=False,
    )
    edit_json(
        folder / "config.json", model_type="llama", eos_token_id=2, max_position_embeddings=4096
    )
    return folder


@functools.cache
def tokenizer_of(model):
    return load_tokenizer(profile(model).tokenizer)
