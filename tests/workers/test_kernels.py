"""Each Triton kernel against the formula that it stands for."""

import itertools

import pytest
import torch

from corral.protocol.wire import Sampling, Submit
from corral.workers.engines.device import Card
from corral.workers.engines.hf.attention.torch_backend import TorchBackend
from corral.workers.engines.hf.attention.triton_backend import TritonBackend
from corral.workers.engines.hf.models import matmul
from corral.workers.sampling import sampler, triton_sampler
from corral.workers.sampling.history import TokenHistory
from tests.support.attention import Attention, error, tolerance
from tests.support.devices import TRITON, TRITON_DTYPES

# On the first no programs share a tile, and on the second several do.
CARDS = [Card("small", 0, processors=0, shared_memory=0), Card("large", 0, 4, shared_memory=0)]


def on_triton(attention, card, is_invariant):
    return TritonBackend([attention.layer], attention.cache, card, is_invariant=is_invariant)


KINDS = {
    "one head for each": {"heads": (2, 2), "sizes": (64, 64)},
    "seven share one": {"heads": (7, 1), "sizes": (128, 128), "block_size": 5},
    "more than a tile share one": {"heads": (20, 1), "sizes": (80, 80), "block_size": 1},
    "a window and a soft cap": {"heads": (2, 1), "sizes": (256, 256), "window": 70, "softcap": 3},
    "a window and sinks": {"heads": (8, 1), "sizes": (64, 64), "window": 33, "sinks": True},
    "smaller values": {"heads": (3, 1), "sizes": (192, 128), "block_size": 32, "sinks": True},
}


@pytest.mark.parametrize(("device", "dtype"), TRITON_DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_attention_follows_the_formula_for_prompts_drafts_and_single_tokens(kind, device, dtype):
    attention = Attention([290, 21, 300, 260, 1], device, dtype, **KINDS[kind])
    spans = [(0, 270, 290), (1, 0, 21), (2, 299, 300), (3, 253, 260), (4, 0, 1)]
    expected = torch.cat([attention.formula(*span) for span in spans])
    small, large = CARDS
    for backend, padding in [
        (on_triton(attention, small, is_invariant=False), 3),
        (on_triton(attention, large, is_invariant=False), 0),
        (on_triton(attention, large, is_invariant=True), 0),
        (TorchBackend(torch.device(device)), 0),
    ]:
        # torch rounds the scores themselves where it caps them.
        limit = tolerance(dtype) * (2 if isinstance(backend, TorchBackend) else 1)
        assert error(attention.run(backend, spans, padding), expected) < limit


@pytest.mark.parametrize(("device", "dtype"), TRITON_DTYPES)
@pytest.mark.parametrize(
    ("length", "settings"), [(8460, {}), (780, {"window": 300, "sinks": True})], ids=str
)
def test_a_tokens_attention_has_the_same_bits_in_any_chunk_and_batch(
    length, settings, device, dtype
):
    """The longer sequence has more segments than there are lanes."""
    attention = Attention([length, 40], device, dtype, (4, 1), (64, 64), **settings)
    small, large = (on_triton(attention, card, is_invariant=True) for card in CARDS)
    in_a_prompt = attention.run(small, [(0, length - 30, length)])
    assert error(in_a_prompt, attention.formula(0, length - 30, length)) < tolerance(dtype)
    alone = attention.run(large, [(0, length - 20, length - 19)])
    drafted = attention.run(small, [(0, length - 20, length - 17), (1, 0, 40)], padding=2)
    assert torch.equal(alone, in_a_prompt[10:11])
    assert torch.equal(drafted[:3], in_a_prompt[10:13])


@pytest.mark.parametrize(("device", "dtype"), TRITON_DTYPES)
def test_a_rows_product_and_sum_have_the_same_bits_in_any_batch(device, dtype):
    torch.manual_seed(0)
    rows, weight, bias = (
        torch.randn(shape).to(device, dtype) for shape in [(300, 200), (150, 200), (150,)]
    )
    expected = rows.double() @ weight.double().T
    for layout in weight, weight.T.contiguous().T:
        whole = matmul.linear(rows, layout, bias, CARDS[0])
        assert error(whole, expected + bias) < tolerance(dtype)
        for count in 1, 65:
            assert torch.equal(matmul.linear(rows[-count:], layout, bias, CARDS[0]), whole[-count:])
    assert error(matmul.product(rows[:9], weight.T, CARDS[0]), expected[:9]) < tolerance(dtype)

    wide = rows.view(20, -1)
    assert matmul.row_sums(wide).tolist() == pytest.approx(wide.double().sum(1).tolist(), abs=1e-3)
    assert torch.equal(matmul.row_sums(wide[3:4]), matmul.row_sums(wide)[3:4])


@pytest.mark.parametrize(("device", "dtype"), TRITON_DTYPES)
@pytest.mark.parametrize("chances", [[1, 1, 1, 1, 1], [0, 20, 0, 1, 0], [0, 0, 0, 0, 1]], ids=str)
@pytest.mark.parametrize("tokens", [1, 90])
def test_each_pair_gets_its_experts_product(tokens, chances, device, dtype):
    torch.manual_seed(0)
    rows, weights, biases = (
        torch.randn(shape).to(device, dtype) for shape in [(tokens, 72), (5, 40, 72), (5, 40)]
    )
    chosen = torch.multinomial(torch.tensor(chances).float(), 2 * tokens, True).to(device)
    experts, order = chosen.sort()
    bounds = torch.searchsorted(experts, torch.arange(6, device=device))
    actual = matmul.expert_linear(rows, weights, biases, order, bounds, CARDS[0])
    inputs = rows.double().repeat_interleave(2, dim=0)
    expected = torch.einsum("pd,pcd->pc", inputs, weights[chosen].double()) + biases[chosen]
    assert error(actual, expected) < tolerance(dtype)


@pytest.mark.parametrize("device", TRITON)
@pytest.mark.parametrize("logits", ["spread", "tied", "few allowed"])
def test_the_kernel_draws_the_tokens_that_torch_draws(logits, device):
    limits = [
        {"temperature": 0},
        {},
        {"top_p": 0},
        {"top_p": 0.4, "temperature": 1.5},
        {"top_k": 5, "temperature": 3},
        {"top_k": 40, "top_p": 0.5, "temperature": 2},
        {"min_p": 0.3, "top_p": 0.9, "repetition_penalty": 2},
    ]
    settings = [Sampling(seed=seed, **each) for seed in range(3) for each in limits]
    histories = [TokenHistory(Submit([7], 9, sampling=each), [7, 8]) for each in settings]
    rows = torch.randn(len(settings), 9000, generator=torch.manual_seed(0)) - 3
    if logits == "tied":
        rows = (rows * 4).round() / 4
    if logits == "few allowed":
        rows[:, :8990] = -torch.inf
    expected = sampler.sample(rows.clone(), histories)
    assert triton_sampler.sample(rows.to(device), histories).tolist() == expected.tolist()


@pytest.mark.parametrize("device", TRITON)
def test_a_row_in_which_no_token_has_a_chance_fails_alone(device):
    rows = [[1, torch.nan, 2], [1, torch.inf, 2], [-torch.inf] * 3, [-torch.inf, -99, -torch.inf]]
    for settings in Sampling(temperature=0), Sampling(top_k=2, top_p=0.5):
        histories = [TokenHistory(Submit([], 9, sampling=settings), [])] * 4
        tokens = triton_sampler.sample(torch.tensor(rows, device=device), histories)
        assert tokens.tolist() == [-1, -1, -1, 1]


@pytest.mark.parametrize("device", TRITON)
def test_scores_are_log_probabilities_and_ties_go_by_id(device):
    logits = torch.randn(2, 9000, generator=torch.manual_seed(0)).round().to(device)
    logprobs = logits.double().log_softmax(dim=1).tolist()
    scores = triton_sampler.score(logits, torch.tensor([5, 8999], device=device), 6).tolist()
    for row, token, actual in zip(logprobs, [5, 8999], scores, strict=True):
        ranked = sorted(enumerate(row), key=lambda pair: -pair[1])[:6]
        assert actual == pytest.approx([row[token], *itertools.chain(*ranked)], abs=1e-4)
