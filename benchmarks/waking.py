"""An unloaded model's first token, against a cold `corral serve`: python -m benchmarks.waking"""

import contextlib
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from benchmarks.rounds import in_turn
from harness import models
from harness.api import served

TARGET = 0.3
IDLE_SECONDS = 5


def wait_for_first_token(api):
    body = {"model": api.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert api.ok("/v1/chat/completions", **body)["usage"]["completion_tokens"] == 1


def cold(seed):
    began = time.perf_counter()
    with served(models.SMOL, "--engine=hf") as api:
        wait_for_first_token(api)
        return 1000 * (time.perf_counter() - began)


@contextlib.contextmanager
def unloaded(*, standby):
    section = {"model": models.SMOL, "engine": "hf", "replicas": {"min": 0, "max": 1}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fleet.yaml")
        path.write_text(yaml.safe_dump({"models": [section], "standby": standby}))
        with served(path) as api:
            if standby:
                api.process.wait_for("stands by")
            yield api


def wake(*, standby):
    with unloaded(standby=standby) as api:
        began = time.perf_counter()
        wait_for_first_token(api)
        return 1000 * (time.perf_counter() - began)


def print_idle_cost():
    with unloaded(standby=True) as api:
        family = psutil.Process(api.process.popen.pid).children()
        (process,) = [each for each in family if "standby" in each.cmdline()]
        starting = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        idling, memory = sum(process.cpu_times()[:2]) - starting, process.memory_full_info()
    print(f"\nThe standby process holds {memory.rss / 1e6:.0f} MB", end=", ")
    print(f"of which {(memory.rss - memory.shared) / 1e6:.0f} MB are not libraries' files")
    print(f"  CPU time: {starting:.1f} s to start, then {idling:.2f} s in {IDLE_SECONDS} s idle")


def main():
    cold(0)  # It downloads the weights, and fills the caches of files and bytecode for all alike.
    contenders = {
        "cold corral serve": cold,
        "wake": lambda seed: wake(standby=True),
        "wake, standby: false": lambda seed: wake(standby=False),
    }
    medians = in_turn("SmolLM2-135M, time to the first token", "ms", contenders)
    ratio = medians["wake"] / medians["cold corral serve"]
    print(f"  target: a wake of at most {TARGET}, {'met' if ratio <= TARGET else 'MISSED'}")
    print_idle_cost()


if __name__ == "__main__":
    main()
