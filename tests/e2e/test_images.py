"""SmolVLM on both engines, against transformers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.model.weights import fetch_weights
from corral.settings import GatewaySettings
from harness.api import Api
from harness.cluster import metric
from harness.pictures import picture
from harness.processes import Process
from harness.programs import vllm_worker
from tests.support import models
from tests.support.forks import Forked
from tests.support.scripted import Stack
from tests.support.vision import answer, messages_of, reference_answer

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.xdist_group("smolvlm")]

QUESTION = "What colour is the circle?"
RED, BLUE = ([[picture(colour, (400, 200)), QUESTION]] for colour in ("red", "blue"))
CHATS = [RED, BLUE, [["What is the capital of France?"]], [["Is <b> a tag?"]]]
LENGTH = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With three tiles for these pictures in place of nine, as each takes seconds."""
    folder, checkpoint = tmp_path_factory.mktemp("smolvlm"), models.checkpoint(models.SMOLVLM)
    fetch_weights(checkpoint)
    for path in checkpoint.folder.iterdir():
        (folder / path.name).symlink_to(path)
    models.edit_json(folder / "preprocessor_config.json", size={"longest_edge": 1024})
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    answers = [reference_answer(folder, turns, LENGTH) for turns in CHATS]
    models.free_references()
    return answers


@pytest.fixture(scope="module")
def fleet(folder):
    """A worker of each engine, under its engine's name and under `both`."""
    with Stack(GatewaySettings(routing="round-robin")) as stack, contextlib.ExitStack() as workers:
        flags = [folder, "--controller", stack.controller, "--max-context=512", "--name=both"]
        started = {
            "vllm": vllm_worker(*flags, "--name=vllm", "--engine-arg=block_size=32"),
            "hf": Process("worker", *flags, "--name=hf", program=Forked),
        }
        stack.by_engine = {
            name: workers.enter_context(stack.joined_by(each)) for name, each in started.items()
        }
        stack.model = "both"
        yield stack


@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_answers_and_counts_equal_transformers_among_text_requests(expected, fleet, engine):
    api = Api(fleet.url, engine)
    with ThreadPoolExecutor(len(CHATS)) as pool:
        replies = list(pool.map(lambda turns: answer(api, turns, LENGTH), CHATS))
    for (found, cached), (size, tokens, logprobs) in zip(replies, expected, strict=True):
        assert found == (size, tokens, pytest.approx(logprobs, abs=5e-3)) and cached < 16
    red, blue = (b"".join(tokens).lower() for (_, tokens, _), _ in replies[:2])
    assert b"red" in red and b"blue" in blue
    counts = api.ok("/tokenlen", inputs=list(map(messages_of, CHATS)))["results"]
    assert [each["count"] for each in counts] == [size for size, _, _ in expected]

    _, cached = answer(api, [*RED, ["Red."], ["And the background?"]], 1)
    assert cached > expected[0][0] - 32
    chosen = api.ok("/v1/choose", messages=messages_of(BLUE), options=[" Red.", " Blue."])
    assert chosen["choice"] == " Blue."


def test_a_stream_with_an_image_survives_its_worker(fleet):
    """It comes last, because it ends a worker."""
    fields = {"max_tokens": 40, "ignore_eos": True}
    whole, _ = fleet.say(messages_of(BLUE), **fields)
    chunks = fleet.chat(messages_of(BLUE), stream=True, **fields)
    text = "".join(next(chunks).choices[0].delta.content for _ in range(3))
    serving = chunks.response.headers["x-corral-worker"]
    next(each for each in fleet.by_engine.values() if each.worker_id == serving).popen.kill()
    assert text + "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert metric(fleet, "corral_resumes_total") == 1
