import base64
import functools
import json
import shutil

import numpy as np
import pytest

from corral.model.weights import fetch_weights
from harness.batches import batch_when, lines_of, results_in, start_batch
from tests.support import models
from tests.support.dialogues import user
from tests.support.scripted import real_worker

pytestmark = pytest.mark.slow

PATH = "/v1/embeddings"
TEXTS = [
    "pear",
    "A Flamingo 🦩 stands on one leg.",
    "It was a long day, and the road went on. " * 6,
]


@functools.cache
def reference(model=models.MINILM):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu")


def vectors(api, given, **fields):
    return np.array([item["embedding"] for item in api.ok(PATH, input=given, **fields)["data"]])


def test_embeddings_equal_sentence_transformers_alone_and_batched(embedder):
    expected = reference().encode(TEXTS)
    reply = embedder.client.embeddings.create(model="m", input=TEXTS)
    assert np.array([item.embedding for item in reply.data]) == pytest.approx(expected, abs=1e-4)
    assert vectors(embedder, "pear") == pytest.approx(expected[:1], abs=1e-4)
    counts = embedder.ok("/tokenlen", inputs=TEXTS)["results"]
    assert reply.usage.prompt_tokens == sum(count["count"] for count in counts)


def test_the_lines_of_a_batch_get_the_same_embeddings(embedder):
    content = lines_of([{"input": text} for text in TEXTS * 20], PATH)
    batch = batch_when(embedder.client, start_batch(embedder.client, content, PATH))
    bodies = [
        each["response"]["body"] for each in results_in(embedder.client, batch.output_file_id)
    ]
    found = np.array([body["data"][0]["embedding"] for body in bodies])
    assert found == pytest.approx(reference().encode(TEXTS * 20), abs=1e-4)


def test_a_large_batch_keeps_its_order(embedder):
    texts = [f"item {number} " * (1 + number % 7) for number in range(300)]
    assert vectors(embedder, texts) == pytest.approx(reference().encode(texts), abs=1e-4)


def test_base64_is_little_endian_float32(embedder):
    (item,) = embedder.ok(PATH, input="pear", encoding_format="base64")["data"]
    assert np.frombuffer(base64.b64decode(item["embedding"]), "<f4") == pytest.approx(
        vectors(embedder, "pear")[0], abs=1e-6
    )


def test_token_ids_are_the_models_own(embedder):
    ids = embedder.ok("/tokenize", prompt="pear")["tokens"]
    assert vectors(embedder, ids) == pytest.approx(vectors(embedder, "pear"), abs=1e-6)
    assert vectors(embedder, [[101, 11, 12, 102], [101, 13, 102]]).shape == (2, 384)
    assert "[CLS] [SEP]" in embedder.refusal(PATH, input=[[11, 12], [13]])["message"]
    assert "30521" in embedder.refusal(PATH, input=[100_000])["message"]


def test_dimensions_shorten_and_normalise_again(embedder):
    short = vectors(embedder, "pear")[0, :32]
    assert vectors(embedder, "pear", dimensions=32)[0] == pytest.approx(
        short / np.linalg.norm(short), abs=1e-6
    )
    assert "384" in embedder.refusal(PATH, input="pear", dimensions=385)["message"]


def test_too_long_an_input_is_refused_not_cut(embedder):
    assert vectors(embedder, "word " * 254).shape == (1, 384)
    error = embedder.refusal(PATH, input=["pear", "word " * 255])
    assert (
        error["code"] == "context_length_exceeded" and "input[1] has 257 tokens" in error["message"]
    )


def test_a_long_input_is_cut_as_sentence_transformers_cuts_it_if_asked(embedder):
    texts = ["pear", "It was a long day, and the road went on. " * 40]
    cut = vectors(embedder, texts, truncate_prompt_tokens=-1)
    assert cut == pytest.approx(reference().encode(texts), abs=1e-4)
    reply = embedder.ok(PATH, input=texts, truncate_prompt_tokens=7)
    assert reply["usage"]["prompt_tokens"] == 3 + 7
    expected = reference().encode("It was a long day")
    assert reply["data"][1]["embedding"] == pytest.approx(expected, abs=1e-4)
    own_ids = embedder.ok("/tokenize", prompt=texts[1])["tokens"]
    assert vectors(embedder, [own_ids], truncate_prompt_tokens=7)[0] == pytest.approx(
        expected, abs=1e-4
    )
    ids = embedder.ok(PATH, input=[101, *[11] * 999, 102], truncate_prompt_tokens=5000)
    assert ids["usage"]["prompt_tokens"] == 256
    for fields in [{"truncate_prompt_tokens": 2}, {"truncation_side": "middle"}]:
        assert embedder.refusal(PATH, input="pear", **fields)["param"] in fields


def test_each_kind_of_model_refuses_the_others_work(embedder, api):
    assert (
        "/v1/embeddings"
        in embedder.refusal("/v1/chat/completions", messages=[user("Hi")])["message"]
    )
    assert "generates text" in api.refusal(PATH, input="pear")["message"]


def test_pooling_has_the_right_scale_before_normalisation(engine, tmp_path):
    fetch_weights(models.checkpoint(models.MINILM))
    folder = shutil.copytree(models.checkpoint(models.MINILM).folder, tmp_path / "raw")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))
    expected = reference(folder).encode(TEXTS)
    assert np.linalg.norm(expected[0]) > 2
    with real_worker(folder, engine=engine) as api:
        assert vectors(api, TEXTS) == pytest.approx(expected, abs=1e-4)
