"""The scheduler and the pipeline, over a stand-in for the model that checks every read."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.protocol.wire import Load, Sampling, Submit
from corral.workers.engines.hf.runner.pipeline import Pipeline
from corral.workers.engines.hf.scheduling.blocks import BlockPool
from corral.workers.engines.hf.scheduling.scheduler import Drafting, Scheduler
from corral.workers.engines.hf.scheduling.sequence import Sequence
from corral.workers.engines.hf.scheduling.slots import StateSlots
from corral.workers.sampling import sampler

VOCABULARY = 8


def next_token(tokens):
    return sum(tokens[-3:]) % 2


def logits_after(tokens):
    """They depend on the length too, so that a log-probability shows which row it came from."""
    return [(1 + len(tokens) / 99) * (token == next_token(tokens)) for token in range(VOCABULARY)]


class Model:
    """A runner in which a slot, or a state, holds the prefix that was computed into it."""

    def __init__(self, limits, is_hybrid):
        self.limits, self.is_hybrid = limits, is_hybrid
        self.slots, self.states, self.computed = {}, {}, 0

    def run(self, plan, previous):
        assert len(plan.counts) <= self.limits[0] and len(plan) <= self.limits[1]
        self.plan, self.computed = plan, self.computed + len(plan)
        ids, slots = plan.token_ids.tolist(), plan.slots.tolist()
        for row, choice in zip(plan.pending_rows, plan.pending_choices, strict=True):
            ids[row] = int(previous[choice])
        for source, target in plan.state_copies:
            self.states[target] = [] if source is None else self.states[source]

        self.prefixes = []
        for number, table in enumerate(plan.table_starts):
            start = plan.starts[number]
            prefix = self.slots[plan.slots_at(table, start - 1)] if start else []
            if self.is_hybrid:
                assert self.states[plan.state_slots[number]] == prefix
            for row in plan.rows(number):
                prefix = self.slots[slots[row]] = [*prefix, ids[row]]
                self.prefixes.append(prefix)
            if number not in plan.drafted:
                self.states[plan.state_slots[number]] = prefix
        for number, table in enumerate(plan.table_starts):
            whole = self.prefixes[plan.rows(number)[-1]]
            assert len(whole) == plan.span(number)[1]
            for position in range(len(whole)):
                assert self.slots[plan.slots_at(table, position)] == whole[: position + 1]
        logits = [logits_after(self.prefixes[row]) for row in plan.logit_rows]
        return torch.tensor(logits).view(-1, VOCABULARY)

    def keep(self, counts):
        for number, count in counts.items():
            kept = self.prefixes[self.plan.rows(number)[count - 1]]
            self.states[self.plan.state_slots[number]] = kept


class Simulation:
    def __init__(
        self,
        blocks=8,
        block_size=2,
        max_running=8,
        step_tokens=100,
        reuse_prefixes=True,
        snapshots=0,
        draft_tokens=0,
        overlaps=False,
        overhead=100,
        **drafting,
    ):
        self.pool = BlockPool(blocks, block_size)
        self.scheduler = Scheduler(
            self.pool,
            max_running=max_running,
            step_tokens=step_tokens,
            reuse_prefixes=reuse_prefixes or bool(snapshots),
            slots=StateSlots(max_running, snapshots) if snapshots else None,
            drafting=Drafting(draft_tokens, overhead, **drafting),
        )
        self.model = Model((max_running, step_tokens), is_hybrid=bool(snapshots))
        self.pipeline = Pipeline(self.scheduler, self.model, sampler, overlaps=overlaps)
        self.live, self.answers, self.endings = {}, {}, Counter()

    def add(self, prompt, max_tokens, score_from=None, stop_ids=frozenset()):
        number = len(self.answers) + 1
        greedy = Sampling(temperature=0)
        submit = Submit(prompt, max_tokens, number, stop_ids, greedy, score_from=score_from)
        self.live[number], self.answers[number] = Sequence(submit), []
        self.scheduler.add(self.live[number])
        return self.live[number]

    def end(self, number):
        self.scheduler.remove(self.live.pop(number))
        self.endings[number] += 1

    def step(self):
        for output in self.pipeline.advance(self.pipeline.schedule()):
            self.answers[output.id] += output.token_ids
            if output.finish:
                self._check(self.live[output.id])
                self.end(output.id)

    def _check(self, sequence):
        submit = sequence.submit
        prompt, answer = submit.prompt_ids, []
        while len(answer) < submit.max_tokens and submit.stop_ids.isdisjoint(answer):
            answer.append(next_token(prompt + answer))
        assert self.answers[submit.id] == answer
        expected = [
            torch.tensor(logits_after(prompt[:place])).log_softmax(0)[prompt[place]].item()
            for place in range(submit.score_from or len(prompt), len(prompt))
        ]
        assert [logprob.value for logprob in sequence.prompt_logprobs] == pytest.approx(expected)

    def finish(self):
        for _ in range(5000):
            if not self.live:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")


ADD = st.tuples(
    st.just("add"),
    st.lists(st.integers(0, 1), min_size=1, max_size=9),
    st.integers(0, 7),
    st.none() | st.integers(1, 9),
    st.frozensets(st.integers(0, 1), max_size=1),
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
    st.booleans(),
)
def test_no_block_leaks_or_is_misread_and_each_request_ends_once(
    actions, size, spare, running, budget, reuse, snapshots, drafts, overlaps
):
    simulation = Simulation(
        16 // size + spare, size, running, budget, reuse, snapshots, drafts, overlaps
    )
    for action, *arguments in actions:
        if action == "add":
            simulation.add(*arguments)
        elif action == "step":
            simulation.step()
        elif simulation.live:
            simulation.end(list(simulation.live)[arguments[0] % len(simulation.live)])
    simulation.finish()
    assert simulation.endings == Counter(range(1, len(simulation.answers) + 1))
    assert simulation.pool.available == simulation.pool.count
    assert simulation.scheduler.load.running == simulation.scheduler.load.waiting == 0


def test_sequences_that_arrive_together_compute_their_common_prefix_once():
    simulation = Simulation(blocks=20)
    for last in range(4):
        simulation.add([1, 2, 3, 4, 5, 6, last], 1)
    simulation.step()
    assert simulation.model.computed == 6 + 4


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
    assert drafted(8, most_sequences=7) == {0}
    assert drafted(8, lost_overlap=1) == {3}
    assert drafted(8, lost_overlap=3) == {0}


@pytest.mark.parametrize("draft_tokens", [0, 3, 7, 8])
def test_drafts_never_make_a_hybrid_miss_the_state_at_its_answers_end(draft_tokens):
    simulation = Simulation(blocks=99, block_size=8, snapshots=4, draft_tokens=draft_tokens)
    first = simulation.add([0] * 21, 150)
    simulation.finish()
    second = simulation.add([*first.tokens, 1], 1)
    simulation.finish()
    assert second.cached_tokens == 168


def test_an_overlapped_step_is_launched_before_the_last_one_is_read():
    simulation = Simulation(overlaps=True)
    sequence = simulation.add([1, 0], 3)
    progress = []
    while simulation.live:
        simulation.step()
        progress.append((simulation.model.computed, sequence.generated))
    # Nothing is computed for the last token, which no step needs.
    assert progress == [(2, 0), (3, 1), (4, 2), (4, 3)]
