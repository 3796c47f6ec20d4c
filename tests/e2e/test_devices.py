"""Real servers on a GPU, or on its kernels in Triton's interpreter."""

import re

import pytest

from harness.api import served
from harness.processes import Process
from tests.support import models
from tests.support.devices import CUDA, TRITON

PATTERN = "[a-z]{20} [0-9]{5}"
REQUESTS = [
    {"max_tokens": 20},
    {"max_tokens": 20, "temperature": 1, "seed": 5, "top_p": 0.9, "frequency_penalty": 0.5},
    {"max_tokens": 8, "min_tokens": 4, "logit_bias": {"2": 100}},
    {"max_tokens": 40, "temperature": 1, "seed": 6, "guided_regex": PATTERN},
]


@pytest.mark.parametrize("engine", ["hf", "vllm"])
@pytest.mark.parametrize("device", [CUDA])
def test_a_gpu_answers_as_a_cpu_does(stack, engine, device, tmp_path):
    pytest.importorskip("vllm" if engine == "vllm" else "torch", reason="needs the vllm extra")
    # vLLM's kernels take no smaller heads.
    folder = models.make_offline(tmp_path, "llama", head_dim=64, vocab_size=8000)
    flags = ["worker", folder, "--dtype=float32", "--controller", stack.controller]
    on_gpu = [f"--engine={engine}", f"--device={device}", "--engine-arg=gpu_memory_utilization=0.3"]
    with (
        stack.joined_by(Process(*flags, "--name=cpu", "--engine=hf", "--device=cpu")),
        stack.joined_by(Process(*flags, "--name=gpu", *on_gpu)),
    ):
        for fields in REQUESTS:
            answer = stack.say(model="gpu", **fields)
            assert answer == stack.say(model="cpu", **fields)
        assert re.fullmatch(PATTERN, answer[0])
        cpu, gpu = (
            stack.ok("/v1/choose", model=name, prompt="It is", options=[" a", " the"])["coverage"]
            for name in ("cpu", "gpu")
        )
        assert gpu == pytest.approx(cpu, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("device", TRITON)
def test_a_real_model_gives_transformers_text_through_the_triton_kernels(device):
    # A system message in place of the template's long one, as the interpreter is slow.
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say hi."}]
    ids = models.reference_ids(models.SMOL, models.chat_ids(models.SMOL, messages), 3)
    flags = [f"--device={device}", "--dtype=float32", "--engine-arg=attention=triton"]
    with served(models.SMOL, "--engine=hf", *flags) as api:
        text, _ = api.say(messages, max_tokens=3)
        assert "The model runs" not in api.process.output
    assert text == models.reference_tokenizer(models.SMOL).decode(ids, skip_special_tokens=True)
