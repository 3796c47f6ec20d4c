"""How much of Codex CLI's prompts is cached, with Granite: python -m benchmarks.codex"""

import tempfile
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from harness.agents import Agents
from harness.api import served
from harness.models import GRANITE

TURNS = [
    ["What is the capital of France? Answer in one word, and call no tool."],
    ["resume", "--last", "And that of Italy?"],
]


def tokens_so_far(api):
    """Return the prompt tokens that the gateway has served, and how many of them were cached."""
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    samples = [s for each in families for s in each.samples if s.name == "corral_tokens_total"]
    return [
        sum(s.value for s in samples if kind in s.labels.values()) for kind in ("prompt", "cached")
    ]


for with_catalog in (False, True):
    print("With Corral's catalog:" if with_catalog else "With Codex's defaults:")
    with served(GRANITE) as api, tempfile.TemporaryDirectory() as folder:
        agents, before = Agents(api, Path(folder)), [0, 0]
        for number, arguments in enumerate(TURNS, 1):
            start = time.monotonic()
            events = agents.codex(*arguments, with_catalog=with_catalog)
            seconds, after = time.monotonic() - start, tokens_so_far(api)
            prompt, cached = (now - then for now, then in zip(after, before, strict=True))
            print(
                f"  turn {number}: {cached:.0f} of {prompt:.0f} prompt tokens cached "
                f"({cached / prompt:.1%}), {seconds:.0f} s: {events[-2]['item']['text']!r}"
            )
            before = after
