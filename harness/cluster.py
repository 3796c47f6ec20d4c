"""A fleet of real processes with synthetic workers, and the Redis that it may share."""

import contextlib
import functools
import itertools
import signal

from corral.gateway.output.text import Decoder
from corral.model.tokenizer import load_tokenizer
from corral.workers.engines.synthetic import TEXT
from harness import models
from harness.api import Api
from harness.processes import CORRAL, Process, free_port, wait_until
from harness.programs import program

MODEL = models.SMOL


@functools.cache
def _tokenizer():
    return load_tokenizer(models.profile(MODEL).tokenizer)


def recited(tokens):
    """What a synthetic worker's answer of this length must be."""
    tokenizer = _tokenizer()
    return Decoder(tokenizer).decode(
        itertools.islice(itertools.cycle(tokenizer.encode(TEXT)), tokens)
    )


def redis_server(port):
    server = Process(
        "--port", port, "--bind", "127.0.0.1", "--save", "", program=[program("redis-server")]
    )
    server.wait_for("Ready to accept")
    return server


class Cluster(contextlib.ExitStack):
    """Every part can be killed and started again on its old port."""

    def __init__(self, controllers=1, redis=False, env=None, program=CORRAL):
        super().__init__()
        self.env, self.program = env, program
        self._redis_port = free_port() if redis else None
        self.redis_url = f"redis://127.0.0.1:{self._redis_port}" if redis else None
        self.redis_flags = [f"--redis={self.redis_url}"] if redis else []
        self._ports = [free_port() for _ in range(controllers)]
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        self.controllers = {}

    def __enter__(self):
        if self._redis_port:
            self.start_redis()
        for index in range(len(self._ports)):
            self.start_controller(index)
        return self

    def start(self, *arguments, program=None):
        process = Process(*arguments, env=self.env, program=program or self.program)
        return self.enter_context(process)

    def start_redis(self):
        self.redis = self.enter_context(redis_server(self._redis_port))

    def start_controller(self, index=0):
        self.controllers[index] = self.start(
            "controller", f"--port={self._ports[index]}", *self.redis_flags
        )

    def gateway(self, *flags, controller=None, key="unused", program=None):
        flags = [self._controller_flag(controller), *self.redis_flags, *flags]
        process = self.start("gateway", "--port=0", *flags, program=program)
        api = Api(process.wait_for(r"listens at (\S+)/v1")[1], "m", key)
        api.process = process
        return api

    def worker(
        self, *flags, controller=None, model=MODEL, engine="synthetic", name="m", program=None
    ):
        return self.start(
            "worker",
            model,
            f"--engine={engine}",
            f"--name={name}",
            self._controller_flag(controller),
            *flags,
            program=program,
        )

    def _controller_flag(self, index):
        return f"--controller={','.join(self.urls) if index is None else self.urls[index]}"


def ready(api, *workers):
    """Wait until the gateway can use these workers, and return them by id."""
    by_id = {worker.wait_for(r"Worker (\S+) serves")[1]: worker for worker in workers}
    wait_until(lambda: by_id.keys() <= {worker["id"] for worker in api.workers()})
    return by_id


def interrupted(api, workers, how=signal.SIGKILL, after=4, **fields):
    """Each answer's text and the usage, with a signal to its worker in the middle of the stream."""
    chunks = api.chat(stream=True, stream_options={"include_usage": True}, **fields)
    texts = [""] * fields.get("n", 1)
    for number, chunk in enumerate(chunks):
        if number == after:
            workers.pop(chunks.response.headers["x-corral-worker"]).popen.send_signal(how)
        for choice in chunk.choices:
            calls = "".join(call.function.arguments for call in choice.delta.tool_calls or ())
            texts[choice.index] += (choice.delta.content or "") + calls
    return texts, chunk.usage


def metric(api, name):
    lines = api.http.get("/metrics").raise_for_status().text.splitlines()
    return sum(
        float(line.rpartition(" ")[2])
        for line in lines
        if line.startswith((f"{name} ", f"{name}{{"))
    )
