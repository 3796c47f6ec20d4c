"""Rerankers of other shapes than the real one, on the HF engine."""

import asyncio
import itertools
from array import array

import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder
from tokenizers.processors import RobertaProcessing

from corral.errors import SetupError
from corral.model.pairs import cut_longest_first
from corral.protocol.wire import Submit
from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines.selection import create_engine
from harness.random_models import trained_tokenizer
from tests.support import models
from tests.support.devices import CUDA
from tests.support.hf_engine import run

PAIRS = [("a list", "is mutable"), ("for", "The for statement iterates over a sequence.")]


def make_reranker(folder, architecture, labels=1):
    backend = tokenizers.Tokenizer.from_str(trained_tokenizer().backend_tokenizer.to_str())
    is_encoder = architecture == "xlm-roberta"
    if is_encoder:
        backend.post_processor = RobertaProcessing(("<|im_end|>", 2), ("<|im_start|>", 1))
    transformers.TokenizersBackend(
        tokenizer_object=backend, pad_token="<|endoftext|>"
    ).save_pretrained(folder)
    settings = models.TINY["qwen3"] | {"pad_token_id": 0, "vocab_size": 8000, "type_vocab_size": 1}
    config = transformers.AutoConfig.for_model(architecture, num_labels=labels, **settings)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder


def engine_for(folder, **settings):
    settings = WorkerSettings(engine=EngineSettings(**{"engine": "hf", "device": "cpu"} | settings))
    return create_engine(models.checkpoint(folder), models.profile(folder), settings)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("architecture", "context"), [("xlm-roberta", 254), ("qwen3", 256)])
def test_a_padded_batch_scores_as_the_cross_encoder_does(architecture, context, device, tmp_path):
    reference = CrossEncoder(str(make_reranker(tmp_path / "plain", architecture)), device="cpu")
    expected = reference.predict(PAIRS, activation_fn=torch.nn.Identity())
    reference.save_pretrained(str(tmp_path / "saved"), create_model_card=False)
    for folder in tmp_path.iterdir():
        engine, tokenizer = engine_for(folder, device=device), models.tokenizer_of(folder)
        asyncio.run(engine.start())
        pairs = [tokenizer.pair_format.join(*map(tokenizer.encode, pair)) for pair in PAIRS]
        submits = [Submit(ids, 0, n, second_segment=at) for n, (ids, at) in enumerate(pairs)]
        logits = [array("f", output.embedding)[0] for (output,) in run(engine, submits)]
        assert logits == pytest.approx(expected, abs=1e-4)
        assert (models.profile(folder).kind, engine.context_length) == ("rerank", context)


@pytest.mark.parametrize(
    ("labels", "saved", "settings", "cause"),
    [
        (3, {}, {}, "several labels"),
        (1, {"default_prompt_name": "query"}, {}, "prompt of its own"),
        (1, {}, {"engine": "remote", "remote_url": "http://127.0.0.1:1"}, "serves no reranker"),
    ],
)
def test_what_would_score_wrongly_is_refused(labels, saved, settings, cause, tmp_path):
    make_reranker(tmp_path, "xlm-roberta", labels)
    path = tmp_path / "config_sentence_transformers.json"
    models.edit_json(path, model_type="CrossEncoder", **saved)
    with pytest.raises(SetupError, match=cause):
        engine_for(tmp_path, **settings)


def test_a_classifier_with_a_chat_template_is_refused(tmp_path):
    (make_reranker(tmp_path, "qwen3") / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(SetupError, match="template or prompt of its own"):
        engine_for(tmp_path)


def test_a_language_model_that_was_saved_as_a_reranker_is_refused(tmp_path):
    models.edit_json(
        make_reranker(tmp_path, "qwen3") / "config.json", architectures=["Qwen3ForCausalLM"]
    )
    models.edit_json(tmp_path / "config_sentence_transformers.json", model_type="CrossEncoder")
    with pytest.raises(SetupError, match="next token"):
        engine_for(tmp_path)


def test_a_reranker_without_its_head_is_refused(tmp_path):
    make_reranker(tmp_path, "qwen3")
    models.edit_tensors(tmp_path, lambda old: {k: v for k, v in old.items() if "score" not in k})
    with pytest.raises(SetupError, match=r"lacks 1 weights of a reranker, such as score\.weight"):
        asyncio.run(engine_for(tmp_path).start())


def test_a_pair_is_cut_as_the_tokenizer_cuts_it():
    backend = tokenizers.Tokenizer.from_str(trained_tokenizer().backend_tokenizer.to_str())
    for first, second, room in itertools.product(range(1, 9), range(1, 9), range(2, 12)):
        backend.enable_truncation(room)
        owners = backend.encode(" a" * first, " a" * second).sequence_ids
        assert cut_longest_first(first, second, room) == (owners.count(0), owners.count(1))


def test_loading_swaps_no_layer_for_a_kernel_from_the_hub(tmp_path, monkeypatch):
    folder, asked = make_reranker(tmp_path, "qwen3"), []
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *more: asked.append(use)
    )
    asyncio.run(engine_for(folder).start())
    assert asked and not any(asked)
