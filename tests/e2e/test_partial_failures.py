"""A smaller worker, a stuck worker and a bug in the gateway each end as well as they can."""

import json
import signal
import sys

import psutil
import pytest

from corral.gateway.output.answer import AnswerReader
from harness.cluster import Cluster, ready, recited
from harness.processes import wait_until
from tests.support.dialogues import user
from tests.support.forks import Forked

pytestmark = pytest.mark.slow

# On its first submit, it starts a child as vLLM does, and then waits without freeing the GIL.
STUCK = """
import ctypes, subprocess
from corral.cli import main
from corral.workers import sentinel
from corral.workers.engines.synthetic import SyntheticEngine

def hang(*_):
    print("Hanging with", subprocess.Popen(["sleep", "600"]).pid, flush=True)
    while True:
        libc.pthread_mutex_lock(mutex)

libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
SyntheticEngine.submit, sentinel._WHILE_SERVING = hang, 4
main()
"""
WITH_A_CORE = """
import subprocess
from corral.cli import main
from corral.workers.engines.synthetic import SyntheticEngine

async def start(engine, start=SyntheticEngine.start):
    core = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
    print("Core", core.pid, flush=True)
    await start(engine)

SyntheticEngine.start = start
print("Inherited", subprocess.Popen(["sleep", "600"]).pid, flush=True)
main()
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_stream_without_max_tokens_moves_to_a_smaller_context_and_ends_there():
    with Cluster(program=Forked) as cluster:
        api, large = cluster.gateway(), cluster.worker()
        ready(api, large)
        chunks = api.complete("Hi", stream=True, ignore_eos=True)
        large.popen.send_signal(signal.SIGSTOP)
        ready(api, cluster.worker("--max-context=500", "--token-interval=0"))
        large.popen.kill()
        choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == recited(499)
    assert choices[-1].finish_reason == "length"


def test_a_worker_that_hangs_with_the_gil_ends_with_its_engine_and_says_where():
    with Cluster(program=Forked) as cluster:
        api, stuck = cluster.gateway(), cluster.worker(program=[sys.executable, "-c", STUCK])
        ready(api, stuck)
        # Being suspended for longer than that is no hang.
        stuck.popen.send_signal(signal.SIGSTOP)
        wait_until(lambda: not api.workers())
        stuck.popen.send_signal(signal.SIGCONT)
        ready(api, stuck)

        cluster.worker("--token-interval=0", "--name=other").wait_for("serves")
        assert [api.say(max_tokens=3)[0] for _ in range(2)] == [recited(3)] * 2
        assert stuck.popen.wait(60) == -signal.SIGALRM
        assert "The worker hangs" in stuck.output and "in hang" in stuck.output
        child = int(stuck.wait_for(r"Hanging with (\d+)")[1])
        assert wait_until(lambda: has_ended(child))


def test_a_worker_that_is_killed_takes_its_engines_processes_along_and_no_others():
    with Cluster(program=Forked) as cluster:
        api, worker = cluster.gateway(), cluster.worker(program=[sys.executable, "-c", WITH_A_CORE])
        ready(api, worker)
        core = int(worker.wait_for(r"Core (\d+)")[1])
        # The sentinel has read the first beats once it is asleep.
        children = psutil.Process(worker.popen.pid).children()
        sentinel = next(each for each in children if "corral.workers.sentinel" in each.cmdline())
        wait_until(lambda: sentinel.status() == psutil.STATUS_SLEEPING)
        assert not has_ended(core)
        worker.popen.kill()
        assert wait_until(lambda: has_ended(core) and has_ended(sentinel.pid))
        inherited = psutil.Process(int(worker.wait_for(r"Inherited (\d+)")[1]))
        assert not has_ended(inherited.pid)
        inherited.kill()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [user("Hi")]}),
        ("/v1/messages", {"messages": [user("Hi")], "max_tokens": 50}),
        ("/v1/responses", {"input": "Hi"}),
    ],
)
def test_a_bug_in_mid_stream_sends_an_error_event_and_is_logged_as_ours(
    scripted, monkeypatch, caplog, path, body
):
    feed = AnswerReader.feed
    monkeypatch.setattr(
        AnswerReader, "feed", lambda self, out: feed(self, out) if self.token_count < 9 else 1 / 0
    )
    scripted.engine.will_say(*["a"] * 20)
    scripted.engine.interval = 0.01
    caplog.set_level("INFO")
    lines = scripted.post(path, stream=True, **body).text.splitlines()
    last = json.loads([line for line in lines if line.startswith("data:")][-1][5:])
    assert "Its log has the cause" in last.get("response", last)["error"]["message"]
    (record,) = wait_until(lambda: [each for each in caplog.records if each.msg == "request"])
    assert (record.fields["status"], record.fields["error"]) == (200, "internal_error")
    assert "ZeroDivisionError" in caplog.text
