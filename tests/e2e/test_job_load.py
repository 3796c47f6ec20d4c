"""Jobs use only what live requests leave, and a busy, full or lost database loses nothing."""

import asyncio
import contextlib
import os
import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.api import Api
from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.bursts import send_at_once
from harness.cluster import Cluster, ready
from harness.processes import memory_growth, wait_until
from tests.support.forks import Forked
from tests.support.lasting import sql

PATH = "/v1/responses"
KEYS = "ann", "bob", "cat", "dan"


@pytest.fixture
def start(sqlite_url):
    """Starts a worker and a gateway, and returns a client for each of the keys."""
    with Cluster(program=Forked) as cluster:

        def start(*flags, worker=("--token-interval=0",), database=sqlite_url):
            keys = (f"--api-key={key}" for key in KEYS)
            ann = cluster.gateway(f"--database={database}", *keys, *flags, key="ann")
            ready(ann, cluster.worker("--drain-seconds=0", *worker))
            return ann, *(Api(ann.url, "m", key) for key in KEYS[1:])

        yield start


def upload(api, size):
    return api.http.post("/v1/files", files={"file": os.urandom(size)}, data={"purpose": "batch"})


def jobs_in(database):
    return sql(database, "SELECT count(*) FROM jobs")[0][0]


def test_a_burst_runs_just_what_was_accepted_while_another_key_goes_on(start, database):
    ann, bob, *_ = start("--max-jobs=100", database=database)
    body = {"model": "m", "input": "Hi", "max_output_tokens": 2, "background": True}
    with ThreadPoolExecutor(1) as pool:
        burst = pool.submit(asyncio.run, send_at_once(ann.url + PATH, "ann", [body] * 200))
        while not burst.done():
            assert upload(bob, 100).is_success and bob.say(max_tokens=1)
    statuses = [status for status, _ in burst.result()]
    assert set(statuses) <= {200, 429} and statuses.count(200) >= 100
    wait_until(lambda: not jobs_in(database), 120)
    assert ann.http.get("/usage").json()["rows"][0]["requests"] == statuses.count(200)


@pytest.mark.xdist_group("waiting")
def test_what_was_refused_while_the_database_was_locked_never_runs(start, sqlite_url, tmp_path):
    ann, *_ = start()
    body = {"model": "m", "input": "Hi", "max_output_tokens": 2, "background": True}
    with contextlib.closing(sqlite3.connect(tmp_path / "corral.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        # One of them is waiting for the lock when it is refused, and gets the lock afterwards.
        replies = asyncio.run(send_at_once(ann.url + PATH, "ann", [body] * 20))
    assert {status for status, _ in replies} == {503}
    accepted = ann.ok(PATH, **body)["id"]
    wait_until(lambda: not jobs_in(sqlite_url))
    assert sql(sqlite_url, "SELECT id FROM background_responses") == [(accepted,)]


def test_a_live_request_passes_its_own_keys_background_responses(start):
    ann, *_ = start(worker=["--engine-arg=max_num_seqs=4"])
    for _ in range(20):
        last = ann.ok(PATH, input="Hi", max_output_tokens=8000, background=True)
    wait_until(lambda: ann.load()[0] == 4)
    assert ann.say(max_tokens=2)[1] == "length"
    assert ann.http.get(f"{PATH}/{last['id']}").json()["status"] == "queued"


def test_a_small_batch_gets_its_turn_beside_three_busy_keys(start):
    worker = "--max-waiting=16", "--engine-arg=max_num_seqs=4", "--token-interval=0.001"
    ann, *busy = start(worker=worker)
    for api in busy:
        batch = start_batch(api.client, lines_of([chat_body("m", max_tokens=50)] * 5000))
        batch_when(api.client, batch, lambda now: now.request_counts.completed)

    small = start_batch(ann.client, lines_of([chat_body("m", max_tokens=50)] * 4))
    assert batch_when(ann.client, small).request_counts.completed == 4
    ran = [line for line in ann.process.output.splitlines() if "/v1/chat/completions" in line]
    places = [place for place, line in enumerate(ran) if small.id in line]
    assert len(places) == 4  # None was refused at first.
    assert places[-1] - places[0] < 30  # With equal turns, three others end between two of them.


def test_big_jobs_wait_for_memory_and_keep_no_other_key_waiting(start, sqlite_url):
    ann, bob, *_ = start(f"--max-buffered-bytes={2**25}", worker=[])
    padding = {"prompt_cache_key": "a" * 3_000_000}
    big = {"input": "Hi", "background": True, **padding}
    ann.ok(PATH, max_output_tokens=1, **big)
    wait_until(lambda: not jobs_in(sqlite_url))
    growth = memory_growth(ann.process)
    for _ in range(30):
        ann.ok(PATH, max_output_tokens=8000, **big)
    batch = start_batch(bob.client, lines_of([chat_body("m", max_tokens=1, **padding)] * 3))
    assert batch_when(bob.client, batch).request_counts.completed == 3
    assert sum(ann.load()) <= 1 and growth() < 30 * 3_000_000 * 1.5


def test_an_upload_that_fills_the_disk_is_undone(start, tmp_path):
    ann, *_ = start()
    kept = upload(ann, 2**21).json()["id"]
    room = 24 * 2**20
    resource.prlimit(ann.process.popen.pid, resource.RLIMIT_FSIZE, (room, room))
    for _ in range(2):
        assert upload(ann, 22 * 2**20).status_code == 503
        assert upload(ann, 6 * 2**20).is_success
    assert "is full" in ann.process.output
    assert ann.ok(PATH, input="Hi", max_output_tokens=1, background=True)
    assert len(ann.client.files.content(kept).content) == 2**21


def test_a_database_that_is_deleted_takes_no_more_uploads(start, tmp_path):
    ann, *_ = start()
    path, aside = tmp_path / "corral.db", tmp_path / "aside"
    path.rename(aside)
    assert upload(ann, 100).status_code == 503 and ann.say(max_tokens=1)
    assert "has been deleted or replaced" in ann.process.output and not path.exists()
    aside.rename(path)
    assert upload(ann, 100).is_success


def test_a_gateway_that_is_suspended_holds_no_lock(start, tmp_path):
    ann, *_ = start()
    start_batch(ann.client, lines_of([chat_body("m", max_tokens=1)] * 20_000))
    process = psutil.Process(ann.process.popen.pid)
    with contextlib.closing(sqlite3.connect(tmp_path / "corral.db", timeout=0)) as other:
        for _ in range(20):
            assert upload(ann, 100).is_success
            process.send_signal(signal.SIGTSTP)
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
            other.execute("BEGIN IMMEDIATE")
            other.rollback()
            process.send_signal(signal.SIGCONT)
