"""A gateway as its clients see it, and `corral serve` as the quickest way to get one."""

import contextlib
import functools
import ssl

import httpx
import openai

from harness.processes import Process


class Api:
    """A gateway, as its clients see it."""

    keeps_connections = True

    def __init__(self, url, model=None, key="unused"):
        self.url, self.model, self._key = url, model, key
        headers = {"authorization": f"Bearer {key}"}
        self.http = httpx.Client(
            base_url=url,
            timeout=300,
            trust_env=False,
            verify=ssl.create_default_context() if "https" in url else False,
            headers=headers,
        )

    @functools.cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key, max_retries=0)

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
