"""A provider that answers with whatever chunks, faults and pauses it is told to."""

import contextlib
import json
import select
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

KEY = "sk-of-the-provider"
DONE = b"data: [DONE]\n\n"
CUT, HANG = object(), object()
"""As steps of a reply: dropping the connection, and silence until the client leaves."""


class Refusal(NamedTuple):
    status: int
    body: object
    headers: dict = {}


def chunk(finish=None, index=0, **delta):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def call(arguments, name=None, index=0, **more):
    piece = {"index": index, "function": {"name": name, "arguments": arguments}, **more}
    return chunk(tool_calls=[piece])


def usage(prompt=11, completion=2, **more):
    return {
        "choices": [],
        "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **more},
    }


def saying(*pieces, finish="stop"):
    texts = [chunk(content=piece) for piece in pieces]
    return [chunk(role="assistant", content=""), *texts, chunk(finish), usage(), DONE]


class MockProvider(ThreadingHTTPServer):
    """A reply is a `Refusal`, which may have the status 200, or a list of a stream's steps."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/v1"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.replies, self.requests, self.headers = deque(), [], []
        self.was_left = threading.Event()

    def will(self, *replies):
        self.replies.extend(replies)

    def entry(self, model="large-5", **more):
        """Return its entry in a policy's `hosted`."""
        return {"provider": {"url": self.url, "model": model, "key": "env:PROVIDER_KEY", **more}}

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        mock = self.server
        mock.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        mock.headers.append({name.lower(): value for name, value in self.headers.items()})
        reply = mock.replies.popleft() if mock.replies else saying("From ", "afar")
        with contextlib.suppress(ConnectionError):
            if isinstance(reply, Refusal):
                self._send_whole(reply)
            else:
                self._send_stream(reply)

    def _send_whole(self, reply):
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        headers = {"content-type": "application/json", "content-length": len(content)}
        self._begin(reply.status, headers | reply.headers)
        self.wfile.write(content)

    def _send_stream(self, steps):
        self._begin(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for step in steps:
            if step is HANG and select.select([self.connection], [], [], 60)[0]:
                self.server.was_left.set()
            if step is CUT or step is HANG:
                self.close_connection = True
                return
            data = step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass
