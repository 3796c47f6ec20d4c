"""Measures contenders in turn, so that a machine's changing speed affects them alike."""

import functools
import os
import random
import statistics

from benchmarks.load import tokens_per_second

ROUNDS = int(os.environ.get("ROUNDS", "3"))


def in_turn(title, unit, contenders, target=None):
    """Print and return each contender's median, with its ratio to the first one's.

    A contender takes a seed, which is the same for all within a round. The target is the second's.
    """
    runs = {name: [] for name in contenders}
    for number in range(ROUNDS):
        seed = random.getrandbits(32)
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            runs[name].append(contenders[name](seed))
    medians = {name: statistics.median(values) for name, values in runs.items()}
    peer = next(iter(runs))
    print(f"\n{title}")
    for place, (name, values) in enumerate(runs.items()):
        line, ratio = f"  {name:<24}{medians[name]:8.1f} {unit}", medians[name] / medians[peer]
        if place:
            each = ", ".join(f"{a / b:.2f}" for a, b in zip(values, runs[peer], strict=True))
            line += f"  ratio {ratio:.2f}; rounds {each}"
        if place == 1 and target:
            line += f"; target {target} {'met' if ratio >= target else 'MISSED'}"
        print(line, flush=True)
    return medians


def throughput_in_turn(title, apis, target=None, **work):
    """Compare servers' output tokens a second on one workload of `tokens_per_second`."""
    contenders = {name: functools.partial(throughput, api, **work) for name, api in apis.items()}
    return in_turn(title, "tokens/s", contenders, target)


def throughput(api, seed, **work):
    return tokens_per_second(api, seed=seed, **work)
