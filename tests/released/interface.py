"""Describes today's flags, routes, metrics and replies in the form in which they are recorded."""

import contextlib
import json
import re
from array import array
from typing import Literal, get_args, get_origin

import typer
from prometheus_client.parser import text_string_to_metric_families

from corral.cli import app
from corral.protocol.wire import Output
from harness.batches import CHAT, batch_when, chat_body, lines_of
from harness.models import profile
from harness.processes import wait_until
from tests.released.models import make_model
from tests.support.dialogues import ANTHROPIC_TOOL, HISTORY, LAMP_CALL, RESPONSES_TOOL, TOOL, user
from tests.support.openai_spec import events_of
from tests.support.scripted import ScriptedEngine, Stack

_HI = [user("Hi")]
_RANKED = {"model": "reranker", "query": "Pink?", "documents": ["Snow", "A flamingo"]}
_KEPT_REASONING = {"store": False, "include": ["reasoning.encrypted_content"]}
_THINKING = {"max_tokens": 2000, "thinking": {"type": "adaptive", "display": "omitted"}}
# Those with `stream` are sent both ways.
_REQUESTS = {
    "a call": (CHAT, {"messages": HISTORY, "tools": [TOOL], "stream": None, "odd": 1}),
    "logprobs": (CHAT, {"messages": _HI, "logprobs": True, "top_logprobs": 1, "max_tokens": 2}),
    "a stop": (CHAT, {"messages": _HI, "stop": "once", "stream": None}),
    "two answers": (CHAT, {"messages": _HI, "n": 2}),
    "a wrong role": (CHAT, {"messages": [{"role": "robot"}]}),
    "an unknown model": (CHAT, {"messages": _HI, "model": "other"}),
    "a completion": ("/v1/completions", {"prompt": "Hi", "stop": "once", "stream": None}),
    "an echo": ("/v1/completions", {"prompt": "Hi", "echo": True, "logprobs": 1, "max_tokens": 2}),
    "a response": ("/v1/responses", {"input": "Hi", "tools": [RESPONSES_TOOL], "stream": None}),
    "kept reasoning": ("/v1/responses", {"input": "Hi", **_KEPT_REASONING}),
    "a response's count": ("/v1/responses/input_tokens", {"input": "Hi"}),
    "a message": ("/v1/messages", {"messages": _HI, "tools": [ANTHROPIC_TOOL], "stream": None}),
    "thinking": ("/v1/messages", {"messages": _HI, **_THINKING}),
    "no room": ("/v1/messages", {"messages": _HI, "max_tokens": 0}),
    "a message's count": ("/v1/messages/count_tokens", {"messages": _HI}),
    "a choice": ("/v1/choose", {"prompt": "It is", "options": [" pink", " light blue"]}),
    "an embedding": ("/v1/embeddings", {"model": "embedder", "input": "Hi"}),
    "a wrong kind": ("/v1/embeddings", {"input": "Hi"}),
    "a ranking": ("/v1/rerank", _RANKED | {"return_documents": True}),
    "tokens": ("/tokenize", {"messages": _HI, "with_pieces": True}),
    "text": ("/detokenize", {"tokens": [43, 76]}),
    "lengths": ("/tokenlen", {"inputs": ["Hi", _HI], "max_tokens": 10}),
    "a check": (
        "/api/v1/token_check",
        {"prompts": [{"model": "m", "prompt": "Hi", "max_tokens": 9}]},
    ),
}
_PAGES = ["/v1/models", "/v1/models/m", "/health", "/ready", "/v1/responses/x", "/nothing"]
_RANDOM_ID = re.compile(r'(?<=[_"-])[0-9a-f]{24,}')
_TIME = re.compile(r'("created"|_at"):(\d+|"[^"]*")')


class _PoolingEngine(ScriptedEngine):
    """Gives every input the same vector, which for a reranker is one logit."""

    vector = (0.0,)

    def _advance(self, submit, done):
        return Output(submit.id, embedding=array("f", self.vector).tobytes(), finish="stop")


@contextlib.contextmanager
def scripted_fleet(folder):
    """A gateway with an embedder, a reranker and the chat model `m`."""
    with Stack() as api:
        for name, vector in [("embedder", [0.5] * 4), ("reranker", [0.0])]:
            its_profile = profile(make_model(folder, name))
            engine = _PoolingEngine(its_profile, 4096)
            engine.vector = vector
            api.run(engine, name, its_profile)
        says = [f"<think>Hm.</think>At once 🦩{LAMP_CALL}"]
        api.add("m", profile(make_model(folder, "chat")), context_length=4096, says=says)
        yield api


def flags():
    """Words that describe each command's flags: the type or the choices, the default and so on."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        prefix = command.context_settings["auto_envvar_prefix"]
        for param in command.params:
            words = [*_values(param), f"default={param.default!r}".replace(" ", "")]
            words.append(f"{prefix}_{param.name.upper()}")
            words.append("required" if param.required else "optional")
            words.append("many" if param.multiple or param.nargs != 1 else "one")
            for flag in param.opts:
                found[f"{name} {flag}"] = " ".join(words)
    return found


def _values(param):
    if getattr(param, "is_flag", False):
        return ["switch"]
    kind = param.type_descriptor.annotation
    for each in (kind, *get_args(kind)):
        if get_origin(each) is Literal:
            return list(get_args(each))
    name = kind.__name__ if type(kind) is type else str(kind)
    return [re.sub(r"\w+\.| ", "", name)]


def routes(api):
    """The parameters of each route, and the media type and fields of its body."""
    document, found = api.http.get("/openapi.json").json(), {}
    for path, route in document["paths"].items():
        for method, operation in route.items():
            words = [parameter["name"] for parameter in operation.get("parameters", ())]
            for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
                schema = body["schema"]
                if "$ref" in schema:
                    schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
                words += [media_type, *schema["properties"]]
            found[f"{method.upper()} {path}"] = " ".join(words)
    return found


def metrics(api):
    """The type, labels and buckets of each of Corral's metrics."""
    list(api.chat(stream=True))
    api.refusal("/v1/completions")
    found = {}
    for family in text_string_to_metric_families(api.http.get("/metrics").text):
        if family.name.startswith("corral_"):
            words = [family.type]
            for sample in family.samples:
                words.append(f"labels={','.join(sorted(sample.labels))}")
                if "le" in sample.labels:
                    words.append(f"le={sample.labels['le']}")
            found[family.name] = " ".join(dict.fromkeys(words))
    return found


def replies(api):
    """The replies to a request of each kind, without their random ids and times."""
    found = {path: api.http.get(path) for path in _PAGES}
    for name, (path, body) in _REQUESTS.items():
        found[name] = api.post(path, **body)
        if "stream" in body:
            # How tokens are grouped into events depends on timing, so the answer comes in one step.
            api.engine.all_at_once = True
            found[f"{name}, streamed"] = api.post(path, **body | {"stream": True})
            api.engine.all_at_once = False
    found |= _replies_of_a_batch(api)
    comparable = {name: _comparable(response) for name, response in found.items()}
    wait_until(lambda: api.load() == (0, 0))
    status = api.http.get("/status").json()
    worker_fields = dict.fromkeys(status["workers"][0])
    return comparable | {"/status": {"models": status["models"], "worker": worker_fields}}


def _replies_of_a_batch(api):
    lines = lines_of([chat_body("m", max_tokens=2)])
    file = api.http.post("/v1/files", files={"file": ("a.jsonl", lines)}, data={"purpose": "batch"})
    file_id = file.json()["id"]
    asked = {"input_file_id": file_id, "endpoint": CHAT, "completion_window": "24h"}
    batch = api.http.post("/v1/batches", json=asked)
    ended = batch_when(api.client, api.client.batches.retrieve(batch.json()["id"]))
    return {
        "a file": file,
        "a batch": batch,
        "a batch's result": api.http.get(f"/v1/files/{ended.output_file_id}/content"),
        "a deleted file": api.http.delete(f"/v1/files/{file_id}"),
    }


def _comparable(response):
    streamed = response.headers["content-type"].startswith("text/event-stream")
    text = json.dumps(events_of(response) if streamed else response.json(), separators=",:")
    return {
        "status": response.status_code,
        "header_names": dict.fromkeys(response.headers),
        "ignored": response.headers.get("x-corral-ignored"),
        "body": json.loads(_TIME.sub(r"\1:0", _RANDOM_ID.sub("", text))),
    }
