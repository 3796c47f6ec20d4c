"""A checkpoint's generation_config.json, against what transformers' `generate` makes of it."""

import shutil

import pytest
import torch
import transformers

from corral.errors import SetupError
from corral.model import generation_config
from corral.model.checkpoint import Checkpoint
from corral.model.profile_builder import read_profile
from corral.protocol.wire import Sampling, Submit
from corral.settings import EngineSettings, ProfileSettings, WorkerSettings
from corral.workers.engines.hf.engine import HfEngine
from corral.workers.engines.selection import create_engine
from corral.workers.sampling import sampler
from corral.workers.sampling.history import TokenHistory
from harness.random_models import trained_tokenizer
from harness.servers import llama_server
from tests.support import models
from tests.support.scripted import real_worker
from tests.support.tiers import repeats

PROMPT = [300, 301, 302, 300, 301]
LENGTH = 12
# With these alone to choose from, an answer repeats itself.
FEW = [[[token_id], 40.0] for token_id in range(300, 304)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"vocab_size": len(trained_tokenizer()), "hidden_size": 128}
    return models.make_offline(tmp_path_factory.mktemp("base"), "llama", **sizes)


@pytest.fixture(scope="module")
def plain(base):
    """The answer of the model whose config asks for nothing."""
    return generated(base)


def configured(base, folder, **settings):
    folder = shutil.copytree(base, folder / "model")
    models.edit_json(folder / "generation_config.json", **settings)
    return folder


def generated(folder, prompt=PROMPT):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids, tokenizer = torch.tensor([prompt]), models.reference_tokenizer(folder)
    return model.generate(ids, max_new_tokens=LENGTH, tokenizer=tokenizer)[
        0, len(prompt) :
    ].tolist()


def text_of(folder, ids):
    return models.reference_tokenizer(folder).decode(ids, skip_special_tokens=True)


def answer(api, prompt=PROMPT, **fields):
    return api.ok("/v1/completions", prompt=prompt, max_tokens=LENGTH, **fields)["choices"][0]


def serve(stack, folder):
    settings = WorkerSettings(
        engine=EngineSettings(device="cpu", engine_arg=["kv_cache_tokens=512"])
    )
    profile = models.profile(folder)
    stack.run(HfEngine(models.checkpoint(folder), profile, settings), "m", profile)
    return stack


def test_every_key_of_transformers_is_classified_once():
    kinds = [
        generation_config.GenerationConfig.__struct_fields__,
        generation_config.REFUSED,
        generation_config.LEFT_TO_THE_REQUEST,
        generation_config.WITHOUT_EFFECT,
    ]
    keys = [key for key in vars(transformers.GenerationConfig()) if not key.startswith("_")]
    assert sorted(key for kind in kinds for key in kind) == sorted(keys)


CASES = {
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[2], 10**6]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": [plain[0]]},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[3:6], [plain[8]], [2]]},
    "sequence_bias": lambda plain: {"sequence_bias": [[[plain[1], 77], 30.0], [[78], 4.0]]},
    "no_repeat_ngram_size": lambda plain: {"sequence_bias": FEW, "no_repeat_ngram_size": 2},
    "encoder_no_repeat": lambda plain: {"sequence_bias": FEW, "encoder_no_repeat_ngram_size": 1},
    "min_new_tokens": lambda plain: {"sequence_bias": [[[2], 40.0]], "min_new_tokens": 3},
    "min_length": lambda plain: {"sequence_bias": [[[2], 40.0]], "min_length": len(PROMPT) + 4},
    "forced_eos_token_id": lambda plain: {"forced_eos_token_id": 2},
}


@pytest.mark.parametrize("case", CASES)
def test_an_answer_is_that_of_generate(case, base, plain, stack, tmp_path):
    folder = configured(base, tmp_path, do_sample=False, **CASES[case](plain))
    expected = generated(folder)
    assert expected != plain
    assert answer(serve(stack, folder))["text"] == text_of(folder, expected)


@pytest.mark.parametrize(
    "engine", repeats("vllm", *(["llama.cpp"] if shutil.which("llama-server") else []))
)
def test_the_other_engines_follow_the_same_rules(engine, base, plain, tmp_path):
    folder = configured(
        base,
        tmp_path,
        do_sample=False,
        sequence_bias=[*FEW, [[303, 77], 60.0]],
        suppress_tokens=[302],
        begin_suppress_tokens=[300, 301],
        no_repeat_ngram_size=2,
    )
    expected = text_of(folder, generated(folder))
    if engine == "vllm":
        with real_worker(folder, engine="vllm") as api:
            assert answer(api)["text"] == expected
        return
    with (
        llama_server(folder, matrices="F32", slots=1, context=256) as server,
        real_worker(folder, f"--remote-url={server.url}", engine="remote") as api,
    ):
        assert answer(api)["text"] == expected


def test_a_prompt_of_one_token_is_followed_by_the_forced_one(base, stack, tmp_path):
    folder = configured(base, tmp_path, do_sample=False, forced_bos_token_id=77)
    expected = generated(folder, [300])
    assert expected[0] == 77
    assert answer(serve(stack, folder), [300])["text"] == text_of(folder, expected)


def test_a_stop_string_ends_a_completion_where_generate_ends(base, plain, stack, tmp_path):
    stop = text_of(base, plain[4:6])
    folder = configured(base, tmp_path, do_sample=False, stop_strings=[stop, "<|im_start|>"])
    choice = answer(serve(stack, folder))
    assert choice["text"] + stop == text_of(folder, generated(folder))
    assert choice["finish_reason"] == "stop" and 1 in models.profile(folder).stop_ids


def test_a_request_outranks_defaults_and_a_constraint_outranks_bans(base, stack, tmp_path):
    seven = models.tokenizer_of(base).encode("7")
    api = serve(stack, configured(base, tmp_path, do_sample=False, suppress_tokens=seven))
    assert answer(api, temperature=2, seed=1)["text"] != answer(api)["text"]
    assert "7" not in answer(api, logit_bias={seven[0]: 100})["text"]
    assert answer(api, guided_regex="7", logprobs=0)["text"] == "7"


@pytest.mark.parametrize("key", ["min_new_tokens", "min_length"])
def test_any_min_tokens_replaces_the_checkpoints_minimum(key, base, plain, stack, tmp_path):
    folder = configured(base, tmp_path, do_sample=False, **CASES[key](plain))
    api = serve(stack, folder)

    def length(**fields):
        reply = api.ok("/v1/completions", prompt=PROMPT, max_tokens=LENGTH, **fields)
        return reply["usage"]["completion_tokens"]

    assert length() == length(min_tokens=None) == len(generated(folder)) > 2
    assert [length(min_tokens=least) for least in (0, 1, 7)] == [1, 2, 8]


def test_without_its_own_file_the_settings_are_those_of_config_json(base, plain, stack, tmp_path):
    folder = configured(base, tmp_path)
    (folder / "generation_config.json").unlink()
    models.edit_json(folder / "config.json", do_sample=False, suppress_tokens=[plain[0]])
    expected = generated(folder)
    assert expected != plain
    assert answer(serve(stack, folder))["text"] == text_of(folder, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"typical_p": 0.4},
        {"top_h": 0.5, "top_k": 0},
        {"epsilon_cutoff": 0.03, "top_p": 0.9},
        {"eta_cutoff": 0.2, "top_k": 0},
        {"typical_p": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.05, "epsilon_cutoff": 0.03},
    ],
    ids=str,
)
def test_the_same_tokens_are_cut_off_as_by_generate(settings, base, tmp_path):
    settings = {"do_sample": True, "temperature": 0.8, "top_k": 50} | settings
    models.edit_json(tmp_path / "generation_config.json", **settings)
    config = generation_config.read_generation_config(Checkpoint.open(str(tmp_path)))
    sampling = generation_config.default_sampling(config, 500)
    logits = 2 * torch.randn(6, 500, generator=torch.Generator().manual_seed(0))
    stated = transformers.GenerationConfig.from_pretrained(tmp_path)
    processors = models.reference_model(base)._get_logits_processor(stated)
    expected = processors(torch.tensor([PROMPT] * 6), logits.clone()).isfinite()
    tokens = sampler.sample(
        logits, [TokenHistory(Submit(PROMPT, 1, sampling=sampling), PROMPT)] * 6
    )
    assert torch.equal(logits.isfinite(), expected)
    assert expected[range(6), tokens].all()


def test_the_gpus_sampler_draws_the_same_under_cutoffs_and_rules(base, tmp_path):
    triton_sampler = pytest.importorskip("corral.workers.sampling.triton_sampler")
    settings = {"typical_p": 0.5, "top_p": 0.7, "no_repeat_ngram_size": 1, "suppress_tokens": [7]}
    own = read_profile(str(configured(base, tmp_path, **settings)), ProfileSettings()).sampling
    histories = [TokenHistory(Submit(PROMPT, 1, sampling=own), PROMPT) for _ in range(8)]
    for seed, history in enumerate(histories):
        history.seed = seed
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits = torch.randn(8, 400, generator=torch.Generator().manual_seed(0)).to(device)
    logits[:, [7, *PROMPT]] = 20
    tokens = triton_sampler.sample(logits.clone(), histories).tolist()
    assert tokens == sampler.sample(logits, histories).tolist()
    assert not {7, *PROMPT} & set(tokens)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"guidance_scale": 1.5},
        {"penalty_alpha": 0.6},
        {"exponential_decay_length_penalty": [5, 1.2]},
    ],
    ids=str,
)
def test_what_no_engine_applies_is_refused_but_can_still_be_counted(settings, base, tmp_path):
    folder = configured(base, tmp_path, **settings)
    profile = models.profile(folder)
    with pytest.raises(SetupError, match=f"sets {next(iter(settings))} to .* cannot apply"):
        create_engine(models.checkpoint(folder), profile, WorkerSettings())


def test_a_config_that_spells_out_the_defaults_of_transformers_is_served(base, tmp_path):
    defaults = transformers.GenerationConfig._get_default_generation_params()
    folder = configured(base, tmp_path, **defaults)
    generation_config.check_generation_config(models.checkpoint(folder))
    assert models.profile(folder).sampling == Sampling(temperature=0, top_k=50)
