"""The routes for recordings, in front of an engine that writes what it is told."""

import contextlib
import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from corral.gateway.output.text import Decoder
from corral.protocol.wire import SAMPLE_RATE
from corral.settings import GatewaySettings, StorageSettings
from harness.processes import wait_until
from harness.recordings import file_of, silence
from tests.support import openai_spec
from tests.support.lasting import as_key
from tests.support.people import team_gateway
from tests.support.scripted import Stack
from tests.support.speech import TRANSCRIBE, add_whisper, humming, send

CLIP = file_of(humming(5))
KEYS = [
    {"name": "all"},
    {"name": "payer"},
    {"name": "small", "tokens": "1000/day"},
    {"name": "chat", "models": ["smol"]},
]


@pytest.fixture(scope="module")
def _api():
    with team_gateway(*KEYS, keep_alive_seconds=0.2) as api:
        add_whisper(api, "whisper")
        api.http.headers.update(as_key(api, "all").http.headers)
        yield api


@pytest.fixture
def api(_api):
    _api.engine.reset()
    return _api


def seconds_of(submit):
    return len(submit.audio.samples) / 2 / SAMPLE_RATE


def to_its_end(submit):
    return [0, f" Part of {seconds_of(submit):.0f}.", seconds_of(submit)]


def events_of(response):
    data = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(each) for each in data if each != "[DONE]"]


def test_each_format_is_as_openai_has_it(api):
    api.engine.writes = lambda submit: [0.5, " Café <b>", 2, 2.5, " is --> open.", 4.5]
    reply = send(api, CLIP, chunking_strategy="auto")
    openai_spec.check("CreateTranscriptionResponseJson", reply.json())
    assert reply.json()["text"] == "Café <b> is --> open."
    assert reply.headers["x-corral-model"] == "whisper"
    assert reply.headers["x-corral-ignored"] == "chunking_strategy"
    assert send(api, CLIP, response_format="text").text == "Café <b> is --> open.\n"
    assert send(api, CLIP, response_format="srt").text == (
        "1\n00:00:00,500 --> 00:00:02,000\nCafé <b>\n\n"
        "2\n00:00:02,500 --> 00:00:04,500\nis → open.\n\n"
    )
    assert send(api, CLIP, response_format="vtt").text == (
        "WEBVTT\n\n00:00:00.500 --> 00:00:02.000\nCafé &lt;b&gt;\n\n"
        "00:00:02.500 --> 00:00:04.500\nis --&gt; open.\n\n"
    )
    api.engine.language = "fr"
    for path, schema, language in [
        (TRANSCRIBE, "CreateTranscriptionResponseVerboseJson", "french"),
        ("/v1/audio/translations", "CreateTranslationResponseVerboseJson", "english"),
    ]:
        verbose = send(api, CLIP, path, response_format="verbose_json").json()
        openai_spec.check(schema, verbose)
        assert (verbose["language"], verbose["duration"]) == (language, 5)
        times = [(each["id"], each["start"], each["end"]) for each in verbose["segments"]]
        assert times == [(0, 0.5, 2), (1, 2.5, 4.5)]


def test_a_stream_adds_up_to_the_whole_reply_and_all_windows_share_a_language(api):
    api.engine.writes, api.engine.language = to_its_end, "de"
    file = file_of(humming(70))
    *deltas, done = events = events_of(send(api, file, stream="true"))
    for event in events:
        openai_spec.check("CreateTranscriptionResponseStreamEvent", event)
    first, *later = api.engine.submits
    assert first.audio.language_at == 1
    german = api.engine.profile.speech.languages["de"]
    assert [submit.prompt_ids[1] for submit in later] == [german, german]
    whole = send(api, file).json()
    assert len(deltas) == 3
    assert "".join(each["delta"] for each in deltas) == done["text"] == whole["text"]
    assert done["usage"] == whole["usage"]


def test_a_prompt_stays_text(api):
    assert send(api, CLIP, prompt="Zoë <|endoftext|><|1.00|>", language="de-CH").is_success
    (submit,) = api.engine.submits
    tokens, (previous, *text, start, language, task, _) = (
        api.engine.profile.speech,
        submit.prompt_ids,
    )
    assert (previous, start) == (tokens.previous, tokens.start)
    assert (language, task) == (tokens.languages["de"], tokens.tasks["transcribe"])
    assert Decoder(api.engine.tokenizer).decode(text) == " Zoë <|endoftext|><|1.00|>"
    assert max(text) < tokens.end


def test_what_the_model_leaves_of_a_window_is_sent_again(api):
    answers = iter([[0, " One.", 2, 2, " Tw"], [0, " Two.", 1, 1], [0, " Three.", 2]])
    api.engine.writes = lambda submit: next(answers)
    reply = send(api, CLIP, response_format="verbose_json").json()
    assert [seconds_of(submit) for submit in api.engine.submits] == [5, 3, 2]
    segments = [(each["start"], each["text"], each["end"]) for each in reply["segments"]]
    assert segments == [(0, " One.", 2), (2, " Two.", 3), (3, " Three.", 5)]


def test_a_window_that_repeats_itself_is_tried_again_warmer(api):
    api.engine.writes = lambda submit: [" Yes." * (1 if submit.sampling.temperature > 0.3 else 50)]
    assert send(api, CLIP).json()["text"] == "Yes."
    assert [submit.sampling.temperature for submit in api.engine.submits] == [0, 0.2, 0.4]
    refrain = " We shall not be moved, we shall not be moved." * 8
    api.engine.writes = lambda submit: [refrain if not submit.sampling.temperature else "Other"]
    assert send(api, humming(29)).json()["text"] == refrain.strip()


def test_silence_needs_no_worker_and_doubtful_words_are_dropped(api, stream):
    reply = send(api, silence(40), stream=str(stream))
    assert (events_of(reply)[-1] if stream else reply.json())["text"] == ""
    assert (reply.headers["x-corral-model"], api.engine.submits) == ("whisper", [])
    api.engine.no_speech, api.engine.logprob = 0.9, -1.5
    assert send(api, CLIP).json()["text"] == ""


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"timestamp_granularities[]": ["segment", "word"]}, "timestamp_granularities", "word"),
        ({"response_format": "diarized_json"}, "response_format", "diarized_json"),
        ({"response_format": "srt", "stream": "true"}, "response_format", "only text"),
        ({"include[]": "logprobs"}, "include", "not supported"),
        ({"temperature": "2"}, "temperature", "1"),
        ({"temperature": "nan"}, "temperature", "nan"),
        ({"language": "klingon"}, "language", "whisper knows af, am"),
        ({"prompt": "word " * 224}, "prompt", "224 tokens; whisper takes 223"),
        ({"model": "smol"}, "model", "generates text, not transcripts"),
    ],
)
def test_what_cannot_be_done_is_refused(api, fields, param, words):
    reply = send(api, CLIP, **fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_bad_file_or_body_or_route_gets_a_clear_error(api, monkeypatch):
    reply = send(api, b"no sound at all", stream="true")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "file")
    assert "multipart/form-data" in api.refusal(TRANSCRIBE)["message"]
    for path, body in [("/v1/completions", {"prompt": "Hi"}), ("/v1/embeddings", {"input": "Hi"})]:
        assert "use /v1/audio/transcriptions" in api.refusal(path, **body)["message"]
    listed = api.http.get("/v1/models/whisper").json()
    assert (listed["kind"], listed["input_modalities"]) == ("transcription", ["audio"])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install '.[audio]'" in send(api, CLIP).json()["error"]["message"]


def test_keys_quotas_and_prices_apply(api):
    api.apply(prices={"whisper": {"input": 2, "output": 0}})
    assert send(as_key(api, "chat"), CLIP, model="whisper").status_code == 403
    assert send(as_key(api, "small"), humming(100), model="whisper").status_code == 429
    payer = as_key(api, "payer")
    usage = send(payer, humming(60), model="whisper").json()["usage"]
    (row,) = wait_until(lambda: payer.http.get("/usage").json()["rows"])
    assert row["prompt_tokens"] == usage["input_tokens"] == 3000
    assert row["completion_tokens"] == usage["output_tokens"] > 0
    assert row["cost"] == pytest.approx(0.006)


def test_a_client_that_leaves_stops_its_windows_of_which_few_were_sent(api, stream):
    api.engine.is_paused = True
    files, data = {"file": file_of(humming(600))}, {"model": "whisper", "stream": stream}
    request = api.http.build_request("POST", TRANSCRIBE, files=files, data=data)
    with contextlib.closing(HTTPConnection(request.url.host, request.url.port)) as connection:
        connection.request("POST", TRANSCRIBE, request.read(), dict(request.headers))
        wait_until(lambda: api.load()[0] >= 16)
        if stream:
            with connection.getresponse() as response:
                assert response.readline() == b": keep-alive\n"
    wait_until(lambda: api.load() == (0, 0))
    assert len(api.engine.submits) == 16
    assert all(submit.id in api.engine.cancelled for submit in api.engine.submits)


def test_a_recording_outlives_its_worker_and_a_route_falls_back():
    with Stack(GatewaySettings(storage=StorageSettings(max_file_bytes=3_000_000))) as api:
        first = add_whisper(api, "lost", drain_seconds=0)
        first.is_paused = True
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(send, api, humming(70))
            wait_until(lambda: len(first.submits) == 3)
            second = add_whisper(api, "lost", drain_seconds=0)
            first.stop()
            assert reply.result().json()["text"] == "Hello there. Hello there. Hello there."
        assert {each.audio for each in second.submits} == {each.audio for each in first.submits}

        second.stop()
        wait_until(lambda: not api.workers())
        add_whisper(api, "spare")
        api.apply(routes={"whisper-1": {"to": {"lost": 1}, "fallback": ["spare"]}})
        assert send(api, CLIP, model="whisper-1").headers["x-corral-model"] == "spare"
        assert send(api, b"damaged", model="whisper-1").status_code == 400
        too_large = send(api, bytes(3_000_001))
        assert too_large.status_code == 413 and "--max-file-bytes" in too_large.text
