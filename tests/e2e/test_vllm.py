"""vLLM beside the HF engine, its failures, and the official release that users get."""

import ast
import contextlib
import re
import subprocess
import sys
import zipfile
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
from tests.support.scripted import Stack

pytestmark = pytest.mark.slow

OFFICIAL = "0.35.0"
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
                stack.joined_by(Process("worker", models.SMOL, *flags, "--name=hf"))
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


def test_all_extras_resolve_with_the_official_vllm(tmp_path):
    (tmp_path / "wanted.txt").write_text(f"{ROOT}[vllm,hf,ui,ray,redis]\nvllm=={OFFICIAL}\n")
    command = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "compile",
        "--python-platform=x86_64-manylinux_2_34",
        "wanted.txt",
    ]
    assert f"vllm=={OFFICIAL}" in call(*command, cwd=tmp_path)


def test_every_vllm_name_that_we_use_is_in_the_official_source():
    folder = Path(sys.prefix) / f"vllm-{OFFICIAL}"
    if not list(folder.glob("*.whl")):
        download = [
            "pip",
            "download",
            "--no-deps",
            "--only-binary=:all:",
            "--platform=manylinux_2_28_x86_64",
        ]
        subprocess.run(
            [sys.executable, "-m", *download, f"vllm=={OFFICIAL}", "--dest", folder], check=True
        )
    wheel = zipfile.ZipFile(next(folder.glob("*.whl")))

    def source(module):
        path = module.replace(".", "/")
        return wheel.read(
            f"{path}.py" if f"{path}.py" in wheel.namelist() else f"{path}/__init__.py"
        ).decode()

    # The legacy processor is loaded only by releases that still have the legacy runner.
    ours = [
        path
        for path in (ROOT / "workers/engines/vllm").glob("*.py")
        if path.stem != "legacy_processor"
    ]
    nodes = [node for path in ours for node in ast.walk(ast.parse(path.read_text()))]
    imports = [
        n for n in nodes if isinstance(n, ast.ImportFrom) and n.module.partition(".")[0] == "vllm"
    ]
    used = {
        "vllm.sampling_params": """temperature top_k top_p min_p repetition_penalty presence_penalty
            frequency_penalty logit_bias max_tokens stop_token_ids logprobs prompt_logprobs
            ignore_eos detokenize output_kind extra_args""",
        "vllm.outputs": "num_cached_tokens prompt_logprobs finish_reason token_ids finished data",
        "vllm.v1.engine.async_llm": "from_vllm_config generate encode errored shutdown priority",
        "vllm.engine.arg_utils": """add_cli_args from_cli_args create_engine_config runner
            max_logprobs generation_config disable_log_stats scheduling_policy""",
        "vllm.config.cache": "num_gpu_blocks block_size",
        "vllm.config.model": "logits_processors get_vocab_size max_model_len",
        "vllm.v1.worker.gpu.sample.logits_processor.interface": """idx_mapping_np pos prompt_len
            all_token_ids add_request""",
    }
    wanted = [(node.module, alias.name) for node in imports for alias in node.names]
    wanted += [(module, name) for module, names in used.items() for name in names.split()]
    assert len(imports) > 4
    assert [
        (module, name) for module, name in wanted if not re.search(rf"\b{name}\b", source(module))
    ] == []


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
