"""Each kind of vision model on the HF engine, behind a gateway, against transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines.hf import vision
from corral.workers.engines.hf.engine import HfEngine
from corral.workers.engines.hf.packing import PackingTrial
from harness.pictures import picture
from tests.support import models
from tests.support.devices import CUDA
from tests.support.scripted import Stack
from tests.support.vision import FAMILIES, answer, make_seeing, messages_of, reference_answer

RED, BLUE, TALL = picture("red"), picture("blue"), picture("green", (60, 130))
CHATS = [
    [[RED, "What is this?"]],
    [[BLUE, "What is this?"]],
    [["No picture at all, but a somewhat longer question."]],
    [["Compare\n", TALL, "with", RED, BLUE], ["They differ."], ["And this one?", TALL]],
]
FOLLOW_UP = [*CHATS[0], ["A disc."], ["What colour?"]]


@pytest.fixture(scope="module")
def gateway():
    with Stack() as stack:
        yield stack


@pytest.fixture
def encodings(monkeypatch):
    """The files that have been encoded."""
    files, encode = [], vision.VisionEncoder.encode

    def counted(self, data, span_ids):
        files.append(data)
        return encode(self, data, span_ids)

    monkeypatch.setattr(vision.VisionEncoder, "encode", counted)
    return files


def serve(gateway, folder, *engine_args, device="cpu"):
    settings = EngineSettings(device=device, dtype="float32", engine_arg=list(engine_args))
    profile = models.profile(folder)
    engine = HfEngine(models.checkpoint(folder), profile, WorkerSettings(engine=settings))
    return gateway.run(engine, folder.name, profile)


def check(gateway, folder, chats):
    """Send the chats at once, and return the answers and their cached tokens."""
    with ThreadPoolExecutor(len(chats)) as pool:
        replies = list(pool.map(lambda turns: answer(gateway, turns, 6), chats))
    for turns, (found, _) in zip(chats, replies, strict=True):
        size, tokens, logprobs = reference_answer(folder, turns, 6)
        assert found == (size, tokens, pytest.approx(logprobs, abs=1e-3))
    return replies


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("architecture", FAMILIES)
def test_answers_equal_transformers_in_chunks_in_a_batch_and_from_the_cache(
    gateway, architecture, device, tmp_path, encodings, caplog
):
    folder = make_seeing(tmp_path, architecture)
    serve(gateway, folder, "max_num_batched_tokens=7", "block_size=4", device=device)
    (red, _), (blue, _), *_ = check(gateway, folder, CHATS)
    assert red[2] != pytest.approx(blue[2], abs=1e-2)
    ((_, cached),) = check(gateway, folder, [FOLLOW_UP])
    assert cached >= red[0] - 12
    assert len(encodings) == 3 and "stock cache" not in caplog.text


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_vl"])
def test_a_model_on_its_stock_cache_sees_too(gateway, architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(PackingTrial, "switch_model", lambda self: "the test says so")
    serve(gateway, make_seeing(tmp_path, architecture), "max_num_batched_tokens=7")
    check(gateway, tmp_path, CHATS)


def test_preempted_sequences_and_images_that_are_not_kept_change_nothing(gateway, tmp_path):
    folder = make_seeing(tmp_path, "gemma3")
    engine = serve(gateway, folder, "kv_cache_tokens=96", "image_cache_bytes=1")
    sampled = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 1}
    together = gateway.chat(messages_of(CHATS[0]), n=4, **sampled).choices
    assert engine.load.preemptions
    assert gateway.say(messages_of(CHATS[0]), **sampled)[0] == together[0].message.content
    serve(gateway, folder.rename(folder.with_name("roomy")))
    assert gateway.chat(messages_of(CHATS[0]), n=4, **sampled).choices == together


def test_text_is_answered_while_an_image_is_encoded(gateway, tmp_path, monkeypatch):
    begun, may_end, encode = threading.Event(), threading.Event(), vision.VisionEncoder.encode

    def held(*arguments):
        begun.set()
        assert may_end.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(vision.VisionEncoder, "encode", held)
    serve(gateway, make_seeing(tmp_path, "idefics3"))
    with ThreadPoolExecutor(1) as pool:
        seeing = pool.submit(check, gateway, tmp_path, CHATS[:1])
        assert begun.wait(60)
        assert gateway.chat("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        may_end.set()
        seeing.result()


def test_an_input_that_the_engine_would_lose_is_refused(gateway, tmp_path, monkeypatch):
    monkeypatch.setattr(vision, "_UNDERSTOOD", vision._UNDERSTOOD - {"visual_pos_masks"})
    serve(gateway, make_seeing(tmp_path, "qwen3_vl"))
    error = gateway.refusal("/v1/chat/completions", messages=messages_of(CHATS[0]))
    assert "visual_pos_masks" in error["message"] and "--engine vllm" in error["message"]


def test_a_processor_that_needs_a_package_names_it_and_text_is_served(gateway, tmp_path, caplog):
    folder = make_seeing(tmp_path, "qwen2_5_vl")
    models.edit_json(
        folder / "preprocessor_config.json", image_processor_type="Llama4ImageProcessor"
    )
    serve(gateway, folder)
    assert "takes only text here" in caplog.text and "orchvision" in caplog.text
    assert gateway.chat("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    error = gateway.refusal("/v1/chat/completions", messages=messages_of(CHATS[0]))
    assert "orchvision" in error["message"] and "/tmp" not in error["message"]
    assert gateway.http.get(f"/v1/models/{folder.name}").json()["input_modalities"] == ["text"]
