"""`corral describe`: what a cluster file's model is, for listing it while it has no worker."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Annotated

import typer

from corral.settings import WorkerSettings, from_flat


def describe(
    settings: WorkerSettings,
    model: str,
    also: Annotated[
        list[str] | None,
        typer.Option(help="The arguments for another entry of this model, as JSON. May repeat."),
    ] = None,
) -> None:
    """Print a line of JSON with each entry's profile and names, without loading the weights."""
    import msgspec

    from corral.deploy.declarations import DescribedEntry
    from corral.model.profile_builder import block_torch_import
    from corral.model.reading import ModelFiles, read_model
    from corral.protocol.membership import ModelInfo, models_of
    from corral.workers.engines.base import choose_context

    block_torch_import(settings.profile)
    readings: dict[str, ModelFiles] = {}
    printed: set[str] = set()
    for given in _entries(settings, also or []):
        entry = replace(given, name=given.names_of(model))
        with redirect_stdout(sys.stderr):  # A model's own code may print.
            if repr(entry.profile) not in readings:
                readings[repr(entry.profile)] = read_model(model, entry.profile)
            files = readings[repr(entry.profile)]
            adapters = files.adapters(entry)
        profile, names = files.served_profile(entry), entry.name
        context = choose_context(profile, entry.engine.max_context)
        first = ModelInfo(names[0], profile.revision, context, created=int(time.time()))
        is_new = profile.revision not in printed
        described = DescribedEntry(profile if is_new else None, models_of(names, adapters, first))
        printed.add(profile.revision)
        sys.stdout.buffer.write(msgspec.json.encode(described) + b"\n")
        sys.stdout.flush()


def _entries(first: WorkerSettings, others: list[str]) -> Iterator[WorkerSettings]:
    """Yield each entry's settings. One with a wrong flag ends the command only in its turn."""
    from corral.cli import app

    yield first
    command = typer.main.get_group(app).commands["describe"]
    for arguments in others:
        values = command.make_context("describe", json.loads(arguments)).params
        for name, value in values.items():
            if isinstance(value, tuple):
                values[name] = list(value)
        yield from_flat(WorkerSettings, values)
