"""Puts a model on the C kernels, where they suit it and prove right."""

import logging
from typing import Any

from corral.errors import first_line
from corral.workers.engines.hf.models.fused import can_fuse
from corral.workers.engines.hf.models.kernel_trial import check_attention
from corral.workers.engines.hf.models.paths import Path, fuse
from corral.workers.engines.hf.models.trial import Trial
from corral.workers.engines.hf.native import kernels

log = logging.getLogger(__name__)


def native_path(model: Any, trial: Trial) -> Path | None:
    """Return fused layers on the C kernels, or None with the model unchanged."""
    if not (can_fuse(model) and kernels.fits(model)):
        return None
    keys, _ = trial.cache.layers[0]
    backend = kernels.NativeBackend(group=trial.attention[0].heads // keys.shape[1])
    try:
        check_attention(backend, trial)
    except (OSError, ArithmeticError) as error:
        log.warning("The model runs without our kernels for bfloat16: %s", first_line(error))
        return None
    fused = fuse(model, trial, backend, kernels.KERNELS)
    return fused and Path(fused, backend, fused.projections, kernels.linear_kernel)
