"""Which worker a request goes to, and when it waits for one."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
from msgspec.structs import replace

from corral.protocol.controller_client import ControllerClient
from corral.protocol.features import FEATURES
from corral.protocol.membership import ModelInfo, Report, models_of
from corral.protocol.wire import Adapter, Output
from corral.settings import GatewaySettings
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.scripted import ScriptedEngine, Stack, last_prompt

ACME = Adapter("acme", "/adapters/acme", "digest")


@contextlib.contextmanager
def declared(stack, file_errors=()):
    """Declares the model `m`, on demand, with the adapter `acme`."""
    profile, done = models.profile(models.SMOL), threading.Event()
    entries = models_of(["m"], [ACME], ModelInfo("m", profile.revision, 8192, 0, on_demand=True))

    async def report():
        async with contextlib.aclosing(ControllerClient(stack.controller)) as controller:
            while not done.is_set():
                await controller.report(Report("file", entries, {}, list(file_errors)), [profile])
                await asyncio.to_thread(done.wait, 1)

    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, report())
        try:
            wait_until(lambda: len(stack.client.models.list().data) == 2)
            stack.model = "m"
            yield pool
        finally:
            done.set()


def waiting(stack):
    return httpx.get(f"{stack.controller}/v2/snapshot", trust_env=False).json()["waiting"]


def test_the_status_follows_a_model_from_unloaded_through_loading_to_ready(stack):
    def state():
        return {model["id"]: model["state"] for model in stack.http.get("/status").json()["models"]}

    with declared(stack) as pool:
        assert state() == {"m": "unloaded", "acme": "unloaded"}
        answer = pool.submit(stack.say)
        wait_until(lambda: state()["m"] == "loading")
        stack.add("m", models.profile(models.SMOL))
        assert answer.result()[0] == "Hello there" and state()["m"] == "ready"


def test_requests_that_wait_are_made_anew_for_the_revision_that_comes(stack):
    profile = models.profile(models.SMOL)
    other = replace(profile, revision="other", chat_template="New: {{ messages[0].content }}")
    with declared(stack) as pool:
        answers = [pool.submit(stack.say, stream=stream) for stream in (False, True)]
        choice = pool.submit(stack.ok, "/v1/choose", messages=[user("Hi")], options=["a", "b"])
        wait_until(lambda: waiting(stack) == {"m": 3})
        stack.add("m", other)
        assert [each.result()[0] for each in answers] == ["Hello there"] * 2 and choice.result()
        assert last_prompt(stack).startswith("New: Hi")
        assert len({each.prompt_ids[0] for each in stack.engine.submits}) == 1
        wait_until(lambda: waiting(stack) == {})


def test_a_prompt_beyond_the_context_of_the_worker_that_comes_is_refused(stack):
    with declared(stack) as pool:
        refusal = pool.submit(stack.refusal, "/v1/completions", prompt=[5] * 200)
        wait_until(lambda: waiting(stack))
        stack.add("m", models.profile(models.SMOL), context_length=100)
        assert "context length of m is 100" in refusal.result()["message"]


def test_the_wait_for_a_load_is_bounded():
    with Stack(GatewaySettings(load_wait=0)) as stack, declared(stack):
        assert "(--load-wait)" in stack.refusal("/v1/completions", 503, prompt="Hi")["message"]
        wait_until(lambda: waiting(stack) == {})


def test_an_adapter_goes_to_a_worker_that_can_apply_it_with_a_cache_of_its_own(stack, monkeypatch):
    def refusal(status):
        return stack.refusal("/v1/completions", status, model="acme", prompt="Hi")["message"]

    profile = models.profile(models.SMOL)
    with declared(stack):
        stack.add("m", profile)
        assert refusal(400) == "No worker of acme can apply a LoRA adapter."

        monkeypatch.setattr(ScriptedEngine, "features", tuple(FEATURES))
        unable = stack.add("m", profile)
        unable._advance = lambda submit, done: Output(submit.id, finish="unable", error="No file.")
        assert refusal(503) == "No file."

        able = stack.add("m", profile)
        for _ in range(3):
            stack.ok("/v1/completions", model="acme", prompt="Hi")
        assert [(each.adapter, each.cache_salt) for each in able.submits] == [(ACME, "digest")] * 3
