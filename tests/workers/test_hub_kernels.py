"""Without --trust-remote-code, loading runs no code from the hub, on a GPU that is made up."""

import asyncio
import shutil

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels as theirs

from corral.errors import SetupError
from corral.workers.engines.hf.models.quantization import prepare_quantization
from corral.workers.engines.hub_kernels import block_hub_kernels, use_stock_implementations
from harness.processes import Process
from tests.support import models
from tests.support.forks import Forked
from tests.workers.test_rerankers import engine_for, make_reranker

KERNEL = "kernels-community/flash-attn2"


@pytest.fixture(autouse=True)
def _no_kernel_is_fetched(monkeypatch):
    fetched = []
    monkeypatch.setattr(
        theirs, "get_kernel_hub", lambda name, **_: fetched.append(name), raising=False
    )
    yield
    assert not fetched


@pytest.fixture
def on_a_gpu(tiny, monkeypatch):
    """Returns the quantization with which a method's checkpoint would be loaded on an H100."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    block_hub_kernels()

    def prepare(method, trust=False):
        config = transformers.LlamaConfig(quantization_config={"quant_method": method})
        checkpoint, device = models.checkpoint(tiny), torch.device("cuda")
        return prepare_quantization(checkpoint, config, device, trust_remote_code=trust)

    return prepare


@pytest.mark.parametrize("method", ["fp8", "mxfp8", "mxfp4"])
def test_weights_whose_kernels_are_on_the_hub_are_expanded(on_a_gpu, method, caplog):
    assert on_a_gpu(method).dequantize
    assert "--trust-remote-code" in caplog.text


def test_with_trust_they_stay_quantized(on_a_gpu):
    assert not on_a_gpu("fp8", trust=True).dequantize


def test_a_method_that_has_only_such_kernels_is_refused(on_a_gpu):
    with pytest.raises(SetupError, match=r"code from the hub.*--trust-remote-code"):
        on_a_gpu("eetq")


def test_any_other_way_to_a_kernel_ends_in_a_refusal(tiny):
    engine_for(tiny)
    with (
        pytest.raises(SetupError, match="needs kernels that are code from the hub") as raised,
        models.checkpoint(tiny).explaining_failures("weights"),
    ):
        theirs.get_kernel("kernels-community/rwkv", version=1)
    assert isinstance(raised.value.__cause__, ImportError)


def test_the_kernels_of_every_part_of_a_config_are_cleared_for_vllm():
    config = transformers.LlavaConfig(attn_implementation=KERNEL, experts_implementation="sonicmoe")
    assert config.vision_config._attn_implementation == KERNEL
    use_stock_implementations(config)
    assert config.vision_config._attn_implementation is None
    assert config.text_config._experts_implementation is None


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_generator_loads_without_the_kernel_and_the_code_that_it_names(tiny, tmp_path, key):
    folder = shutil.copytree(tiny, tmp_path / "model")
    models.edit_json(folder / "config.json", **{key: KERNEL})
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text(f"open('{tmp_path}/ran', 'w')")
    asyncio.run(engine_for(folder).start())
    assert not (tmp_path / "ran").exists()


def test_a_worker_serves_a_reranker_without_the_kernel_that_it_names(stack, tmp_path):
    folder = make_reranker(tmp_path, "qwen3")
    models.edit_json(folder / "config.json", attn_implementation=KERNEL)
    flags = [f"--controller={stack.controller}", "--name=m", "--engine=hf", "--device=cpu"]
    with Process("worker", folder, *flags, program=Forked) as worker:
        worker.wait_for("serves m")
        assert stack.ok("/v1/rerank", model="m", query="a", documents=["b"])["results"]


def test_an_embedders_own_arguments_choose_no_kernel_and_unpickle_no_code(tmp_path):
    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(models.checkpoint(models.MINILM).folder, tmp_path / "model")
    for weights in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        weights.unlink()
    torch.save({"weight": Code()}, folder / "pytorch_model.bin")
    own = {"attn_implementation": KERNEL, "weights_only": False}
    models.edit_json(folder / "sentence_bert_config.json", model_args=own)
    with pytest.raises(SetupError, match="Cannot load the weights"):
        asyncio.run(engine_for(folder).start())
    assert not (tmp_path / "ran").exists()
