"""Tiny random models through the HF engine, against transformers' `generate`."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention

from corral.errors import SetupError
from corral.model.reading import read_model
from corral.protocol.wire import Sampling, Submit
from corral.settings import ProfileSettings
from corral.workers.engines.hf.attention.torch_backend import TorchBackend
from corral.workers.engines.hf.models.cpu_linear import exact_kernel, int8_kernel
from corral.workers.engines.hf.models.fused import can_fuse
from corral.workers.engines.hf.models.stock import stock_decoder
from corral.workers.engines.hf.models.trial import Trial
from harness.random_models import make_random
from tests.support import models
from tests.support.devices import CUDA, PIPELINES
from tests.support.hf_engine import generate, regex_grammar, run, start, tokens

HYBRIDS = ["granitemoehybrid", "lfm2", "qwen3_5_text"]
STOCK_CACHE = {"bloom"}


@pytest.mark.parametrize(("device", "overlap"), PIPELINES)
@pytest.mark.parametrize("architecture", models.TINY)
def test_tokens_and_prompt_logprobs_match_under_chunking_and_preemption(
    architecture, device, overlap, tmp_path, caplog
):
    folder, choose = models.make_offline(tmp_path, architecture), random.Random(0).choices
    shared = choose(range(20, 40000), k=20)
    prompts = [
        shared[:keep] + choose(range(20, 40000), k=more)
        for keep, more in [(20, 5), (20, 9), (0, 1), (0, 90), (9, 3)]
    ]
    submits = [
        Submit(
            prompt, 30, index, sampling=Sampling(temperature=0), score_from=1 if index % 2 else None
        )
        for index, prompt in enumerate(prompts)
    ]
    results, engine = generate(
        folder, submits, "kv_cache_tokens=128", "max_num_batched_tokens=16", overlap, device=device
    )

    assert ("stock cache" in caplog.text) == (architecture in STOCK_CACHE)
    assert "when fused" not in caplog.text
    assert engine.load.preemptions > 0
    for submit, outputs in zip(submits, results, strict=True):
        prompt = submit.prompt_ids
        assert tokens(outputs) == models.reference_ids(folder, prompt, 30, eos_token_id=None)
        if submit.score_from:
            expected = models.reference_logprobs(folder, prompt)[range(len(prompt) - 1), prompt[1:]]
            assert [logprob.value for logprob in outputs[0].prompt_logprobs] == pytest.approx(
                expected.tolist(), abs=2e-3
            )


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        (
            "llama4_text",
            {"no_rope_layers": [1, 0], "layer_types": ["full_attention"] * 2, "floor_scale": 24}
            | {"attn_scale": 2.0, "head_dim": 8, "intermediate_size_mlp": 32, "moe_layers": []},
            "positions of tokens from its cache",
        ),
        (
            "gemma3_text",
            {
                "rope_parameters": {
                    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                    "full_attention": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0}
                    | {"original_max_position_embeddings": 40}
                    | {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
                }
            },
            "rescales positions",
        ),
    ],
)
def test_what_begins_past_the_trials_tokens_is_exact_too(
    architecture, settings, reason, tmp_path, caplog
):
    usual = models.TINY.get(architecture, models.TINY["llama"]) | {"vocab_size": 8000}
    folder = make_random(tmp_path, architecture, **usual | settings)
    prompts = [random.Random(0).choices(range(20, 4000), k=length) for length in (60, 20)]
    greedy = Sampling(temperature=0)
    submits = [Submit(prompt, 8, n, sampling=greedy) for n, prompt in enumerate(prompts)]
    results, _ = generate(folder, submits)
    for prompt, outputs in zip(prompts, results, strict=True):
        assert tokens(outputs) == models.reference_ids(folder, prompt, 8, eos_token_id=None)
    assert reason in caplog.text


def test_a_resumed_sequence_goes_on_as_the_undisturbed_one(tiny):
    sampling = Sampling(seed=7, top_p=0.9, frequency_penalty=1, repetition_penalty=1.2)
    (whole,), _ = generate(tiny, [Submit([5, 6, 7], 20, sampling=sampling)])
    (rest,), _ = generate(
        tiny, [Submit([5, 6, 7], 20, sampling=sampling, resume_ids=tokens(whole)[:8])]
    )
    assert tokens(rest) == tokens(whole)[8:]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("architecture", ["llama", *HYBRIDS])
def test_sixteen_bits_stay_on_the_packed_path_and_are_as_close_as_transformers(
    architecture, device, tmp_path, caplog
):
    tiny = models.make_offline(tmp_path, architecture)
    prompt = random.Random(0).choices(range(20, 40000), k=40)
    submit = Submit(prompt, 12, sampling=Sampling(temperature=0), logprobs=0, score_from=1)
    (outputs,), _ = generate(tiny, [submit], device=device, dtype="bfloat16")
    assert len(tokens(outputs)) == 12
    assert "stock cache" not in caplog.text

    ids = prompt + tokens(outputs)
    scored = [*outputs[0].prompt_logprobs, *(each for out in outputs for each in out.logprobs)]
    stock = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).to(device)
    rounded = stock(torch.tensor([ids], device=device)).logits[0].float().log_softmax(-1).cpu()
    exact, places = models.reference_logprobs(tiny, ids), (range(len(ids) - 1), ids[1:])
    our_error = (torch.tensor([each.value for each in scored]) - exact[places]).norm()
    stock_error = (rounded[places] - exact[places]).norm()
    # The lower bound shows that the arithmetic was in 16 bits.
    assert stock_error / 10 < our_error < stock_error * 2


@pytest.mark.parametrize(("architecture", "dtype"), [("gemma2", "float32"), ("llama", "bfloat16")])
def test_short_prompts_in_one_step_give_what_each_gives_alone(architecture, dtype, tmp_path):
    folder = models.make_tiny(tmp_path, architecture)
    submits = [Submit([5 + n, 60, 7], 1, n, logprobs=0, score_from=1) for n in range(3)]
    together, alone = (
        [
            logprob.value
            for outputs in generate(folder, submits, f"max_num_seqs={count}", dtype=dtype)[0]
            for logprob in outputs[0].prompt_logprobs
        ]
        for count in (3, 1)
    )
    assert together == pytest.approx(alone, rel=0.02 if dtype == "bfloat16" else 1e-4)


def test_llama_and_its_kin_are_fused(tmp_path):
    kin = ["granite", "llama", "mistral", "qwen2", "qwen3"]
    folders = {name: models.make_tiny(tmp_path / name, name) for name in [*kin, "gemma2"]}
    assert [name for name in folders if can_fuse(models.reference_model(folders[name]))] == kin


def test_an_adapter_in_the_folder_is_served_and_is_part_of_the_revision(tmp_path):
    from peft import LoraConfig, get_peft_model

    base, folder = (models.make_tiny(tmp_path / name, "llama") for name in ("base", "tuned"))
    bare = models.reference_ids(base, [5, 6, 7], 8, eos_token_id=None)
    lora = LoraConfig(lora_alpha=64, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(models.reference_model(base), lora).save_pretrained(folder)
    (outputs,), _ = generate(folder, [Submit([5, 6, 7], 8, sampling=Sampling(temperature=0))])
    assert tokens(outputs) == models.reference_ids(folder, [5, 6, 7], 8, eos_token_id=None) != bare
    tuned, plain = (read_model(str(each), ProfileSettings()).profile for each in (folder, base))
    assert tuned.revision != plain.revision


@pytest.mark.parametrize("capability", ["DEFAULT", torch.backends.cpu.get_cpu_capability()])
@pytest.mark.parametrize("stored_as", [torch.float32, torch.float16])
def test_every_exact_kernel_is_exact(capability, stored_as, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    weight, bias, rows = (
        torch.randn(48, 32).to(stored_as).float(),
        torch.randn(48),
        torch.randn(5, 32),
    )
    assert torch.allclose(exact_kernel(weight, bias)(rows), rows @ weight.T + bias, atol=2e-5)


@pytest.mark.parametrize("count", [1, 3])
def test_int8_is_close_for_each_token_whatever_the_size_of_the_others(count):
    torch.manual_seed(0)
    weight, bias = torch.randn(48, 64), torch.randn(48)
    rows = (torch.randn(3, 64) * torch.tensor([[1], [5000], [0]]))[:count]
    expected = rows @ weight.T + bias
    errors = (int8_kernel(weight, bias)(rows) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 0 < errors.max() < 0.03


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
def test_quantized_scores_are_near_the_exact_ones(architecture, tmp_path):
    folder, submit = (
        models.make_tiny(tmp_path, architecture),
        Submit([*range(50, 90)], 3, score_from=1),
    )
    exact, rounded = (
        sum(
            each.value for each in generate(folder, [submit], quantize=how)[0][0][0].prompt_logprobs
        )
        for how in (None, "int8")
    )
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("llama", "bfloat16"), ("gpt2", "float32"), ("bloom", "float32")]
)
def test_quantize_is_refused_where_it_would_do_nothing(architecture, dtype, tmp_path):
    with pytest.raises(SetupError, match="--quantize"):
        generate(models.make_tiny(tmp_path, architecture), [], dtype=dtype, quantize="int8")


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "bloom"])
def test_forced_tokens_take_one_step_and_change_nothing(architecture, tmp_path):
    folder = models.make_tiny(tmp_path, architecture)
    grammar = regex_grammar("The quick brown fox is [a-z]{3}, and the lazy old dog is [a-z]{3}")
    fields = {"stop_ids": frozenset([2]), "sampling": Sampling(temperature=0), "grammar": grammar}
    # Asking for log-probabilities makes every token take its own step.
    (quick, slow), _ = generate(
        folder, [Submit([5, 6], 50, 0, **fields), Submit([5, 6], 50, 1, logprobs=0, **fields)]
    )
    assert tokens(quick) == tokens(slow)
    assert len(quick) <= len(slow) - 10

    (rest,), _ = generate(folder, [Submit([5, 6], 50, resume_ids=tokens(slow)[:9], **fields)])
    assert tokens(rest) == tokens(slow)[9:]


@pytest.mark.parametrize(("device", "overlap"), PIPELINES)
@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_hybrid_goes_on_from_the_states_of_earlier_turns(architecture, device, overlap, tmp_path):
    folder, choose = models.make_offline(tmp_path, architecture), random.Random(0).choices
    engine = start(folder, overlap, device=device)

    def ask(prompt, salt=""):
        submit = Submit(prompt, 20, sampling=Sampling(temperature=0), cache_salt=salt)
        (outputs,) = run(engine, [submit])
        assert tokens(outputs) == models.reference_ids(folder, prompt, 20, eos_token_id=None)
        return tokens(outputs), outputs[0].cached_tokens

    def words(count):
        return choose(range(20, 40000), k=count)

    # More than two of the blocks in which a state advances.
    first = words(150)
    answer, cached = ask(first)
    assert cached == 0
    assert ask(first + answer + words(9))[1] == 168
    # A template may leave out the answer's reasoning, and the marker that opened it.
    assert ask(first[:-3] + words(20))[1] == 136
    # The second chat with a system prompt shows where the third can start.
    assert [ask(first[:50] + words(30))[1] for _ in range(2)] == [0, 48]
    assert ask(first, salt="another key")[1] == 0


def test_an_input_of_attention_is_noticed_however_little_it_changes_the_logits(
    tmp_path, caplog, monkeypatch
):
    forward = LlamaAttention.forward
    monkeypatch.setattr(
        LlamaAttention, "forward", lambda *all, **named: forward(*all, **named, tilt=torch.zeros(1))
    )
    start(models.make_offline(tmp_path, "llama"))
    assert "unbatched, because its attention also takes tilt" in caplog.text


@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.05), ("float16", 0.01)])
def test_the_trial_in_sixteen_bits_allows_only_what_rounding_explains(dtype, error, tmp_path):
    folder = models.make_offline(tmp_path, "llama", initializer_range=0.05)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)
    trial, decoder = Trial(model, 256, 8), stock_decoder(model)
    assert trial.switch_model() is None
    backend = TorchBackend(model.device)
    assert "differ" in trial.problem_in_run(lambda batch: decoder(batch) * (1 + error), backend)
