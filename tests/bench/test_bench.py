"""`corral bench`. Its arithmetic is checked on given times, never on measured ones."""

import json

import pytest

from corral.bench.driver import Workload
from corral.bench.report import Sample, summarize
from harness.processes import free_port, run


def bench(api, *flags):
    result = run("bench", f"--url={api.url}", "--json", *flags)
    return result.returncode, json.loads(result.stdout)


def test_figures_come_from_the_requests_that_succeeded():
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    samples = [Sample(0, [wait, wait + 1, wait + 4], usage) for wait in range(1, 101)]
    samples += [Sample(1, [1000], None), Sample(0, [9999], usage, error="HTTP 429")]
    report = summarize(samples, seconds=10)
    assert (report["requests"], report["failures"]) == (101, {"HTTP 429": 1})
    assert (report["output_tokens_per_second"], report["requests_without_usage"]) == (50.1, 1)
    first, second = report["first_token_ms_by_turn"]
    assert first == {"p50": 50_000, "p90": 90_000, "p99": 99_000, "max": 100_000}
    assert second["p50"] == report["first_token_ms"]["max"] == 1_000_000
    assert report["between_tokens_ms"] == {"p50": 1000, "p90": 3000, "p99": 3000, "max": 3000}
    assert report["per_token_ms"]["max"] == 1000


def test_a_seed_repeats_the_prompts_and_no_two_begin_alike():
    first, again, other = (list(Workload("m", 50, seed=s).questions()) for s in (1, 1, None))
    assert first == again != other
    assert len({question[:20] for (question,) in first}) == 50
    assert {len(question.split()) for (question,) in first} == {42}


@pytest.mark.parametrize("pace", ["--clients=2", "--rate=50"])
def test_it_counts_what_the_server_did_and_sends_earlier_turns_back(scripted, pace):
    scripted.engine.submits.clear()
    code, report = bench(scripted, pace, "--chats=3", "--turns=2", '--fields={"top_k": 5}')
    submits = scripted.engine.submits
    assert (code, report["requests"], report["output_tokens"]) == (0, 6, 6 * 3)
    assert report["prompt_tokens"] == sum(len(submit.prompt_ids) for submit in submits)
    assert {submit.sampling.top_k for submit in submits} == {5}
    starts = [submit.prompt_ids + scripted.engine.script for submit in submits]
    assert sum(s.prompt_ids[: len(start)] == start for s in submits for start in starts) == 3


def test_the_table(scripted):
    result = run("bench", f"--url={scripted.url}/v1", "--chats=2")
    assert "2 requests in" in result.stdout
    assert all(word in result.stdout for word in ("p99", "to first token", "between tokens"))
    assert "2/2" in result.stderr


def test_failures_are_counted_by_cause(scripted):
    scripted.engine.fail_after = 1
    code, report = bench(scripted, "--chats=2", "--turns=3")
    assert (code, report["requests"], list(report["failures"].values())) == (1, 0, [2])
    assert "HTTP 404" in next(iter(bench(scripted, "--model=other")[1]["failures"]))
    scripted.engine.reset()
    scripted.engine.stall_after = 1
    assert "--timeout" in next(iter(bench(scripted, "--chats=1", "--timeout=0.2")[1]["failures"]))


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--clients=2", "--rate=1"], "one of them"),
        (["--rate=0"], "above 0"),
        (["--fields=[1]"], "not a JSON object"),
        ([], "No server answers"),
    ],
)
def test_bad_flags_get_a_plain_message(flags, says):
    result = run("bench", f"--url=127.0.0.1:{free_port()}", *flags)
    assert result.returncode == 2
    assert says in result.stderr
