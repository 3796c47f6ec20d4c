"""Decoding a file, and cutting it into windows."""

import io
import itertools
import socket
import wave

import numpy as np
import pytest

from corral.errors import InvalidRequest
from corral.gateway.audio.messages import DecodeRequest
from corral.gateway.audio.reader import decode
from corral.protocol.wire import SAMPLE_RATE
from harness.recordings import file_of, hiss, sentences, silence, spoken
from tests.support.speech import humming


@pytest.fixture
def read(tmp_path):
    def read(file, max_seconds=3600):
        source, target = tmp_path / "source", tmp_path / "target"
        source.write_bytes(file if isinstance(file, bytes) else file_of(file))
        return decode(DecodeRequest(str(source), str(target), max_seconds))

    return read


@pytest.mark.parametrize(
    ("form", "codec", "rate", "options"),
    [
        ("wav", "pcm_f32le", 44100, {"layout": "stereo"}),
        ("wav", "pcm_mulaw", 8000, {}),
        ("flac", "flac", 48000, {}),
        ("mp3", "libmp3lame", 44100, {"layout": "stereo"}),
        ("ipod", "aac", 44100, {}),
        ("adts", "aac", 48000, {"layout": "5.1"}),
        ("ogg", "libopus", 48000, {}),
        ("webm", "libopus", 48000, {"live": "1"}),
        ("aiff", "pcm_s16be", 22050, {}),
        ("mp4", "aac", 48000, {"video": "mpeg4"}),
        ("matroska", "ac3", 48000, {"video": "mpeg4"}),
        ("mpeg", "mp2", 44100, {"video": "mpeg1video"}),
        ("avi", "libmp3lame", 44100, {"video": "mpeg4"}),
    ],
)
def test_every_container_gives_the_same_sound(read, form, codec, rate, options):
    samples = np.concatenate([humming(1.8), silence(1.2)])
    decoded = read(file_of(samples, form, codec, rate, **options))
    (window,) = decoded.windows
    assert decoded.samples / SAMPLE_RATE == pytest.approx(3, abs=0.1)
    assert window.sound_end / SAMPLE_RATE == pytest.approx(1.9, abs=0.15)
    assert window.has_pitch


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (0, 1), (0, 0, 1), (0, 0, 0, 1, 0, 0)])
def test_no_channel_is_lost_in_the_mix(read, tmp_path, gains):
    voice, file = humming(1), io.BytesIO()
    with wave.open(file, "w") as wav:
        wav.setparams((len(gains), 2, SAMPLE_RATE, 0, "NONE", ""))
        wav.writeframes(np.outer(voice, gains).astype("<i2").tobytes())
    read(file.getvalue())
    expected = voice * np.abs(gains).mean()
    assert np.abs(np.fromfile(tmp_path / "target", "<i2") - expected).max() <= 0.5


def test_files_of_different_rates_that_were_joined_are_read_whole(read):
    parts = [file_of(humming(2), "adts", "aac", rate) for rate in (44100, 16000)]
    assert read(b"".join(parts)).samples / SAMPLE_RATE == pytest.approx(4, abs=0.3)


def test_bad_files_are_refused_with_the_reason(read):
    flac, webm = file_of(hiss(20), "flac", "flac"), file_of(hiss(9), "webm", "libopus", 48000)
    mp4 = file_of(hiss(9), "mp4", "aac")
    noise = np.random.default_rng(0).bytes(len(mp4) // 2)
    for file, reason in [
        (b"", "is no recording"),
        (b"Dear Kim, here are the minutes.", "is no recording"),
        (mp4[: len(mp4) // 2], "is damaged"),
        (mp4[:9000] + noise + mp4[9000 + len(noise) :], "is damaged at"),
        (flac[: len(flac) // 2], "breaks off after 10 of 20 seconds"),
        (webm[: len(webm) // 2], "breaks off"),
        (file_of(None, "mp4", None, video="mpeg4"), "no sound track"),
        (file_of(hiss(1))[:78], "empty"),
    ]:
        with pytest.raises(InvalidRequest, match=reason):
            read(file)


@pytest.mark.parametrize(("form", "codec"), [("flac", "flac"), ("mp3", "libmp3lame")])
def test_a_long_recording_is_refused_before_it_fills_the_disk(read, tmp_path, form, codec):
    with pytest.raises(InvalidRequest, match=r"the limit is 5 \(--max-audio-seconds\)"):
        read(file_of(silence(60), form, codec), max_seconds=5)
    assert (tmp_path / "target").stat().st_size <= 5 * 2 * SAMPLE_RATE


def test_a_playlist_opens_no_file_and_no_url(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(file_of(humming(1), "mp3", "libmp3lame"))
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.mp3"
        for place in ("other.mp3", tmp_path / "other.mp3", url):
            for playlist in (hls, "ffconcat version 1.0\nfile {}\n"):
                with pytest.raises(InvalidRequest, match="is no recording"):
                    read(playlist.format(place).encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("noise", [0, 300])
def test_windows_hold_every_sentence_whole_and_no_long_silence(read, noise):
    parts = [spoken(sentence) for sentence in sentences(24)]
    parts.insert(12, silence(70))
    samples = np.concatenate(parts)
    windows = read(
        samples // 2 + hiss(len(samples) / SAMPLE_RATE + 1, noise)[: len(samples)]
    ).windows
    starts = itertools.accumulate(map(len, parts), initial=0)
    for start, part in zip(starts, parts, strict=False):
        if len(loud := start + np.flatnonzero(np.abs(part) > 1500)):
            assert any(each.start <= loud[0] and loud[-1] < each.end for each in windows)
    assert all(each.end - each.start <= 30 * SAMPLE_RATE for each in windows)
    assert all(first.end <= second.start for first, second in itertools.pairwise(windows))
    assert sum(each.end - each.start for each in windows) < len(samples) - 65 * SAMPLE_RATE


def test_silence_hiss_and_hum_have_no_window_and_clicks_have_no_pitch(read):
    hum = (3000 * np.sin(np.arange(40 * SAMPLE_RATE) * 2 * np.pi * 250 / SAMPLE_RATE)).astype("i2")
    for samples in (silence(0.001), silence(100), hiss(0.5), hiss(100), hum):
        assert read(samples).windows == []
    clicks = hiss(10, 30)
    clicks[::23000] = 20000
    assert [window.has_pitch for window in read(clicks).windows] == [False]


def test_faint_speech_and_speech_in_noise_are_kept(read):
    speech = spoken(sentences(1)[0])
    for samples in (speech // 100, speech // 2 + hiss(9, speech.std() / 2)[: len(speech)]):
        assert [window.has_pitch for window in read(samples).windows] == [True]
