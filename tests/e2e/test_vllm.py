"""vLLM beside the HF engine, and its failures."""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import psutil
import pytest
import torch
import transformers

from corral.gateway.accounts.key_editing import add_key
from corral.gateway.accounts.keys import digest
from corral.settings import GatewaySettings
from harness.adapters import applied, make_adapter, rename_layers
from harness.api import Api
from harness.cluster import metric
from harness.processes import Process, call, wait_until
from harness.programs import ROOT, program, vllm_worker
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.forks import Forked
from tests.support.scripted import Stack, real_worker
from tests.support.vision import make_seeing

pytestmark = pytest.mark.slow

QUEUE_OF_FOUR = "--engine-arg=max_num_queued_reqs=4"
ADAPTERS = {
    "acme": {},
    "bolt": {
        "target_modules": ["k_proj", "v_proj"],
        "use_rslora": True,
        "rank_pattern": {"k_proj": 4},
        "alpha_pattern": {"v_proj": 12},
    },
    "cork": {"target_modules": ["q_proj", "up_proj"], "dtype": "bfloat16", "strength": 1.2},
    "wide": {"target_modules": ["q_proj"], "rank": 20},
}
# On a CPU one slot stays empty.
TWO_ADAPTERS = "--engine-arg=max_loras=3"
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


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: make_adapter(folder / name, models.SMOL, seed=seed, **options)
        for seed, (name, options) in enumerate(ADAPTERS.items())
    }


@pytest.fixture(scope="module")
def mixed(adapters, tmp_path_factory):
    """A worker of each engine with two slots, under its engine's name and under `both`.

    The vLLM worker is started with one adapter, and the HF worker brings the others.
    """
    first, *others = (f"--lora={name}={folder}" for name, folder in adapters.items())
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    add_key(keys, {"name": "monitor", "sha256": digest("monitor"), "monitor": True})
    settings = GatewaySettings(routing="round-robin", api_key=["unused", "other"], keys=str(keys))
    with Stack(settings) as stack, contextlib.ExitStack() as workers:
        flags = ["--controller", stack.controller, "--max-context=1024", "--name=both"]
        flags.append("--engine-arg=max_num_seqs=2")

        def start_hf():
            worker = Process("worker", models.SMOL, *flags, "--name=hf", *others, program=Forked)
            return workers.enter_context(stack.joined_by(worker))

        stack.model, stack.start_hf = "both", start_hf
        vllm = vllm_worker(models.SMOL, *flags, "--name=vllm", QUEUE_OF_FOUR, first, TWO_ADAPTERS)
        stack.vllm = workers.enter_context(stack.joined_by(vllm))
        stack.hf = start_hf()
        yield stack


@pytest.mark.parametrize("name", ["hf", "vllm"])
def test_no_key_finds_another_keys_prompt_in_the_cache(mixed, name):
    ann, bob = (Api(mixed.url, name, key) for key in ("unused", "other"))

    def cached(api, path, **body):
        return api.ok(path, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    for path, body in [
        ("/v1/completions", {"prompt": "The code is 4711. " * 20, "max_tokens": 1}),
        ("/v1/choose", {"prompt": "The word is tern. " * 30, "options": [" a"]}),
    ]:
        hits = [cached(api, path, **body) > 0 for api in (ann, ann, bob, bob)]
        assert hits == [False, True, False, True]


@pytest.mark.parametrize("name", ["hf", "vllm"])
def test_a_key_gets_a_slot_from_another_whose_answers_stay_whole(mixed, name):
    ann, bob = (Api(mixed.url, name, key) for key in ("unused", "other"))
    fields = {"max_tokens": 60, "ignore_eos": True}
    chunks, texts, ends = ann.complete("Once upon a time", stream=True, n=2, **fields), ["", ""], []

    def read(chunk):
        texts[chunk.choices[0].index] += chunk.choices[0].text

    while not all(texts):
        read(next(chunks))
    assert bob.complete("Hi", max_tokens=2).usage.completion_tokens == 2
    assert wait_until(lambda: ann.load()[0] == 2), "Ann's answers were over before Bob's began"
    for chunk in chunks:
        read(chunk)
        ends.append(chunk.choices[0].finish_reason)
    assert texts == [ann.complete("Once upon a time", **fields).choices[0].text] * 2
    assert list(filter(None, ends)) == ["length"] * 2


def test_a_logit_bias_beyond_vllms_limit_is_applied_alike(mixed):
    bias = {str(token): -100 for token in range(3, 3000)}
    (text,) = {mixed.say(model=name, max_tokens=6, logit_bias=bias)[0] for name in ("hf", "vllm")}
    assert text != mixed.say(max_tokens=6)[0]


def test_min_tokens_holds_off_the_requests_stop_ids_and_no_others(mixed):
    fields = {"max_tokens": 4, "min_tokens": 3, "ignore_eos": True, "stop_token_ids": [100]}
    for bias, tokens in [({"2": 100, "100": 50}, (4, "length")), ({"100": 100}, (4, "stop"))]:
        for name in ("hf", "vllm"):
            reply = mixed.chat(model=name, logit_bias=bias, **fields)
            assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == tokens
            assert bool(reply.choices[0].message.content) == ("2" not in bias)


def test_what_vllms_full_queue_turns_away_is_sent_again(mixed):
    reply = mixed.complete("Hi", model="vllm", n=7, max_tokens=2, ignore_eos=True)
    assert reply.usage.completion_tokens == 14


def test_adapters_answer_as_peft_does_on_both_engines(mixed, adapters):
    tokenizer, expected = models.reference_tokenizer(models.SMOL), {}
    prompt = tokenizer.encode("The first thing about rain is")
    for name in ("both", "acme", "bolt", "cork"):
        with applied(models.reference_model(models.SMOL), adapters.get(name)) as model:
            found = model.generate(
                torch.tensor([prompt]),
                max_new_tokens=5,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
        logprobs = [float(row.log_softmax(-1).max()) for row in found.logits]
        text = tokenizer.decode(found.sequences[0, len(prompt) :])
        expected[name] = text, pytest.approx(logprobs, abs=2e-3)
    assert len({text for text, _ in expected.values()}) == 4

    def worker_that_answers(name):
        fields = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "logprobs": 0}
        response = mixed.post("/v1/completions", model=name, **fields)
        (choice,) = response.json()["choices"]
        assert (choice["text"], choice["logprobs"]["token_logprobs"]) == expected[name], name
        return response.headers["x-corral-worker"]

    both = {mixed.hf.worker_id, mixed.vllm.worker_id}
    for name in expected:
        assert {worker_that_answers(name) for _ in both} == both
    # All at once, after vLLM has had to evict the first adapter.
    with ThreadPoolExecutor(8) as pool:
        assert {*pool.map(worker_that_answers, [name for name in expected for _ in both])} == both


def test_an_adapter_above_vllms_rank_is_served_by_the_other_worker(mixed):
    for _ in range(2):
        response = mixed.post("/v1/completions", model="wide", prompt="Hi", max_tokens=1)
        assert response.headers["x-corral-worker"] == mixed.hf.worker_id
    assert "its rank is 20" in mixed.vllm.output and "max_lora_rank=32" in mixed.vllm.output


def test_an_adapter_scores_and_is_constrained_alike_on_both_engines(mixed):
    def twice(path, **body):
        responses = [mixed.post(path, model="acme", prompt="It is", **body) for _ in range(2)]
        assert len({response.headers["x-corral-worker"] for response in responses}) == 2
        return [response.json()["choices"][0] for response in responses]

    first, second = twice("/v1/completions", **SEEDED | {"guided_regex": "[a-z ]{12}"})
    assert first == second and len(first["text"]) == 12
    first, second = twice("/v1/completions", max_tokens=0, echo=True, logprobs=0)
    score = first["logprobs"]["token_logprobs"][1]
    assert second["logprobs"]["token_logprobs"][1] == pytest.approx(score, abs=2e-3)
    bare = mixed.complete("It is", max_tokens=0, echo=True, logprobs=0).choices[0]
    assert bare.logprobs.token_logprobs[1] != pytest.approx(score, abs=2e-2)


def test_vllm_warns_of_nothing_that_corral_does(mixed):
    assert "raw prompts" not in mixed.vllm.output.lower()
    assert "custom scheduler" not in mixed.vllm.output
    assert "LoRA tokenizer" not in mixed.vllm.output


def test_a_mixed_pool_serves_alike_and_moves_streams_both_ways(mixed):
    """It comes last, because it ends the workers."""
    stack, hf, vllm, start_hf = mixed, mixed.hf, mixed.vllm, mixed.start_hf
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
    assert metric(Api(stack.url, key="monitor"), "corral_resumes_total") == 2
    assert vllm.popen.wait(60) != 0 and "engine core has died" in vllm.output
    assert wait_until(
        lambda: [w["engine"] for w in stack.http.get("/status").json()["workers"]] == ["hf"]
    )


@pytest.mark.full
def test_a_wrong_engine_argument_gives_one_message(stack):
    with vllm_worker(
        models.SMOL, "--controller", stack.controller, "--engine-arg=tensor_paralel_size=2"
    ) as worker:
        assert worker.popen.wait(200) == 2
        assert (
            "Did you mean tensor_parallel_size?" in worker.output
            and "Traceback" not in worker.output
        )


@pytest.fixture(scope="module")
def checks():
    python = program("python", Path(sys.prefix) / "vllm/bin")
    printed = call(python, "-m", "tests.support.vllm_checks", cwd=ROOT)
    return next(json.loads(line) for line in printed.splitlines() if line.startswith('{"ours"'))


@pytest.mark.full
def test_the_engine_config_is_that_of_vllm_serve_but_for_these(checks):
    intended = {
        "instance_id": "It is random.",
        "model_config.generation_config": "The gateway applies the model's defaults.",
        "model_config.logits_processors": "Corral's sampler serves seeds.",
        "model_config.max_logprobs": "The limit is the gateway's.",
        "model_config.original_max_model_len": "The context is as much as fits.",
        "model_config.runner": "The profile says what kind of model it is.",
        "scheduler_config.policy": "Tenants take turns.",
        "scheduler_config.scheduler_cls": "It takes Corral's grammars.",
    }
    ours, theirs = checks["ours"], checks["theirs"]
    assert {key for key in ours | theirs if ours.get(key) != theirs.get(key)} == intended.keys()
    assert ours["scheduler_config.max_num_seqs"] == "1024"
    assert ours["scheduler_config.max_num_batched_tokens"] == "8192"


@pytest.mark.full
def test_the_processor_for_the_current_model_runner_steers_each_row_by_its_own_history(checks):
    forced, untouched, penalized = checks["steered"]
    assert (forced, untouched, penalized) == (7, 5, 4)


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


@pytest.mark.full
def test_an_adapter_that_was_trained_on_the_language_model_alone_applies(tmp_path):
    """Its layers lack the prefix that they have beside a vision part, as with Qwen 3.5."""
    base = make_seeing(tmp_path / "base", "idefics3")
    config = transformers.AutoConfig.from_pretrained(base)
    config.text_config.update({"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1})
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(base)
    lora = peft.LoraConfig(target_modules=r".*text_model.*(q|up)_proj", init_lora_weights=False)
    tuned = peft.get_peft_model(model, lora)
    tuned.save_pretrained(tmp_path / "acme")
    rename_layers(tmp_path / "acme", "model.text_model.", "model.")
    prompt = [300, 301, 302, 77]
    expected = tuned(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    flags = [f"--lora=acme={tmp_path / 'acme'}", "--engine-arg=language_model_only=true"]
    with real_worker(base, *flags, engine="vllm") as api:
        own, bare = (
            api.complete(prompt, model=name, max_tokens=1, logprobs=0).choices[0].logprobs
            for name in ("acme", "m")
        )
    assert own.token_logprobs[0] == pytest.approx(expected, abs=5e-3)
    assert bare.token_logprobs[0] != pytest.approx(expected, abs=5e-2)
