"""What attention kernels are told of a step. A tile is a few neighbouring tokens of a sequence."""

import numpy as np

from corral.workers.engines.hf.scheduling.plan import StepPlan, offsets
from corral.workers.engines.hf.vision.prompt import Ints


def cut_into_tiles(plan: StepPlan, numbers: Ints, tokens: int) -> Ints:
    """Cut these chunks into tiles, each as its first row, its tokens and its table's start."""
    pieces = -(-plan.counts[numbers] // tokens)
    owners = np.repeat(numbers, pieces)
    skipped = (np.arange(len(owners)) - np.repeat(offsets(pieces), pieces)) * tokens
    counts = np.minimum(plan.counts[owners] - skipped, tokens)
    tiles = np.stack([plan.first_rows[owners] + skipped, counts, plan.table_starts[owners]], axis=1)
    return tiles[::-1]  # A chunk's last tile has the most keys, and should start first.


def visible_positions(plan: StepPlan) -> dict[str, Ints]:
    """Return each token's position, and the last that it sees in each kind of layer."""
    return {
        "positions": plan.positions,
        "last_visible": plan.last_visible(is_sliding=False),
        "last_visible_in_window": plan.last_visible(is_sliding=True),
    }
