"""A request's CPU time through a route, against its model's name: python -m benchmarks.routes"""

import copy

from benchmarks.gateway import PACE, compare, per_request
from harness.cluster import Cluster, ready
from harness.policies import publish
from harness.processes import wait_until

ROUTES = {"prod": {"to": {"m": 90, "v2": 10}, "fallback": ["hosted"]}}
HOSTED = {"hosted": {"provider": {"url": "http://127.0.0.1:9/v1", "model": "unused"}}}


def main():
    with Cluster() as cluster:
        direct = cluster.gateway()
        # One worker has both names, so that only the route differs.
        ready(direct, cluster.worker(PACE, "--name=v2"))
        publish(cluster.urls[0], routes=ROUTES, hosted=HOSTED)
        wait_until(lambda: direct.http.get("/v1/models/prod").is_success)
        routed = copy.copy(direct)
        routed.model = "prod"
        per_request(direct)  # The gateway learns the prompts' words.
        compare("a request by a route", per_request, routed, direct, "by name", rounds=21)


if __name__ == "__main__":
    main()
