"""Big requests and slow clients, against gateway processes with a cap on their memory."""

import base64
import contextlib
import json
import random
import resource
import select
import socket
import time
from urllib.parse import urlsplit

import httpx
import pytest
import trustme

from harness.api import Api
from harness.cluster import Cluster, ready, recited
from harness.processes import CORRAL, cpu_seconds, memory_growth, wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.forks import Forked
from tests.support.tiers import repeats

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS, MB = "/v1/chat/completions", "/v1/completions", 10**6
BLOCKS = {
    "chinese": "".join(random.Random(0).choices("的一是不了人我在有他这中大来上国", k=1000)),
    "base64": base64.b64encode(random.Random(0).randbytes(2250)).decode(),
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(program=Forked, env={"MALLOC_ARENA_MAX": "2"}) as cluster:
        cluster.only_worker = cluster.worker("--token-interval=0")
        yield cluster


@pytest.fixture(scope="module")
def api(cluster):
    flags = [
        "--header-timeout=2",
        "--body-timeout=2",
        "--send-timeout=5",
        "--api-key=unused",
        "--api-key=other",
    ]
    api = cluster.gateway(*flags, "--max-reply-tokens=600000", program=CORRAL)
    ready(api, cluster.only_worker)
    resource.prlimit(api.process.popen.pid, resource.RLIMIT_DATA, (2**30, 2**30))
    return api


def connect(api):
    return socket.create_connection(("127.0.0.1", urlsplit(api.url).port), timeout=60)


def head(size, key="unused"):
    return (
        f"POST /tokenlen HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
        f"content-length: {size}\r\n\r\n"
    ).encode()


def cpu_time(api):
    """Return a function that says how many seconds of CPU the gateway has used since."""
    before = cpu_seconds(api.process)
    return lambda: cpu_seconds(api.process) - before


def rest_of(connection):
    """What the gateway sends until it closes the connection."""
    received = b""
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(2**16):
            received += data
    return received


@pytest.mark.parametrize("kind", ["chinese", *repeats("base64")])
def test_a_prompt_of_30_mb_is_refused_from_a_lower_bound(api, kind):
    text = BLOCKS[kind] * 10_000
    for path, body in [
        (CHAT, {"messages": [user(text)]}),
        ("/v1/messages", {"messages": [user(text)], "max_tokens": 1}),
        ("/v1/responses", {"input": text}),
        (COMPLETIONS, {"prompt": text}),
        ("/v1/choose", {"prompt": text, "options": ["a"]}),
        ("/v1/choose", {"prompt": "a", "options": ["b", text]}),
    ]:
        growth = memory_growth(api.process)
        message = api.refusal(path, **body)["message"]
        assert "has at least" in message and "8192 tokens" in message
        assert growth() < 15 * 30 * MB


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_long_text_without_spaces_is_counted_exactly_in_15_times_its_size(api, kind):
    def reference(blocks):
        return len(models.chat_ids(models.SMOL, [user(BLOCKS[kind] * blocks)]))

    expected = reference(2) + 1998 * (reference(3) - reference(2))
    messages, growth = [user(BLOCKS[kind] * 2000)], memory_growth(api.process)
    if kind == "chinese":
        assert api.ok("/tokenlen", inputs=[messages])["results"][0]["count"] == expected
    else:
        reply = api.ok("/tokenize", messages=messages)
        assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"]) == expected
    assert growth() < 15 * 6 * MB


def test_a_reply_that_would_be_too_big_is_refused_before_any_work(api, stream):
    fields = {"prompt": [5] * 4000, "echo": True, "max_tokens": 1, "stream": stream}
    scored = api.refusal(COMPLETIONS, n=128, logprobs=20, **fields)["message"]
    assert "10752000" in scored and "2097152 (--max-reply-logprobs)" in scored
    echoed = api.refusal(COMPLETIONS, **fields | {"prompt": [[5] * 4000] * 2, "n": 128})["message"]
    assert "1024000 tokens" in echoed and "--max-reply-tokens" in echoed


def test_a_reply_that_grows_too_big_is_refused_unless_it_is_streamed(cluster):
    api = cluster.gateway("--max-reply-logprobs=4000")
    fields = {"n": 2, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "max_tokens": 100}
    assert "or for a stream" in api.refusal(CHAT, messages=[user("Hi")], **fields)["message"]
    chunks = [chunk.choices[0] for chunk in api.chat(stream=True, **fields)]
    streamed = [e for c in chunks if c.index == 1 and c.logprobs for e in c.logprobs.content]
    whole = api.chat(**fields | {"max_tokens": 95}).choices[1]
    assert whole.logprobs.content == streamed[:95] and len(streamed) == 100
    assert wait_until(lambda: api.load() == (0, 0))
    api.process.stop()


def test_a_big_echo_is_whole_and_the_same_when_streamed(api):
    prompt = "Flamingos 🦩 are pink. " * 400
    fields = {"n": 64, "echo": True, "max_tokens": 9}
    texts = [""] * 64
    for chunk in api.complete(prompt, stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [prompt + recited(9)] * 64
    assert [choice.text for choice in api.complete(prompt, **fields).choices] == texts


@pytest.mark.parametrize(
    ("value", "flag"),
    [
        (b"[" + b"300," * 7 * MB + b"1]", "--max-items"),
        (b"{" + b",".join(b'"%d":0' % key for key in range(600_000)) + b"}", "--max-fields"),
    ],
    ids=["items", "fields"],
)
def test_millions_of_values_are_refused_before_they_are_parsed(api, value, flag):
    growth = memory_growth(api.process)
    assert flag in api.http.post(CHAT, content=b'{"x":%b}' % value).json()["error"]["message"]
    assert growth() < 150 * MB


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/responses", lambda ones: {"include": ones}, "include[0]"),
        ("/v1/responses", lambda ones: {"input": ones}, "input[0]"),
        ("/v1/messages", lambda ones: {"messages": [user(ones)]}, "messages[0].content[0]"),
        (CHAT, lambda ones: {"messages": [], "tools": ones}, "tools[0]"),
        (
            CHAT,
            lambda ones: {"messages": [], "logit_bias": dict.fromkeys(range(400_000), "")},
            "logit_bias.0",
        ),
    ],
    ids=["include", "input", "content", "tools", "logit_bias"],
)
def test_a_million_wrong_values_are_refused_at_the_first(api, path, fields, param):
    growth = memory_growth(api.process)
    assert api.refusal(path, **fields([1] * MB))["message"].startswith(f"{param} should be")
    assert growth() < 150 * MB


def test_millions_of_values_in_a_calls_arguments_are_refused_before_they_are_parsed(api):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"a": [' + "[]," * 5 * MB + "1]}"}}
    growth = memory_growth(api.process)
    refusal = api.refusal(CHAT, messages=[{"role": "assistant", "tool_calls": [call]}, user("Hi")])
    assert "5000002 objects and lists" in refusal["message"]
    assert "--max-values" in refusal["message"] and growth() < 150 * MB


@pytest.mark.parametrize("lead", range(4))
def test_punctuation_in_a_string_is_no_value_wherever_the_body_is_sliced(api, lead):
    text = "a" * lead + '\\":[' * 600_000
    assert api.post("/tokenlen", inputs=["Hi"], comment=text).status_code == 200


def test_a_long_count_takes_turns_with_others_and_ends_when_its_client_leaves(api):
    tool = {"type": "function", "function": {"name": "f", "description": BLOCKS["base64"] * 30}}
    body = json.dumps({"inputs": [[user("Hi")]] * 10_000, "tools": [tool]}).encode()
    other, used = Api(api.url, "m", "other"), cpu_time(api)
    other.http.timeout = 30
    with connect(api) as connection:
        connection.sendall(head(len(body)) + body)
        wait_until(lambda: used() > 1)
        reply = other.ok("/tokenlen", inputs=["Hi"], comment=" " * len(body))
        assert reply["results"][0]["count"] == 1

    def is_idle():
        used = cpu_time(api)
        time.sleep(0.5)
        return used() < 0.05

    assert wait_until(is_idle)


def test_of_many_unused_template_variables_the_first_are_named(api):
    unused = {f"x{number}": 1 for number in reversed(range(100_000))}
    reply = api.post(CHAT, messages=[user("Hi")], max_tokens=1, chat_template_kwargs=unused)
    named = reply.headers["x-corral-ignored"].split(", ")
    assert named[:2] == ["chat_template_kwargs.x99999", "chat_template_kwargs.x99998"]
    assert named[-1] == "..."


def test_clients_that_stall_are_timed_out_and_one_that_idles_between_requests_is_not(api):
    silent, half_head, blank, half_body, idle = (connect(api) for _ in range(5))
    for connection in (blank, idle):
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b"200 OK" in connection.recv(2**16)
    blank.sendall(b"\r\n")
    half_head.sendall(head(10)[:40])
    half_body.sendall(head(10) + b"{")

    assert [rest_of(each) for each in (silent, half_head, blank)] == [b""] * 3
    refusal = rest_of(half_body)
    assert b" 408 " in refusal and b"--body-timeout" in refusal
    idle.sendall(b"GET /health HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
    assert b"200 OK" in rest_of(idle)


def test_a_client_that_reads_nothing_is_dropped(api):
    body = json.dumps({"prompt": "Flamingos " * 200_000, "with_pieces": True}).encode()
    with connect(api) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sendall(head(len(body)).replace(b"/tokenlen", b"/tokenize") + body)
        assert wait_until(lambda: "route=/tokenize status=499" in api.process.output)


def test_a_tls_handshake_that_never_comes_is_timed_out(cluster, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "cert.pem"
    )
    api = cluster.gateway(f"--tls-cert={tmp_path / 'cert.pem'}", "--header-timeout=1")
    with connect(api) as connection:
        connection.settimeout(30)  # The event loop's own limit is 60 seconds.
        assert rest_of(connection) == b""
    api.process.stop()


def test_endless_headers_are_refused(api):
    with connect(api) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * 100 * MB)


def test_a_connection_is_closed_after_a_bounded_number_of_pipelined_requests(api):
    body = b'{"inputs": ["Hi"]}'
    request, growth = head(len(body)) + body, memory_growth(api.process)
    with connect(api) as connection:
        connection.sendall(request * 200)
        replies = rest_of(connection).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200"] * 129
    assert b"connection: close" in replies[-1]
    with connect(api) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n" * 200_000)
        rest_of(connection)
    assert growth() < 20 * MB


def test_unfinished_bodies_hold_bounded_memory_and_leave_room_for_others(cluster):
    api = cluster.gateway("--api-key=unused", "--api-key=other", "--body-timeout=300")
    growth, other = memory_growth(api.process), Api(api.url, "m", "other")
    big = json.dumps({"inputs": ["Hi"]}).encode() + b" " * 30 * MB
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(api)) for _ in range(30)]
        for connection in connections:
            connection.sendall(head(len(big)) + big[:-1])
        refused = wait_until(lambda: select.select(connections, [], [], 0)[0][25:])
        assert len(refused) == 1 and b"--max-buffered-bytes" in refused[0].recv(2**16)
        assert growth() < 300 * MB
        assert api.say(max_tokens=3)[0] == recited(3)
        assert other.http.post("/tokenlen", content=big).status_code == 200
    assert wait_until(lambda: api.http.post("/tokenlen", content=big).is_success)
    api.process.stop()


def test_silent_connections_cannot_use_up_the_open_files(cluster):
    limited = ["sh", "-c", 'ulimit -Sn 64 && ulimit -Hn 256 && exec "$@"', "sh", *CORRAL]
    api = cluster.gateway("--header-timeout=300", program=limited)
    assert resource.prlimit(api.process.popen.pid, resource.RLIMIT_NOFILE) == (256, 256)
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(connect(api))
        assert httpx.get(f"{api.url}/health", timeout=60).status_code == 200
        assert api.say(max_tokens=3)[0] == recited(3)
    assert api.process.output.count("near the limit of 256 open files") == 1
    api.process.stop()
