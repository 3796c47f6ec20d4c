"""What the parent of all forked processes holds: the slow imports, and the usual profile."""

import gc
import importlib

from corral.model import profile_builder
from corral.model.tokenizer import load_tokenizer
from corral.settings import ProfileSettings
from harness import models

for name in (
    "alembic.command",
    "corral.cli",
    "corral.controller.app",
    "corral.gateway.app",
    "corral.workers.engines.hf.engine",
    "corral.workers.worker",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

_build_profile = profile_builder.build_profile
_tokenizer = load_tokenizer(models.profile(models.SMOL).tokenizer)


def _build_profile_once(checkpoint, settings):
    if (checkpoint, settings) == (models.checkpoint(models.SMOL), ProfileSettings()):
        return models.profile(models.SMOL)
    return _build_profile(checkpoint, settings)


profile_builder.build_profile = _build_profile_once
gc.freeze()
