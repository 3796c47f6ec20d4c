"""The rules of membership, free of I/O."""

import hashlib
from collections.abc import Iterable

from msgspec import json

from corral.errors import RevisionConflict
from corral.protocol.membership import ModelInfo, Snapshot, WorkerInfo, same_model


def check_admission(newcomer: WorkerInfo, members: list[WorkerInfo]) -> None:
    """Refuse a worker if one of its names is already served with another model.

    A higher generation may take the name over.
    """
    identities = same_model(newcomer.identities, members)
    for member in members:
        shared = [name for name in newcomer.names if name in member.names]
        if (
            shared
            and member.state != "draining"
            and not member.has_any(identities)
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
    if newcomer.state == "loading":
        return []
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


def take_snapshot(
    models: Iterable[ModelInfo], workers: Iterable[WorkerInfo], forgotten: Iterable[str]
) -> Snapshot:
    """Return the models and workers in a fixed order, with their digest as the version.

    A name whose first worker is still loading is listed, but not stored: the worker may fail.
    """
    workers = sorted(workers, key=lambda worker: worker.id)
    by_name = {
        name: ModelInfo(name, worker.revision, worker.context_length, created=0, provisional=True)
        for worker in workers
        for name in worker.names
    } | {model.name: model for model in models}
    models, forgotten = [by_name[name] for name in sorted(by_name)], sorted(forgotten)
    version = hashlib.sha256(json.encode([models, workers, forgotten])).hexdigest()[:16]
    return Snapshot(version, models, workers, forgotten)


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    return ", ".join(
        f"{key} ({ours.get(key, 'none')} here, {theirs.get(key, 'none')} there)"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    )
