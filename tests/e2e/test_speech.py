"""Whisper with its real weights, against transformers and through the `openai` client."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import transformers

from corral.errors import SetupError
from corral.settings import EngineSettings, WorkerSettings
from corral.workers.engines import selection
from harness.api import served
from harness.cluster import Cluster, metric, ready
from harness.models import WHISPER, checkpoint, profile
from harness.processes import call, memory_growth, run, wait_until
from harness.recordings import file_of, hiss, sentences, silence, spoken, word_error_rate
from tests.e2e.test_docs import SPEECH, blocks
from tests.support.forks import Forked
from tests.support.scripted import real_worker

pytestmark = pytest.mark.slow

GERMAN = "Guten Morgen. Wir fahren heute mit dem Zug nach Berlin."


@pytest.fixture(scope="module")
def api():
    with real_worker(WHISPER, "--engine-arg=max_num_seqs=3", name=WHISPER) as api:
        yield api


@pytest.fixture(scope="module")
def reference():
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def generate(samples, prompt=None, **options):
        features = processor(samples / 2**15, sampling_rate=16000, return_tensors="pt")
        if prompt:
            options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
        ids = model.generate(features.input_features, **options)[0]
        return processor.decode(ids, skip_special_tokens=True).strip(), ids.tolist()

    return generate


def transcribe(api, samples, **fields):
    file = "speech.wav", file_of(samples)
    return api.client.audio.transcriptions.create(model=api.model, file=file, **fields)


def test_clips_that_share_batches_get_the_transcripts_of_transformers(api, reference):
    english, german = spoken(" ".join(sentences(3))), spoken(GERMAN, "de")
    short, prompt = spoken("Ask Zoe about Corral."), "Zoë, Corral"
    translate = api.client.audio.translations.create
    with ThreadPoolExecutor(5) as pool:
        plain = pool.submit(transcribe, api, english)
        timed = pool.submit(transcribe, api, english, response_format="verbose_json")
        detected = pool.submit(transcribe, api, german, response_format="verbose_json")
        prompted = pool.submit(transcribe, api, short, prompt=prompt, language="en")
        translated = pool.submit(translate, model=WHISPER, file=("a.wav", file_of(german)))
        wait_until(lambda: api.load()[0] > 1)
    assert plain.result().text == reference(english)[0]
    assert word_error_rate(" ".join(sentences(3)), plain.result().text) < 0.2
    for reply, samples, language in [(timed, english, "english"), (detected, german, "german")]:
        ids = [token for segment in reply.result().segments for token in segment.tokens]
        assert (reply.result().text, ids) == reference(samples, return_timestamps=True)
        assert reply.result().language == language
    assert prompted.result().text == reference(short, prompt, language="en")[0]
    assert translated.result().text == reference(german, task="translate")[0]


def test_a_long_recording_loses_no_words_and_invents_none(api):
    before, after = " ".join(sentences(12)), " ".join(sentences(2, seed=1))
    knocking = hiss(20, 30)
    knocking[::23000] = 20000
    parts = [silence(35), spoken(before), hiss(40, 30), knocking, hiss(40, 30), spoken(after)]
    reply = transcribe(api, np.concatenate(parts), response_format="verbose_json")
    assert word_error_rate(f"{before} {after}", reply.text) < 0.1
    _, speech_ends, _, _, speech_resumes, _ = np.cumsum([len(part) / 16000 for part in parts])
    assert reply.segments[0].start == pytest.approx(35, abs=1)
    for segment in reply.segments:
        assert segment.end < speech_ends + 1 or segment.start > speech_resumes - 1


def test_a_client_that_leaves_frees_its_slots_and_disturbs_no_other(api):
    short = spoken(sentences(1)[0])
    with ThreadPoolExecutor() as pool:
        with transcribe(api, np.tile(short, 60), stream=True):
            other = pool.submit(transcribe, api, short)
            wait_until(lambda: api.load()[0] > 1)
        assert other.result().text == transcribe(api, short).text != ""
    wait_until(lambda: api.load() == (0, 0))


def test_the_manuals_examples_run(api, tmp_path):
    samples = spoken("The meeting is on Saturday.")
    (tmp_path / "meeting.mp3").write_bytes(file_of(samples, "mp3", "libmp3lame"))
    source = "\n".join(blocks(SPEECH, "python")).replace("http://127.0.0.1:8000", api.url)
    whole, streamed = call(sys.executable, "-c", source, cwd=tmp_path).splitlines()
    assert whole == streamed and "Saturday" in whole


def test_only_the_hf_engine_takes_it_and_auto_knows(monkeypatch):
    def create(**settings):
        engine = WorkerSettings(engine=EngineSettings(**settings))
        return selection.create_engine(checkpoint(WHISPER), profile(WHISPER), engine)

    monkeypatch.setattr(selection, "is_installed", lambda engine: True)
    for settings in ({"engine": "vllm"}, {"engine": "remote", "remote_url": "http://127.0.0.1:1"}):
        with pytest.raises(SetupError, match="serves no speech model"):
            create(**settings)
    monkeypatch.setattr(selection, "choose_engine", lambda settings: "vllm")
    assert create().name == "hf"


@pytest.mark.full
def test_inspect_describes_it():
    report = json.loads(run("inspect", WHISPER, "--json").stdout)
    assert (report["servable"], report["kind"]) == (True, "transcription")
    assert (report["input_modalities"], report["context_length"]) == (["audio"], 448)


@pytest.mark.full
def test_a_killed_worker_changes_no_word():
    samples = spoken(" ".join(sentences(40)))
    with Cluster(program=Forked) as cluster:
        api = cluster.gateway()
        flags = "--engine-arg=max_num_seqs=1", "--threads=1"
        workers = ready(api, *(cluster.worker(*flags, model=WHISPER, engine="hf") for _ in "ab"))
        events = transcribe(api, samples, stream=True)
        workers[events.response.headers["x-corral-worker"]].popen.send_signal(signal.SIGKILL)
        assert list(events)[-1].text == transcribe(api, samples).text
        assert metric(api, "corral_resumes_total") > 0


@pytest.mark.full
def test_it_loads_on_demand_and_an_hour_takes_no_more_memory_than_ten_minutes(tmp_path):
    text = " ".join(sentences(180))
    samples = spoken(text)
    file = tmp_path / "cluster.yaml"
    file.write_text(
        f"models:\n- {{model: {WHISPER}, name: speech, replicas: {{min: 0, max: 1}}}}\n"
    )
    with served(file) as api:
        api.model = "speech"
        assert not api.workers()
        transcribe(api, samples)
        server = psutil.Process(api.process.popen.pid)
        processes = [server, *server.children(recursive=True)]
        growths = [memory_growth(SimpleNamespace(popen=each)) for each in processes]
        *_, done = transcribe(api, np.tile(samples, 6), stream=True)
        grown = [growth() / 2**20 for growth in growths]
        # The hour's samples alone have 110 MiB.
        assert max(grown) < 80
    assert word_error_rate(" ".join([text] * 6), done.text) < 0.1
