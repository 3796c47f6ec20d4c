import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from corral.protocol.wire import Sampling, Submit
from corral.workers.sampling.history import TokenHistory
from corral.workers.sampling.noise import noise_keys, uniforms
from corral.workers.sampling.sampler import _least_kept, choose_tokens, sample
from tests.support.devices import CUDA

EVERY_SETTING = [
    Sampling(temperature=0, logit_bias={3: 4.0, 9: -1.0}, min_tokens=9),
    Sampling(seed=1, top_p=0.9, repetition_penalty=1.5),
    Sampling(seed=2**63, top_k=5, min_p=0.1, presence_penalty=1, frequency_penalty=0.5),
    Sampling(seed=3, temperature=0.7, logit_bias={1: 2.0}, frequency_penalty=2),
    Sampling(temperature=0),
]


def sequence(prompt=(0,), generated=(), stop_ids=(), **sampling):
    submit = Submit(list(prompt), 99, stop_ids=frozenset(stop_ids), sampling=Sampling(**sampling))
    return TokenHistory(submit, [*prompt, *generated])


def greedy(logits, **settings):
    return sample(torch.tensor([logits]), [sequence(temperature=0, **settings)])[0]


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2, "top_k": 4, "top_p": 0.7},
            [TopKLogitsWarper(4), TopPLogitsWarper(0.7)],
        ),
    ],
)
@pytest.mark.parametrize("seeded", [False, True])
def test_draws_follow_the_distribution_that_transformers_would_draw_from(settings, warpers, seeded):
    random.seed(0)
    logits, draws = torch.tensor([[1.0, 2.0, 0.0, 1.5, -1.0, 0.5]]), 6000
    scores = logits / settings.get("temperature", 1)
    for warper in warpers:
        scores = warper(None, scores)
    sequences = [sequence(seed=seed if seeded else None, **settings) for seed in range(draws)]
    counts = Counter(sample(logits.repeat(draws, 1), sequences).tolist())
    for token, probability in enumerate(scores.softmax(-1)[0].tolist()):
        assert counts[token] / draws == pytest.approx(probability, abs=0.025 if probability else 0)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 50, 300, 9999]), st.sampled_from([0, 0.3, 0.9, 1])),
        min_size=1,
        max_size=5,
    )
)
def test_each_row_of_a_batch_keeps_the_tokens_that_transformers_keeps(rows):
    logits = torch.randn(len(rows), 5000, dtype=torch.float64, generator=torch.manual_seed(0))
    probabilities = logits.softmax(-1)
    least = _least_kept(probabilities, [Sampling(top_k=k, top_p=p) for k, p in rows])
    for row, (top_k, top_p) in enumerate(rows):
        scores = TopPLogitsWarper(top_p)(
            None, TopKLogitsWarper(top_k or 5000)(None, logits[row : row + 1])
        )
        assert torch.equal(probabilities[row] >= least[row], scores[0].isfinite())


def test_repetition_penalty_counts_the_prompt_and_the_other_two_do_not():
    assert greedy([2.0, 1.5], repetition_penalty=1.5) == 1
    assert greedy([-1.0, -1.2], repetition_penalty=1.5) == 1
    assert greedy([2.0, 1.5], presence_penalty=2, frequency_penalty=2) == 0


def test_frequency_penalty_grows_with_the_count_and_presence_penalty_does_not():
    assert greedy([2.0, 1.5], generated=[0, 0], presence_penalty=0.3) == 0
    assert greedy([2.0, 1.5], generated=[0, 0], presence_penalty=0.6) == 1
    assert greedy([2.0, 1.5], generated=[0, 0], frequency_penalty=0.3) == 1


def test_min_tokens_holds_off_every_stop_id_even_against_a_bias():
    settings = {"stop_ids": [0, 1], "min_tokens": 2, "logit_bias": {1: 100}}
    assert greedy([3.0, 2.0, 1.0], generated=[2], **settings) == 2
    assert greedy([3.0, 2.0, 1.0], generated=[2, 2], **settings) == 1


def test_a_row_that_is_not_a_number_fails_alone():
    logits = torch.tensor([[torch.nan, 1.0], [0.0, 50.0]])
    assert sample(logits, [sequence(top_p=0.5), sequence()]).tolist() == [-1, 1]


def histories(settings, device):
    """Each has its tokens on the device, as in vLLM's model runner."""
    tokens = torch.tensor([4, 5, 1, 3, 3, 7, 1, 3, 8, 9], device=device)
    return [
        TokenHistory(Submit([4, 5], 99, stop_ids=frozenset([3]), sampling=each), tokens[: 4 + row])
        for row, each in enumerate(settings)
    ]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_each_row_of_a_mixed_batch_gets_what_it_gets_alone_on_a_cpu(device):
    for seed in range(20):
        logits = torch.randn(len(EVERY_SETTING), 12, generator=torch.manual_seed(seed))
        alone = [
            sample(row[None].clone(), [history]).item()
            for row, history in zip(logits, histories(EVERY_SETTING, "cpu"), strict=True)
        ]
        assert sample(logits.to(device), histories(EVERY_SETTING, device)).tolist() == alone


def test_choosing_reads_nothing_back_from_a_device():
    """A tensor on the meta device has no values, so any read would raise."""
    settings = [*EVERY_SETTING, Sampling(top_p=0.5)]
    logits = torch.empty(len(settings), 500, device="meta")
    assert choose_tokens(logits, dict(enumerate(histories(settings, "meta")))).shape == (
        len(settings),
    )


@pytest.mark.parametrize("device", [CUDA])
def test_choosing_never_waits_for_a_gpu(device):
    settings = [*EVERY_SETTING, Sampling(top_p=0.5)]
    logits, rows = torch.randn(len(settings), 50_000, device=device), histories(settings, device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = choose_tokens(logits, dict(enumerate(rows)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens[4] == logits[4].argmax()


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_keys_numbers_are_those_of_splitmix64(device):
    # The generator's first outputs for this seed, as its reference implementation gives them.
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    expected = [((output >> 41) + 0.5) / 2**23 for output in outputs]
    assert uniforms(torch.tensor([1234567], device=device), 4)[0].tolist() == expected


def test_seeds_places_and_tokens_have_numbers_that_are_unrelated():
    seeds, places = [0, 1, 2, 2**63, 2**64 - 1], range(6)
    sequences = [sequence(generated=[0] * place, seed=seed) for seed in seeds for place in places]
    rows = uniforms(torch.from_numpy(noise_keys(sequences)), 20_001)
    assert rows.min() > 0 and rows.max() < 1
    assert rows.mean(dim=1).tolist() == pytest.approx([0.5] * 30, abs=0.01)
    # Also by one token, or a later place would reuse an earlier one's numbers.
    correlations = torch.cat([rows[:, 1:], rows[:, :-1]]).corrcoef() - torch.eye(60)
    assert correlations.abs().max() < 0.03
