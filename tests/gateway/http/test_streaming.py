"""Tokens that go straight from the link to the client, and the ways back to the request's task."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading

import httpx
import openai
import pytest
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from corral.gateway.accounts.billing import Bill
from corral.gateway.output.answer import AnswerReader
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.tiers import repeats

WORDS = [f" {word}" for word in ("one", "two", "three", "four", "five", "six")]


@pytest.fixture
def paced(scripted):
    scripted.engine.will_say(*WORDS)
    scripted.engine.interval = 0.02
    return scripted


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": [user("Hi")]}),
        ("/v1/chat/completions", {"messages": [user("Hi")], "stop": "zzz", "logprobs": True}),
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/messages", {"messages": [user("Hi")]}),
    ],
)
def test_tokens_in_the_middle_go_to_the_socket_without_the_requests_task(
    scripted, monkeypatch, path, fields
):
    through_asgi, send = [], RequestResponseCycle.send

    async def spy(cycle, message):
        if cycle.scope["path"] == path:
            through_asgi.append(message.get("body", b""))
        await send(cycle, message)

    monkeypatch.setattr(RequestResponseCycle, "send", spy)
    engine, received = scripted.engine, b""
    engine.will_say(*WORDS)
    engine.stall_after = 1
    with scripted.http.stream("POST", path, json={"stream": True, **fields}) as response:
        chunks = response.iter_bytes()
        # Each token is made only when the last has arrived, so the gateway is never behind.
        for word in WORDS:
            while word.encode() not in received:
                received += next(chunks)
            engine.stall_after += 1
        list(chunks)
    sent = [word for word in WORDS if any(b'"%b"' % word.encode() in body for body in through_asgi)]
    assert sent == WORDS[:1]


def test_a_stop_string_ends_the_request_and_frees_the_worker(paced, stream):
    paced.engine.stall_after = 4
    assert paced.say(stream=stream, stop=" four") == (" one two three", "stop")
    assert wait_until(lambda: paced.load() == (0, 0))


def test_several_answers_keep_their_own_order(paced):
    texts = ["", "", ""]
    for chunk in paced.chat(stream=True, n=3, stop="five"):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [" one two three four "] * 3


def test_a_bug_in_one_answer_fails_that_request_and_not_the_link(paced, monkeypatch):
    feed, (worker,) = AnswerReader.feed, paced.workers()

    def broken(answer, output):
        assert answer.token_count < 3
        return feed(answer, output)

    with monkeypatch.context() as patch:
        patch.setattr(AnswerReader, "feed", broken)
        with pytest.raises(openai.InternalServerError, match="Its log has the cause"):
            paced.say()
    assert "corral_resumes_total 0.0" in paced.http.get("/metrics").text
    assert paced.say()[0] == "".join(WORDS)
    assert [each["id"] for each in paced.workers()] == [worker["id"]]


def test_every_gap_between_events_is_counted(stack):
    stack.add("smol", models.profile(models.SMOL)).will_say(*WORDS * 30)
    stack.engine.interval = 0.002
    events = len(list(stack.complete("Hi", stream=True, max_tokens=180)))
    name = "corral_time_between_tokens_seconds"
    counted = f'{name}_count{{model="smol"}} {events - 1}.0'
    assert wait_until(lambda: counted in stack.http.get("/metrics").text, 10)


@pytest.mark.parametrize("version", ["1.1", *repeats("1.0")])
def test_a_reader_that_stalls_is_paused_and_loses_nothing(stack, version):
    engine = stack.add("smol", models.profile(models.SMOL), context_length=10**6)
    engine.script = engine.tokenizer.encode(" internationalization") * 40_000
    body = json.dumps({"prompt": "Hi", "stream": True, "logprobs": 1})
    head = (
        f"POST /v1/completions HTTP/{version}\r\nconnection: close\r\ncontent-length: {len(body)}"
    )
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", httpx.URL(stack.url).port))
        reader.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: engine.cancelled)
        assert stack.complete("Hi", max_tokens=3).usage.completion_tokens == 3
        reply = http.client.HTTPResponse(reader)
        reply.begin()
        lines = [line for line in reply if line.startswith(b"data: {")]
    text = "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines)
    assert text == " internationalization" * 40_000


def test_a_request_ends_with_its_client_though_a_cancellation_is_swallowed(stack, monkeypatch):
    engine = stack.add("smol", models.profile(models.SMOL))
    engine.stall_after, body = 1, json.dumps({"prompt": "Hi"})
    is_waiting, open_bill = threading.Event(), Bill.open

    async def open_after_a_cancellation(*arguments):
        is_waiting.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        await open_bill(*arguments)

    monkeypatch.setattr(Bill, "open", open_after_a_cancellation)
    with socket.create_connection(("127.0.0.1", httpx.URL(stack.url).port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert is_waiting.wait(60)
    assert wait_until(lambda: engine.cancelled)


def test_a_client_that_leaves_is_noticed_with_another_request_waiting_behind(stack):
    engine = stack.add("smol", models.profile(models.SMOL))
    engine.stall_after, body = 1, json.dumps({"prompt": "Hi"})
    first = f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    with socket.create_connection(("127.0.0.1", httpx.URL(stack.url).port)) as client:
        client.sendall(f"{first}GET /health HTTP/1.1\r\n\r\n".encode())
        wait_until(lambda: engine.submits)
    assert wait_until(lambda: engine.cancelled) == {engine.submits[0].id}


def test_relayed_text_follows_the_role_whatever_it_and_the_models_name_hold(stack):
    text = '🦩 100%s "%d"\n鬱 %b done'
    stack.add("50%s", models.profile(models.SMOL)).will_say(text)
    stack.engine.interval, stack.model = 0.02, "50%s"
    *chunks, last = stack.chat(stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert {chunk.model for chunk in chunks} == {"50%s"}
    assert last.usage.completion_tokens == stack.chat().usage.completion_tokens
    assert (
        "".join(chunk.choices[0].text for chunk in stack.complete("Hi", stream=True, max_tokens=50))
        == text
    )


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_client_that_has_closed_its_sending_side_gets_a_finished_reply(scripted, version):
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", httpx.URL(scripted.url).port)) as client:
            client.sendall(f"GET /health HTTP/{version}\r\n\r\n".encode())
            client.shutdown(socket.SHUT_WR)
            assert client.makefile("rb").read().endswith(b'{"status":"ok"}')
