"""`/v1/models` for Anthropic's client and for Codex CLI."""

import anthropic
import pytest
from anthropic.types import ModelInfo

from tests.support import models
from tests.support.openai_spec import check
from tests.support.scripted import Stack


@pytest.fixture(scope="module")
def api():
    with Stack() as stack:
        for name in ("c", "a/b", "b"):
            stack.add(name, models.profile(models.SMOL), context_length=4000)
        stack.add("base", models.profile(models.GPT2), context_length=1000)
        yield stack


def test_anthropics_client_pages_through_the_models_and_gets_its_own_errors(api):
    client = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0)
    assert [model.id for model in client.models.list(limit=3)] == ["a/b", "b", "base", "c"]
    assert [model.id for model in client.models.list(limit=1, before_id="base")] == ["b", "a/b"]
    card = ModelInfo.model_validate(api.http.get("/v1/models/a/b").json())
    assert (card.display_name, card.max_input_tokens) == ("a/b", 4000)
    assert client.models.retrieve("a/b").created_at == card.created_at
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.models.retrieve("claude")


def test_codex_is_told_the_context_length_of_each_chat_model(api):
    listing = api.http.get("/v1/models?client_version=0.177.3").json()
    check("ListModelsResponse", listing)
    windows = {entry["slug"]: entry["context_window"] for entry in listing["models"]}
    assert windows == {"a/b": 4000, "b": 4000, "c": 4000}
    assert listing["models"][0]["auto_compact_token_limit"] == 2666
    assert "models" not in api.http.get("/v1/models").json()
