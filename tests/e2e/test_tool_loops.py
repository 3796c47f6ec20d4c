"""A tool loop in each kind of format, through real processes and clients, with a worker killed."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import msgspec
import pytest

from harness.cluster import Cluster, metric
from harness.processes import wait_until
from tests.support.dialogues import call, calling, object_of, result, tool, user
from tests.support.families import KINDS, family
from tests.support.forks import Forked
from tests.support.reciting import Role
from tests.support.tiers import repeats

SCHEMA = object_of(body={"type": "string"}, pages={"type": "integer"})
ARGUMENTS = {"body": "007 is\n  one two three MIDDLE four 🦩", "pages": 7}
QUESTION, RESULT, ANSWER, THOUGHT = (
    [user("Take a note.")],
    "Saved as 41.",
    "It is saved.",
    "A note.",
)
TOOLS = [tool("note", SCHEMA, strict=True)]


def thought_of(name):
    return THOUGHT if family(name).habits.reasons else ""


def role(name, stalls):
    kin = family(name)
    turn = calling(call("call00000", "note", json.dumps(ARGUMENTS, ensure_ascii=False)), content="")
    calls = kin.reply(QUESTION, turn | {"reasoning": thought_of(name)}, TOOLS)
    history = [*QUESTION, turn, result("call00000", RESULT)]
    answer = kin.reply(history, {"role": "assistant", "content": ANSWER}, TOOLS)
    middle = len(kin.tokenizer.encode(calls.partition(" MIDDLE")[0])) if stalls else None
    encode = kin.tokenizer.encode
    return Role(kin.profile, encode(calls), RESULT.encode(), encode(answer), middle)


def openai_loop(api, name, on_arguments):
    fields = {"model": name, "tools": TOOLS, "reasoning_effort": "high"}
    with api.client.chat.completions.stream(messages=QUESTION, **fields) as events:
        for event in events:
            if event.type == "tool_calls.function.arguments.delta":
                on_arguments(event.arguments)
        message = events.get_final_completion().choices[0].message
    (made,) = message.tool_calls
    history = [*QUESTION, message.model_dump(), result(made.id, RESULT)]
    answer = api.client.chat.completions.create(messages=history, **fields).choices[0].message
    thought = getattr(message, "reasoning_content", "")
    return thought, json.loads(made.function.arguments), answer.content


def anthropic_loop(api, name, on_arguments):
    client = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0)
    fields = {"model": name, "max_tokens": 999, "thinking": {"type": "adaptive"}}
    fields["tools"] = [{"name": "note", "input_schema": SCHEMA}]
    with client.messages.stream(messages=QUESTION, **fields) as events:
        arguments = ""
        for event in events:
            if event.type == "input_json":
                on_arguments(arguments := arguments + event.partial_json)
        *thoughts, made = blocks = events.get_final_message().content
    outcome = {"type": "tool_result", "tool_use_id": made.id, "content": RESULT}
    history = [*QUESTION, {"role": "assistant", "content": blocks}, user([outcome])]
    (answer,) = client.messages.create(messages=history, **fields).content
    return "".join(block.thinking for block in thoughts), made.input, answer.text


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [KINDS[-2:], *repeats(KINDS[:-2])], ids=["qwen", "others"])
def test_a_worker_that_is_killed_in_the_middle_of_a_call_loses_nothing(kinds, tmp_path):
    loops = [(loop, name) for loop in (openai_loop, anthropic_loop) for name in kinds]
    in_mid_call = threading.Semaphore(0)

    def on_arguments(so_far):
        if so_far.endswith("three"):
            in_mid_call.release()

    with Cluster(program=Forked) as cluster, ThreadPoolExecutor(len(loops)) as pool:

        def start_workers(stalls):
            path = tmp_path / f"{stalls}.msgpack"
            path.write_bytes(msgspec.msgpack.encode({name: role(name, stalls) for name in kinds}))
            program = [sys.executable, "-m", "tests.support.reciting"]
            return cluster.start(cluster.urls[0], path, program=program)

        api, victim = cluster.gateway(), start_workers(stalls=True)
        wait_until(lambda: len(api.workers()) == len(kinds))
        running = [pool.submit(loop, api, name, on_arguments) for loop, name in loops]
        assert all(in_mid_call.acquire(timeout=120) for _ in loops)
        start_workers(stalls=False)
        wait_until(lambda: len(api.workers()) == 2 * len(kinds))
        victim.popen.kill()
        for (loop, name), outcome in zip(loops, running, strict=True):
            assert outcome.result() == (thought_of(name), ARGUMENTS, ANSWER), (loop, name)
        assert metric(api, "corral_resumes_total") == len(loops)
