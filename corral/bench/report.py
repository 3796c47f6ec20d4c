"""Computes throughput and latency percentiles from the requests' samples."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

PERCENTILES = (50, 90, 99)


@dataclass
class Sample:
    """The measurements of one request."""

    turn: int
    arrivals: list[float] = field(default_factory=list)
    """When each event with output came, in seconds since the request was due."""
    usage: dict[str, Any] | None = None
    error: str | None = None

    @property
    def tokens(self) -> int:
        return int(self.usage["completion_tokens"]) if self.usage else len(self.arrivals)


def summarize(samples: list[Sample], seconds: float) -> dict[str, Any]:
    """Return a run's figures. Failed requests are counted by cause, and in no other figure."""
    good = [sample for sample in samples if sample.error is None]
    timed = [sample for sample in good if sample.arrivals]
    usages = [sample.usage for sample in good if sample.usage]
    tokens = sum(sample.tokens for sample in good)
    return {
        "seconds": seconds,
        "requests": len(good),
        "failures": dict(Counter(sample.error for sample in samples if sample.error)),
        "requests_per_second": len(good) / seconds,
        "output_tokens": tokens,
        "output_tokens_per_second": tokens / seconds,
        "prompt_tokens": sum(usage["prompt_tokens"] for usage in usages),
        "cached_tokens": sum(
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for usage in usages
        ),
        "requests_without_usage": len(good) - len(usages),
        "first_token_ms": _percentiles([sample.arrivals[0] for sample in timed]),
        "first_token_ms_by_turn": [
            _percentiles([sample.arrivals[0] for sample in timed if sample.turn == turn])
            for turn in range(max((sample.turn + 1 for sample in timed), default=0))
        ],
        "between_tokens_ms": _percentiles(
            [b - a for sample in timed for a, b in itertools.pairwise(sample.arrivals)]
        ),
        "per_token_ms": _percentiles(
            [(s.arrivals[-1] - s.arrivals[0]) / (s.tokens - 1) for s in timed if s.tokens > 1]
        ),
        "whole_answer_ms": _percentiles([sample.arrivals[-1] for sample in timed]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """Return the percentiles and the maximum, in milliseconds.

    They go by nearest rank, so every figure is a time that some request really saw.
    """
    if not seconds:
        return None
    ranked = sorted(seconds)
    ranks = {f"p{p}": math.ceil(len(ranked) * p / 100) for p in PERCENTILES} | {"max": len(ranked)}
    return {name: ranked[rank - 1] * 1000 for name, rank in ranks.items()}
