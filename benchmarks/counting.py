"""Counting a million tokens, against the bare tokenizer: python -m benchmarks.counting"""

import itertools
import statistics
import threading
import time

from corral.bench.driver import prose
from harness.api import served
from harness.models import SMOL, reference_tokenizer


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work):
    return statistics.median(seconds(work) for _ in range(5))


def longest_pause(api, meanwhile):
    """The longest wait between two tokens of a stream."""
    chunks = api.chat(stream=True, ignore_eos=True)
    next(chunks)
    other = threading.Thread(target=meanwhile)
    other.start()
    times = [time.perf_counter() for _ in itertools.takewhile(lambda _: other.is_alive(), chunks)]
    chunks.close()
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main():
    bare, text = reference_tokenizer(SMOL).backend_tokenizer, prose(930_000)
    with served(SMOL, "--threads=1") as api:

        def count(given):
            return api.ok("/tokenlen", inputs=[given])["results"][0]["count"]

        print(f"{count(text):,} tokens")
        baseline = median_seconds(lambda: bare.encode_batch_fast([text])[0].ids)
        print(f"bare tokenizer, without offsets: {baseline:.2f} s")
        whole = median_seconds(lambda: count(text))
        print(f"/tokenlen, as text: {whole:.2f} s, ratio {whole / baseline:.2f}")
        chat = median_seconds(lambda: count([{"role": "user", "content": text}]))
        print(f"/tokenlen, as a message: {chat:.2f} s, ratio {chat / baseline:.2f}")
        tenth = median_seconds(lambda: count(text[: len(text) // 10]))
        print(f"ten times the input takes {whole / tenth:.1f} times as long")
        idle, busy = (
            longest_pause(api, lambda: time.sleep(2)),
            longest_pause(api, lambda: count(text)),
        )
        print(f"longest pause: {idle * 1e3:.0f} ms idle, {busy * 1e3:.0f} ms while counting")


if __name__ == "__main__":
    main()
