"""What sentence-transformers saves with an embedder, against the library's own vectors."""

import asyncio
import inspect
import json

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from corral.errors import SetupError
from corral.model.sentence_config import TransformerConfig
from corral.protocol.wire import Submit
from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines import selection
from corral.workers.engines.selection import check_settings, create_engine
from harness.random_models import CHATML
from tests.support import models
from tests.support.encoders import WIDTH, make_network
from tests.support.hf_engine import run
from tests.support.scripted import real_worker
from tests.support.tiers import repeats

PATH = "/v1/embeddings"
TEXTS = ["A List", "The for statement iterates over a sequence.", "ΟΔΟΣ <|im_end|> <|IM_END|>"]
LONG = "The while statement repeats its body. " * 30
PROMPTS = {"query": "find: ", "document": "text: ", "Clustering": "group by topic: "}
PARTS_TEMPLATE = (
    "{{ task }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content[0].text }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ name }}{% endif %}"
)


def make_embedder(folder, *layers, network=None, first=None, pooling=None, **settings):
    plain = make_network(folder / "network", **network or {})
    stack = [
        modules.Transformer(str(plain), **first or {}),
        modules.Pooling(WIDTH, **pooling or {}),
    ]
    model = SentenceTransformer(modules=[*stack, *layers], device="cpu", **settings)
    model.save_pretrained(str(folder / "model"), create_model_card=False)
    return folder / "model"


def with_old_config(folder, **settings):
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return folder


def cut_on_the_left(folder):
    models.edit_json(folder / "tokenizer_config.json", truncation_side="left")
    return folder


def two_routes():
    return modules.Router.for_query_document([modules.Dense(WIDTH, 8)], [modules.Dense(WIDTH, 8)])


SAVED = {
    "a default prompt and fewer dimensions": lambda folder: make_embedder(
        folder,
        modules.Dense(WIDTH, 16),
        modules.Normalize(),
        prompts=PROMPTS,
        default_prompt_name="query",
        truncate_dim=6,
        first={"max_seq_length": 40},
    ),
    "a prompt that is not pooled": lambda folder: make_embedder(
        folder,
        prompts=PROMPTS,
        default_prompt_name="Clustering",
        pooling={"pooling_mode": ("max", "weightedmean"), "include_prompt": False},
    ),
    "a template, and no modules": lambda folder: make_network(folder, "qwen3", CHATML),
    "a template of parts": lambda folder: make_embedder(
        folder,
        prompts=PROMPTS,
        network={"architecture": "qwen3", "template": PARTS_TEMPLATE},
        first={
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True, "name": "x"}}
        },
        pooling={"pooling_mode": "lasttoken"},
    ),
    "an old config, whose template is not used": lambda folder: with_old_config(
        make_embedder(folder, network={"template": CHATML}), max_seq_length=50, do_lower_case=True
    ),
    "routes and lengths by task": lambda folder: make_embedder(
        folder, two_routes(), first={"query_length": 30, "document_length": 60}
    ),
    "no special tokens": lambda folder: make_embedder(
        folder,
        modules.LayerNorm(WIDTH),
        first={"processing_kwargs": {"text": {"add_special_tokens": False, "max_length": 33}}},
    ),
    "a tokenizer that cuts on the left": lambda folder: cut_on_the_left(
        make_embedder(folder, prompts=PROMPTS, pooling={"include_prompt": False})
    ),
    "a template that is cut on the left": lambda folder: cut_on_the_left(
        make_network(folder, "qwen3", CHATML)
    ),
    "an old config that cuts on the left": lambda folder: with_old_config(
        make_embedder(folder), max_seq_length=50, tokenizer_args={"truncation_side": "left"}
    ),
}


def serve(stack, folder):
    settings = WorkerSettings(engine=EngineSettings(engine="hf", device="cpu"))
    profile = models.profile(folder)
    stack.run(create_engine(models.checkpoint(folder), profile, settings), "m", profile)
    return stack


def vectors(api, given, **fields):
    return np.array([item["embedding"] for item in api.ok(PATH, input=given, **fields)["data"]])


def assert_equals_the_library(api, folder, own_token_ids=False):
    own = SentenceTransformer(str(folder), device="cpu")
    calls = [
        ({}, own.encode),
        ({"input_type": "search_query"}, own.encode_query),
        ({"input_type": "search_document"}, own.encode_document),
        ({"prompt_name": "document"}, lambda texts: own.encode(texts, prompt_name="document")),
    ]
    for fields, encode in calls:
        expected = pytest.approx(encode(TEXTS), abs=1e-4)
        reply = api.ok(PATH, input=TEXTS, **fields)
        assert np.array([item["embedding"] for item in reply["data"]]) == expected
        counts = api.ok("/tokenlen", inputs=TEXTS, **fields)["results"]
        assert sum(each["count"] for each in counts) == reply["usage"]["prompt_tokens"]
        ids = [api.ok("/tokenize", prompt=text, **fields)["tokens"] for text in TEXTS]
        assert vectors(api, ids, own_token_ids=own_token_ids, **fields) == expected
        long = [f"{TEXTS[1]} {LONG * 2}{TEXTS[0]}"]
        cut = vectors(api, long, truncate_prompt_tokens=-1, **fields)
        assert cut == pytest.approx(encode(long), abs=1e-4)


@pytest.mark.parametrize("case", SAVED)
def test_vectors_counts_and_cuts_are_the_librarys(case, stack, tmp_path):
    folder = SAVED[case](tmp_path)
    # Without special tokens, ids are refused unless the caller says whose they are.
    assert_equals_the_library(serve(stack, folder), folder, case == "no special tokens")


@pytest.mark.parametrize(
    "case",
    repeats("a default prompt and fewer dimensions", "a template, and no modules"),
)
def test_vllm_gives_the_same(case, tmp_path):
    folder = SAVED[case](tmp_path)
    with real_worker(folder, engine="vllm") as api:
        assert_equals_the_library(api, folder)


def test_a_request_chooses_the_side_of_a_cut_for_texts_and_ids(stack, tmp_path):
    folder = cut_on_the_left(make_embedder(tmp_path))
    api, own = serve(stack, folder), SentenceTransformer(str(folder), device="cpu")
    own.max_seq_length = 6
    ids = api.ok("/tokenize", prompt=TEXTS[1])["tokens"]
    for side in ("left", "right"):
        own.tokenizer.truncation_side = side
        for given in (TEXTS[1], ids):
            cut = vectors(api, [given], truncate_prompt_tokens=6, truncation_side=side)
            assert cut == pytest.approx(own.encode([TEXTS[1]]), abs=1e-4)


def test_a_prompt_is_chosen_by_its_name_or_refused(stack, tmp_path):
    folder = make_embedder(tmp_path, prompts=PROMPTS)
    api, own = serve(stack, folder), SentenceTransformer(str(folder), device="cpu")
    expected = own.encode(TEXTS, prompt_name="Clustering")
    assert vectors(api, TEXTS, input_type="clustering") == pytest.approx(expected, abs=1e-4)
    unused = api.post(PATH, input="a", input_type="classification")
    assert unused.headers["x-corral-ignored"] == "input_type"
    assert "Clustering" in api.refusal(PATH, input="a", prompt_name="topic")["message"]
    assert api.refusal(PATH, input="a", input_type="image")["param"] == "input_type"
    ids = api.ok("/tokenize", prompt="a list")["tokens"]
    assert "no prompt" in api.refusal(PATH, input=ids, prompt_name="query")["message"]


@pytest.mark.parametrize("around", ["<|im_start|> $A <|im_end|>", "$A <|im_end|>", "$A"])
def test_langchains_ids_are_refused_with_the_remedy(around, stack, tmp_path, monkeypatch):
    from langchain_openai import OpenAIEmbeddings

    # tiktoken would download its vocabulary, so another model's stands in for it.
    other = models.tokenizer_of(models.SMOL)

    class Encoding:
        def encode_ordinary(self, text):
            return [token_id % 8000 for token_id in other.encode(text)]

    monkeypatch.setattr("tiktoken.encoding_for_model", lambda name: Encoding())
    api = serve(stack, make_network(tmp_path, around=around))
    options = {"model": "m", "base_url": f"{api.url}/v1", "api_key": "unused"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**options).embed_query(TEXTS[1])
    found = OpenAIEmbeddings(**options, check_embedding_ctx_length=False).embed_query(TEXTS[1])
    assert found == pytest.approx(SentenceTransformer(str(tmp_path)).encode(TEXTS[1]), abs=1e-4)
    assert "check_embedding_ctx_length" in api.refusal(PATH, input=[1, 99_000, 2])["message"]


def test_a_model_without_special_tokens_takes_ids_only_if_they_are_vouched_for(stack, tmp_path):
    api = serve(stack, make_network(tmp_path, around="$A"))
    ids = api.ok("/tokenize", prompt=TEXTS[1])["tokens"]
    assert "own_token_ids: true" in api.refusal(PATH, input=ids)["message"]
    assert api.ok(PATH, input=ids, own_token_ids=True) == api.ok(PATH, input=TEXTS[1])


def test_a_model_without_tasks_is_served_and_fails_only_requests_for_one(stack, tmp_path):
    routes = {name: [modules.Dense(WIDTH, 8)] for name in "ab"}
    folder = make_embedder(tmp_path, modules.Router(routes, default_route="a"))
    api = serve(stack, folder)
    assert "input_type" in api.refusal(PATH, input="A list", input_type="query")["message"]
    (found,) = api.ok(PATH, input="A list")["data"]
    expected = SentenceTransformer(str(folder)).encode("A list")
    assert found["embedding"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("engine", ["vllm", "remote"])
def test_what_vllm_would_skip_is_refused_for_it(engine, tmp_path):
    cases = {
        "pools by max": {"pooling": {"pooling_mode": "max"}},
        "pools by mean_sqrt": {"pooling": {"pooling_mode": "mean_sqrt_len_tokens"}},
        "pools by cls and mean": {"pooling": {"pooling_mode": ("cls", "mean")}},
        "leaves its prompt out": {"pooling": {"include_prompt": False}, "prompts": PROMPTS},
        "2_LayerNorm": {"layers": [modules.LayerNorm(WIDTH)]},
        "2_Router": {"layers": [two_routes()]},
        "2_Dense": {"layers": [modules.Dense(WIDTH, WIDTH, use_residual=True)]},
        "2_Normalize": {"layers": [modules.Normalize(), modules.Dense(WIDTH, 8)]},
    }
    for cause, settings in cases.items():
        folder = make_embedder(tmp_path / cause, *settings.pop("layers", ()), **settings)
        checkpoint, profile = models.checkpoint(folder), models.profile(folder)
        check_settings(checkpoint, profile, "hf")
        with pytest.raises(SetupError, match=f"{cause}.*Use --engine hf"):
            check_settings(checkpoint, profile, engine)


def test_a_server_is_not_left_to_choose_the_pooling(tmp_path):
    folder = make_network(tmp_path)
    with pytest.raises(SetupError, match=r"has no modules\.json"):
        check_settings(models.checkpoint(folder), models.profile(folder), "remote")


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 8}}, "query_expansion"),
    ],
)
def test_what_no_engine_applies_is_refused(name, settings, cause, tmp_path):
    folder = make_embedder(tmp_path)
    models.edit_json(folder / name, **settings)
    with pytest.raises(SetupError, match=cause):
        check_settings(models.checkpoint(folder), models.profile(folder), "hf")


def test_a_module_that_prepares_its_input_in_its_own_way_is_refused(tmp_path, monkeypatch):
    folder, stock = make_embedder(tmp_path), modules.Transformer.preprocess

    def with_a_prefix(self, inputs, **options):
        return stock(self, [f"passage: {text}" for text in inputs], **options)

    monkeypatch.setattr(modules.Transformer, "preprocess", with_a_prefix)
    settings = WorkerSettings(engine=EngineSettings(engine="hf", device="cpu"))
    engine = create_engine(models.checkpoint(folder), models.profile(folder), settings)
    with pytest.raises(SetupError, match="prepares its input"):
        asyncio.run(engine.start())


def test_every_setting_that_the_library_saves_is_known():
    taken = set(inspect.signature(modules.Transformer.__init__).parameters)
    given_by_the_caller = {"self", "model_name_or_path", "backend"}
    assert taken - given_by_the_caller == set(TransformerConfig.__struct_fields__)
    model = SentenceTransformer(modules=[modules.Normalize()], truncate_dim=4, device="cpu")
    applied = {"model_type", "prompts", "default_prompt_name", "truncate_dim"}
    assert set(model._get_model_config()) - applied == {"__version__", "similarity_fn_name"}


def test_an_input_reports_its_wait_for_the_batches_before_it(tmp_path):
    folder = make_network(tmp_path)
    engine = ["max_num_seqs=1"]
    settings = WorkerSettings(engine=EngineSettings(engine="hf", device="cpu", engine_arg=engine))
    pooler = create_engine(models.checkpoint(folder), models.profile(folder), settings)
    asyncio.run(pooler.start())
    results = run(pooler, [Submit([1, 300, 2], 0, number) for number in range(3)])
    assert 0 < results[0][0].queue_seconds < results[2][0].queue_seconds


def test_auto_takes_the_engine_that_can_serve_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "choose_engine", lambda settings: "vllm")
    folder = make_embedder(tmp_path, pooling={"pooling_mode": "max"})
    engine = create_engine(models.checkpoint(folder), models.profile(folder), WorkerSettings())
    assert engine.name == "hf"
