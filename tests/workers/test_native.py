"""The C kernels for bfloat16. On a CPU without its instructions, their plain C form runs."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from corral.protocol.wire import Sampling, Submit
from corral.workers.engines.hf.models import selection
from corral.workers.engines.hf.models.cpu_linear import has_bfloat16_instructions
from corral.workers.engines.hf.models.projection import plain_kernel
from corral.workers.engines.hf.native import kernels, path
from tests.support import models
from tests.support.attention import Attention, error, tolerance
from tests.support.hf_engine import run, start, tokens


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch, caplog):
    caplog.set_level("WARNING")
    monkeypatch.setattr(selection, "has_bfloat16_instructions", lambda: True)
    monkeypatch.setattr(path, "has_amx", lambda: False)


@pytest.mark.parametrize(("columns", "depth"), [(48, 16), (5, 32), (1000, 576)])
def test_a_product_is_right_for_any_number_of_rows(columns, depth):
    torch.manual_seed(0)
    rows, weight = torch.randn(27, depth).bfloat16(), torch.randn(columns, depth).bfloat16()
    for bias in None, torch.randn(columns).bfloat16():
        kernel = kernels.linear_kernel(weight, bias)
        expected = rows.double() @ weight.double().T + (0 if bias is None else bias)
        for count in [*range(1, 10), 27]:
            assert error(kernel(rows[:count]), expected[:count]) < 2**-8


@pytest.mark.parametrize(
    "kind",
    [
        {"heads": (2, 2), "sizes": (32, 32)},
        {"heads": (14, 2), "sizes": (128, 128), "block_size": 5},
        {"heads": (48, 1), "sizes": (96, 96), "block_size": 1},
        {"heads": (4, 2), "sizes": (256, 256), "window": 70},
    ],
    ids=str,
)
def test_attention_follows_the_formula_for_prompts_drafts_and_single_tokens(kind):
    attention = Attention([290, 61, 300, 260, 1], "cpu", torch.bfloat16, **kind)
    spans = [(0, 230, 290), (1, 0, 61), (2, 299, 300), (3, 253, 260), (4, 0, 1)]
    expected = torch.cat([attention.formula(*span) for span in spans])
    backend = kernels.NativeBackend(group=kind["heads"][0] // kind["heads"][1])
    assert error(attention.run(backend, spans), expected) < tolerance(torch.bfloat16)


def make(folder, architecture, **changes):
    sizes = {"vocab_size": 8000, "head_dim": 32, "initializer_range": 0.1}
    folder = models.make_offline(folder, architecture, **sizes | changes)
    # Norms start as ones and biases as zeros, which would hide a kernel that leaves them out.
    models.edit_tensors(
        folder,
        lambda all_: {k: v + torch.randn_like(v) * 0.2 * (v.ndim == 1) for k, v in all_.items()},
    )
    return folder


def check_error(engine, folder):
    """It is about that of transformers in bfloat16, against transformers in float32."""
    prompts = [random.Random(length).choices(range(20, 4000), k=length) for length in (70, 9, 33)]
    submits = [
        Submit(prompt, 12, number, sampling=Sampling(temperature=0), logprobs=0, score_from=1)
        for number, prompt in enumerate(prompts)
    ]
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for prompt, outputs in zip(prompts, run(engine, submits), strict=True):
        ids = prompt + tokens(outputs)
        scored = [*outputs[0].prompt_logprobs, *(each for out in outputs for each in out.logprobs)]
        places = range(len(ids) - 1), ids[1:]
        exact = models.reference_logprobs(folder, ids)[places]
        rounded = stock(torch.tensor([ids])).logits[0].float().log_softmax(-1)[places]
        ours = torch.tensor([each.value for each in scored])
        assert (ours - exact).norm() < 2 * (rounded - exact).norm()


@pytest.mark.parametrize("architecture", ["granite", "llama", "mistral", "qwen2", "qwen3"])
def test_fused_layers_are_as_close_as_transformers(architecture, tmp_path, caplog, monkeypatch):
    if architecture == "llama":  # With AMX, the products are torch's.
        monkeypatch.setattr(path, "has_amx", lambda: True)
        if not has_bfloat16_instructions():
            monkeypatch.setattr(path, "exact_kernel", plain_kernel)
    folder = make(tmp_path, architecture)
    engine = start(folder, "max_num_batched_tokens=50", dtype="bfloat16")
    assert not caplog.messages
    assert isinstance(engine._pipeline.runner.backend, kernels.NativeBackend)
    check_error(engine, folder)


@pytest.mark.parametrize("changes", [{"head_dim": 48}, {"intermediate_size": 72}], ids=str)
def test_sizes_that_the_kernels_do_not_take_run_in_the_stock_layers(changes, tmp_path):
    folder = make(tmp_path, "llama", **changes)
    engine = start(folder, dtype="bfloat16")
    assert not isinstance(engine._pipeline.runner.backend, kernels.NativeBackend)
    check_error(engine, folder)


def test_without_gcc_the_stock_layers_run_and_the_log_says_why(tmp_path, monkeypatch, caplog):
    folder = make(tmp_path, "llama")
    kernels.library.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    check_error(start(folder, dtype="bfloat16"), folder)
    assert "without our kernels for bfloat16: gcc is not installed" in caplog.text


def test_a_product_that_is_wrong_on_this_machine_is_not_used(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "linear_kernel", lambda weight, bias: plain_kernel(weight, None))
    folder = make(tmp_path, "qwen2")
    check_error(start(folder, dtype="bfloat16"), folder)
    assert "without our kernels for bfloat16: a product differs" in caplog.text
