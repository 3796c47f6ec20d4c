"""How many workers `corral serve` gives a model."""

import pytest

from corral.deploy.scaling import Autoscaler
from corral.deploy.sections import Autoscaling

SCALING = Autoscaling(min=0, max=3, target_requests=4, upscale_seconds=2, downscale_seconds=3)


@pytest.mark.parametrize(
    ("start", "sequences", "expected"),
    [
        (0, [0, 0, 1, 1], [0, 0, 1, 1]),
        (0, [99, 99, 99], [1, 1, 3]),
        (1, [9, 1, 9, 9, 9], [1, 1, 1, 1, 3]),
        (1, [0, 0, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0]),
        (3, [0] * 7, [3, 3, 3, 1, 1, 1, 0]),
        (5, [99], [3]),
    ],
    ids=["first at once", "more later", "a burst", "idle", "the last one", "a lowered max"],
)
def test_workers_follow_the_sequences_of_each_second(start, sequences, expected):
    autoscaler, counts = Autoscaler(), [start]
    for second, count in enumerate(sequences):
        counts.append(autoscaler.decide(SCALING, counts[-1], count, now=100 + second))
    assert counts[1:] == expected
