"""The remote engine against a small server of vLLM's protocol, which fails on demand.

The conformance suite runs it against the real ones.
"""

import asyncio
import itertools
import json
import logging
import shutil
import threading
import time

import openai
import pytest
from aiohttp import web

from corral.errors import SetupError
from corral.protocol.wire import Sampling, Submit
from corral.settings import (
    REMOTE_KEY_VARIABLE,
    AdapterSettings,
    EngineSettings,
    GatewaySettings,
    Limits,
    WorkerSettings,
)
from corral.workers.admission import Admission
from corral.workers.engines.remote.llama_server import SharedContext
from corral.workers.engines.remote.withheld import WithheldTokens
from corral.workers.engines.selection import check_installed, create_engine
from harness.cluster import metric
from harness.processes import free_port, run, wait_until
from harness.random_models import trained_tokenizer
from harness.servers import llama_server
from tests.support import models
from tests.support.models import SMOL
from tests.support.scripted import ScriptedEngine, Stack

TEXT = " one two three four five six seven eight"
KEY = "s3cret-key"


class Server:
    """Goes on with `TEXT` from wherever a prompt has got to in it."""

    def __init__(self, model=SMOL):
        self.tokenizer = models.tokenizer_of(model)
        self.script = self.tokenizer.encode(TEXT)
        self.spellings = list(self.tokenizer.token_bytes)
        self.listed = [{"id": "/srv/m", "root": "/srv/m"}]
        self.owner, self.context, self.key = "vllm", 512, None
        self.is_healthy, self.is_frozen, self.is_speculative = True, False, False
        self.fault = None
        """What happens once, at the fourth token of a stream."""
        self.status = None
        """Of the next stream."""
        self.bodies, self.open_streams = [], 0
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runner = None

    def start(self):
        async def listen():
            app = web.Application()
            app.router.add_route("*", "/{path:.*}", self._handle)
            self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

        asyncio.run_coroutine_threadsafe(listen(), self._loop).result()

    def stop(self):
        if runner := self._runner:
            self._runner = None
            asyncio.run_coroutine_threadsafe(runner.cleanup(), self._loop).result()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _handle(self, request):
        while self.is_frozen:
            await asyncio.sleep(0.01)
        if request.path == "/health":
            return web.Response(status=200 if self.is_healthy else 503)
        given = request.headers.get("authorization")
        if self.key and given != f"Bearer {self.key}":
            return web.json_response({"error": f"Not {given}"}, status=401)
        body = await request.json() if request.method == "POST" else {}
        match request.path:
            case "/v1/models":
                common = {"owned_by": self.owner, "max_model_len": self.context}
                return web.json_response({"data": [common | each for each in self.listed]})
            case "/detokenize":
                text = b"".join(self.spellings[token] for token in body["tokens"])
                return web.json_response({"prompt": text.decode()})
            case "/v1/embeddings":
                return web.json_response({"data": [{"embedding": [len(body["input"][0]), 0.5]}]})
            case "/v1/completions":
                return await self._complete(request, body)
        return web.Response(status=404)

    async def _complete(self, request, body):
        self.bodies.append(body)
        status, self.status = self.status, None
        if status or (self.is_speculative and body["logit_bias"]):
            return web.json_response({"error": {"message": "See /srv/m"}}, status=status or 400)
        last = body["prompt"][-1]
        start = self.script.index(last) + 1 if last in self.script else 0
        ids = list(
            itertools.islice(itertools.cycle(self.script), start, start + body["max_tokens"])
        )
        if not body.get("stream"):
            logprobs = {"token_logprobs": [-2], "top_logprobs": [{"token_id:9": -1}]}
            choice = {"token_ids": body.get("allowed_token_ids", ids)[:1], "logprobs": logprobs}
            return web.json_response({"choices": [choice], "usage": {}})
        response = web.StreamResponse()
        await response.prepare(request)
        self.open_streams += 1
        try:
            await self._stream(request, response, ids)
        finally:
            self.open_streams -= 1
        return response

    async def _stream(self, request, response, ids):
        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        for number, token in enumerate(ids, 1):
            if number == 4 and (fault := self.fault):
                self.fault = None
                self.is_frozen, self.is_healthy = fault == "freeze", fault != "engine dies"
                if fault in ("freeze", "stall"):
                    await asyncio.Event().wait()
                elif fault == "connection drops":
                    request.transport.close()
                elif fault == "no such token":
                    await send({"choices": [{"token_ids": [-1], "finish_reason": None}]})
                elif fault == "abort":
                    await send({"choices": [{"token_ids": [], "finish_reason": "abort"}]})
                elif fault in ("error", "engine dies"):
                    await send({"error": {"code": 500, "message": "It failed"}})
                return
            finish = "length" if number == len(ids) else None
            await send({"choices": [{"token_ids": [token], "finish_reason": finish}]})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv(REMOTE_KEY_VARIABLE, raising=False)
    with Server() as server:
        yield server


def engine_for(url, *arguments, model=SMOL, adapters=None, **flags):
    engine = EngineSettings(engine="remote", remote_url=url, engine_arg=list(arguments), **flags)
    settings = WorkerSettings(engine=engine, adapters=adapters or AdapterSettings())
    return create_engine(models.checkpoint(model), models.profile(model), settings)


def join(stack, server, *arguments, model=SMOL, wait=True, **flags):
    engine = engine_for(server.url, *arguments, model=model, **flags)
    return stack.run(engine, "m", models.profile(model), wait)


def started(engine):
    async def start():
        try:
            await engine.start()
        finally:
            await engine.aclose()

    asyncio.run(start())
    return engine


def recital(stack, **fields):
    return stack.complete("Count:", max_tokens=8, **fields).choices[0].text


def states(stack):
    return [each["state"] for each in stack.http.get("/status").json()["workers"]]


@pytest.mark.parametrize(
    ("url", "arguments", "flags", "message"),
    [
        ("localhost:80", [], {}, "is not a URL"),
        ("http://127.0.0.1:port", [], {}, "is not a URL"),
        (f"http://me:{KEY}@127.0.0.1", [], {}, "Put the key in CORRAL_REMOTE_KEY"),
        (None, [], {}, "needs --remote-url"),
        ("http://127.0.0.1", [], {"device": "cpu", "threads": 2}, "takes no --device, --threads"),
        ("http://127.0.0.1", [], {"adapters": AdapterSettings(lora=["a=b"])}, "takes no --lora"),
        ("http://127.0.0.1", ["block_size=8"], {}, "no --engine-arg block_size. It has model"),
        ("http://127.0.0.1", ["max_num_seqs=0"], {}, ">= 1 - at `max_num_seqs`"),
    ],
)
def test_flags_that_cannot_work_are_refused(url, arguments, flags, message):
    with pytest.raises(SetupError, match=message) as caught:
        engine_for(url, *arguments, **flags)
    assert KEY not in str(caught.value)


def test_a_url_needs_the_engine():
    with pytest.raises(SetupError, match="is for --engine remote"):
        check_installed(EngineSettings(remote_url="http://127.0.0.1"))


def test_the_key_comes_from_the_environment_and_proxies_are_ignored(server, monkeypatch):
    server.key = KEY
    with pytest.raises(SetupError, match=r"needs a key\. Put it in CORRAL_REMOTE_KEY"):
        started(engine_for(server.url))
    monkeypatch.setenv(REMOTE_KEY_VARIABLE, KEY)
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "")
    assert started(engine_for(f"{server.url}/v1")).context_length == 512


def test_the_command_refuses_a_wrong_key_without_torch_and_without_printing_it(server, stack):
    server.key = "another"
    flags = ["--engine=remote", f"--remote-url={server.url}", f"--controller={stack.controller}"]
    result = run("worker", SMOL, *flags, env={REMOTE_KEY_VARIABLE: KEY})
    assert result.returncode == 2 and "refuses the key in CORRAL_REMOTE_KEY" in result.stderr
    assert KEY not in result.stdout + result.stderr and "Traceback" not in result.stderr


def test_the_context_is_the_least_of_the_servers_the_models_and_the_flag(server):
    server.context = 10**6
    assert started(engine_for(server.url)).context_length == 8192
    assert started(engine_for(server.url, max_context=99)).context_length == 99


def test_a_model_is_chosen_only_where_there_is_no_doubt(server):
    server.listed += [{"id": "alias", "root": "/srv/m"}, {"id": "tuned", "parent": "alias"}]
    for arguments, chosen in [([], "/srv/m"), (["model=tuned"], "tuned")]:
        started(engine_for(server.url, *arguments))
        assert server.bodies[-1]["model"] == chosen
    with pytest.raises(SetupError, match=r"has no model x\. It has: /srv/m, alias, tuned"):
        started(engine_for(server.url, "model=x"))
    server.listed.append({"id": "other"})
    with pytest.raises(SetupError, match="with --engine-arg model=NAME"):
        started(engine_for(server.url))


def test_another_kind_of_server_and_a_wrong_path_are_refused(server):
    with pytest.raises(SetupError, match=r"not the root of a vLLM.*answered 404"):
        started(engine_for(f"{server.url}/v1/completions"))
    server.owner = "library"
    with pytest.raises(SetupError, match="owned by library"):
        started(engine_for(server.url))


@pytest.mark.parametrize("token", [2, 49_000])
def test_one_token_that_differs_is_named(server, token):
    ours, server.spellings[token] = server.spellings[token].decode(), b"<x>"
    with pytest.raises(SetupError) as caught:
        started(engine_for(server.url))
    assert f'token {token} is "{ours}" in the model, and "<x>" in the server' in str(caught.value)


def test_the_worker_waits_for_its_server_and_rejoins_only_the_right_one(server, stack, caplog):
    caplog.set_level(logging.WARNING)
    server.stop()
    join(stack, server, wait=False)
    wait_until(lambda: "Waiting for the server" in caplog.text and states(stack) == ["loading"])
    server.start()
    (worker,) = wait_until(stack.workers)
    assert recital(stack) == TEXT

    server.stop()
    wait_until(lambda: states(stack) == ["loading"])
    stack.refusal("/v1/completions", status=503, prompt="Count:")
    ours, server.spellings[500] = server.spellings[500], b"<x>"
    server.start()
    wait_until(lambda: "has another tokenizer" in caplog.text)
    assert states(stack) == ["loading"]
    server.spellings[500], server.context = ours, 256
    assert [each["id"] for each in wait_until(stack.workers)] == [worker["id"]]
    assert recital(stack) == TEXT
    assert "256" in stack.refusal("/v1/completions", prompt=[9] * 300)["message"]


@pytest.mark.parametrize(
    "fault", ["connection drops", "stream ends", "abort", "error", "stall", "no such token"]
)
def test_a_broken_stream_is_resumed_within_its_constraint(server, stack, fault):
    join(stack, server, "stall_seconds=1")
    server.fault = fault
    assert recital(stack, guided_regex="[a-z ]{1,99}") == TEXT
    assert metric(stack, "corral_resumes_total") >= 1 and not server.fault


@pytest.mark.parametrize("fault", ["engine dies", "freeze"])
def test_a_stream_moves_to_another_worker_when_the_server_fails(server, stack, fault):
    join(stack, server, "health_seconds=1")
    server.fault = fault
    chunks = stack.complete("Count:", stream=True, max_tokens=8)
    wait_until(lambda: states(stack) == ["loading"])
    spare = ScriptedEngine(models.profile(SMOL), 512)
    spare.will_say(TEXT)
    stack.run(spare, "m", models.profile(SMOL))
    assert "".join(chunk.choices[0].text for chunk in chunks) == TEXT
    assert spare.submits[0].resume_ids in [server.script[:count] for count in (1, 2, 3)]
    server.is_healthy, server.is_frozen = True, False
    wait_until(lambda: len(stack.workers()) == 2)


def test_sequences_past_the_limit_wait_and_a_client_that_leaves_is_cancelled(server, stack):
    join(stack, server, "max_num_seqs=1")
    server.fault = "stall"
    with stack.complete("Count:", stream=True, max_tokens=8, n=3):
        wait_until(lambda: stack.load() == (1, 2) and not server.fault)
        assert server.open_streams == 1
    wait_until(lambda: stack.load() == (0, 0) and not server.open_streams)


def test_a_refusal_reaches_the_client_without_the_servers_words(server, stack, caplog):
    server.is_speculative = True
    engine = join(stack, server)
    server.status = 400
    message = stack.refusal("/v1/completions", prompt="Count:")["message"]
    assert "vLLM server refused" in message and "/srv/m" not in message and "/srv/m" in caplog.text
    server.status = 429
    with pytest.raises(openai.RateLimitError):
        recital(stack)
    with pytest.raises(openai.BadRequestError, match="No worker of m can apply logit_bias"):
        recital(stack, logit_bias={"9": 1})
    with pytest.raises(openai.BadRequestError, match="frequency_penalty with a constraint"):
        recital(stack, frequency_penalty=1, guided_regex="[a-z ]+")
    # The worker itself refuses too, if a gateway sends it all the same.
    refusal = Admission(engine, WorkerSettings()).refusal(Submit([9], 1, sampling=Sampling(seed=1)))
    assert (refusal.finish, refusal.error) == ("invalid", "This worker cannot sample with a seed.")


def test_penalties_still_count_the_answer_after_a_resume(server, stack):
    join(stack, server)
    server.fault = "stream ends"
    assert recital(stack, presence_penalty=1, frequency_penalty=0.5) == TEXT
    last = server.bodies[-1]
    assert last["logit_bias"] == dict.fromkeys(map(str, server.script[:7]), -1.5)
    assert last["presence_penalty"] == last["frequency_penalty"] == 0


def test_an_embedding_is_the_servers(stack):
    with Server(models.MINILM) as server:
        join(stack, server, model=models.MINILM)
        assert stack.ok("/v1/embeddings", input=[101, 8, 102])["data"][0]["embedding"] == [3, 0.5]


def test_tokens_that_llama_cpp_withholds_are_found_from_the_text():
    tokenizer = models.tokenizer_of(SMOL)
    withheld = WithheldTokens(tokenizer, len(tokenizer))
    for text in (" 🦩", "鬱"):
        *run, last = tokenizer.encode(text)
        assert run in withheld.runs_before(last, len(run), text) and run[0] in withheld.openers
        assert withheld.runs_before(last, len(run), f"\ufffd{text}") == []


def test_the_wait_for_a_slot_is_reported(server):
    engine, outputs = engine_for(server.url, "max_num_seqs=1"), {}

    async def scenario():
        await engine.start()
        server.is_frozen = True
        for number in range(2):
            engine.submit(Submit([5], 2, number))
        queued = time.monotonic()
        await asyncio.sleep(0.05)
        server.is_frozen, held = False, time.monotonic() - queued
        async for step in engine.steps():
            for output in step:
                outputs.setdefault(output.id, output)
            if len(outputs) == 2:
                break
        await engine.aclose()
        return held

    held = asyncio.run(scenario())
    assert outputs[1].queue_seconds >= held


def test_more_stop_ids_than_vllm_takes_all_stop(server):
    stop = max(server.script[:4])
    with Stack(GatewaySettings(limits=Limits(max_stop_strings=200))) as stack:
        join(stack, server)
        text = recital(stack, stop_token_ids=[*range(10, 150), stop])
    assert text == "".join(f" {word}" for word in TEXT.split()[: server.script.index(stop)])
    assert len(server.bodies[-1]["stop_token_ids"]) == 128


def test_requests_take_turns_at_a_shared_context():
    context, entered = SharedContext(10), []

    async def hold(tokens, until):
        async with context.holding(tokens):
            entered.append(tokens)
            await until.wait()

    async def scenario():
        ends = [asyncio.Event() for _ in range(4)]
        tasks = list(map(asyncio.create_task, map(hold, (4, 5, 99, 1), ends)))
        for end, inside in zip(ends, ([4, 5], [4, 5], [4, 5, 99], [4, 5, 99, 1]), strict=True):
            for _ in range(10):
                await asyncio.sleep(0)
            assert entered == inside
            end.set()
        await asyncio.gather(*tasks)

    asyncio.run(scenario())


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_four_long_answers_do_not_overflow_llama_cpps_one_context(stack, tmp_path, caplog):
    sizes = {"vocab_size": len(trained_tokenizer()), "max_position_embeddings": 512}
    folder = models.make_offline(tmp_path, "llama", **sizes)
    with llama_server(folder, matrices="F32", slots=None, context=512) as server:
        join(stack, server, model=folder)
        prompts = [[300 + number] * 150 for number in range(4)]
        few = dict.fromkeys(range(300, 310), 50)
        reply = stack.complete(prompts, max_tokens=300, ignore_eos=True, logit_bias=few)
        assert "failed" not in caplog.text and "exceeded" not in server.process.output
    assert reply.usage.completion_tokens == 1200


def test_a_server_that_comes_back_with_other_weights_is_not_used(stack, server, caplog):
    join(stack, server)
    server.stop()
    wait_until(lambda: states(stack) == ["loading"])
    server.listed = [{"id": "/srv/m", "root": "/srv/tuned"}]
    server.start()
    wait_until(lambda: "now runs /srv/tuned, and ran /srv/m before" in caplog.text)
    assert states(stack) == ["loading"]
