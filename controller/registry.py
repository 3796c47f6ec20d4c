"""The rules of membership, free of I/O."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from msgspec import json
from msgspec.structs import replace

from corral.errors import RevisionConflict
from corral.protocol.membership import (
    ModelInfo,
    Report,
    Snapshot,
    WorkerInfo,
    models_of,
)


def check_admission(newcomer: WorkerInfo, members: list[WorkerInfo]) -> None:
    """Refuse a worker if one of its names is already served with another model.

    A higher generation may take the name over.
    """
    for member in members:
        if (
            member.state != "draining"
            and member.generation >= newcomer.generation
            # Both were let in before a controller restarted, in the middle of an update.
            and not (newcomer.state != "loading" and member.generation > newcomer.generation)
            and (conflict := _conflict(newcomer, member))
        ):
            raise RevisionConflict(
                f"{conflict}, or --generation {member.generation + 1} to take the name over."
            )


def _conflict(newcomer: WorkerInfo, member: WorkerInfo) -> str | None:
    """Describe a name under which two workers would serve different models, if there is one."""
    ours, theirs = ({each.name: each.digest for each in w.adapters} for w in (newcomer, member))
    for name in newcomer.all_names:
        if name not in member.all_names:
            continue
        if ours.get(name) != theirs.get(name):
            other = "another adapter" if name in theirs else "a whole model"
            return f"{name} is already served as {other}. Give this one another name"
        if newcomer.revision != member.revision:
            return (
                f"{name} is already served in another revision, which differs in "
                f"{_differences(newcomer.sources, member.sources)}. Pass another --name"
            )
        are_loaded = newcomer.state == member.state == "ready"
        if are_loaded and newcomer.quantization != member.quantization:
            return (
                f"{name} is already served with {member.quantization or 'whole weights'}, and this "
                f"worker has {newcomer.quantization or 'whole ones'}. Pass another --name"
            )
    return None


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
        replace(model, created=known[model.name].created if model.name in known else now)
        for model in _served_by(newcomer)
        if all(rank(each) <= rank(newcomer) for each in members if model.name in each.all_names)
    ]


def take_snapshot(
    models: Iterable[ModelInfo],
    workers: Iterable[WorkerInfo],
    forgotten: Iterable[str],
    reports: Iterable[Report] = (),
) -> Snapshot:
    """Return the models and workers in a fixed order, with their digest as the version.

    A name whose first worker is still loading is listed, but not stored: the worker may fail.
    What a cluster file declares of a name comes before what is stored.
    """
    workers = sorted(workers, key=lambda worker: worker.id)
    reports = sorted(reports, key=lambda report: report.id)
    staying = (worker for worker in workers if worker.state != "draining")
    loading = (replace(each, provisional=True) for w in staying for each in _served_by(w))
    declared = {model.name: model for report in reports for model in report.declared}
    by_name = {model.name: model for model in (*loading, *models)} | declared
    models = [by_name[name] for name in sorted(by_name)]
    forgotten = sorted(name for name in forgotten if name not in declared)
    waiting = dict(sum((Counter(report.waiting) for report in reports), Counter()))
    file_errors = sorted({error for report in reports for error in report.file_errors})
    policy = max(reports, key=lambda report: report.policy_time).policy if reports else ""
    snapshot = Snapshot("", models, workers, forgotten, waiting, file_errors, policy)
    return replace(snapshot, version=hashlib.sha256(json.encode(snapshot)).hexdigest()[:16])


def _served_by(worker: WorkerInfo) -> list[ModelInfo]:
    if not worker.names:
        return []
    first = ModelInfo(worker.names[0], worker.revision, worker.context_length, created=0)
    return models_of(worker.names, worker.adapters, first)


def _differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    return ", ".join(
        f"{key} ({ours.get(key, 'none')} here, {theirs.get(key, 'none')} there)"
        for key in sorted(ours.keys() | theirs.keys())
        if ours.get(key) != theirs.get(key)
    )
