"""Runs submits through Corral's engine on the official vLLM's Python code, and saves the outputs.

Run it in the environment of the CPU build, with the official source and that build's kernels first
on the path. The official release has a model runner without Triton, meant for Arm, which this uses.
"""

import asyncio
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
import vllm
from vllm import _cpu_ops
from vllm.config import VllmConfig
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.cpu import sampler as sampler_states
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

from corral.protocol.wire import Sampling, Submit, TokenRules
from corral.settings import AdapterSettings, EngineSettings, WorkerSettings
from corral.workers.engines.selection import create_engine
from corral.workers.engines.vllm import steering
from corral.workers.engines.vllm.processor import SteeringProcessor
from harness import models
from tests.support import official_kernels


class Job(msgspec.Struct):
    folder: str
    submits: list[Submit]
    enable_lora: bool = False
    max_context: int | None = None


def use_the_runner_without_triton():
    check, create = CpuPlatform.check_and_update_config.__func__, CPUSampler.__init__

    def check_as_with_triton(platform, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            check(platform, config)
        # So that the engine core has these patches, and need not import it all again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    def create_with_processor(sampler, vllm_config, *arguments, **options):
        """That runner calls processors as the GPU's does, but loads none that are not vLLM's."""
        create(sampler, vllm_config, *arguments, **options)
        assert vllm_config.model_config.logits_processors == [
            f"{SteeringProcessor.__module__}:SteeringProcessor"
        ]
        states = holding(sampler.req_states.all_token_ids)
        sampler.logits_processors.append(SteeringProcessor(vllm_config, states))

    CpuPlatform.check_and_update_config = classmethod(check_as_with_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda platform: True)
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: []
    CPUSampler.__init__ = create_with_processor
    vars(_cpu_ops).update(official_kernels.KERNELS)
    sampler_states.apply_top_k_top_p = apply_top_k_top_p_pytorch


def holding(tokens):
    return SimpleNamespace(all_token_ids=SimpleNamespace(gpu=tokens))


async def run(job):
    arguments = ["enforce_eager=true", "max_num_seqs=16", "max_num_batched_tokens=512"]
    arguments.append("distributed_executor_backend=uni")
    settings = WorkerSettings(
        engine=EngineSettings(engine="vllm", max_context=job.max_context, engine_arg=arguments),
        adapters=AdapterSettings(enable_lora=job.enable_lora),
    )
    engine = create_engine(models.checkpoint(job.folder), models.profile(job.folder), settings)
    outputs = {submit.id: [] for submit in job.submits}
    try:
        await engine.start()
        for submit in job.submits:
            engine.submit(submit)
        async for step in engine.steps():
            for output in step:
                outputs[output.id].append(output)
            if all(own and own[-1].finish for own in outputs.values()):
                return list(outputs.values())
    finally:
        engine.close()


def steered_after_drafts():
    """No CPU runner speculates, so this plays a step: 1 2 3 has the draft 4 5, and 1 has none."""
    config = SimpleNamespace(speculative_config=True)
    processor = SteeringProcessor(config, holding(torch.tensor([[1, 0, 0], [1, 2, 3]])))
    unrepeated = Sampling(temperature=0, rules=TokenRules(no_repeat_ngram_size=1))
    extra_args = steering.steer_by_sampling(Submit([1, 2], 9, sampling=unrepeated))
    processor.add_request(0, vllm.SamplingParams())
    processor.add_request(1, vllm.SamplingParams(extra_args=extra_args))
    context = LogitsContext(
        expanded_idx_mapping=torch.tensor([0, 1, 1, 1]),
        idx_mapping=torch.tensor([0, 1]),
        idx_mapping_np=torch.tensor([0, 1]).numpy(),
        expanded_local_pos=torch.tensor([0, 0, 1, 2]),
        input_ids=torch.tensor([1, 3, 4, 5]),
        pos=torch.tensor([0, 2, 3, 4]),
        seq_lens_upper_bound_np=torch.tensor([1, 5]).numpy(),
    )
    logits = torch.tensor([[0.0, 7, 6, 5, 4, 3, 2, 1]]).repeat(4, 1)
    return processor.apply(logits, context).argmax(dim=1).tolist()


if __name__ == "__main__":
    use_the_runner_without_triton()
    given, wanted = map(Path, sys.argv[1:])
    jobs = msgspec.json.decode(given.read_bytes(), type=dict[str, Job])
    results = {name: asyncio.run(run(job)) for name, job in jobs.items()}
    results |= {"version": vllm.__version__, "after drafts": steered_after_drafts()}
    wanted.write_bytes(msgspec.json.encode(results))
