"""A refusal that can come before costly work does."""

import pytest

from corral.gateway.constraints.pool import CompilerPool
from corral.gateway.images.loader import ImageLoader
from corral.gateway.prompt.model import Model
from corral.settings import GatewaySettings, Limits
from harness.api import Api
from harness.pictures import content, picture
from harness.processes import run
from tests.gateway.api.test_images import add_seeing
from tests.support import models
from tests.support.dialogues import user
from tests.support.scripted import Stack
from tests.support.vision import make_seeing

CHAT = "/v1/chat/completions"
IMAGES = [user(content(*(picture("red", (9 + width, 9)) for width in range(60))))]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    spent = run("key", "spent", f"--keys={keys}", "--requests=1/day").stdout.strip()
    seeing = make_seeing(tmp_path_factory.mktemp("seeing"), "gemma3")
    settings = GatewaySettings(api_key=["unused"], keys=str(keys), limits=Limits(max_images=60))
    with Stack(settings) as stack:
        add_seeing(stack, "seeing", models.profile(seeing))
        stack.spent = Api(stack.url, "seeing", spent)
        stack.spent.ok("/v1/completions", model="seeing", prompt="Hi", max_tokens=1)
        yield stack


@pytest.fixture
def calls(monkeypatch):
    """Returns a list that gets an item for each later call of a method."""

    def watch(owner, name):
        method, made = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *given: made.append(name) or method(*given))
        return made

    return watch


def test_images_are_loaded_only_until_they_fill_the_context_but_all_are_counted(api, calls):
    loaded = calls(ImageLoader, "load")
    error = api.refusal(CHAT, model="seeing", messages=IMAGES)
    assert error["code"] == "context_length_exceeded" and len(loaded) < 35

    def count(images):
        messages = [user(IMAGES[0]["content"][:images])]
        return api.ok("/tokenlen", model="seeing", inputs=[messages])["results"][0]["count"]

    assert count(len(loaded)) > 512
    assert count(60) == count(1) + 59 * (count(2) - count(1))


def test_no_grammar_is_compiled_for_a_prompt_that_is_too_long(api, calls):
    compiled, long = calls(CompilerPool, "compile"), "a " * 600
    asked = {"model": "seeing", "structured_outputs": {"regex": "a+"}}
    errors = [
        api.refusal(CHAT, messages=[user(long)], **asked),
        api.refusal("/v1/completions", prompt=["Hi", long], **asked),
    ]
    assert {error["code"] for error in errors} == {"context_length_exceeded"} and not compiled


def test_nothing_is_loaded_or_tokenized_for_a_spent_quota(api, calls):
    work = [calls(ImageLoader, "load"), calls(Model, "chat_text"), calls(Model, "raw_parts")]
    long = "a " * 100_000
    for path, asked in [
        (CHAT, {"messages": [user(IMAGES[0]["content"][:1])]}),
        (CHAT, {"messages": [user(long)]}),
        ("/v1/completions", {"prompt": long}),
        ("/v1/messages", {"messages": [user(long)], "max_tokens": 1}),
        ("/v1/responses", {"input": long}),
        ("/v1/choose", {"prompt": long, "options": ["a", "b"]}),
    ]:
        assert api.spent.post(path, model="seeing", **asked).status_code == 429
    assert work == [[], [], []]
