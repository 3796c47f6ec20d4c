"""The gateway's CPU time, against the released commit's: python -m benchmarks.released"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.gateway import PACE, compare, corral_gateway, per_request, per_token
from harness.released import COMMIT, install_released

with (
    tempfile.TemporaryDirectory() as folder,
    corral_gateway(PACE) as today,
    corral_gateway(PACE, program=install_released(Path(folder))) as released,
):
    # The two are close, and a shared machine's speed wanders, so there are many rounds.
    compare("a token", per_token, today, released, COMMIT, rounds=10)
    compare("a request", partial(per_request, requests=320), today, released, COMMIT, rounds=30)
