"""`corral describe`: what a cluster file's model is, for listing it while it has no worker."""

import sys
import time
from contextlib import redirect_stdout

from corral.cli.roles import model_names
from corral.settings import WorkerSettings


def describe(settings: WorkerSettings, model: str) -> None:
    """Print a model's profile and names as JSON, without loading its weights."""
    from msgspec import json

    from corral.deploy.declarations import Description
    from corral.model.profile_builder import block_torch_import
    from corral.model.reading import read_model
    from corral.protocol.membership import ModelInfo, models_of
    from corral.workers.engines.base import choose_context

    names = model_names(model, settings)
    with redirect_stdout(sys.stderr):  # A model's own code may print.
        block_torch_import(settings.profile)
        files = read_model(model, settings)
    first = ModelInfo(
        names[0],
        files.profile.revision,
        choose_context(files.profile, settings.engine.max_context),
        created=int(time.time()),
        content=files.content,
    )
    description = Description(files.profile, models_of(names, files.adapters, first))
    sys.stdout.buffer.write(json.encode(description))
