"""What only the remote engine has to get right. The last test kills the suite's server."""

import contextlib
import re
import signal

import openai
import psutil
import pytest

from corral.settings import GatewaySettings
from harness.api import Api
from harness.cluster import metric
from harness.processes import Process, wait_until
from tests.support import models
from tests.support.forks import Forked
from tests.support.greedy import ask
from tests.support.models import SMOL
from tests.support.scripted import Stack

pytestmark = pytest.mark.slow


def encode(text):
    return models.reference_tokenizer(SMOL).encode(text)


def worker(stack, model, *flags, name="m"):
    flags = [f"--name={name}", f"--controller={stack.controller}", *flags]
    return Process("worker", model, *flags, program=Forked)


def remote_worker(stack, api, *flags, model=None, name="m"):
    flags = ["--engine=remote", f"--remote-url={api.server.url}/v1/", *flags]
    return worker(stack, model or api.folder, *flags, name=name)


@pytest.mark.parametrize("max_tokens", [1, 5])
@pytest.mark.parametrize("prompt", ["a 🦩 a 🦩 a 🦩 a", "鬱 鬱鬱鬱鬱"], ids=ascii)
def test_the_tokens_inside_a_character_all_arrive_with_their_scores(api, prompt, max_tokens):
    ids = models.reference_ids(SMOL, encode(prompt), max_tokens)
    text = models.reference_tokenizer(SMOL).decode(ids)
    assert "\ufffd" in models.reference_tokenizer(SMOL).decode(ids[:1])
    plain = api.complete(prompt, max_tokens=max_tokens)
    assert (plain.choices[0].text, plain.usage.completion_tokens) == (text, max_tokens)
    scored = api.complete(prompt, max_tokens=max_tokens, logprobs=1).choices[0]
    rows = models.reference_logprobs(SMOL, encode(prompt) + ids)[-max_tokens - 1 : -1]
    assert scored.text == text
    assert scored.logprobs.token_logprobs == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)


# The first is among the model's likeliest tokens, and the second far down.
@pytest.mark.parametrize(
    ("prompt", "pattern"), [("1, 2, 3, 4", "[a-z ]{1,99}"), ("It is in the", "[A-Z][a-z]{1,99}")]
)
def test_a_refused_token_gives_way_to_the_likeliest_of_thousands(api, prompt, pattern):
    spell = models.tokenizer_of(SMOL).bytes_of
    ranked = models.reference_logprobs(SMOL, encode(prompt))[-1].argsort(descending=True).tolist()
    texts = (spell(token).decode(errors="replace") for token in ranked)
    best = next(text for text in texts if re.fullmatch(pattern, text + "a"))
    (choice,) = api.complete(prompt, guided_regex=pattern, max_tokens=1, logprobs=0).choices
    assert choice.text == best


def test_what_only_one_kind_of_server_lacks_is_refused(api, engine):
    def refusal(**fields):
        with pytest.raises(openai.BadRequestError) as caught:
            api.say(max_tokens=1, **fields)
        return caught.value.body["message"]

    large = {"logit_bias": dict.fromkeys(map(str, range(2000)), -1)}
    mixed = {"repetition_penalty": 1.2, "presence_penalty": 1}
    if engine == "remote-vllm":
        assert "more than 900 entries of logit_bias" in refusal(**large)
        assert api.say(max_tokens=1, **mixed)
    else:
        assert "repetition_penalty together with" in refusal(**mixed)
        assert api.say(max_tokens=1, **large)


def test_keys_do_not_share_the_cache_and_seeds_can_be_the_servers(api, engine):
    with Stack(GatewaySettings(api_key=["ann", "bob"])) as stack:
        ann, bob = Api(stack.url, "m", "ann"), Api(stack.url, "m", "bob")
        stack.http = ann.http
        with stack.joined_by(remote_worker(stack, api, "--engine-arg=server_seeds=true")):
            replies = [each.complete([200] * 40, max_tokens=1) for each in (ann, bob, ann)]
            cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
            assert cached == [0, 0, 32 if engine == "remote-vllm" else 0]
            drawn = [ann.say(temperature=2, seed=seed, max_tokens=4) for seed in (1, 2, 1)]
            assert drawn[0] == drawn[2] != drawn[1]


def test_another_models_tokenizer_is_refused_with_the_difference(api):
    with remote_worker(api, api, model=models.GPT2, name="other") as other:
        assert other.popen.wait(120) == 2
        assert re.search(r'token \d+ is "a" in the model, and ".+" in the server', other.output)


def test_a_stream_outlives_the_server_by_moving_to_an_hf_worker(api):
    length, question = 32, ask("owls")
    ids = models.reference_ids(SMOL, models.chat_ids(SMOL, question), length)
    server = psutil.Process(api.server.process.popen.pid)
    with worker(api, api.folder, "--engine=hf") as spare, contextlib.ExitStack() as cleanup:
        spare.wait_for("serves")
        wait_until(lambda: len(api.workers()) == 2)
        engines = {each["id"]: each["engine"] for each in api.workers()}
        # What the server cannot do goes to the worker that can. It is then the server's turn.
        assert api.say(temperature=1, seed=1, max_tokens=1)
        wait_until(lambda: api.load() == (0, 0))
        chunks = api.chat(question, stream=True, max_tokens=length)
        assert engines[chunks.response.headers["x-corral-worker"]] == "remote"
        for child in server.children(recursive=True):
            cleanup.callback(end, child)
        texts = [next(chunks).choices[0].delta.content for _ in range(3)]
        server.send_signal(signal.SIGKILL)
        texts += [chunk.choices[0].delta.content for chunk in chunks]
        assert "".join(filter(None, texts)) == models.reference_tokenizer(SMOL).decode(ids)
        assert metric(api, "corral_resumes_total") == 1
        assert wait_until(lambda: [each["engine"] for each in api.workers()] == ["hf"])


def end(process):
    """vLLM's engine core outlives a server that is killed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
