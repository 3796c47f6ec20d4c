"""The HF engine in this process, with no worker around it."""

import asyncio

from corral.gateway.constraints.compiler import compile_recipe
from corral.gateway.constraints.outline import outline
from corral.gateway.constraints.parts import Regex
from corral.protocol.wire import Sampling, Submit
from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines.hf.engine import HfEngine
from tests.support import models


def start(folder, *engine_args, device="cpu", dtype="float32", quantize=None, **others):
    settings = WorkerSettings(
        engine=EngineSettings(
            device=device, dtype=dtype, quantize=quantize, engine_arg=list(engine_args)
        ),
        **others,
    )
    engine = HfEngine(models.checkpoint(folder), models.profile(folder), settings)
    asyncio.run(engine.start())
    return engine


def run(engine, submits):
    """Each submit's outputs."""
    outputs = {submit.id: [] for submit in submits}

    async def collect():
        engine._has_work = asyncio.Event()  # Each call has an event loop of its own.
        for submit in submits:
            engine.submit(submit)
        async for step in engine.steps():
            for output in step:
                outputs[output.id].append(output)
            if all(received and received[-1].finish for received in outputs.values()):
                return

    asyncio.run(collect())
    return list(outputs.values())


def generate(folder, submits, *engine_args, **settings):
    """Each submit's outputs, and the engine."""
    engine = start(folder, *engine_args, **settings)
    return run(engine, submits), engine


def tokens(outputs):
    return [token for output in outputs for token in output.token_ids]


def regex_grammar(pattern):
    return compile_recipe(outline(Regex("regex", pattern), None, None, space_first=False)).grammar


def varied_submits():
    """They keep to a few tokens, so that some drafts are right and some wrong."""
    few = dict.fromkeys([300, 301], 30.0)
    grammar = regex_grammar("((one|two) is a number, )+end")
    settings = [
        {"sampling": Sampling(temperature=0, logit_bias=few), "logprobs": 2},
        {"sampling": Sampling(seed=1, temperature=0.8, top_p=0.9, logit_bias=few)},
        {"sampling": Sampling(seed=2, frequency_penalty=0.3, logit_bias=few), "resume_ids": [300]},
        {"sampling": Sampling(temperature=0, repetition_penalty=1.1, logit_bias=few)},
        {"sampling": Sampling(seed=3, min_tokens=50), "grammar": grammar},
        {"sampling": Sampling(seed=4, min_tokens=50), "grammar": grammar, "logprobs": 0},
        {"sampling": Sampling(seed=5, min_tokens=30, logit_bias=few | {2: 60.0})},
    ]
    prompt = [300, 301, 300, 300, 301, 301, 2]
    return [
        Submit(prompt * (1 + number), 60, number, frozenset([2]), **fields)
        for number, fields in enumerate(settings)
    ]
