"""What the routes that start jobs share."""

import time
from typing import Annotated

from corral.gateway.generation.context import RequestContext
from corral.gateway.http.routing import from_app_state
from corral.gateway.jobs.leases import Job, Kind
from corral.gateway.jobs.runner import JobRunner

Runner = Annotated[JobRunner, from_app_state("jobs")]


def new_job(context: RequestContext, job_id: str, kind: Kind, models: list[str]) -> Job:
    """Return a job for the caller who sent this request."""
    context.job_id = job_id
    deadline = time.time() + context.services.settings.storage.job_seconds
    return Job(job_id, kind, context.owner, context.caller.key, models, deadline)
