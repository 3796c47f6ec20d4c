from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.protocol.wire import Load, Logprob, Submit
from corral.workers.engines.hf.scheduling.blocks import BlockPool
from corral.workers.engines.hf.scheduling.scheduler import Drafting, Scheduler
from corral.workers.engines.hf.scheduling.sequence import Sequence
from corral.workers.engines.hf.scheduling.slots import StateSlots


class Simulation:
    """Stands in for the model: a slot, or a state, holds the prefix that was computed into it."""

    def __init__(
        self,
        blocks=8,
        block_size=2,
        max_running=8,
        step_tokens=100,
        reuse_prefixes=True,
        snapshots=0,
        draft_tokens=0,
        overhead=100,
    ):
        self.pool = BlockPool(blocks, block_size)
        self.state_slots = StateSlots(max_running, snapshots) if snapshots else None
        self.scheduler = Scheduler(
            self.pool,
            max_running=max_running,
            step_tokens=step_tokens,
            reuse_prefixes=reuse_prefixes or bool(snapshots),
            slots=self.state_slots,
            drafting=Drafting(draft_tokens, overhead),
        )
        self.limits = max_running, step_tokens
        self.slots, self.states, self.live, self.endings = {}, {}, [], Counter()
        self.added = self.computed = 0

    def add(self, prompt, max_tokens, score_from=None, **fields):
        self.added += 1
        self.live.append(
            Sequence(Submit(prompt, max_tokens, self.added, score_from=score_from, **fields))
        )
        self.scheduler.add(self.live[-1])
        return self.live[-1]

    def end(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)
        self.endings[sequence.submit.id] += 1

    def step(self):
        chunks = self.scheduler.schedule()
        assert bool(chunks) == bool(self.live)
        assert len(chunks) <= self.limits[0] and sum(map(len, chunks)) <= self.limits[1]
        self.computed += sum(map(len, chunks))
        for source, target in self.state_slots.take_copies() if self.state_slots else ():
            self.states[target] = [] if source is None else self.states[source]
        fed = {chunk: chunk.sequence.tokens[: chunk.start] + chunk.token_ids for chunk in chunks}
        for chunk in chunks:
            for position in range(chunk.start, chunk.end):
                self.slots[self._slot(chunk.sequence, position)] = fed[chunk][: position + 1]
        for chunk in chunks:
            sequence = chunk.sequence
            for position in range(chunk.end):
                assert self.slots[self._slot(sequence, position)] == fed[chunk][: position + 1]
            if self.state_slots:
                assert self.states[sequence.slot] == fed[chunk][: chunk.start]
            sequence.prompt_logprobs += [Logprob(position, []) for position in chunk.scored]
        for chunk in chunks:
            sequence, finish = chunk.sequence, None
            while chunk.completes and chunk.has_logits and not finish:
                finish = sequence.advance(sum(sequence.tokens[-3:]) % 2, []).finish
            sequence.computed += chunk.accepted
            self.states[sequence.slot] = fed[chunk][: sequence.computed]
            if finish:
                submit = sequence.submit
                scored = (
                    range(submit.score_from - 1, len(submit.prompt_ids) - 1)
                    if submit.score_from
                    else []
                )
                assert [logprob.value for logprob in sequence.prompt_logprobs] == list(scored)
                assert sequence.generated == submit.max_tokens
                self.end(sequence)

    def finish(self):
        for _ in range(5000):
            if not self.live:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def _slot(self, sequence, position):
        block, place = divmod(position, self.pool.block_size)
        return sequence.blocks[block], place


ADD = st.tuples(
    st.just("add"),
    st.lists(st.integers(0, 1), min_size=1, max_size=9),
    st.integers(0, 7),
    st.none() | st.integers(1, 9),
)
ACTIONS = st.lists(
    ADD | st.tuples(st.just("step")) | st.tuples(st.just("cancel"), st.integers(0, 9)),
    min_size=10,
    max_size=60,
)


@settings(max_examples=500)
@given(
    ACTIONS,
    st.sampled_from([1, 2, 4]),
    st.integers(0, 6),
    st.integers(1, 6),
    st.integers(1, 20),
    st.booleans(),
    st.sampled_from([0, 1, 6]),
    st.sampled_from([0, 3]),
)
def test_no_block_leaks_or_is_misread_and_each_request_ends_once(
    actions, size, spare, running, budget, reuse, snapshots, drafts
):
    simulation = Simulation(16 // size + spare, size, running, budget, reuse, snapshots, drafts)
    for action, *arguments in actions:
        if action == "add":
            simulation.add(*arguments)
        elif action == "step":
            simulation.step()
        elif simulation.live:
            simulation.end(simulation.live[arguments[0] % len(simulation.live)])
    simulation.finish()
    assert simulation.endings == Counter(range(1, simulation.added + 1))
    assert simulation.pool.available == simulation.pool.count
    assert simulation.scheduler.load.running == simulation.scheduler.load.waiting == 0


def test_sequences_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation(blocks=20)
    for last in range(4):
        simulation.add([1, 2, 3, 4, 5, 6, last], 1)
    simulation.step()
    assert simulation.computed == 6 + 4


def test_a_long_prompt_is_chunked_while_a_running_sequence_goes_on():
    simulation = Simulation(blocks=40, step_tokens=8)
    running = simulation.add([1], 10)
    simulation.step()
    long = simulation.add([0] * 30, 1)
    simulation.step()
    simulation.step()
    assert (running.generated, long.computed) == (3, 14)


def test_the_youngest_is_preempted_when_blocks_run_out():
    simulation = Simulation(blocks=4)
    old, young = simulation.add([1, 1, 1, 1], 4), simulation.add([0, 0, 0, 0], 4)
    simulation.step()
    simulation.step()
    assert (old.generated, young.generated) == (2, 1)
    assert simulation.scheduler.load == Load(running=1, waiting=1, preemptions=1)


def test_the_least_recently_used_prefix_is_evicted():
    simulation = Simulation(blocks=5)
    cached = []
    for first in (1, 2, 1, 3, 1, 2):
        sequence = simulation.add([first, 0, 0, 0, 0], 1)
        simulation.finish()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 4, 0, 4, 0]


def test_a_larger_batch_drafts_less_and_one_with_a_queue_drafts_nothing():
    def drafted(sequences, **limits):
        simulation = Simulation(blocks=999, step_tokens=999, draft_tokens=8, overhead=6, **limits)
        for _ in range(sequences):
            simulation.add([0] * 12, 20)
        simulation.step()
        return {len(chunk.draft) for chunk in simulation.scheduler.schedule()}

    assert drafted(1) == {8}
    assert drafted(8) == {3}
    assert drafted(40, max_running=64) == {0}
    assert drafted(2, max_running=1) == {0}


@pytest.mark.parametrize("draft_tokens", [0, 3, 7, 8])
def test_drafts_never_make_a_hybrid_miss_the_state_at_its_answers_end(draft_tokens):
    simulation = Simulation(blocks=99, block_size=8, snapshots=4, draft_tokens=draft_tokens)
    first = simulation.add([0] * 21, 150)
    simulation.finish()
    second = simulation.add([*first.tokens, 1], 1)
    simulation.finish()
    assert second.cached_tokens == 168
