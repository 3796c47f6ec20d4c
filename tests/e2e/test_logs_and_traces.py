"""A request's log line and its trace."""

import contextlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from corral.runtime.tracing import Tracer
from harness.cluster import Cluster, interrupted, ready, recited
from harness.processes import wait_until
from tests.support.forks import Forked

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SECRET = "flamingo"
CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def otlp_receiver():
    """Yield its URL and the spans that it has got, each with the name of its service."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            for sent in ExportTraceServiceRequest.FromString(body).resource_spans:
                service = attributes(sent.resource)["service.name"]
                spans.extend((service, span) for scope in sent.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def attributes(thing):
    def read(value):
        content = getattr(value, value.WhichOneof("value"))
        return [read(each) for each in content.values] if value.HasField("array_value") else content

    return {each.key: read(each.value) for each in thing.attributes}


def log_lines(api):
    lines = (json.loads(line) for line in api.process.output.splitlines() if line.startswith("{"))
    return [line for line in lines if line["message"] == "request"]


def test_a_moved_stream_has_one_trace_and_a_log_line_with_both_workers():
    with (
        otlp_receiver() as (url, spans),
        Cluster(env={"OTEL_EXPORTER_OTLP_ENDPOINT": url}, program=Forked) as cluster,
    ):
        workers, api = [cluster.worker(), cluster.worker()], cluster.gateway()
        workers = ready(api, *workers)
        ids = set(workers)
        api.client = api.client.with_options(
            default_headers={"traceparent": f"00-{TRACE}-{PARENT}-01"}
        )
        assert interrupted(api, workers, messages=SECRET, max_tokens=60)[0] == [recited(60)]
        (last,), (first,) = workers, ids - set(workers)
        line = api.process.wait_for(r" request (.*)")[1]
        workers[last].stop(), api.process.stop()  # Both send what they still have.

    fields = dict(word.split("=") for word in line.split())
    assert (fields["workers"], fields["worker"]) == (f"{first},{last}", last)
    assert (fields["finish_reason"], fields["completion_tokens"], fields["cached_tokens"]) == (
        "length",
        "60",
        "0",
    )
    assert int(fields["queue_ms"]) <= int(fields["ttft_ms"]) < int(fields["ms"])

    assert {span.trace_id.hex() for _, span in spans} == {TRACE} and SECRET not in str(spans)
    spans.sort(key=lambda each: each[1].start_time_unix_nano)
    assert [(service, span.name) for service, span in spans] == [
        ("corral-gateway", "chat m"),
        ("corral-gateway", "sequence"),
        ("corral-gateway", "sequence"),
        ("corral-worker", "generate"),
    ]
    request, lost, moved, worker = (span for _, span in spans)
    assert request.parent_span_id.hex() == PARENT and worker.parent_span_id == moved.span_id
    assert lost.parent_span_id == moved.parent_span_id == request.span_id
    assert (
        attributes(request).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "m",
            "gen_ai.request.max_tokens": 60,
            "gen_ai.usage.input_tokens": int(fields["prompt_tokens"]),
            "gen_ai.usage.output_tokens": 60,
            "gen_ai.response.finish_reasons": ["length"],
        }.items()
    )
    assert (
        attributes(lost).items() >= {"corral.worker.id": first, "error.type": "worker_lost"}.items()
    )
    tokens = [
        attributes(worker)[f"corral.sequence.{kind}_tokens"] for kind in ("resumed", "output")
    ]
    assert min(tokens) > 0 and sum(tokens) == 60


def test_the_wait_in_a_workers_queue_is_logged():
    with Cluster(program=Forked) as cluster:
        worker, api = (
            cluster.worker("--engine-arg=max_num_seqs=1"),
            cluster.gateway("--log-format=json"),
        )
        ready(api, worker)
        with api.chat(stream=True, max_tokens=50):
            api.say(max_tokens=1)
        wait_until(lambda: len(log_lines(api)) == 2)
        queued = min(log_lines(api), key=lambda line: line["completion_tokens"])
        assert queued["queue_ms"] > queued["ttft_ms"] / 2


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_SERVICE_NAME": "mine"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9", "OTEL_SDK_DISABLED": "true"},
        {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9", "OTEL_TRACES_EXPORTER": "none"},
    ],
)
def test_tracing_is_off_unless_it_is_asked_for(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert not Tracer("corral-gateway").is_on


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}
    }


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"temperature": SECRET}, "temperature", "temperature should be a valid number; it was …"),
        ({"temperature": [SECRET, {SECRET: 1}]}, "temperature", "temperature should"),
        ({"temperature": f'{SECRET} " \n' * 50}, "temperature", "temperature should"),
        (
            {"messages": [{"role": "user", "content": 4111111111}]},
            "messages[0].content",
            "it was …",
        ),
        (
            {
                "tools": [{"type": "function", "function": {"name": SECRET}}],
                "tool_choice": {"function": {"name": "x" * 100}},
            },
            "tool_choice",
            "tool_choice names …",
        ),
        ({"model": SECRET}, "model", "The model … is not served"),
        ({"messages": [{"role": SECRET, "content": SECRET}]}, "messages[0].role", "should be"),
        ({"messages": [{"role": "user", "content": f"{SECRET} " * 9000}]}, None, "leaves no room"),
        ({"logit_bias": {SECRET: 1}}, "logit_bias", "has the key …"),
        ({"structured_outputs": {"regex": f"({SECRET}"}}, "structured_outputs.regex", "regex"),
        (
            {"structured_outputs": {"grammar": f"start: {SECRET}"}},
            "structured_outputs.grammar",
            "grammar",
        ),
        (schema({"type": SECRET}), "response_format.json_schema.schema", "schema"),
        (schema({"$ref": f"#/{SECRET}"}), "response_format.json_schema.schema", "schema"),
    ],
)
def test_a_failure_is_logged_with_its_field_and_cause_but_no_text(
    scripted, caplog, fields, param, cause
):
    with caplog.at_level(logging.INFO, "corral"):
        scripted.post(CHAT, **{"messages": [{"role": "user", "content": "Hi"}]} | fields)
        (logged,) = wait_until(
            lambda: [each.fields for each in caplog.records if hasattr(each, "fields")]
        )
    assert logged.get("param") == param and cause in logged["cause"]
    assert logged.pop("model", "smol") == fields.get("model", "smol")  # A name is no user's text.
    assert SECRET not in str(logged) and "4111" not in logged["cause"]
