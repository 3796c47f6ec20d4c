"""`corral bench` as a function."""

import time

import uvloop

from corral.bench.driver import Workload, drive
from corral.bench.report import summarize
from corral.client.gateway import GatewayClient

# One long string, so that hardly a token is forced and every step needs a mask.
STORY = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 1000}},
    "required": ["story"],
    "additionalProperties": False,
}


def measure(api, fields=None, **workload):
    """Unless `fields` are given, every answer is exactly `max_tokens` long."""
    work = Workload(api.model, fields=fields or {"ignore_eos": True}, **workload)
    samples, start = [], time.perf_counter()
    client = GatewayClient(
        api.url, connect_seconds=300, silence_seconds=300, keep_alive=api.keeps_connections
    )
    uvloop.run(drive(client, work, samples.append))
    report = summarize(samples, time.perf_counter() - start)
    assert not report["failures"], report["failures"]
    return report


def tokens_per_second(api, clients, rounds, **options):
    """By default, about 80 prompt tokens that differ for each request, and 64 greedy tokens."""
    report = measure(api, clients=clients, chats=clients * rounds, **options)
    return report["output_tokens_per_second"]
