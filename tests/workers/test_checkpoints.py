"""Checkpoints as they are published, on the HF engine: sharded, multimodal and quantized."""

import shutil

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText

from corral.protocol.wire import Sampling, Submit
from corral.workers.engines.hf.models.cpu_linear import exact_kernel
from corral.workers.engines.hf.models.fused import can_fuse
from corral.workers.engines.hf.models.projection import replace_linears
from tests.support import models
from tests.support.hf_engine import generate, tokens

PROMPTS = [[*range(50, 75)], [9, 8, 7]]
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_PATCHES = {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_WINDOWED = models.TINY["gemma3_text"]
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.1,
}
MULTIMODAL = {
    "gemma3": {
        "text_config": _WINDOWED,
        "vision_config": _VISION | _PATCHES,
        "mm_tokens_per_image": 4,
    },
    "gemma4": {
        "text_config": _WINDOWED
        | {
            "global_head_dim": 16,
            "vocab_size_per_layer_input": 49152,
            "hidden_size_per_layer_input": 4,
        },
    },
    "mistral3": {
        "text_config": models.TINY["qwen3"]
        | {"model_type": "ministral3", "rope_parameters": _YARN},
        "vision_config": _VISION | _PATCHES,
    },
    "qwen3_5": {
        "text_config": models.TINY["qwen3"]
        | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        },
        "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
}


def answers(folder):
    submits = [Submit(ids, 8, n, sampling=Sampling(temperature=0)) for n, ids in enumerate(PROMPTS)]
    return list(map(tokens, generate(folder, submits)[0]))


def reference_answers(model):
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    return [
        model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in PROMPTS
    ]


def test_shards_of_any_name_are_served(tiny, tmp_path):
    assert answers(models.make_sharded(tmp_path)) == reference_answers(models.reference_model(tiny))


def make_multimodal(folder, architecture):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        architecture, tie_word_embeddings=False, **MULTIMODAL[architecture]
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    models.reference_tokenizer(models.SMOL).save_pretrained(folder)
    return model


@pytest.mark.parametrize("architecture", MULTIMODAL)
def test_a_multimodal_checkpoint_generates_text_as_the_whole_model_does(
    architecture, tmp_path, caplog
):
    model = make_multimodal(tmp_path, architecture)
    profile = models.profile(tmp_path)
    assert (profile.kind, profile.context_length) == ("generation", 256)
    assert answers(tmp_path) == reference_answers(model)
    assert "stock cache" not in caplog.text


def test_fp8_weights_are_multiplied_by_their_scales(tiny, tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            scales = torch.rand(*(size // 16 for size in tensors[name].shape)) / 100 + 0.01
            spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            expanded[name] = tensors[name].float() * spread
        return tensors

    torch.manual_seed(0)
    expanded = {}
    fp8, plain = (shutil.copytree(tiny, tmp_path / name) for name in ("fp8", "plain"))
    models.edit_tensors(fp8, quantize)
    models.edit_tensors(plain, lambda tensors: tensors | expanded)
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    models.edit_json(fp8 / "config.json", quantization_config=quantization)
    assert answers(fp8) == reference_answers(models.reference_model(plain))


def test_fp8_with_one_scale_for_each_tensor_loads_as_ministral_3_has_it(tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if "language" in name and "proj.weight" in name]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor(1 / 64)
            tensors[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        return tensors

    model = make_multimodal(tmp_path, "mistral3")
    for name, weight in model.model.language_model.named_parameters():
        if name.endswith("proj.weight"):
            weight.data = (weight.data * 64).to(torch.float8_e4m3fn).float() / 64
    models.edit_tensors(tmp_path, quantize)
    quantization = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    models.edit_json(tmp_path / "config.json", quantization_config=quantization)
    assert answers(tmp_path) == reference_answers(model)


class _Wrapped(nn.Parameter):
    """Stands for a tensor that a quantization library has subclassed."""


@pytest.mark.parametrize(
    "quantize",
    [
        lambda layer: layer.register_buffer("weight_scale", torch.ones(1)),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: inputs[0].round()),
        lambda layer: layer.register_forward_hook(lambda _, inputs, output: output.round()),
        lambda layer: setattr(layer, "forward", lambda rows: rows.round() @ layer.weight.T),
        lambda layer: setattr(layer, "weight", _Wrapped(layer.weight.data)),
    ],
    ids=["scale", "input hook", "output hook", "forward", "tensor class"],
)
@torch.no_grad()
def test_cpu_kernels_leave_a_layer_that_does_more_than_its_weight_says(tiny, quantize):
    model = models.reference_model.__wrapped__(tiny)
    mlp, ids = model.model.layers[0].mlp, torch.tensor(PROMPTS[:1])
    quantized = mlp.up_proj
    quantize(quantized)
    expected = model(ids).logits
    assert not can_fuse(model)
    for projection in replace_linears(model, still_exact=lambda: True):
        projection.pack(exact_kernel)
    assert mlp.up_proj is quantized and not isinstance(mlp.down_proj, nn.Linear)
    assert torch.allclose(model(ids).logits, expected, atol=1e-3)
