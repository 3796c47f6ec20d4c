"""Makes recordings with espeak-ng, and scores transcripts of them."""

import io
import random
import re
import subprocess

import av
import numpy as np

from corral.protocol.wire import SAMPLE_RATE
from harness.programs import program

_WHO = (
    "The teacher, My brother, Our manager, The doctor, A young student, The old farmer, "
    "Her mother, The president, His daughter, A police officer, The engineer, Your sister"
)
_DOES = (
    "opened the window, found a letter, bought some coffee, finished the report, "
    "called the hospital, cleaned the kitchen, visited the museum, answered the question, "
    "lost the money, watched a movie, explained the problem, painted the house"
)
_WHEN = (
    "in the morning, after the meeting, before dinner, on Saturday, during the summer, "
    "last night, this afternoon, at the end of the year, because it was important, "
    "while the children were sleeping, when the weather was cold, without any help"
)


def sentences(count, seed=0):
    """Sentences of which none shares a part with any of the eleven next to it."""
    rng, columns = random.Random(seed), []
    for parts in (_WHO, _DOES, _WHEN):
        column = []
        while len(column) < count:
            column += rng.sample(parts.split(", "), 12)
        columns.append(column[:count])
    return [f"{' '.join(parts)}." for parts in zip(*columns, strict=True)]


def spoken(text, voice="en-us"):
    """A text's samples: mono, in 16 bits, at the rate that Whisper takes."""
    command = [program("espeak-ng"), "--stdout", "-v", voice, "-s", "150", "--stdin"]
    wav = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    with av.open(io.BytesIO(wav)) as container:
        frames = [out for frame in container.decode() for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def silence(seconds):
    return np.zeros(int(seconds * SAMPLE_RATE), np.int16)


def hiss(seconds, loudness=300):
    noise = np.random.default_rng(0).normal(0, loudness, int(seconds * SAMPLE_RATE))
    return noise.astype(np.int16)


def file_of(samples, form="wav", codec="pcm_s16le", rate=SAMPLE_RATE, layout="mono", **options):
    """A file with these samples. `video` names a codec for a track of black pictures."""
    file, video = io.BytesIO(), options.pop("video", None)
    with av.open(file, "w", form, options=options) as container:
        sound = codec and container.add_stream(codec, rate, layout=layout)
        if video:
            pictures = container.add_stream(video, 25, width=32, height=32)
            for _ in range(25):
                black = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
                container.mux(pictures.encode(black))
            container.mux(pictures.encode(None))
        if sound:
            for start in range(0, len(samples), SAMPLE_RATE):
                second = samples[None, start : start + SAMPLE_RATE]
                frame = av.AudioFrame.from_ndarray(second, "s16", "mono")
                frame.sample_rate, frame.pts = SAMPLE_RATE, start
                container.mux(sound.encode(frame))
            container.mux(sound.encode(None))
    return file.getvalue()


def words(text):
    return re.findall(r"[\w']+", text.lower())


def word_error_rate(reference, transcript):
    """The words that must be changed, added or dropped, as a share of the reference's."""
    expected, got = words(reference), words(transcript)
    row = list(range(len(got) + 1))
    for count, word in enumerate(expected, 1):
        above, row = row, [count]
        for place, other in enumerate(got):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1] / len(expected)
