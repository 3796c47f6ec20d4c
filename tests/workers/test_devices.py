"""What matters on a GPU, as far as a CPU can show it, and the rest where there is one."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from corral.errors import SetupError
from corral.protocol.wire import Submit
from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines.device import Card, choose_embedding_dtype
from corral.workers.engines.hf import pooling
from corral.workers.engines.hf.attention.interface import KVCache
from corral.workers.engines.hf.attention.torch_backend import TorchBackend
from corral.workers.engines.hf.models import loading
from corral.workers.engines.hf.models.paths import Path
from corral.workers.engines.hf.models.stock import stock_decoder
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.options import HfOptions
from corral.workers.engines.hf.pooling import PoolingEngine
from corral.workers.engines.hf.runner import memory
from corral.workers.engines.hf.runner.memory import (
    choose_batch_sizes,
    count_cache_tokens,
    count_slots,
    packed_room,
)
from corral.workers.engines.hf.runner.packed import PackedRunner
from tests.support import models
from tests.support.devices import CUDA
from tests.support.hf_engine import run, start
from tests.workers.test_rerankers import make_reranker

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return models.make_offline(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", vocab_size=8000)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_caches_are_allocated_at_load_and_cudnn_attention_is_off(hybrid, device):
    torch.backends.cuda.enable_cudnn_sdp(True)
    runner = start(hybrid, "kv_cache_tokens=4000", "max_num_seqs=5", device=device)._pipeline.runner
    # With the spare block.
    assert [len(tensor) for layer in runner.cache.layers for tensor in layer] == [4008, 4008]
    assert [len(states) for states in runner.states._layers.values()] == [15, 15]
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_running_out_of_memory_at_load_is_explained(hybrid, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(KVCache, "resized", fail)
    with pytest.raises(SetupError, match=r"Too little memory.*kv_cache_tokens"):
        start(hybrid)


def test_a_block_larger_than_memory_is_refused(hybrid):
    with pytest.raises(SetupError, match="Too little memory"):
        start(hybrid, f"block_size={10**12}")


def test_a_gpus_cache_gets_what_its_states_and_its_largest_step_leave(hybrid, monkeypatch):
    """The sizing takes the CPU for a GPU of 100 MB, on which a prefill takes 20."""
    model = AutoModelForCausalLM.from_pretrained(hybrid).requires_grad_(False)
    trial, decoder, shapes = Trial(model, 5000, 8), stock_decoder(model), []
    assert trial.switch_model() is None

    def noting_shapes(batch):
        shapes.append((len(batch.logit_rows), int(batch.position_ids.max())))
        return decoder(batch)

    for name, result in {
        "mem_get_info": (10**8, 10**8),
        "memory_reserved": 0,
        "memory_allocated": 10**6,
        "reset_peak_memory_stats": None,
        "max_memory_allocated": 21 * 10**6,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, result=result: result)
    monkeypatch.setattr(memory, "PackedRunner", lambda *parts: PackedRunner(*parts[:4], CPU))
    monkeypatch.setattr(memory, "describe_card", lambda device: Card("small", 10**8, 1, 0))
    trial.device = torch.device("cuda")
    options = HfOptions(max_num_batched_tokens=20, max_num_seqs=100)
    room = packed_room(Path(noting_shapes, TorchBackend(CPU)), trial, options)
    assert shapes == [(20, 4999)]
    sampling = 100 * trial.vocab_size * 12
    left = 8 * 10**7 - sampling - 300 * trial.states.bytes_per_slot
    tokens = count_cache_tokens(options, trial.device, room, 5000, None)
    assert tokens == int(left * 0.8) // trial.cache.bytes_per_token

    trial.context = 8  # Several sequences still fill a step.
    packed_room(Path(noting_shapes, TorchBackend(CPU)), trial, options)
    assert shapes[1:] == [(20, 7)]


@pytest.mark.parametrize(
    ("name", "gibibytes", "sizes"),
    [
        ("NVIDIA GeForce RTX 4090", 24, (256, 2048)),
        ("NVIDIA A100-SXM4-80GB", 79, (256, 2048)),
        ("NVIDIA H100 80GB HBM3", 79, (1024, 8192)),
        ("NVIDIA B200", 178, (1024, 16384)),
    ],
)
def test_batch_sizes_follow_the_card_unless_they_are_given(name, gibibytes, sizes, monkeypatch):
    monkeypatch.setattr(memory, "describe_card", lambda device: Card(name, gibibytes << 30, 1, 0))
    cuda = torch.device("cuda")
    assert choose_batch_sizes(HfOptions(), cuda) == sizes
    assert choose_batch_sizes(HfOptions(max_num_seqs=3), cuda) == (3, sizes[1])


def test_fewer_sequences_run_at_once_where_their_states_do_not_fit(caplog):
    cuda, megabyte = torch.device("cuda"), 2**20
    assert count_slots(64, cuda, 60_000 * megabyte, 50 * megabyte) == (64, 128)
    assert not caplog.text
    assert count_slots(64, cuda, 3000 * megabyte, 50 * megabyte) == (10, 10)
    assert "the states of 10 sequences" in caplog.text


@pytest.mark.parametrize(
    ("capability", "stored", "chosen"),
    [
        ((9, 0), torch.float32, torch.float32),
        ((9, 0), None, torch.float32),
        ((9, 0), torch.bfloat16, torch.bfloat16),
        ((7, 5), torch.bfloat16, torch.float32),
        ((7, 5), torch.float16, torch.float16),
    ],
)
def test_embeddings_are_in_float16_only_if_so_stored(capability, stored, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_embedding_dtype("auto", torch.device("cuda"), stored) == chosen
    assert choose_embedding_dtype("float16", torch.device("cuda"), stored) == torch.float16


@pytest.mark.parametrize("kind", ["generation", "embedding", "rerank"])
def test_weights_go_straight_to_their_device(kind, tmp_path, monkeypatch):
    folder = make_reranker(tmp_path, "qwen3") if kind == "rerank" else None
    folder = folder or models.make_offline(tmp_path, "llama")
    if kind == "embedding":
        models.edit_json(folder / "config.json", architectures=["LlamaModel"])
    checkpoint = models.checkpoint(folder)
    load, devices = PreTrainedModel.from_pretrained.__func__, set()

    def noting_devices(*arguments, **options):
        loaded = load(*arguments, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        devices.update(each.device.type for each in model.parameters())
        return loaded

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(noting_devices))
    for module in loading, pooling:
        monkeypatch.setattr(module, "choose_device", lambda asked: torch.device("meta"))
    settings = WorkerSettings(engine=EngineSettings(dtype="float32"))
    if kind == "generation":
        loading.ModelLoader(checkpoint, settings).load()
    else:
        PoolingEngine(checkpoint, models.profile(folder), settings)._load()
    assert devices == {"meta"}


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("dtype", "finish"), [("auto", "stop"), ("float16", "error")])
def test_an_embedding_that_overflows_is_an_error(dtype, finish, device, tmp_path):
    folder = models.make_offline(tmp_path, "llama")
    models.edit_json(folder / "config.json", architectures=["LlamaModel"])
    models.edit_tensors(folder, lambda all_: {k: v * 100 for k, v in all_.items()})
    settings = WorkerSettings(engine=EngineSettings(device=device, dtype=dtype))
    engine = PoolingEngine(models.checkpoint(folder), models.profile(folder), settings)
    asyncio.run(engine.start())
    ((output,),) = run(engine, [Submit([5, 6, 7], 0)])
    assert (output.finish, "--dtype" in output.error) == (finish, finish == "error")
