"""Tries our own kernels at load, on inputs that the trial of the whole model is too short for.

A check raises if a kernel cannot be compiled, and `ArithmeticError` if its results are wrong.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from corral.protocol.wire import Sampling, Submit
from corral.workers.engines.hf.attention.interface import AttentionLayer, Backend
from corral.workers.engines.hf.attention.torch_backend import TorchBackend
from corral.workers.engines.hf.models.paths import Path
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.runner.batch import upload_arrays
from corral.workers.engines.hf.runner.dummy_steps import (
    logits_in_steps,
    random_prompts,
    scored_sequences,
)
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk
from corral.workers.sampling import sampler as torch_sampler
from corral.workers.sampling.history import TokenHistory
from corral.workers.sampling.sampler import Sampler

# The end of a long prompt, a single token, a draft across a segment's end, and a short prompt.
_CHUNKS = [(660, 700), (599, 600), (250, 259), (0, 3)]
# A real model's window would hide none of their keys.
_LONGEST_WINDOW = 300
_SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(seed=1),
    Sampling(seed=2, top_p=0.3),
    Sampling(seed=3, temperature=0.7, top_k=20, top_p=0.8),
    Sampling(seed=4, min_p=0.2),
]


def random_tensors(trial: Trial) -> Callable[..., Tensor]:
    """Return a function that makes seeded tensors of a shape, as the model has them."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(trial.device, trial.dtype)


def check_rows(actual: Tensor, expected: Tensor, problem: str) -> None:
    """Raise if any row is further from the one in float32 than its own rounding explains."""
    errors = (actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    if not errors.max() <= max(2 * torch.finfo(actual.dtype).eps, 1e-4):
        raise ArithmeticError(problem)


def check_attention(backend: Backend, trial: Trial) -> None:
    """Compare each kind of layer with torch's attention in float32, on random keys and values."""
    sequences = scored_sequences([[0] * end for _, end in _CHUNKS], trial.block_size)
    chunks = [Chunk.of(each, *span) for each, span in zip(sequences, _CHUNKS, strict=True)]
    plan = StepPlan.of(chunks, trial.block_size)
    blocks = len(plan.block_tables)
    plans = [plan]
    if trial.device.type == "cuda":  # With this many tiles, no programs share one.
        plans.append(plan.padded(2048, spare_block=blocks))

    kinds: dict[Hashable, tuple[AttentionLayer, Tensor, Tensor]] = {}
    for layer, (keys, values) in zip(trial.attention, trial.cache.layers, strict=True):
        kind = layer._replace(sinks=None), layer.sinks is None, keys.shape, values.shape
        kinds[kind] = layer, keys, values
        if layer.window and layer.window > _LONGEST_WINDOW:
            kinds[*kind, "narrowed"] = layer._replace(window=_LONGEST_WINDOW), keys, values
    random = random_tensors(trial)
    for layer, *like in kinds.values():
        keys, values = (random((blocks + 1) * plan.block_size, *each.shape[1:]) for each in like)
        # Scores of about 2, so that some keys count far more than others.
        size = keys.shape[2]
        query = random(len(plans[-1]), layer.heads, size) * (2 / layer.scale / size**0.5)
        exact = (tensor.float() for tensor in (query, keys, values))
        expected = _attend(TorchBackend(trial.device), plan, layer, *exact)
        for each in plans:
            actual = _attend(backend, each, layer, query, keys, values)[: len(plan)]
            check_rows(actual, expected, "their attention differs from torch's")


def check_sampler(sampler: Sampler, trial: Trial) -> None:
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(len(_SAMPLINGS), trial.vocab_size, generator=generator)
    histories = [TokenHistory[list[int]](Submit([], 1, sampling=each), []) for each in _SAMPLINGS]
    tokens = torch_sampler.sample(logits.clone(), histories)
    scores = torch_sampler.score(logits, tokens, 2)
    on_device = logits.to(trial.device)
    if not (
        torch.allclose(sampler.score(on_device, tokens.to(trial.device), 2).cpu(), scores, 0, 1e-3)
        and torch.equal(sampler.sample(on_device, histories).cpu(), tokens)
    ):
        raise ArithmeticError("their sampling differs from torch's")


def problem_with_invariance(path: Path, trial: Trial) -> str | None:
    """Return why a sequence's logits depend on how it is batched and cut, or None if they don't."""
    if problem := trial.problem_in_run(path.decoder, path.backend):
        return problem
    if trial.states.bytes_per_slot:
        return "its recurrent layers sum a prompt in blocks"
    # The interpreter would take minutes for a sequence of several segments.
    length = min(600 if trial.device.type == "cuda" else 20, trial.context)
    prompts = random_prompts([length, *[min(3, length)] * (length // 8)], trial.vocab_size)
    sequences = scored_sequences(prompts, trial.block_size)
    runner = trial.runner_for(sequences, path.decoder, path.backend)
    whole = logits_in_steps(runner, sequences[:1])[0]
    for batch in sequences[:1], sequences:
        if not torch.equal(logits_in_steps(runner, batch, [300, 100, 11, 2, 1])[0], whole):
            return "one of its layers sums in an order that depends on the batch"
    return None


def _attend(
    backend: Backend,
    plan: StepPlan,
    layer: AttentionLayer,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    attend = backend.prepare(plan, upload_arrays(backend.index(plan), query.device))
    return attend(query[: len(plan)], keys, values, layer)
