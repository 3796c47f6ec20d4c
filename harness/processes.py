"""Real `corral` processes on loopback."""

import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time

import httpx
import openai

CORRAL = [sys.executable, "-P", "-m", "corral"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    """Return the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(httpx.TransportError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)


def run(*arguments, env=None, program=CORRAL, **options):
    return subprocess.run(
        [*program, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | (env or {}),
        timeout=300,
        **options,
    )


class Process:
    def __init__(self, *arguments, env=None, program=CORRAL, cwd=None):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed on exit)
        self.popen = subprocess.Popen(
            [*map(str, program), *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def wait_for(self, pattern, seconds=300):
        def found():
            exited = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return wait_until(found, seconds)

    def stop(self, how=signal.SIGTERM):
        self.popen.send_signal(how)
        try:
            return self.popen.wait(60)
        finally:
            self.popen.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.popen.send_signal(signal.SIGCONT)
        self.stop()
        if error[0]:
            print(self.output[-5000:])
        self._log.close()


class Api:
    """A gateway, as its clients see it."""

    def __init__(self, url, model=None, key="unused"):
        self.url, self.model = url, model
        headers = {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(
            base_url=url,
            timeout=300,
            trust_env=False,
            verify=ssl.create_default_context() if "https" in url else False,
            headers=headers,
        )
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)

    def post(self, path, **body):
        return self.http.post(path, json={"model": self.model, **body})

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        response = self.post(path, **body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def chat(self, messages="Hi", stream=False, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(
            model=self.model,
            messages=messages,
            stream=stream,
            extra_body={"temperature": 0} | fields,
        )

    def complete(self, prompt, stream=False, **fields):
        return self.client.completions.create(
            model=self.model, prompt=prompt, stream=stream, extra_body={"temperature": 0} | fields
        )

    def say(self, messages="Hi", stream=False, **fields):
        """The answer's text and finish reason."""
        if not stream:
            choice = self.chat(messages, **fields).choices[0]
            return choice.message.content, choice.finish_reason
        choices = [chunk.choices[0] for chunk in self.chat(messages, stream=True, **fields)]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason

    def workers(self, state="ready"):
        return [w for w in self.http.get("/status").json()["workers"] if w["state"] == state]

    def load(self):
        workers = self.workers()
        return sum(w["running"] for w in workers), sum(w["waiting"] for w in workers)


@contextlib.contextmanager
def served(model, *flags, **options):
    with Process("serve", model, "--port=0", "--no-ui", *flags, **options) as process:
        url, name = process.wait_for(r"ready at (\S+)/v1 with (\S+)").groups()
        api = Api(url, name)
        api.process = process
        yield api
