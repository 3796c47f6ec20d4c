"""Run in vLLM's environment. On a CPU it uses its legacy runner, so this plays the current one."""

import os
import tempfile
from types import SimpleNamespace

import msgspec
import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcRequestState

from corral.model.profile_builder import read_profile
from corral.model.tokenizer import load_tokenizer
from corral.protocol.wire import Submit
from corral.settings import ProfileSettings
from corral.workers.engines.vllm import steering
from corral.workers.engines.vllm.processor import SteeringProcessor

profile = read_profile("HuggingFaceTB/SmolLM2-135M-Instruct", ProfileSettings())
tokenizer = load_tokenizer(profile.tokenizer)
(a,) = tokenizer.encode("a")
# Three slots, each with a prompt of two tokens and one generated token.
history = SimpleNamespace(gpu=torch.tensor([[1, 1, a, 0], [1, 1, 6, 0], [1, 1, 9, 0]]))
state = LogitsProcRequestState(
    "cpu", 3, len(tokenizer), history, SimpleNamespace(np=np.array([2, 2, 2])), None, None
)
with tempfile.NamedTemporaryFile() as file:
    file.write(msgspec.json.encode(profile))
    file.flush()
    os.environ[steering.PROFILE_VARIABLE] = file.name
    processor = SteeringProcessor(None, state)

constrained = steering.steer_by_sampling(Submit([1, 1], 9, grammar='start: ("a" | "x") "bc"'))
for slot, extra_args in enumerate([constrained, steering.steer_through([6, 7]), None]):
    processor.add_request(slot, SamplingParams(extra_args=extra_args))
context = LogitsContext(None, None, np.array([1, 2, 0]), None, None, torch.tensor([2, 2, 2]), None)
forced, free, held = processor.apply(torch.zeros(3, len(tokenizer)), context)
print(
    int(forced.argmax()),
    "changed" if free.any() else "untouched",
    repr(tokenizer.bytes_of(int(held.argmax())).decode()),
)
