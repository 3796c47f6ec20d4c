"""What --quantize int8 gains and loses: python -m benchmarks.quantize [MODEL...]"""

import math
import random
import statistics
import sys

from benchmarks.load import tokens_per_second
from corral.bench.driver import prose
from harness.api import served
from harness.models import GRANITE, SMOL


def perplexity(api):
    texts = [prose(400, random.Random(seed)) for seed in range(8)]
    choices = api.complete(texts, max_tokens=0, echo=True, logprobs=0).choices
    values = [value for choice in choices for value in choice.logprobs.token_logprobs[1:]]
    return math.exp(-statistics.fmean(values))


for model in sys.argv[1:] or [SMOL, GRANITE]:
    with served(model) as exact, served(model, "--quantize=int8") as rounded:
        before, after = perplexity(exact), perplexity(rounded)
        print(
            f"{model}\n  perplexity {before:.2f}, as int8 {after:.2f}; ratio {after / before:.3f}"
        )
        for clients in (1, 16):
            runs = [
                [tokens_per_second(api, clients, 1) for api in (exact, rounded)] for _ in range(3)
            ]
            before, after = map(statistics.median, zip(*runs, strict=True))
            print(
                f"  {clients:2} clients: {before:.1f} tokens/s, "
                f"as int8 {after:.1f}; ratio {after / before:.2f}"
            )
