"""What the released commit offered and stored works with today's code.

The released program itself makes the files and replies that are compared. Its Serve config is
deployed in `test_ray.py`, and its browser conversations are opened in `webui/test_chat.py`.
"""

import json
import re
import sys

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from harness.api import Api
from harness.cluster import Cluster, interrupted, metric, ready
from harness.processes import CORRAL, Process, call, wait_until
from harness.programs import ROOT
from harness.released import COMMIT
from tests.support import models
from tests.support.dialogues import (
    ANTHROPIC_TOOL,
    HISTORY,
    LAMP_CALL,
    RESPONSES_TOOL,
    TOOL,
    json_format,
    object_of,
    user,
)
from tests.support.forks import Forked
from tests.support.openai_spec import events_of
from tests.support.scripted import Stack

pytestmark = pytest.mark.slow

HI = [user("Hi")]
PRINT_FLAGS = """
import json, typer
from typing import Literal, get_args, get_origin
from corral.cli import app

def describe(param):
    kind = param.type_descriptor.annotation
    literals = [it for it in (kind, *get_args(kind)) if get_origin(it) is Literal]
    return {
        "takes": dict.fromkeys(get_args(literals[0])) if literals else str(kind),
        "default": repr(param.default),
        "is_flag": getattr(param, "is_flag", False),
        "repeats": param.multiple or param.nargs,
        "required": param.required,
        "variable": f"{command.context_settings['auto_envvar_prefix']}_{param.name.upper()}",
    }

commands = {}
for name, command in typer.main.get_command(app).commands.items():
    commands[name] = {flag: describe(param) for param in command.params for flag in param.opts}
print(json.dumps(commands))
"""
CLUSTER_FILE = """\
version: 1
controller: {replicas: 2}
gateway:
  port: 8443
  replicas: 2
  host: 0.0.0.0
  api_key: env:TEAM_KEY
  keys: keys.yaml
  routing: least-loaded
  cors_origin: [http://localhost:5173]
  max_inputs: 50
ui: {host: 0.0.0.0, port: 7861}
redis: env:REDIS_URL
models:
  - model: team/large
    name: large
    engine_args: {max_num_seqs: 128, enforce_eager: true}
    replicas: {min: 1, max: 4, target_requests: 8, upscale_seconds: 5, downscale_seconds: 60}
    cpus: 2
    gpus: 2
    accelerator_type: A10G
    max_context: 4096
  - model: ./small
    chat_template: llama-3
    tool_format: mistral
    stop_id: [1, 2]
    gpus: 0.5
    drain_seconds: 5
"""
# A request for each route that takes a body. Those with `stream` are sent both ways.
REQUESTS = [
    ("/v1/chat/completions", {"messages": HISTORY, "tools": [TOOL], "stream": None, "odd": 1}),
    ("/v1/chat/completions", {"messages": HI, "logprobs": True, "top_logprobs": 1, "n": 2}),
    ("/v1/chat/completions", {"messages": HI, "stop": "once", "stream": None}),
    ("/v1/chat/completions", {"messages": [{"role": "robot"}]}),
    ("/v1/chat/completions", {"messages": HI, "model": "other"}),
    ("/v1/completions", {"prompt": "Hi", "echo": True, "logprobs": 1, "stream": None}),
    ("/v1/responses", {"input": "Hi", "tools": [RESPONSES_TOOL], "stream": None}),
    ("/v1/responses/input_tokens", {"input": "Hi"}),
    ("/v1/messages", {"messages": HI, "tools": [ANTHROPIC_TOOL], "stream": None}),
    ("/v1/messages", {"messages": HI, "max_tokens": 0}),
    ("/v1/messages/count_tokens", {"messages": HI}),
    ("/v1/choose", {"prompt": "It is", "options": [" pink", " light blue"]}),
    ("/v1/embeddings", {"input": "Hi"}),
    ("/tokenize", {"messages": HI, "with_pieces": True}),
    ("/detokenize", {"tokens": [100, 200]}),
    ("/tokenlen", {"inputs": ["Hi", HI], "max_tokens": 10}),
    ("/api/v1/token_check", {"prompts": [{"prompt": "Hi"}]}),
]
RANDOM_ID = re.compile(r"(?<=[_-])[0-9a-f]{24,}")
TIME = re.compile(r'(?<=")(created|created_at|completed_at)":\d+')


def differences(old, new, place=""):
    """Where `new` lacks or changes a part of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(value, new.get(key, ...), f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif old != new:
        yield f"{place}: {old!r} is now {new!r}"


def comparable(response):
    """A reply without its random ids and times."""
    streamed = response.headers["content-type"].startswith("text/event-stream")
    text = json.dumps(events_of(response) if streamed else response.json(), separators=",:")
    return {
        "status": response.status_code,
        "header_names": dict.fromkeys(response.headers),
        "ignored": response.headers.get("x-corral-ignored"),
        "body": json.loads(TIME.sub(r'\1":0', RANDOM_ID.sub("", text))),
    }


@pytest.fixture(scope="module")
def gateways(released):
    """The released gateway and today's, in front of one scripted worker of today's."""
    with Stack() as new:
        engine = new.add("m", models.profile(models.SMOL))
        engine.will_say(f"<think>Hm.</think>At once 🦩{LAMP_CALL}")
        with Process("gateway", "--port=0", "--controller", new.controller, program=released) as it:
            old = Api(it.wait_for(r"listens at (\S+)/v1")[1], "m")
            wait_until(old.workers)
            yield old, new


def test_the_released_program_is_not_todays(released):
    printed = call(released[0], "-P", "-c", "import corral.gateway.app as it; print(it.__file__)")
    assert printed.startswith(str(released[0].parents[1]))


def test_every_command_keeps_its_flags_and_variables(released):
    old, new = (
        json.loads(call(python, "-P", "-c", PRINT_FLAGS))
        for python in (released[0], sys.executable)
    )
    assert len(old) == 15 and "--max-waiting" in old["serve"]
    assert list(differences(old, new)) == []


def test_every_route_keeps_its_methods_and_its_requests_fields(gateways):
    def operations(api):
        document = api.http.get("/openapi.json").json()

        def fields(operation):
            if "requestBody" not in operation:
                return [parameter["name"] for parameter in operation.get("parameters", ())]
            ((media_type, body),) = operation["requestBody"]["content"].items()
            schema = body["schema"]
            if "$ref" in schema:
                schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
            return [media_type, *schema["properties"]]

        return {
            path: {method: dict.fromkeys(fields(operation)) for method, operation in route.items()}
            for path, route in document["paths"].items()
        }

    old, new = map(operations, gateways)
    assert {path for path in old if "post" in old[path]} == {path for path, _ in REQUESTS}
    assert list(differences(old, new)) == []


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_a_request_gets_the_released_reply(gateways, path, body):
    assert list(differences(*(comparable(api.post(path, **body)) for api in gateways))) == []
    if "stream" in body:
        # How tokens are grouped into events depends on timing, so the answer comes in one step.
        gateways[1].engine.all_at_once = True
        old, new = (comparable(api.post(path, **body | {"stream": True})) for api in gateways)
        gateways[1].engine.all_at_once = False
        assert len(old["body"]) > 0 and list(differences(old, new)) == []


@pytest.mark.parametrize(
    "path", ["/v1/models", "/v1/models/m", "/health", "/ready", "/v1/responses/x", "/nothing"]
)
def test_a_page_gives_the_released_reply(gateways, path):
    assert list(differences(*(comparable(api.http.get(path)) for api in gateways))) == []


def test_the_status_keeps_its_fields_and_the_metrics_their_names_and_labels(gateways):
    def report(api):
        list(api.chat(stream=True))
        api.refusal("/v1/completions")
        families = text_string_to_metric_families(api.http.get("/metrics").text)
        status = api.http.get("/status").json()
        return {
            "models": status["models"],
            "worker_fields": dict.fromkeys(status["workers"][0]),
            "series": {
                f"{family.type} {sample.name} {sample.labels.get('le', '')}": sorted(sample.labels)
                for family in families
                for sample in family.samples
            },
        }

    old, new = map(report, gateways)
    assert len(old["series"]) > 30 and list(differences(old, new)) == []


@pytest.mark.parametrize("text", [CLUSTER_FILE, None], ids=["every section", "the example"])
def test_a_cluster_file_means_what_it_meant(released, tmp_path, text):
    path = tmp_path / "cluster.yaml"
    path.write_text(text or call("git", "show", f"{COMMIT}:deploy/cluster.yaml", cwd=ROOT))
    old, new = (yaml.safe_load(call(*it, "up", path, "--dry-run")) for it in (released, CORRAL))
    assert len(old["applications"]) >= 3 and list(differences(old, new)) == []


def test_keys_quotas_models_and_responses_outlast_an_upgrade(released, tmp_path):
    keys = f"--keys={tmp_path / 'keys.yaml'}"
    key = call(*released, "key", "ann", keys, "--model=m", "--requests=2/day", "--tokens=999/day")
    asked = {"input": "Hi", "max_output_tokens": 3}
    with Cluster(redis=True, program=released) as cluster:
        worker, old = cluster.worker(), cluster.gateway(keys, key=key.strip())
        ready(old, worker)
        stored, count = old.ok("/v1/responses", **asked), old.ok("/tokenize", messages=HI)
        for process in (worker, old.process, cluster.controllers[0]):
            process.stop()

        cluster.program = Forked
        newer_key = call(*CORRAL, "key", "bob", keys)
        cluster.start_controller()
        new = cluster.gateway(keys, key=key.strip())
        # No worker runs, so the model and its profile can only come from Redis.
        wait_until(lambda: new.http.get("/status").json()["models"])
        assert list(differences(count, new.ok("/tokenize", messages=HI))) == []
        assert new.http.get(f"/v1/responses/{stored['id']}").json() == stored
        ready(new, cluster.worker())
        following = new.ok("/v1/responses", **asked, previous_response_id=stored["id"])
        assert following["usage"]["input_tokens"] > stored["usage"]["total_tokens"]
        assert new.refusal("/v1/responses", 429, **asked)["code"] == "rate_limit_exceeded"
        assert new.http.get("/metrics").status_code == 403
        assert Api(new.url, "m", newer_key.strip()).ok("/v1/responses", **asked)


def test_released_and_new_workers_and_gateways_serve_together(released, tiny):
    requests = [
        {"max_tokens": 8, "temperature": 1, "seed": 3, "top_p": 0.9, "presence_penalty": 1},
        {"max_tokens": 8, "logit_bias": {"100": 5}, "min_tokens": 4, "logprobs": True},
        {"max_tokens": 40, "response_format": json_format(object_of(on={"type": "boolean"}))},
    ]
    # A released controller and one of today's, with both kinds of worker and gateway at each.
    with Cluster(controllers=2, program=Forked) as cluster:
        cluster.controllers[0].stop()
        cluster.program = released
        cluster.start_controller(0)
        both = (released, Forked)
        processes = [cluster.worker(model=tiny, engine="hf", program=it) for it in both]
        apis = [
            cluster.gateway("--routing=round-robin", controller=index, program=it)
            for index in range(2)
            for it in both
        ]
        workers = [ready(api, *processes) for api in apis][-1]

        for fields in requests:
            replies = [
                api.post("/v1/chat/completions", messages=HI, **{"temperature": 0} | fields)
                for api in apis
                for _ in workers
            ]
            served_by = [reply.headers["x-corral-worker"] for reply in replies]
            assert all(set(served_by[at : at + 2]) == workers.keys() for at in range(0, 8, 2))
            assert len({reply.json()["choices"][0]["message"]["content"] for reply in replies}) == 1
        choices = [api.ok("/v1/choose", prompt="It is", options=[" a", " b"]) for api in apis]
        assert [each["coverage"] for each in choices] == pytest.approx(
            [choices[0]["coverage"]] * 4, rel=1e-3
        )

        fields = requests[0] | {"max_tokens": 200, "ignore_eos": True}
        calm = apis[-1].say(**fields)[0]
        assert interrupted(apis[-1], workers, after=1, **fields)[0] == [calm]
        assert metric(apis[-1], "corral_resumes_total") == 1
