"""A model has one revision, of all that changes its answers, and replies and the log name it."""

import json
import logging
from pathlib import Path

import pytest

from corral.model.reading import read_model
from corral.settings import ProfileSettings, WorkerSettings, from_flat
from harness.processes import Process, run
from tests.support import models
from tests.support.dialogues import user
from tests.support.forks import Forked

ASKED = {
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 20},
}


def test_only_settings_that_change_answers_change_the_revision(tiny):
    files = read_model(str(tiny), ProfileSettings())

    def revision(**flags):
        return files.served_profile(from_flat(WorkerSettings, flags)).revision

    speed = ["max_num_seqs=4", "kv-cache-dtype=auto", "load_format=safetensors"]
    assert revision(engine="vllm", dtype="bfloat16", engine_arg=speed) == revision(engine="hf")
    arguments = ["quantization=fp8", "kv-cache-dtype=fp8", "hf_overrides.rope_theta=1"]
    others = [revision(engine_arg=[each]) for each in arguments]
    assert len({revision(), revision(engine="synthetic"), revision(quantize="int8"), *others}) == 6


@pytest.mark.slow
def test_made_up_answers_never_pass_for_the_real_models(stack, tiny, tmp_path):
    def worker(*flags):
        own = "--name=m", f"--controller={stack.controller}"
        return Process("worker", tiny, *own, *flags, program=Forked)

    def batch_answer():
        flags = "--output=out.jsonl", "--max-tokens=4", "--temperature=0", f"--url={stack.url}"
        assert run("batch", "in.txt", *flags, cwd=tmp_path).returncode == 0
        return json.loads(Path(tmp_path, "out.jsonl").read_text())["answer"]

    (tmp_path / "in.txt").write_text("Hi")
    with stack.joined_by(worker("--engine=synthetic")), worker("--engine=hf") as refused:
        made_up = batch_answer()
        refused.wait_for(r"differs in --engine \(none here, synthetic there\)")
    with stack.joined_by(worker("--engine=hf")):
        real = stack.say(model="m", max_tokens=4, temperature=0)[0]
        assert batch_answer() == real != made_up


@pytest.mark.parametrize("path", ASKED)
def test_every_reply_names_its_model_and_revision(scripted, path, stream):
    reply = scripted.post(path, stream=stream, **ASKED[path])
    assert reply.headers["x-corral-model"] == "smol"
    assert f'"system_fingerprint":"{models.profile(models.SMOL).revision}"' in reply.text


def test_the_log_names_the_model_of_a_refusal_too(scripted, caplog):
    def logged(path="/v1/completions", **body):
        caplog.clear()
        with caplog.at_level(logging.INFO, "corral"):
            scripted.post(path, **body)
            scripted.http.get("/health")
        fields = next(each.fields for each in caplog.records if each.message == "request")
        return fields["status"], fields["model"], fields.get("revision")

    revision = models.profile(models.SMOL).revision
    assert logged(prompt="Hi") == (200, "smol", revision)
    assert logged(prompt="a " * 9000) == (400, "smol", revision)
    assert logged("/v1/embeddings", input="Hi") == (400, "smol", revision)
    assert logged(prompt="Hi", model="gone") == (404, "gone", None)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "ends in /v1"),
        ("/v1/audio", "lists"),
        ("/v1/v1/messages", "off"),
    ],
)
def test_an_unknown_route_gets_advice_that_fits(scripted, path, advice):
    assert advice in scripted.http.post(path, json={}).json()["error"]["message"]
