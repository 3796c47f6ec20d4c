"""A real worker with a short context and few slots: overflow, overload and clients that leave."""

import contextlib
import json
import socket

import httpx
import pytest

from harness.processes import wait_until
from tests.support import models
from tests.support.scripted import real_worker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def narrow(tiny):
    with real_worker(tiny, "--max-context=256", "--engine-arg=max_num_seqs=2") as api:
        yield api


@pytest.fixture(scope="module")
def one_slot():
    with real_worker(models.SMOL, "--engine-arg=max_num_seqs=1", "--max-waiting=1") as api:
        yield api


@contextlib.contextmanager
def endless_chat(api, stream):
    """8,000 tokens: minutes of work, if nothing stops it."""
    body = json.dumps(
        {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, "stream": stream}
    )
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
    head += f"content-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)) as connection:
        connection.sendall((head + body).encode())
        yield connection


def test_a_long_prompt_is_refused_with_both_sizes_and_keeps_no_slot(narrow, stream):
    for _ in range(5):
        error = narrow.refusal("/v1/completions", prompt=[100] * 400, stream=stream)
        assert error["code"] == "context_length_exceeded"
        assert "400 tokens" in error["message"] and "256 tokens" in error["message"]
    assert narrow.complete("Hi", max_tokens=2).usage.completion_tokens == 2


def test_the_context_is_used_to_its_last_token(narrow):
    assert narrow.complete([100] * 255).usage.completion_tokens == 1
    assert (
        narrow.refusal("/v1/completions", prompt=[100] * 256)["code"] == "context_length_exceeded"
    )
    assert (
        narrow.complete([100] * 256, echo=True, max_tokens=0, logprobs=0).usage.total_tokens == 256
    )


def test_a_long_conversation_is_refused_not_shortened_and_still_counted(narrow):
    messages = [{"role": role, "content": "Go on."} for role in ["user", "assistant"] * 25]
    size = len(models.chat_ids(models.SMOL, messages))
    error = narrow.refusal("/v1/chat/completions", messages=messages)
    assert error["code"] == "context_length_exceeded" and f"{size} tokens" in error["message"]
    assert narrow.ok("/tokenize", messages=messages)["count"] == size > 400


def test_a_batch_larger_than_every_queue_is_served(one_slot):
    reply = one_slot.complete([f"Count: {number}" for number in range(5)], n=2, max_tokens=1)
    assert [choice.index for choice in reply.choices] == list(range(10))


def test_a_client_that_leaves_stops_its_generation(one_slot, stream):
    with endless_chat(one_slot, stream) as connection:
        wait_until(lambda: one_slot.load() == (1, 0))
        if stream:
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    wait_until(lambda: one_slot.load() == (0, 0), seconds=20)
    assert one_slot.say(max_tokens=1)[1] == "length"


def test_a_full_queue_refuses_and_a_queued_client_that_leaves_frees_its_place(one_slot, stream):
    with endless_chat(one_slot, stream):
        wait_until(lambda: one_slot.load() == (1, 0))
        with endless_chat(one_slot, stream):
            wait_until(lambda: one_slot.load() == (1, 1))
            refused = one_slot.post("/v1/completions", prompt="Hi", stream=stream)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        wait_until(lambda: one_slot.load() == (1, 0), seconds=20)
    wait_until(lambda: one_slot.load() == (0, 0), seconds=20)
