"""A batch and background streams, while their two gateways and their workers are killed."""

import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from harness.batches import ENDED, chat_body, lines_of, results_in, start_batch
from harness.cluster import Cluster, ready, recited
from harness.processes import CORRAL

_LINE_TOKENS = 40


def run_job_chaos(database, *, lines, streams, stream_tokens, program=CORRAL, pause=1.0):
    """Kill a process every `pause` seconds until all work has ended. Assert that none is lost."""
    flags, chance = [f"--database={database}", "--lease-seconds=2"], random.Random(0)
    # The clients begin together. Beside those that already parse events, starting the other threads
    # can take as long as the streams do, and leave nothing to interrupt.
    together = threading.Barrier(streams + 1, timeout=60)
    with (
        Cluster(program=program) as cluster,
        ThreadPoolExecutor(streams + 1, initializer=together.wait) as threads,
    ):
        workers = [cluster.worker("--min-batch-sequences=32") for _ in range(2)]
        gateways = [cluster.gateway(*flags) for _ in range(2)]
        for gateway in gateways:
            ready(gateway, *workers)

        bodies = [chat_body("m", f"Line {n}", max_tokens=_LINE_TOKENS) for n in range(lines)]
        batch = start_batch(gateways[0].client, lines_of(bodies))
        asked = {"model": "m", "input": "Hi", "max_output_tokens": stream_tokens}
        ids = [
            gateways[n % 2].client.responses.create(**asked, background=True).id
            for n in range(streams)
        ]
        refusals = []
        following = [threads.submit(_follow, gateways, each, refusals) for each in ids]
        waiting = threads.submit(_wait_for_batch, gateways, batch.id, refusals)

        kills = {"gateways": 0, "workers": 0}
        for turn in itertools.count():
            time.sleep(pause * chance.uniform(0.5, 1.5))
            if all(each.done() for each in (*following, waiting)):
                break
            index, kind = turn // 2 % 2, ("gateways", "workers")[turn % 2]
            kills[kind] += 1
            if kind == "gateways":
                gateways[index].process.stop(signal.SIGKILL)
                gateways[index] = cluster.gateway(*flags)
            else:
                workers[index].stop(signal.SIGKILL)
                workers[index] = cluster.worker("--min-batch-sequences=32")
                ready(gateways[index], workers[index])

        api = gateways[0]
        used = _check_batch(api.client, waiting.result(), lines)
        for response_id, followed in zip(ids, following, strict=True):
            used.append(_check_stream(api.client, response_id, followed.result()[0], stream_tokens))
        (row,) = api.http.get("/usage").json()["rows"]
        counted = [row["requests"], row["prompt_tokens"], row["completion_tokens"]]
        assert counted == [lines + streams, *map(sum, zip(*used, strict=True))]
    reconnections = sum(each.result()[1] for each in following)
    return kills | {"reconnections": reconnections, "refusals": len(refusals)}


def _any_client(gateways, seconds=1200):
    """Yield the client of one gateway after another, for as long as a run may take."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield random.choice(gateways).client
        time.sleep(0.2)
    raise TimeoutError


@contextlib.contextmanager
def _may_be_away(refusals):
    """Let a call fail as those do that a client tries again, and note each 503."""
    try:
        yield
    except (openai.APIConnectionError, httpx.TransportError):
        pass
    except openai.InternalServerError as error:
        if error.status_code != 503:
            raise
        refusals.append(error)


def _follow(gateways, response_id, refusals):
    """Return a response's events, and how often its stream had to be opened again."""
    events = []
    for attempt, client in enumerate(_any_client(gateways)):
        after = events[-1].sequence_number if events else openai.omit
        with _may_be_away(refusals):
            for event in client.responses.retrieve(response_id, stream=True, starting_after=after):
                events.append(event)
            return events, attempt
    raise AssertionError


def _wait_for_batch(gateways, batch_id, refusals):
    for client in _any_client(gateways):
        with _may_be_away(refusals):
            if (batch := client.batches.retrieve(batch_id)).status in ENDED:
                return batch
    raise AssertionError


def _check_batch(client, batch, lines):
    """Assert that each line has one whole result. Return each one's prompt and answer tokens."""
    assert results_in(client, batch.error_file_id) == []
    results = results_in(client, batch.output_file_id)
    assert [each["custom_id"] for each in results] == list(map(str, range(lines)))
    bodies = [each["response"]["body"] for each in results]
    assert {body["choices"][0]["message"]["content"] for body in bodies} == {recited(_LINE_TOKENS)}
    used = [(body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]) for body in bodies]
    assert (batch.status, batch.request_counts.completed) == ("completed", lines)
    assert batch.usage.total_tokens == sum(map(sum, used))
    return used


def _check_stream(client, response_id, events, tokens):
    """Assert that no event was lost, repeated or changed. Return the response's tokens."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events == list(client.responses.retrieve(response_id, stream=True))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    response = client.responses.retrieve(response_id)
    assert text == response.output_text == recited(tokens), response.error
    assert events[-1].response == response and response.usage.output_tokens == tokens
    return response.usage.input_tokens, tokens
