"""What outlives a gateway that is killed, with real processes."""

import contextlib
import signal
import stat

import pytest

from harness.api import Api
from harness.cluster import Cluster, ready
from harness.job_chaos import run_job_chaos
from harness.processes import Process, run, wait_until
from tests.support import models
from tests.support.forks import Forked
from tests.support.lasting import sql


def test_a_batch_and_background_streams_come_through_repeated_kills(database):
    kills = run_job_chaos(database, lines=300, streams=20, stream_tokens=200, program=Forked)
    assert kills.pop("refusals") == 0 and min(kills.values()) >= 1


def test_quotas_usage_and_responses_survive_a_kill_with_no_set_up(tmp_path):
    keys, path = tmp_path / "keys.yaml", tmp_path / "data/corral/corral.db"
    key = run("key", "ann", "--keys", keys, "--requests=2/day", "--tokens=9000/day").stdout.strip()
    with Cluster(env={"XDG_DATA_HOME": str(tmp_path / "data")}, program=Forked) as cluster:
        worker, first = cluster.worker(), cluster.gateway("--keys", keys, key=key)
        ready(first, worker)
        stored = first.ok("/v1/responses", input="Hi", max_output_tokens=3)
        with first.chat(stream=True, max_tokens=8000):
            saved = "SELECT 1 FROM usage WHERE requests = 2 AND completion_tokens > 60"
            wait_until(lambda: sql(f"sqlite:///{path}", saved))
            files = [path.parent, *path.parent.iterdir()]
            assert [stat.S_IMODE(each.stat().st_mode) for each in files] == [0o700, *[0o600] * 3]
            first.process.stop(signal.SIGKILL)

        second = cluster.gateway("--keys", keys, key=key)
        refusal = second.post("/v1/responses", input="Hi")
        assert (refusal.status_code, refusal.headers["x-ratelimit-remaining-requests"]) == (
            429,
            "0",
        )
        assert (
            int(refusal.headers["x-ratelimit-remaining-tokens"])
            < 9000 - stored["usage"]["total_tokens"]
        )
        assert second.http.get(f"/v1/responses/{stored['id']}").json() == stored
        (row,) = second.http.get("/usage").json()["rows"]
        assert (row["key"], row["requests"]) == ("ann", 2) and row["completion_tokens"] > 60


@pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
def test_gateways_migrate_at_once_and_refuse_a_newer_schema(database):
    def gateway():
        flags = ["--port=0", "--tokenizer", models.SMOL, "--database", database]
        return Process("gateway", *flags, program=Forked)

    with contextlib.ExitStack() as stack:
        for process in [stack.enter_context(gateway()) for _ in range(4)]:
            api = Api(process.wait_for(r"listens at (\S+)/v1")[1])
            assert api.client.files.list().data == []
    sql(database, "UPDATE corral_version SET version_num = '99'")
    with gateway() as process:
        assert process.popen.wait(60) == 2
        assert (
            "schema 99, from a newer Corral" in process.output and "Traceback" not in process.output
        )
