"""Rerankers of other shapes than the real one, on the HF engine."""

import asyncio
import itertools
from array import array

import pytest
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import modules
from tokenizers.processors import RobertaProcessing

from corral.errors import SetupError
from corral.model.pairs import cut_longest_first
from corral.protocol.wire import Submit
from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines.selection import check_settings, create_engine
from harness.random_models import trained_tokenizer
from tests.support import models
from tests.support.devices import CUDA
from tests.support.hf_engine import run

PAIRS = [("a list", "is mutable"), ("for", "The for statement iterates over a sequence.")]

PROMPTS = {
    "prompts": {"web": "Search the web. ", "code": "Find code. "},
    "default_prompt_name": "web",
}
TEMPLATE = """<|im_start|>Answer yes or no.
{% for role in ["system", "query", "document"] %}
<{{ role }}>: {{ messages | selectattr("role", "eq", role) | map(attribute="content") | first }}
{% endfor %}<|im_end|>
<|im_start|>assistant
"""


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
        (1, {"activation_fn": "torch.nn.modules.activation.Tanh"}, {}, "activation .*Tanh"),
        (1, {}, {"engine": "remote", "remote_url": "http://127.0.0.1:1"}, "serves no reranker"),
    ],
)
def test_what_would_score_wrongly_is_refused(labels, saved, settings, cause, tmp_path):
    make_reranker(tmp_path, "xlm-roberta", labels)
    CrossEncoder(str(tmp_path)).save_pretrained(str(tmp_path), create_model_card=False)
    path = tmp_path / "config_sentence_transformers.json"
    models.edit_json(path, model_type="CrossEncoder", **saved)
    with pytest.raises(SetupError, match=cause):
        engine_for(tmp_path, **settings)


def test_a_score_is_a_sigmoid_where_the_library_gives_the_bare_logit(stack, tmp_path):
    plain, folder = make_reranker(tmp_path / "plain", "xlm-roberta"), tmp_path / "saved"
    saved = CrossEncoder(str(plain), activation_fn=torch.nn.Identity())
    saved.save_pretrained(str(folder), create_model_card=False)
    logit = CrossEncoder(str(folder), device="cpu").predict(PAIRS[0], convert_to_tensor=True)
    stack.run(engine_for(folder), "m", models.profile(folder))
    query, document = PAIRS[0]
    (result,) = stack.ok("/v1/rerank", query=query, documents=[document])["results"]
    assert result["relevance_score"] == pytest.approx(logit.sigmoid().item(), abs=1e-5)


def test_a_template_that_drops_the_query_or_the_document_is_refused(tmp_path):
    (make_reranker(tmp_path, "qwen3") / "chat_template.jinja").write_text("{{ messages[0] }}")
    with pytest.raises(SetupError, match="roles query and document"):
        engine_for(tmp_path)


def make_language_model(folder, architecture):
    """As Qwen3's: it is asked in a template, and scores by the logits of two tokens."""
    models.make_offline(folder / "plain", architecture, vocab_size=8000, initializer_range=0.1)
    (folder / "plain/chat_template.jinja").write_text(TEMPLATE)
    models.edit_json(folder / "plain/tokenizer_config.json", pad_token="<|endoftext|>")
    first = modules.Transformer(str(folder / "plain"), transformer_task="text-generation")
    return CrossEncoder(modules=[first, modules.LogitScore(300, 301)], **PROMPTS)


def make_classifier(folder, architecture, template=None):
    make_reranker(folder / "plain", architecture)
    if template:
        (folder / "plain/chat_template.jinja").write_text(template)
    return CrossEncoder(str(folder / "plain"), **PROMPTS)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: make_language_model(folder, "qwen3"),
        lambda folder: make_language_model(folder, "gpt2"),
        lambda folder: make_classifier(folder, "qwen3", TEMPLATE),
        lambda folder: make_classifier(folder, "xlm-roberta"),
    ],
    ids=["language model", "absolute positions", "templated classifier", "prompted classifier"],
)
def test_prompts_and_templates_give_the_cross_encoders_scores(make, stack, tmp_path):
    folder = tmp_path / "saved"
    make(tmp_path).save_pretrained(str(folder), create_model_card=False)
    own = CrossEncoder(str(folder), device="cpu")
    own.max_seq_length = 200
    stack.run(engine_for(folder), "m", models.profile(folder))
    query, long = "What is a list?", "The while statement repeats its body. " * 50

    def assert_scores(documents, expected_of=None, prompt_name=None, **fields):
        pairs = [(query, document) for document in expected_of or documents]
        expected = own.predict(pairs, prompt_name=prompt_name, batch_size=1)
        fields |= {"query": query, "documents": documents, "prompt_name": prompt_name}
        reply = stack.ok("/v1/rerank", **fields)
        results = sorted(reply["results"], key=lambda each: each["index"])
        assert [each["relevance_score"] for each in results] == pytest.approx(expected, abs=1e-5)
        given = own.preprocess(pairs, prompt=own.prompts[prompt_name or "web"])
        assert reply["usage"]["prompt_tokens"] == given["attention_mask"].sum()

    documents = [document for _, document in PAIRS] + [""]
    assert_scores(documents)
    assert_scores(documents, prompt_name="code")
    assert_scores([long], truncate_prompt_tokens=200)
    assert_scores([long], ["The while statement"], max_tokens_per_doc=3)
    error = stack.refusal("/v1/rerank", query=query, documents=["a", long])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents[1]")


@pytest.mark.parametrize(("architecture", "template"), [("xlm-roberta", None), ("qwen3", TEMPLATE)])
def test_a_tokenizer_that_cuts_on_the_left_is_followed(architecture, template, stack, tmp_path):
    folder = tmp_path / "saved"
    saved = make_classifier(tmp_path, architecture, template)
    saved.save_pretrained(str(folder), create_model_card=False)
    models.edit_json(folder / "tokenizer_config.json", truncation_side="left")
    own = CrossEncoder(str(folder), device="cpu")
    engine = engine_for(folder)
    stack.run(engine, "m", models.profile(folder))
    given, submit = [], engine.submit
    engine.submit = lambda each: (given.append(each.prompt_ids), submit(each))[1]
    short, long = "What is a list?", " ".join(map(str, range(300)))

    def rerank(query, document, **fields):
        (result,) = stack.ok("/v1/rerank", query=query, documents=[document], **fields)["results"]
        return result["relevance_score"]

    def own_ids(*pair):
        return own.preprocess([pair], prompt=own.prompts["web"])["input_ids"][0].tolist()

    own.max_seq_length = 101
    for pair in [(short, long), (long, short), (long, long[:400]), (long[:400], long), PAIRS[0]]:
        score = rerank(*pair, truncate_prompt_tokens=101)
        assert given[-1] == own_ids(*pair)
        assert score == pytest.approx(own.predict(pair), abs=1e-5)

    rerank(short, "The while statement repeats its body", max_tokens_per_doc=2)
    assert given[-1] == own_ids(short, " its body")
    # The query stays whole, and the document's end fills the rest of the context.
    rerank(short, long, max_tokens_per_doc=10**30)
    text = own.tokenizer.decode(given[-1])
    assert len(given[-1]) == engine.context_length
    assert short in text and "298 299" in text and "0 1 2 3" not in text


def test_a_language_model_is_refused_for_vllm(tmp_path):
    folder = tmp_path / "saved"
    make_language_model(tmp_path, "qwen3").save_pretrained(str(folder), create_model_card=False)
    with pytest.raises(SetupError, match=r"next token.*--engine hf"):
        check_settings(models.checkpoint(folder), models.profile(folder), "vllm")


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
