"""What a picture costs, the first time and after: python -m benchmarks.images [hf] [vllm]"""

import functools
import itertools
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from benchmarks.peers import corral_on_vllm
from benchmarks.rounds import ROUNDS
from harness.api import served
from harness.models import SMOLVLM
from harness.pictures import content, file_of, picture

SERVERS = {
    "hf": functools.partial(served, SMOLVLM, "--engine=hf"),
    "vllm": functools.partial(corral_on_vllm, SMOLVLM),
}
TARGET = 0.2


def user(*parts):
    return {"role": "user", "content": content(*parts)}


def first_token(api, messages):
    """The seconds until it, and the whole answer."""
    start, chunks = time.perf_counter(), api.chat(messages, stream=True, max_tokens=8)
    texts = filter(None, (chunk.choices[0].delta.content for chunk in chunks))
    first = next(texts)
    return time.perf_counter() - start, "".join([first, *texts])


def two_questions(api):
    """The times to the first token, about a picture that no cache has seen."""
    asked = [user(picture(tuple(random.randbytes(3)), (640, 480)), "What is in this picture?")]
    first, answer = first_token(api, asked)
    asked += [{"role": "assistant", "content": answer}, user("What colour is the background?")]
    return first, first_token(api, asked)[0]


def longest_pause(api, meanwhile):
    """Between two tokens of a text's stream, while something else is done."""
    times = []
    with api.chat(stream=True, ignore_eos=True) as chunks, ThreadPoolExecutor(1) as pool:
        work = pool.submit(meanwhile)
        for _ in chunks:
            times.append(time.perf_counter())
            if work.done():
                break
        work.result()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def measure_questions(engine, api):
    first_token(api, [user(picture(size=(800, 100)), "Hi")])
    firsts, seconds = zip(*(two_questions(api) for _ in range(ROUNDS)), strict=True)
    first, second = statistics.median(firsts), statistics.median(seconds)
    verdict = "met" if second <= TARGET * first else "MISSED"
    print(f"\n{SMOLVLM} on {engine}, seconds to the first token")
    print(f"  first question {first:.2f}, second {second:.2f}", end="; ")
    print(f"ratio {second / first:.3f}; target {TARGET} {verdict}")


def measure_pauses(threads, api):
    api.ok("/tokenlen", inputs=[[user(picture())]])
    noise = np.random.default_rng().integers(256, size=(750, 1000, 3), dtype=np.uint8)
    photo = [user(file_of(Image.fromarray(noise).resize((8000, 6000)), "JPEG"))]
    quiet = longest_pause(api, lambda: time.sleep(3))
    busy = longest_pause(api, lambda: api.ok("/tokenlen", inputs=[photo]))
    answering = longest_pause(api, lambda: first_token(api, [user(picture(), "Hi")]))
    print(f"\nThe longest pause of a stream on hf with --threads {threads}, in seconds")
    print(f"  alone {quiet:.2f}; while 48 megapixels are read {busy:.2f}", end="; ")
    print(f"while a question about a picture is answered {answering:.2f}")


if __name__ == "__main__":
    for engine in sys.argv[1:] or SERVERS:
        with SERVERS[engine]() as api:
            measure_questions(engine, api)
    for threads in (os.cpu_count() - 1, os.cpu_count()):
        with SERVERS["hf"](f"--threads={threads}") as api:
            measure_pauses(threads, api)
