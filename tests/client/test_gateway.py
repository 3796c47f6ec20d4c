import asyncio

import pytest

from corral.client.errors import ConnectionBroken, UnexpectedReply, Unreachable
from corral.client.gateway import GatewayClient


def reply(status, body, headers=""):
    return f"HTTP/1.1 {status}\r\n{headers}content-length: {len(body)}\r\n\r\n{body}"


def call(answer, prefix="http://", requests=None):
    """Call a server that sends `answer` and hangs up, and note its request in `requests`."""

    async def serve(reader, writer):
        request = await reader.read(65536)
        if requests is not None:
            requests.append(request)
        writer.write(answer.encode())
        writer.close()

    async def connect_and_call():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            async with GatewayClient(f"{prefix}127.0.0.1:{port}", "key") as client:
                return await client.call("/status")

    return asyncio.run(connect_and_call())


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n", "stopped before"),
        ("SSH-2.0-OpenSSH\r\n", "is not valid HTTP"),
    ],
)
def test_a_broken_reply_is_explained_in_plain_words(answer, words):
    with pytest.raises(ConnectionBroken, match=f"broke: the reply {words}"):
        call(answer)


def test_a_tls_failure_gives_its_reason_first():
    with pytest.raises(Unreachable, match=r"failed: \[SSL"):
        call(reply("400 Bad Request", ""), "https://")


@pytest.mark.parametrize(("error", "reason"), [('"no route"', "no route"), ("null", "Not Found")])
def test_another_kind_of_servers_error_points_to_the_url(error, reason):
    with pytest.raises(UnexpectedReply, match="Check --url") as caught:
        call(reply("404 Not Found", f'{{"error": {error}}}'))
    assert caught.value.failure == f"HTTP 404: {reason}"


def test_a_long_header_is_read():
    assert call(reply("200 OK", "{}", f"set-cookie: a={'b' * 20_000}\r\n")) == {}


def test_a_login_in_the_url_outranks_the_key():
    requests = []
    assert call(reply("200 OK", "{}"), "http://u:p@", requests) == {}
    assert b"Basic dTpw" in requests[0] and b"Bearer" not in requests[0]
