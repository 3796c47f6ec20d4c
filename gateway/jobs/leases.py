"""Jobs as rows, and the leases by which one gateway at a time runs each.

Every write for a job begins with `hold` or `lock`. So a gateway that has lost its lease writes
nothing more, however late it notices and whatever its clock says.
"""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import json
from sqlalchemy import Connection, delete, func, insert, select, update

from corral.errors import Overloaded
from corral.gateway.storage.tables import jobs

Kind = Literal["batch", "response"]


class LeaseLost(Exception):
    """The job has been cancelled, or taken over by another gateway."""


@dataclass(frozen=True)
class Job:
    """An unfinished batch or background response."""

    id: str
    kind: Kind
    owner: str
    key: str
    """The name of the key that it was made with, if any."""
    models: list[str]
    """Those that a gateway must serve to run it."""
    deadline: float
    """After this it only has to be ended, which any gateway can do."""
    lease: str | None = None

    @property
    def queue(self) -> tuple[str, ...]:
        """Jobs wait only behind those of the same key, kind and models."""
        return self.owner, self.kind, *self.models

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()


def add_job(connection: Connection, job: Job, max_jobs: int, file_id: str | None = None) -> None:
    """Add a job. The parts of its `file_id` are kept for it, even if the file is deleted."""
    unfinished = connection.scalar(select(func.count()).where(jobs.c.owner == job.owner)) or 0
    if unfinished >= max_jobs:
        raise Overloaded(
            f"This key has {unfinished} unfinished batches and background responses; "
            f"the limit is {max_jobs} (--max-jobs)."
        )
    row = vars(job) | {"models": json.encode(job.models), "file_id": file_id}
    connection.execute(insert(jobs), row | {"created": time.time(), "leased_until": 0})


def free_jobs(connection: Connection, limit: int) -> list[Job]:
    """Return jobs that no gateway runs: the oldest `limit` of each queue, and as many overdue."""
    now, columns = time.time(), jobs.c
    queue = columns.owner, columns.kind, columns.models, columns.deadline < now
    place = func.row_number().over(partition_by=queue, order_by=columns.created).label("place")
    free = select(jobs, place).where(columns.leased_until < now).subquery()
    first = select(free).where(free.c.place <= limit).order_by(free.c.created)
    return [_job(row) for row in connection.execute(first)]


def claim(connection: Connection, ids: Collection[str], seconds: float) -> list[Job]:
    """Lease those of the jobs that are still free, and return them."""
    now = time.time()
    free = select(jobs.c.id).where(jobs.c.id.in_(ids), jobs.c.leased_until < now)
    leased = update(jobs).where(jobs.c.id.in_(free.with_for_update(skip_locked=True)))
    leased = leased.values(lease=jobs.c.id + f" {secrets.token_hex(8)}", leased_until=now + seconds)
    return [_job(row) for row in connection.execute(leased.returning(jobs))]


def renew(connection: Connection, held: Collection[Job], seconds: float) -> set[str]:
    """Extend the leases that still hold, and return their jobs' ids."""
    return _update_held(connection, held, time.time() + seconds)


def release(connection: Connection, held: Collection[Job]) -> None:
    _update_held(connection, held, 0)


def lock(connection: Connection, held: Collection[Job]) -> set[str]:
    """Lock the jobs whose leases still hold for the rest of the transaction. Return their ids."""
    return _update_held(connection, held, jobs.c.leased_until)


def hold(connection: Connection, job: Job) -> None:
    """Lock one job, or raise `LeaseLost`."""
    if not lock(connection, [job]):
        raise LeaseLost


def seize(connection: Connection, job_id: str) -> Job | None:
    """Take a job from whoever runs it, and make it overdue. Return None if it has ended."""
    seized = update(jobs).where(jobs.c.id == job_id).values(lease=None, leased_until=0, deadline=0)
    row = connection.execute(seized.returning(jobs)).first()
    return row and _job(row)


def seize_all(connection: Connection, owner: str) -> None:
    """Make all of an owner's jobs overdue, so that they end with the results that they have."""
    for job_id in connection.scalars(select(jobs.c.id).where(jobs.c.owner == owner)).all():
        seize(connection, job_id)


def set_models(connection: Connection, job: Job, models: list[str]) -> None:
    """Say which models a job needs, now that it has read its file."""
    changed = update(jobs).where(jobs.c.id == job.id)
    connection.execute(changed.values(models=json.encode(models), file_id=None))


def remove_job(connection: Connection, job: Job) -> None:
    connection.execute(delete(jobs).where(jobs.c.id == job.id))


def _update_held(connection: Connection, held: Collection[Job], until: Any) -> set[str]:
    still_held = update(jobs).where(jobs.c.lease.in_([job.lease for job in held]))
    return set(connection.scalars(still_held.values(leased_until=until).returning(jobs.c.id)))


def _job(row: Any) -> Job:
    return Job(
        row.id, row.kind, row.owner, row.key, json.decode(row.models), row.deadline, row.lease
    )
