"""Ten minutes of speech, against transformers' pipeline: python -m benchmarks.speech [MINUTES]

The pipeline's settings are tried in the same run, and its quickest is the peer in each dtype.
"""

import functools
import statistics
import sys
import time

import numpy as np
import torch
import transformers

from benchmarks.rounds import ROUNDS
from corral.protocol.wire import SAMPLE_RATE
from corral.workers.engines.hf.models.cpu_linear import has_bfloat16_instructions
from harness.api import served
from harness.models import WHISPER
from harness.recordings import file_of, sentences, spoken, word_error_rate

TARGET = 0.8
SENTENCES_PER_MINUTE = 18.5
SETTINGS = {
    "sequential": {"return_timestamps": True},
    "chunked": {"chunk_length_s": 30, "batch_size": 16, "ignore_warning": True},
    "chunked, batches of 4": {"chunk_length_s": 30, "batch_size": 4, "ignore_warning": True},
}


def by_pipeline(pipeline, settings, samples):
    waveform = samples.astype(np.float32) / 2**15
    # Its default of five beams takes several times as long.
    generation = {"num_beams": 1, "language": "en"}
    return pipeline(waveform, generate_kwargs=generation, **settings)["text"]


def by_corral(api, samples):
    file = "speech.wav", file_of(samples)
    return api.client.audio.transcriptions.create(model=api.model, file=file, language="en").text


def timed(transcribe, samples, text):
    start = time.perf_counter()
    transcript = transcribe(samples)
    return time.perf_counter() - start, word_error_rate(text, transcript)


def compare(dtype, samples, text):
    pipeline = transformers.pipeline(
        "automatic-speech-recognition", WHISPER, dtype=getattr(torch, dtype), device="cpu"
    )
    contenders = {
        name: functools.partial(by_pipeline, pipeline, settings)
        for name, settings in SETTINGS.items()
    }
    with served(WHISPER, "--engine=hf", "--device=cpu", f"--dtype={dtype}") as api:
        contenders["Corral"] = functools.partial(by_corral, api)
        for transcribe in contenders.values():
            transcribe(samples[: 5 * SAMPLE_RATE])
        runs = {name: [] for name in contenders}
        for number in range(ROUNDS):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                runs[name].append(timed(contenders[name], samples, text))
    seconds = {name: statistics.median(run[0] for run in each) for name, each in runs.items()}
    errors = {name: statistics.median(run[1] for run in each) for name, each in runs.items()}
    print(f"\n{WHISPER} in {dtype}, {len(samples) / SAMPLE_RATE:.0f} seconds of speech")
    for name in contenders:
        print(f"  {name:<24}{seconds[name]:8.1f} s  word error rate {errors[name]:.1%}")
    peer = min(SETTINGS, key=seconds.get)
    ratio = seconds["Corral"] / seconds[peer]
    is_met = ratio <= TARGET and errors["Corral"] <= min(errors.values())
    print(
        f"  ratio to {peer} {ratio:.2f}; target {TARGET} {'met' if is_met else 'MISSED'}",
        flush=True,
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    minutes = float(sys.argv[1]) if sys.argv[1:] else 10
    text = " ".join(sentences(round(minutes * SENTENCES_PER_MINUTE)))
    samples = spoken(text)
    compare("float32", samples, text)
    if has_bfloat16_instructions():
        compare("bfloat16", samples, text)
