"""vLLM beside the HF engine, and its failures."""

import contextlib
import sys
from pathlib import Path

import psutil
import pytest
import torch

from corral.settings import GatewaySettings
from harness.cluster import metric
from harness.processes import Process, call, wait_until
from harness.programs import ROOT, program, vllm_worker
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.forks import Forked
from tests.support.scripted import Stack

pytestmark = pytest.mark.slow

SEEDED = {
    "temperature": 1,
    "seed": 5,
    "top_p": 0.9,
    "frequency_penalty": 0.5,
    "guided_regex": "[a-z ]{150}",
}


def said_despite(api, worker, mishap):
    """The seeded answer, begun on this worker and interrupted by the mishap."""
    chunks = api.chat(stream=True, **SEEDED)
    if chunks.response.headers["x-corral-worker"] != worker.worker_id:
        chunks.close()
        chunks = api.chat(stream=True, **SEEDED)
    assert chunks.response.headers["x-corral-worker"] == worker.worker_id
    text = "".join(next(chunks).choices[0].delta.content for _ in range(4))
    mishap()
    return text + "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_mixed_pool_serves_alike_and_moves_streams_both_ways():
    with Stack(GatewaySettings(routing="round-robin")) as stack, contextlib.ExitStack() as workers:
        flags, stack.model = (
            ["--controller", stack.controller, "--max-context=1024", "--name=both"],
            "both",
        )

        def start_hf():
            return workers.enter_context(
                stack.joined_by(Process("worker", models.SMOL, *flags, "--name=hf", program=Forked))
            )

        vllm = workers.enter_context(
            stack.joined_by(vllm_worker(models.SMOL, *flags, "--name=vllm"))
        )
        hf = start_hf()
        assert "Using the hf engine, because vLLM is not installed" in hf.output
        messages = []
        for question in ("Name a bird.", "Where does it live?", "What does it eat?"):
            messages.append(user(question))
            (answer,) = {
                stack.say(messages, max_tokens=12, model=name) for name in ("both", "hf", "vllm")
            }
            messages.append(assistant(answer[0]))
        undisturbed, _ = stack.say(model="hf", **SEEDED)
        assert said_despite(stack, hf, hf.popen.kill) == undisturbed

        start_hf()
        family = psutil.Process(vllm.popen.pid).children(recursive=True)
        core = max(family, key=lambda process: process.memory_info().rss)
        assert said_despite(stack, vllm, core.kill) == undisturbed
        assert metric(stack, "corral_resumes_total") == 2
        assert vllm.popen.wait(60) != 0 and "engine core has died" in vllm.output
        assert wait_until(
            lambda: [w["engine"] for w in stack.http.get("/status").json()["workers"]] == ["hf"]
        )


def test_a_wrong_engine_argument_gives_one_message(stack):
    with vllm_worker(
        models.SMOL, "--controller", stack.controller, "--engine-arg=tensor_paralel_size=2"
    ) as worker:
        assert worker.popen.wait(200) == 2
        assert (
            "Did you mean tensor_parallel_size?" in worker.output
            and "Traceback" not in worker.output
        )


def test_the_processor_for_the_current_model_runner_steers_each_row_by_its_own_history():
    python = program("python", Path(sys.prefix) / "vllm/bin")
    assert call(python, "-m", "tests.support.vllm_processor_check", cwd=ROOT).split()[-3:] == [
        "7",
        "untouched",
        "'bc'",
    ]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_on_a_gpu(stack, engine):
    pytest.importorskip("vllm" if engine == "vllm" else "torch", reason="needs the vllm extra")
    stack.model = models.SMOL
    with stack.joined_by(
        Process("worker", models.SMOL, f"--engine={engine}", "--controller", stack.controller)
    ):
        assert "Paris" in stack.say("What is the capital of France?", max_tokens=20)[0]
        assert stack.say(**SEEDED) == stack.say(**SEEDED)
        assert (
            stack.ok("/v1/choose", prompt="The capital of France is", options=[" Rome", " Paris"])[
                "choice"
            ]
            == " Paris"
        )
