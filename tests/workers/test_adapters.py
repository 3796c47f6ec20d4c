"""LoRA adapters on the HF engine, against peft."""

import asyncio
import itertools
import random
import shutil
import threading

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from corral.errors import SetupError
from corral.model.adapters import open_adapter
from corral.model.lora import AdapterError, read_lora
from corral.protocol.wire import Sampling, Submit
from corral.settings import AdapterSettings
from corral.workers.engines.hf.lora.products import Factors
from harness.adapters import applied, make_adapter
from tests.support import models
from tests.support.devices import CUDA
from tests.support.hf_engine import regex_grammar, run, start, tokens
from tests.support.hub import MODEL, Hub
from tests.support.vision import make_seeing

GREEDY = Sampling(temperature=0)
PROMPT = random.Random(0).choices(range(20, 4000), k=30)
VOCABULARY = {"vocab_size": 8000}


def new_adapter(folder, base, **options):
    return open_adapter(folder.name, str(make_adapter(folder, base, **options)))[0]


def pefts_ids(base, adapter, prompt, count):
    with applied(models.reference_model(base), adapter and adapter.source):
        return models.reference_ids(base, prompt, count, eos_token_id=None)


def greedy(adapter, number=0, prompt=PROMPT, count=6, **fields):
    return Submit(prompt, count, number, sampling=GREEDY, adapter=adapter, **fields)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.make_offline(tmp_path_factory.mktemp("llama"), "llama", **VOCABULARY)


@pytest.fixture(scope="module")
def alike(llama, tmp_path_factory):
    """Ten adapters of one size, which is more than share a stack."""
    folder = tmp_path_factory.mktemp("alike")
    return [new_adapter(folder / f"a{seed}", llama, seed=seed) for seed in range(10)]


@pytest.fixture(scope="module")
def answers(llama, alike):
    found = {each: pefts_ids(llama, each, PROMPT, 6) for each in [None, *alike]}
    assert len(set(map(tuple, found.values()))) == len(found)
    return found


def room_for(count):
    return AdapterSettings(max_lora_bytes=count * 32768 + 100)


class Steps:
    """Drives an engine a step at a time."""

    def __init__(self, engine):
        self.engine, self._steps, self.outputs, self.ended = engine, engine.steps(), {}, []

    def submit(self, *submits):
        for submit in submits:
            self.outputs[submit.id] = []
            self.engine.submit(submit)

    async def until(self, condition):
        while not condition():
            async with asyncio.timeout(60):
                outputs = await anext(self._steps)
            for output in outputs:
                self.outputs[output.id].append(output)
                self.ended += [output.id] * bool(output.finish)

    async def finish(self, *submits):
        self.submit(*submits)
        await self.until(lambda: {submit.id for submit in submits} <= {*self.ended})
        return [tokens(self.outputs[submit.id]) for submit in submits]

    def loaded(self, adapters):
        return [each.name for each in adapters if each.digest in self.engine._adapters.sizes]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        ("qwen3", "all-linear"),  # Fused.
        ("gemma2", "all-linear"),
        ("gpt2", "all-linear"),
        ("qwen3_5_text", "all-linear"),
        ("granitemoehybrid", ["in_proj", "q_proj", "o_proj"]),
        ("bloom", "all-linear"),  # On its stock cache.
    ],
)
def test_the_base_and_adapters_share_a_batch_and_no_cache(architecture, targets, device, tmp_path):
    base = models.make_offline(tmp_path / "base", architecture, **VOCABULARY)
    adapters = [None] + [
        new_adapter(tmp_path / f"a{seed}", base, seed=seed, target_modules=targets)
        for seed in range(2)
    ]
    expected = [pefts_ids(base, adapter, PROMPT, 6) for adapter in adapters]
    assert len(set(map(tuple, expected))) == 3
    engine = start(base, "max_num_batched_tokens=40", device=device)
    assert "adapters" in engine.features

    async def scenario():
        steps = Steps(engine)
        for number, adapter in enumerate(adapters):
            assert await steps.finish(greedy(adapter, number)) == [expected[number]]
            assert steps.outputs[number][0].cached_tokens == 0
        again = [greedy(adapter, 10 + number) for number, adapter in enumerate(adapters * 2)]
        assert await steps.finish(*again) == expected * 2
        reused = [steps.outputs[submit.id][0].cached_tokens > 0 for submit in again]
        assert reused == [architecture != "bloom"] * 6

    asyncio.run(scenario())


def with_whole_layers(folder, base, save_embedding_layers="auto", **config):
    """Save an adapter, and return it with the model that peft makes of its files."""
    model = AutoModelForCausalLM.from_pretrained(base)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **config))
    torch.manual_seed(len(folder.name))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    loaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
    return open_adapter(folder.name, str(folder))[0], loaded


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "embeddings", "is_tied"),
    [
        ("llama", "embed_tokens", True),  # Fused.
        ("gemma2", "embed_tokens", False),  # Its embeddings are scaled, and its logits capped.
        ("bloom", "word_embeddings", False),  # On its stock cache.
    ],
)
def test_trained_embeddings_and_heads_give_pefts_logprobs_in_one_batch(
    architecture, embeddings, is_tied, tmp_path
):
    settings = VOCABULARY | {"tie_word_embeddings": is_tied}
    base = models.make_offline(tmp_path / "base", architecture, **settings)
    variants = {
        "both": {"modules_to_save": [embeddings, "lm_head"]},
        "with copies": {"modules_to_save": [embeddings, "lm_head"], "save_embedding_layers": True},
        "a head": {"modules_to_save": ["lm_head"]},
        "embeddings": {"modules_to_save": [embeddings]},
        "kept tied": {"modules_to_save": [embeddings], "ensure_weight_tying": is_tied},
    }
    pairs = [with_whole_layers(tmp_path / name, base, **own) for name, own in variants.items()]
    pairs.insert(1, (None, models.reference_model(base)))
    submits = [
        greedy(adapter, number, PROMPT[number:], score_from=number % 2 or None, logprobs=0)
        for number, (adapter, _) in enumerate(pairs)
    ]
    results = run(start(base, "max_num_batched_tokens=50"), submits)
    for submit, outputs, (_, model) in zip(submits, results, pairs, strict=True):
        ids = submit.prompt_ids + tokens(outputs)
        logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).detach()
        assert tokens(outputs) == logprobs.argmax(-1)[-6:].tolist()
        found = [each.value for out in outputs for each in (*out.prompt_logprobs, *out.logprobs)]
        expected = logprobs[range(len(ids) - 1), ids[1:]][-len(found) :]
        assert found == pytest.approx(expected.tolist(), abs=2e-3)


def test_an_adapter_with_more_tokens_than_the_model_is_refused(llama, tmp_path):
    larger = models.make_offline(tmp_path / "larger", "llama", vocab_size=8008)
    with_whole_layers(tmp_path / "acme", larger, modules_to_save=["lm_head"])
    with pytest.raises(AdapterError, match=r"\(8008, 32\).*cannot add tokens"):
        start(llama)._pipeline.runner.layers.measure(read_lora(tmp_path / "acme"))


def test_layers_that_training_left_alone_may_be_of_a_vision_part(tmp_path):
    base = make_seeing(tmp_path / "base", "gemma3")
    model = AutoModelForImageTextToText.from_pretrained(base)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    tuned.save_pretrained(tmp_path / "untrained")
    bare = tuned.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name and "language_model" in name:
            parameter.data.normal_(generator=torch.Generator().manual_seed(0))
    tuned.save_pretrained(tmp_path / "text")
    own = tuned.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)
    assert any("vision" in name for name in read_lora(tmp_path / "text").untouched)
    adapters = [open_adapter(name, str(tmp_path / name))[0] for name in ("untrained", "text")]
    results = run(start(base), [greedy(each, number) for number, each in enumerate(adapters)])
    assert list(map(tokens, results)) == [bare[0, -6:].tolist(), own[0, -6:].tolist()]
    assert not torch.equal(bare, own)


def test_adapters_of_every_layout_give_pefts_logprobs_in_one_batch(llama, alike, tmp_path):
    variants = [
        {"use_rslora": True, "rank": 4},
        {"rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 16}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"lora_alpha": 5, "dtype": "bfloat16"},
        {"dtype": "float16"},
        {"lora_alpha": 5},
    ]
    others = [new_adapter(tmp_path / f"v{n}", llama, **each) for n, each in enumerate(variants)]
    adapters, engine = [*alike, *others, None], start(llama)
    # With gaps in a stack, and with far more rows for one adapter than for its neighbours.
    for used in [adapters, [alike[0], alike[2], None, alike[7]], [alike[1]] * 8 + alike[:8]]:
        prompts = [PROMPT[: 3 + 7 * number % 27] for number in range(len(used))]
        submits = [
            greedy(adapter, number, prompts[number], 4, logprobs=0, score_from=1)
            for number, adapter in enumerate(used)
        ]

        async def scenario(submits=submits):
            engine._has_work = asyncio.Event()
            for adapter in filter(None, adapters):
                await engine._adapters.acquire(adapter)
            await (steps := Steps(engine)).finish(*submits)
            return steps.outputs

        for submit, outputs in zip(submits, asyncio.run(scenario()).values(), strict=True):
            ids = submit.prompt_ids + tokens(outputs)
            scored = [*outputs[0].prompt_logprobs, *(each for o in outputs for each in o.logprobs)]
            with applied(models.reference_model(llama), submit.adapter and submit.adapter.source):
                expected = models.reference_logprobs(llama, ids)[range(len(ids) - 1), ids[1:]]
            assert [each.value for each in scored] == pytest.approx(expected.tolist(), abs=2e-3)
    sizes = engine._adapters.sizes
    assert sizes[alike[0].digest] == 2 * sizes[others[3].digest] == 32768


def test_an_adapter_resumes_drafts_and_is_constrained(llama, alike):
    adapter, engine = alike[0], start(llama)
    # Two tokens alone are allowed, so that the answer repeats itself and is drafted.
    bias = Sampling(temperature=0, logit_bias={50: 100, 51: 100})
    (whole,) = run(engine, [Submit(PROMPT, 40, sampling=bias, adapter=adapter)])
    with applied(models.reference_model(llama), adapter.source):
        only = [[[50], 100.0], [[51], 100.0]]
        assert tokens(whole) == models.reference_ids(llama, PROMPT, 40, sequence_bias=only)
    assert len(whole) < 40

    begun = tokens(whole)[:9]
    rest, constrained = run(
        engine,
        [
            Submit(PROMPT, 40, 1, sampling=bias, adapter=adapter, resume_ids=begun),
            greedy(adapter, 2, count=9, grammar=regex_grammar("[0-9]{3}"), stop_ids=frozenset([2])),
        ],
    )
    assert begun + tokens(rest) == tokens(whole)
    text = b"".join(map(models.tokenizer_of(llama).bytes_of, tokens(constrained)[:-1]))
    assert text.isdigit() and len(text) == 3


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_a_rounded_model_is_far_nearer_to_pefts_than_to_the_base(llama, alike, settings):
    submits = [greedy(each, n, count=0, score_from=1) for n, each in enumerate(alike[:2])]
    outputs, places = run(start(llama, **settings), submits), (range(29), PROMPT[1:])
    bare = models.reference_logprobs(llama, PROMPT)[places]
    for adapter, (output,) in zip(alike, outputs, strict=False):
        ours = torch.tensor([each.value for each in output.prompt_logprobs])
        with applied(models.reference_model(llama), adapter.source):
            pefts = models.reference_logprobs(llama, PROMPT)[places]
        assert (ours - pefts).norm() < (ours - bare).norm() / 3


def test_the_longest_unused_adapter_makes_room(llama, alike, answers):
    engine = start(llama, adapters=room_for(3))

    async def scenario():
        steps = Steps(engine)
        for number, index in enumerate([0, 1, 2, 0, 3, 1, 0]):
            assert await steps.finish(greedy(alike[index], number)) == [answers[alike[index]]]
        assert steps.loaded(alike) == ["a0", "a1", "a3"]
        everyone = [greedy(adapter, 10 + n) for n, adapter in enumerate(alike * 2)]
        assert await steps.finish(*everyone) == [answers[adapter] for adapter in alike] * 2
        ((stack,),) = engine._pipeline.runner.layers._stacks.values()
        assert {len(factors.down) for factors in stack.factors.values()} == {3}

    asyncio.run(scenario())


def test_an_eviction_that_runs_out_of_memory_harms_no_other(llama, alike, answers, monkeypatch):
    engine, resize, calls = start(llama, adapters=room_for(3)), Factors.resize, itertools.count()

    def resize_or_fail(factors, kept, added=None):
        if not added and next(calls) == 3:
            raise torch.OutOfMemoryError
        resize(factors, kept, added)

    async def scenario():
        steps = Steps(engine)
        for number, index in enumerate([0, 1, 2, 3, 1, 2]):
            assert await steps.finish(greedy(alike[index], number)) == [answers[alike[index]]]

    monkeypatch.setattr(Factors, "resize", resize_or_fail)
    asyncio.run(scenario())
    assert next(calls) == 4


def test_an_adapter_in_use_stays_and_cannot_keep_another_out(llama, alike, answers):
    engine = start(llama, adapters=room_for(1))
    first, second, third = alike[:3]

    async def scenario():
        steps = Steps(engine)
        steps.submit(greedy(first, 0, count=30))
        await steps.until(lambda: steps.outputs[0])
        steps.submit(greedy(second, 1), greedy(third, 2))
        while not engine._adapters._leaving:
            await asyncio.sleep(0.001)
        await steps.until(lambda: len(steps.outputs[0]) > 1)
        assert steps.loaded(alike) == ["a0"] and engine.load.waiting == 2
        engine.cancel(2)
        assert await steps.finish(greedy(first, 3)) == [answers[first]]
        assert steps.ended == [2, 0, 1, 3]
        assert tokens(steps.outputs[0])[:6] == answers[first]
        assert tokens(steps.outputs[1]) == answers[second]
        assert not engine._adapters._holders

    asyncio.run(scenario())


def test_no_more_adapters_are_held_than_an_engine_can_run(llama, alike):
    cache = start(llama)._adapters
    cache._limits = cache._limits._replace(held=2)

    async def scenario():
        for adapter in alike[:2]:
            await cache.acquire(adapter)
        third = asyncio.create_task(cache.acquire(alike[2]))
        while not cache._leaving:
            await asyncio.sleep(0.001)
        again = asyncio.create_task(cache.acquire(alike[0]))
        cache.release(alike[0])
        await third
        assert not again.done() and len(cache.sizes) == 3
        cache.release(alike[1])
        await again

    asyncio.run(scenario())


def test_the_batch_goes_on_while_an_adapter_downloads(llama, alike, answers, tmp_path, monkeypatch):
    engine, may_answer = start(llama), threading.Event()
    with Hub(tmp_path) as hub:
        hub.stand_in(monkeypatch)
        hub.commit(models.checkpoint(alike[0].source).folder)
        adapter = open_adapter("acme", MODEL)[0]
        hub.commit(models.checkpoint(alike[1].source).folder)
        shutil.rmtree(hub.snapshot(adapter.commit).parent.parent)
        hub.verify_request = lambda *_: may_answer.wait(60)

        async def scenario():
            (steps := Steps(engine)).submit(greedy(adapter, 0))
            others = await steps.finish(greedy(None, 1), greedy(alike[1], 2))
            assert others == [answers[None], answers[alike[1]]] and engine.is_downloading
            may_answer.set()
            await steps.until(lambda: 0 in steps.ended)
            assert tokens(steps.outputs[0]) == answers[alike[0]] and not engine.is_downloading

        asyncio.run(scenario())


def test_what_a_worker_cannot_load_ends_alone_with_the_reason(llama, alike, answers, tmp_path):
    wider = models.make_offline(tmp_path / "wider", "llama", intermediate_size=96, **VOCABULARY)
    cases = {
        "is not on the worker's machine": new_adapter(tmp_path / "gone", llama, seed=20),
        "have changed since it was added": new_adapter(tmp_path / "changed", llama, seed=21),
        "has the shape [32, 96], and the model's [32, 64]": new_adapter(tmp_path / "other", wider),
        "Raise --max-lora-bytes": new_adapter(tmp_path / "large", llama, rank=64),
    }
    shutil.rmtree(tmp_path / "gone")
    make_adapter(tmp_path / "changed", llama, seed=22)
    submits = [greedy(each, n) for n, each in enumerate([*cases.values(), alike[0]])]
    *refused, served = run(start(llama, adapters=room_for(2)), submits)
    for (reason, adapter), (output,) in zip(cases.items(), refused, strict=True):
        assert output.finish == "unable" and reason in output.error
        assert f"adapter {adapter.name}:" in output.error and "/" not in output.error
    assert tokens(served) == answers[alike[0]]

    with pytest.raises(SetupError, match=r"adapter big .* Raise --max-lora-bytes"):
        start(llama, adapters=AdapterSettings([f"big={tmp_path / 'large'}"], max_lora_bytes=9))


def test_the_engine_compares_its_own_layers_too(llama, tmp_path):
    """A quantized checkpoint's files do not show its layers' shapes."""
    layers = start(llama)._pipeline.runner.layers
    bases = [
        models.make_offline(tmp_path / "wider", "llama", intermediate_size=96, **VOCABULARY),
        models.make_offline(tmp_path / "deeper", "llama", num_hidden_layers=3, **VOCABULARY),
    ]
    for base, message in zip(bases, [r"shape \[32, 96\]", "no layer model.layers.2"], strict=True):
        with pytest.raises(AdapterError, match=message):
            layers.measure(read_lora(make_adapter(tmp_path / "adapter", base)))
