"""What constraints and /v1/choose cost: python -m benchmarks.constraints"""

import statistics
import time

from benchmarks.load import STORY, tokens_per_second
from corral.bench.driver import prose
from harness.api import served
from harness.models import SMOL


def choose_seconds(api, options):
    start = time.perf_counter()
    api.ok(
        "/v1/choose",
        prompt=prose(450),
        options=[f" {prose(3).partition(' ')[2]} {i}" for i in range(options)],
    )
    return time.perf_counter() - start


with served(SMOL) as api:
    tokens_per_second(api, clients=2, rounds=1, fields={"guided_json": STORY})
    runs = [
        (
            tokens_per_second(api, 16, rounds=2),
            tokens_per_second(api, 16, rounds=2, fields={"guided_json": STORY}),
        )
        for _ in range(3)
    ]
    free, held = map(statistics.median, zip(*runs, strict=True))
    print(
        f"16 clients: {free:.0f} tokens/s free, {held:.0f} with a schema; ratio {held / free:.2f}"
    )

    runs = [(choose_seconds(api, 1), choose_seconds(api, 20)) for _ in range(9)]
    one, twenty = map(statistics.median, zip(*runs, strict=True))
    print(f"/v1/choose: {one:.2f} s for 1 option, {twenty:.2f} s for 20; ratio {twenty / one:.2f}")
