"""Tiny models on the GPU's path: Triton's kernels, fused layers, graphs and overlapped steps.

Without a GPU, the interpreter runs the kernels, and recorded calls stand in for CUDA's graphs.
"""

import itertools
import random

import pytest
import torch

from corral.errors import SetupError
from corral.model.adapters import open_adapter
from corral.protocol.wire import Sampling, Submit
from corral.workers.engines.hf.attention import triton_backend
from corral.workers.engines.hf.models import experts, invariance
from corral.workers.engines.hf.models.fused import FusedDecoder
from corral.workers.engines.hf.runner import graphs, warmup
from corral.workers.engines.hf.runner.dummy_steps import scored_sequences
from corral.workers.engines.hf.runner.graphs import GraphRunner, graph_sizes
from corral.workers.engines.hf.runner.packed import PackedRunner
from corral.workers.engines.hf.runner.step import SampledStep
from corral.workers.engines.hf.scheduling.plan import StepPlan
from corral.workers.engines.hf.scheduling.sequence import Chunk, Sequence
from corral.workers.sampling import sampler as torch_sampler
from corral.workers.sampling import triton_sampler
from corral.workers.sampling.grammar import Grammars
from harness.adapters import make_adapter
from tests.support import models
from tests.support.devices import TRITON, TRITON_DTYPES
from tests.support.hf_engine import regex_grammar, run, start, tokens, varied_submits
from tests.support.recording import CpuRecorder, record, signatures, triton_launches
from tests.support.tiers import repeats

GREEDY = Sampling(temperature=0)
FUSED = ["granite", "mistral", "qwen2", "qwen3"]
PROMPT = random.Random(0).choices(range(20, 250), k=30)


@pytest.fixture(autouse=True)
def _graphs_without_a_gpu(monkeypatch, caplog):
    caplog.set_level("WARNING")
    if not torch.cuda.is_available():
        monkeypatch.setattr(warmup, "is_needed", lambda device: True)
        monkeypatch.setattr(graphs, "Recorder", CpuRecorder)


def make(folder, architecture, **changes):
    """With few tokens and a short context, as the interpreter takes milliseconds for a tile."""
    if architecture == "gpt_oss":  # Its own would stretch the context.
        changes["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4}
    if architecture == "granite":  # In transformers, this kind reads the positions back.
        changes["rope_parameters"] = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    sizes = {"vocab_size": 260, "max_position_embeddings": 32}
    return models.make_offline(folder, architecture, **sizes, **changes)


def on_triton(folder, device, *arguments, **settings):
    arguments = "attention=triton", "async_scheduling=true", "max_num_batched_tokens=18", *arguments
    return start(folder, *arguments, device=device, **settings)


def logprobs(outputs):
    return [*outputs[0].prompt_logprobs, *(each for out in outputs for each in out.logprobs)]


def check_answers(engine, folder):
    prompts = [PROMPT[:23], PROMPT[:9], PROMPT[:1]]
    submits = [
        Submit(prompt, 4, number, sampling=GREEDY, logprobs=0, score_from=1)
        for number, prompt in enumerate(prompts)
    ]
    for prompt, outputs in zip(prompts, run(engine, submits), strict=True):
        assert tokens(outputs) == models.reference_ids(folder, prompt, 4, eos_token_id=None)
        ids = prompt + tokens(outputs)
        expected = models.reference_logprobs(folder, ids)[range(len(ids) - 1), ids[1:]]
        actual = [each.value for each in logprobs(outputs)]
        assert actual == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.parametrize("device", TRITON)
@pytest.mark.parametrize(
    "architecture",
    ["granite", "gpt_oss", *repeats("mistral", "gemma2", "qwen2", "qwen3", "qwen3_moe")],
)
def test_replayed_graphs_give_transformers_answers(architecture, device, tmp_path, caplog):
    folder = make(tmp_path, architecture)
    engine = on_triton(folder, device)
    runner = engine._pipeline.runner
    assert not caplog.messages and runner.sizes == [1, 2, 4, 8, 16, 18]
    assert isinstance(runner._packed.decoder, FusedDecoder) == (architecture in FUSED)
    check_answers(engine, folder)

    # Steps of one size make identical calls, and none of them reads anything back.
    sequences = scored_sequences([PROMPT] * 9, 8)
    for size, unlike_steps in {
        4: [[(0, 1)] * 3, [(20, 24)]],
        18: [[(place, place + 2) for place in range(9)], [(3, 20)]],
    }.items():
        steps = []
        for spans in unlike_steps:
            chunks = [Chunk.of(each, *span) for each, span in zip(sequences, spans, strict=False)]
            plan = runner.pad(StepPlan.of(chunks, 8))
            batch = runner._packed.prepare(plan, buffer=runner._buffer)
            with torch.inference_mode():
                steps.append(record(lambda batch=batch: runner._forward(batch), run_kernels=False))
            assert len(plan) == size and not [call for call in steps[-1] if call.waits]
        assert signatures(steps[0]) == signatures(steps[1])
        assert "attend" in {call.function.__name__ for call in steps[0] if call.grid}


@pytest.mark.parametrize("device", TRITON)
@pytest.mark.parametrize(
    ("architecture", "argument"), [("lfm2", "enforce_eager=false"), ("gpt2", "enforce_eager=true")]
)
def test_a_hybrid_or_an_eager_engine_has_the_kernels_and_no_graphs(
    architecture, argument, device, tmp_path, caplog
):
    folder = make(tmp_path, architecture)
    engine = on_triton(folder, device, argument)
    assert not caplog.messages and isinstance(engine._pipeline.runner, PackedRunner)
    assert isinstance(engine._pipeline.runner.backend, triton_backend.TritonBackend)
    check_answers(engine, folder)


@pytest.mark.parametrize("sampler", [torch_sampler, triton_sampler], ids=["torch", "triton"])
def test_a_step_reads_back_once_whatever_its_grammars_drafts_and_logprobs(
    sampler, tmp_path, monkeypatch
):
    """The logits are on the meta device, which has no values, so any other read would raise."""
    grammars = Grammars(models.profile(models.make_offline(tmp_path, "llama")), 8000)
    chunks = []
    for submit in [*varied_submits(), Submit([5, 6, 7], 0, score_from=1, score_next=[8, 9])]:
        sequence = Sequence(submit, submit.grammar and grammars.matcher(submit))
        chunks.append(Chunk.of(sequence, 0, sequence.length))
        chunks[-1].add_draft([300, 301] if submit.max_tokens else [])
    logits = torch.empty(sum(len(each.logit_positions) for each in chunks), 8000, device="meta")

    downloads = []
    monkeypatch.setattr("corral.workers.engines.hf.runner.step.Download", downloads.append)
    with triton_launches([], run=False):
        SampledStep(chunks, logits, sampler)
    # Tokens: three for each draft, but one where a grammar rules it out, and one for the last.
    # Scores: for the first's three tokens, one of a grammar's, and the last's four.
    assert [download.shape for download in downloads] == [(5 * 3 + 2 + 1 + (3 + 1 + 4) * 5,)]


def test_padding_adds_little_to_a_step():
    sizes = graph_sizes(1024)
    assert sizes[:7] == [1, 2, 4, 8, 16, 24, 32] and sizes[-1] == 1024 and len(sizes) < 30
    assert max(larger / size for size, larger in itertools.pairwise(sizes[6:])) == 1.25
    assert graph_sizes(3) == [1, 2, 3]


@pytest.mark.parametrize(("device", "dtype"), TRITON_DTYPES)
def test_an_invariant_answer_has_the_same_bits_however_it_runs_and_compiles_nothing(
    device, dtype, tmp_path
):
    # Fused layers in one precision, and stock ones with experts in the other.
    architecture = "gpt_oss" if dtype == torch.float32 else "qwen3"
    folder = make(tmp_path / "base", architecture, initializer_range=0.1)
    adapter = make_adapter(tmp_path / "adapter", folder, target_modules=["q_proj", "o_proj"])
    adapter = open_adapter("tuned", str(adapter))[0]
    # It keeps to two tokens, so that drafts are right at times.
    sampling = Sampling(seed=1, top_p=0.9, logit_bias={100: 33, 101: 30})
    prompt = [*PROMPT[:13], *[100] * 6]

    def asked(number=0, **fields):
        return Submit(prompt, 6, number, sampling=sampling, logprobs=2, **fields)

    with triton_launches([]) as launches:
        name = str(dtype).removeprefix("torch.")
        engine = on_triton(folder, device, "batch_invariant=true", dtype=name)
        compiled = {launch.variant() for launch in launches}
        assert isinstance(engine._pipeline.runner, GraphRunner)

        drafting = engine._scheduler._drafting
        engine._scheduler._drafting = drafting._replace(most_tokens=0)
        (alone,) = run(engine, [asked()])
        (tuned,) = run(engine, [asked(adapter=adapter)])
        engine._scheduler._drafting = drafting._replace(overhead=1000)
        other = Submit(PROMPT[:5], 9, grammar=regex_grammar("[a-z]+"), score_from=1)
        _, cached, chunked, resumed, tuned_again = run(
            engine,
            [
                other,
                asked(1),
                asked(2, cache_salt="new"),
                asked(3, cache_salt="newer", resume_ids=tokens(alone)[:2]),
                asked(4, cache_salt="newest", adapter=adapter),
            ],
        )
    assert [each[0].cached_tokens for each in (cached, chunked)] == [16, 0]
    assert min(len(tuned_again), len(resumed) + 2) < len(alone) == len(tuned) == 6
    assert logprobs(cached) == logprobs(chunked) == logprobs(alone) != logprobs(tuned)
    assert logprobs(resumed) == logprobs(alone)[2:]
    assert logprobs(tuned_again) == logprobs(tuned)
    assert tokens(cached) == tokens(chunked) == tokens(alone)
    assert {launch.variant() for launch in launches} == compiled


def _no_compiler(*arguments, **options):
    raise RuntimeError("Failed to find C compiler")


def _forgetting_far_keys(
    self,
    uploaded,
    block_size,
    query,
    keys,
    values,
    layer,
    attend=triton_backend.TritonBackend._attend,
):
    return attend(self, uploaded, block_size, query, keys, values, layer._replace(window=256))


def _replaying_once(self, function):
    function()
    return lambda: None


FAULTS = {
    "trial: Failed to find C compiler": (triton_backend.TritonBackend, "_attend", _no_compiler),
    "their attention differs": (triton_backend.TritonBackend, "_attend", _forgetting_far_keys),
    "their sampling differs": (triton_sampler, "sample", lambda logits, _: logits.argmax(1)),
    "gives other logits": (None, "record", _replaying_once),
}


@pytest.mark.parametrize("device", TRITON)
@pytest.mark.parametrize("reason", FAULTS)
def test_what_fails_its_trial_is_left_out_with_the_reason(
    reason, device, tmp_path, caplog, monkeypatch
):
    owner, name, faulty = FAULTS[reason]
    monkeypatch.setattr(owner or graphs.Recorder, name, faulty)
    folder = make(tmp_path, "llama")
    engine = on_triton(folder, device, "max_num_batched_tokens=4")
    (warning,) = caplog.messages
    assert "without CUDA graphs" in warning and reason in warning
    check_answers(engine, folder)


@pytest.mark.parametrize("device", TRITON)
def test_experts_that_are_wrong_only_for_long_prompts_are_left_out(
    device, tmp_path, caplog, monkeypatch
):
    def wrong_for_many_rows(inputs, *others, right=experts.expert_linear):
        return right(inputs, *others) + (len(inputs) > 500)

    monkeypatch.setattr(experts, "expert_linear", wrong_for_many_rows)
    folder = make(tmp_path, "qwen3_moe")
    engine = on_triton(folder, device, "enforce_eager=true", "max_num_batched_tokens=8")
    (warning,) = caplog.messages
    assert "stock experts, because ours failed: a product differs" in warning
    check_answers(engine, folder)


@pytest.mark.parametrize("device", TRITON)
@pytest.mark.parametrize(
    ("architecture", "reason"),
    [("lfm2", "recurrent layers"), ("bloom", "cannot be batched"), ("gemma2", "sums in an order")],
)
def test_invariance_that_cannot_be_kept_is_refused(
    architecture, reason, device, tmp_path, monkeypatch
):
    def mean_by_batch(rows, *arguments, **options):
        return torch.mean(rows, *arguments, **options) * (1 + rows.numel() * 1e-8)

    monkeypatch.setitem(invariance._REPLACEMENTS, torch.Tensor.mean, mean_by_batch)
    with pytest.raises(SetupError, match=f"batch_invariant=true cannot be kept.*{reason}"):
        on_triton(make(tmp_path, architecture), device, "batch_invariant=true")


@pytest.mark.parametrize(
    ("argument", "remedy"),
    [("attention=triton", "TRITON_INTERPRET=1"), ("batch_invariant=true", "NVIDIA GPU")],
)
def test_a_cpu_refuses_what_needs_a_gpu(argument, remedy, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(SetupError, match=remedy):
        start(make(tmp_path, "llama"), argument)
