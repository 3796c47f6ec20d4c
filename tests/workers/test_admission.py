"""How many sequences of batches a worker runs."""

from types import SimpleNamespace

from corral.protocol.wire import Load, Submit
from corral.workers.admission import JobSequences

ROOMY = SimpleNamespace(is_full=False, load=Load())


def running(count, tokens=10):
    jobs = JobSequences(floor=1, max_waiting=256)
    for number in range(count):
        jobs.hold(Submit([0] * tokens, 1, id=number))
    started, _ = jobs.rebalance(0, ROOMY)
    for submit in started:
        jobs.note_output(submit.id)
    return jobs


def test_only_a_bounded_prefill_starts_at_once():
    assert (running(8).running, running(8, tokens=1024).running) == (8, 2)


def test_the_youngest_are_paused_down_to_a_quarter_of_the_live_ones():
    jobs = running(5)
    assert jobs.rebalance(12, ROOMY) == ([], [4, 3])
    assert jobs.rebalance(1, ROOMY) == ([], [2, 1])


def test_the_last_is_paused_only_for_a_live_one_that_waits():
    jobs = running(1)
    assert jobs.rebalance(1, SimpleNamespace(is_full=True, load=Load(2, 0))) == ([], [])
    assert jobs.rebalance(2, SimpleNamespace(is_full=True, load=Load(2, 1))) == ([], [0])


def test_none_starts_beside_a_live_prompt():
    jobs = running(0)
    jobs.hold(Submit([0], 1, id=7))
    assert jobs.rebalance(1, ROOMY, live_is_starting=True) == ([], [])
    assert len(jobs.rebalance(1, ROOMY)[0]) == 1
