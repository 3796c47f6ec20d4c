"""The rules of membership, free of I/O."""

import hashlib
from collections.abc import Iterable

from msgspec import json

from corral.errors import RevisionConflict
from corral.protocol.membership import ModelInfo, Snapshot, WorkerInfo


def check_admission(newcomer: WorkerInfo, members: Iterable[WorkerInfo]) -> None:
    """Refuse a worker if one of its names is already served in another revision.

    A higher generation may take the name over.
    """
    for member in members:
        shared = [name for name in newcomer.names if name in member.names]
        if (
            shared
            and member.state != "draining"
            and member.revision != newcomer.revision
            and member.generation >= newcomer.generation
            # Both were let in before a controller restarted, in the middle of an update.
            and not (newcomer.state != "loading" and member.generation > newcomer.generation)
        ):
            raise RevisionConflict(
                f"{shared[0]} is already served in another revision, which differs in "
                f"{_differences(newcomer.sources, member.sources)}. Pass another --name, or "
                f"--generation {member.generation + 1} to take the name over."
            )


def names_to_claim(
    newcomer: WorkerInfo, members: list[WorkerInfo], models: Iterable[ModelInfo], now: int
) -> list[ModelInfo]:
    """Return an entry for each name that stands for this worker's revision from now on."""
    known = {model.name: model for model in models}

    def rank(worker: WorkerInfo) -> tuple[bool, int]:
        return worker.state == "ready", worker.generation

    return [
        ModelInfo(
            name,
            newcomer.revision,
            newcomer.context_length,
            created=known[name].created if name in known else now,
        )
        for name in newcomer.names
        if all(rank(member) <= rank(newcomer) for member in members if name in member.names)
    ]


def take_snapshot(models: Iterable[ModelInfo], workers: Iterable[WorkerInfo]) -> Snapshot:
    """Return the models and workers in a fixed order, with their digest as the version."""
    models = sorted(models, key=lambda model: model.name)
    workers = sorted(workers, key=lambda worker: worker.id)
    return Snapshot(
        hashlib.sha256(json.encode([models, workers])).hexdigest()[:16], models, workers
    )


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    return ", ".join(
        f"{key} ({ours.get(key, 'none')} here, {theirs.get(key, 'none')} there)"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    )
