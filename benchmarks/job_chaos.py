"""A batch and 200 background streams through repeated kills: python -m benchmarks.job_chaos"""

import tempfile

from harness.job_chaos import run_job_chaos
from harness.postgres import Postgres

with tempfile.TemporaryDirectory() as folder, Postgres() as postgres:
    for name, url in {
        "SQLite": f"sqlite:///{folder}/corral.db",
        "PostgreSQL": postgres.new_database(),
    }.items():
        kills = run_job_chaos(url, lines=2000, streams=200, stream_tokens=2000, pause=2)
        assert min(kills["gateways"], kills["workers"]) >= 2, f"The work ended too soon: {kills}"
        print(f"{name}: every result is whole and counted once, with {kills}", flush=True)
