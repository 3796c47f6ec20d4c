"""Run in vLLM's environment. It prints, as JSON, what a running engine on a CPU cannot show."""

import dataclasses
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

from corral.protocol.wire import Sampling, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.vllm import loading, steering
from corral.workers.engines.vllm.processor import SteeringProcessor
from harness import models


def flattened(config, prefix=""):
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, repr(value)


def configs():
    """Ours and that of `vllm serve`, each with the batch sizes that vLLM gives an H100."""
    h100 = mock.Mock()
    h100.get_device_total_memory.return_value = 80 * 2**30
    h100.get_device_name.return_value = "NVIDIA H100"
    for question in (h100.is_cpu, h100.is_tpu, h100.is_device_capability):
        question.return_value = False
    with mock.patch("vllm.engine.arg_utils.current_platform", h100):
        sizes = AsyncEngineArgs.get_batch_defaults(1)

    checkpoint, profile = models.checkpoint(models.SMOL), models.profile(models.SMOL)
    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    # On a CPU alone, Corral asks for float32.
    flags = parser.parse_args(["--model", str(checkpoint.folder), "--dtype=float32"])
    with (
        mock.patch.object(AsyncEngineArgs, "get_batch_defaults", return_value=sizes),
        mock.patch.object(loading, "AsyncLLM") as llm,
    ):
        arguments = loading.engine_arguments(checkpoint, profile, WorkerSettings())
        loading.start_vllm(checkpoint, profile, arguments)
        theirs = AsyncEngineArgs.from_cli_args(flags).create_engine_config(
            UsageContext.OPENAI_API_SERVER
        )
    return dict(flattened(llm.from_vllm_config.call_args.args[0])), dict(flattened(theirs))


def steered_tokens():
    """A CPU uses the legacy runner, so this plays the current one, with rows out of slot order."""
    tokens = SimpleNamespace(gpu=torch.tensor([[1, 1, 5, 4], [1, 1, 6, 0], [1, 1, 9, 0]]))
    processor = SteeringProcessor(
        SimpleNamespace(speculative_config=None),
        LogitsProcRequestState("cpu", 3, 8, tokens, *[None] * 3),
    )
    sampling = Sampling(temperature=0, presence_penalty=2)
    resumed = steering.steer_by_sampling(Submit([1, 1], 9, sampling=sampling, resume_ids=[5]))
    for slot, extra_args in enumerate([resumed, steering.steer_through([1, 1], [6, 7]), None]):
        processor.add_request(slot, SamplingParams(extra_args=extra_args))
    context = LogitsContext(None, None, np.array([1, 2, 0]), None, None, None, np.array([3, 3, 3]))
    logits = torch.tensor([[0, 0, 0, 0, 2.0, 3.0, 0, 0]]).repeat(3, 1)
    return processor.apply(logits, context).argmax(dim=1).tolist()


ours, theirs = configs()
print(json.dumps({"ours": ours, "theirs": theirs, "steered": steered_tokens()}))
