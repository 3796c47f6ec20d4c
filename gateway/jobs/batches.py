"""Takes a batch through its stages."""

from collections.abc import Mapping

from sqlalchemy import Connection

from corral.gateway.generation.services import Services
from corral.gateway.jobs.batch_input import read_input
from corral.gateway.jobs.batch_lines import Endpoint, LineRunner
from corral.gateway.jobs.batch_output import write_output
from corral.gateway.jobs.batch_state import Batch, find_batch, save_batch
from corral.gateway.jobs.leases import Job, hold


async def run_batch(services: Services, endpoints: Mapping[str, Endpoint], job: Job) -> None:
    """Run a batch from where it stands."""
    database = services.database.for_job(job.owner)
    batch = await database.read(find_batch, job.owner, job.id)
    if batch.status == "validating" and job.seconds_left > 0:
        async with services.job_memory.reading_file(job.owner, batch.input_bytes):
            await read_input(services, job, batch)
        return  # Its lines are for whichever gateway serves their models.
    if batch.status == "in_progress":
        await LineRunner(services, job, batch, endpoints[batch.endpoint]).run()
        await database.write(_finalize, job, batch)
    await write_output(services, job, batch)


def _finalize(connection: Connection, job: Job, batch: Batch) -> None:
    hold(connection, job)
    batch.enter("finalizing")
    save_batch(connection, batch)
