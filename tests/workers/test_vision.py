"""Each kind of vision model on the HF engine, behind a gateway, against transformers."""

import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
from transformers import AutoModelForImageTextToText

from corral.settings import AdapterSettings, EngineSettings, GatewaySettings, WorkerSettings
from corral.workers.engines.hf.engine import HfEngine
from corral.workers.engines.hf.models.loading import ModelLoader
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.runner.pipeline import Pipeline
from corral.workers.engines.hf.vision import encoder as vision
from harness.api import Api
from harness.pictures import picture
from harness.processes import wait_until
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


def serve(gateway, folder, *engine_args, **changes):
    chosen = {"device": "cpu", "dtype": "float32"} | changes
    settings = EngineSettings(engine_arg=list(engine_args), **chosen)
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
    monkeypatch.setattr(Trial, "switch_model", lambda self: "the test says so")
    serve(gateway, make_seeing(tmp_path, architecture), "max_num_batched_tokens=7")
    check(gateway, tmp_path, CHATS)


@pytest.mark.parametrize("rounding", [{"dtype": "bfloat16"}, {"quantize": "int8"}])
def test_a_rounded_model_sees_nearly_the_same(gateway, rounding, tmp_path):
    serve(gateway, make_seeing(tmp_path, "idefics3"), **rounding)
    for turns in CHATS[:2]:
        (size, tokens, logprobs), _ = answer(gateway, turns, 1)
        assert (size, tokens, pytest.approx(logprobs, abs=0.2)) == reference_answer(
            tmp_path, turns, 1
        )


def test_an_adapter_of_the_language_model_sees_as_the_merged_model_does(gateway, tmp_path):
    base = make_seeing(tmp_path / "base", "qwen3_vl")
    merged = shutil.copytree(base, tmp_path / "merged")
    lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    tuned.merge_and_unload().save_pretrained(merged)
    adapters = AdapterSettings(lora=[f"tuned={tmp_path / 'adapter'}"])
    settings = WorkerSettings(engine=EngineSettings(device="cpu"), adapters=adapters)
    profile = models.profile(base)
    engine = HfEngine(models.checkpoint(base), profile, settings)
    gateway.run(engine, "base", profile, adapters=adapters)
    ((untuned, _),) = check(gateway, base, CHATS[:1])
    ((found, _),) = check(Api(gateway.url, "tuned"), merged, CHATS[:1])
    assert found[2] != pytest.approx(untuned[2], abs=1e-2)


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


def test_a_chat_that_outgrows_the_cache_still_finds_its_images_there(gateway, tmp_path, encodings):
    two_images = 2 * 18 * models.TINY["gemma3_text"]["hidden_size"] * 4
    serve(gateway, make_seeing(tmp_path, "gemma3"), f"image_cache_bytes={two_images}")
    for total in (3, 4):
        check(gateway, tmp_path, [[[RED, BLUE, TALL, RED, "Which?"]]])
        assert len(encodings) == total


def test_only_the_requests_that_can_run_hold_images(gateway, tmp_path, monkeypatch, encodings):
    may_step, step = threading.Event(), Pipeline.advance
    monkeypatch.setattr(Pipeline, "advance", lambda *all: may_step.wait(60) and step(*all))
    engine = serve(gateway, make_seeing(tmp_path, "gemma3"), "max_num_seqs=1")
    with ThreadPoolExecutor(1) as pool:
        seeing = pool.submit(check, gateway, tmp_path, CHATS[:2])
        wait_until(lambda: engine.load.running and engine._preparing)
        time.sleep(0.5)
        held = len(encodings)
        may_step.set()
        seeing.result()
    assert (held, len(encodings)) == (1, 2)


def test_one_keys_images_do_not_keep_anothers_waiting(tmp_path, monkeypatch):
    step = Pipeline.advance
    monkeypatch.setattr(Pipeline, "advance", lambda *all: time.sleep(0.02) or step(*all))
    with Stack(GatewaySettings(api_key=["unused", "other"])) as stack:
        engine = serve(stack, make_seeing(tmp_path, "gemma3"), "max_num_seqs=2", "draft_tokens=0")
        other = Api(stack.url, stack.model, "other")
        other.chat(messages_of(CHATS[1]), max_tokens=1)
        long = {"n": 4, "max_tokens": 400, "ignore_eos": True, "stream": True}
        with stack.chat(messages_of(CHATS[0]), **long):
            wait_until(lambda: engine.load.running == 2)
            other.chat(messages_of(CHATS[1]), max_tokens=1)
            assert engine.load.running and engine.load.waiting


def test_a_request_that_is_cancelled_while_it_is_encoded_frees_its_place(
    gateway, tmp_path, monkeypatch
):
    may_end, encode = threading.Event(), vision.VisionEncoder.encode
    monkeypatch.setattr(
        vision.VisionEncoder, "encode", lambda *all: may_end.wait(60) and encode(*all)
    )
    engine = serve(gateway, make_seeing(tmp_path, "gemma3"), "max_num_seqs=1")
    body = {"model": tmp_path.name, "messages": messages_of(CHATS[0])}
    with socket.create_connection(
        (gateway.http.base_url.host, gateway.http.base_url.port)
    ) as client:
        sent = json.dumps(body).encode()
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-length: {len(sent)}\r\n\r\n"
        client.sendall(head.encode() + sent)
        wait_until(lambda: engine._preparing)
    wait_until(lambda: not engine._preparing)
    may_end.set()
    check(gateway, tmp_path, CHATS[:2])


@pytest.mark.parametrize("architecture", ["gemma4", "idefics3", "qwen3_5"])
@pytest.mark.parametrize("is_asked", [True, False])
def test_text_alone_is_served_if_asked_or_if_the_vision_weights_are_gone(
    gateway, architecture, is_asked, tmp_path
):
    serve(
        gateway, folder := make_seeing(tmp_path / f"whole-{architecture}-{is_asked}", architecture)
    )
    expected = gateway.say("Hi", max_tokens=6)
    folder = folder.rename(tmp_path / f"text-{architecture}-{is_asked}")
    if not is_asked:
        models.edit_tensors(folder, lambda old: {k: v for k, v in old.items() if "vis" not in k})
    serve(gateway, folder, *["language_model_only=true"] * is_asked)
    assert gateway.say("Hi", max_tokens=6) == expected
    error = gateway.refusal("/v1/chat/completions", messages=messages_of(CHATS[0]))
    assert "can take images" in error["message"]
    settings = EngineSettings(device="cpu", engine_arg=["language_model_only=true"] * is_asked)
    model = ModelLoader(models.checkpoint(folder), WorkerSettings(engine=settings)).load()
    assert [name for name in model.state_dict() if "vis" in name] == []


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
