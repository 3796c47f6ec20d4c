import functools
from concurrent.futures import ThreadPoolExecutor

import cohere
import pytest
import torch

from tests.support import models
from tests.support.dialogues import user
from tests.support.scripted import real_worker

pytestmark = pytest.mark.slow

PATH = "/v1/rerank"
QUERY = "Why are flamingos pink?"
DOCUMENTS = [
    "Berlin has 3.5 million inhabitants.",
    "Flamingos 🦩 get their pink colour from the shrimp and algae that they eat.",
    "",
    "  A flamingo often stands on one leg. " * 9,
    "Pink is a pale red.",
]
LONG = "Carotenoids in their food colour the feathers of flamingos. " * 80


@pytest.fixture(scope="module")
def reranker(engine):
    with real_worker(models.RERANKER, engine=engine) as api:
        yield api


@functools.cache
def reference():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(models.RERANKER, device="cpu")


def expected(query, documents):
    pairs = [(query, document) for document in documents]
    logits = reference().predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    # Relative, because most scores are far below any absolute tolerance.
    return pytest.approx(logits.sigmoid().tolist(), rel=1e-4)


def scores(api, query, documents, **fields):
    results = api.ok(PATH, query=query, documents=documents, **fields)["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


def test_scores_equal_the_cross_encoders_alone_and_among_other_requests(reranker):
    assert scores(reranker, QUERY, DOCUMENTS[:1]) == expected(QUERY, DOCUMENTS[:1])
    queries = [QUERY, "Berlin", "On how many legs does a flamingo stand when it sleeps?"]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda query: scores(reranker, query, DOCUMENTS), queries))
    assert found == [expected(query, DOCUMENTS) for query in queries]


def test_coheres_clients_get_the_best_first(reranker):
    asked = {"model": "m", "query": QUERY, "top_n": 2}
    newer = cohere.ClientV2("unused", base_url=reranker.url).rerank(documents=DOCUMENTS, **asked)
    assert [each.index for each in newer.results] == [1, 3]
    best = [DOCUMENTS[1], DOCUMENTS[3]]
    assert [each.relevance_score for each in newer.results] == expected(QUERY, best)
    assert all("document" not in each.model_fields_set for each in newer.results)
    older = cohere.Client("unused", base_url=reranker.url).rerank(
        documents=[{"text": text} for text in DOCUMENTS], return_documents=True, **asked
    )
    assert [each.document.text for each in older.results] == best


def test_a_returned_document_is_whole(reranker):
    document = {"text": "Pink.", "id": 7, "tags": ["a"]}
    reply = reranker.ok(PATH, query=QUERY, documents=[document], return_documents=True)
    assert reply["results"][0]["document"] == document


def test_the_usage_is_that_of_the_pairs(reranker):
    reply = reranker.ok("/rerank", query=QUERY, documents=DOCUMENTS, top_n=99)
    pairs = reference().tokenizer([QUERY] * len(DOCUMENTS), DOCUMENTS)["input_ids"]
    assert (reply["usage"]["total_tokens"], len(reply["results"])) == (sum(map(len, pairs)), 5)
    assert reranker.http.get("/v1/models/m").json()["kind"] == "rerank"


def test_too_long_a_pair_is_refused_unless_a_cut_is_asked_for(reranker):
    for query, param, remedy in [
        (QUERY, "documents[1]", "max_tokens_per_doc"),
        (LONG, "query", "truncate_prompt_tokens"),
    ]:
        error = reranker.refusal(PATH, query=query, documents=["Pink.", LONG])
        assert (error["code"], error["param"]) == ("context_length_exceeded", param)
        assert "512" in error["message"] and remedy in error["message"]
    assert scores(reranker, QUERY, [LONG], max_tokens_per_doc=4096) == expected(QUERY, [LONG])
    short = expected(QUERY, ["Pink is a"])
    assert scores(reranker, QUERY, ["Pink is a pale red."], max_tokens_per_doc=3) == short
    documents = ["Pink.", LONG * 2]
    assert scores(reranker, LONG, documents, truncate_prompt_tokens=-1) == expected(LONG, documents)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 10_001}, "documents"),
        ({"documents": [{"title": "a"}]}, "documents[0].text"),
        ({"query": ""}, "query"),
        ({"top_n": 0}, "top_n"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"use_activation": False}, "use_activation"),
        ({"instruction": "Judge by the colour."}, "instruction"),
        ({"truncate_prompt_tokens": 3}, "truncate_prompt_tokens"),
    ],
)
def test_a_wrong_field_is_named(reranker, fields, param):
    body = {"query": QUERY, "documents": DOCUMENTS} | fields
    assert reranker.refusal(PATH, **body)["param"] == param


def test_a_reranker_does_no_other_work(reranker):
    assert PATH in reranker.refusal("/v1/embeddings", input="pear")["message"]
    assert PATH in reranker.refusal("/v1/chat/completions", messages=[user("Hi")])["message"]
