"""Runs a job's request, and retries it after transient errors."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable
from typing import TypeVar

from corral.errors import (
    CorralError,
    HelperFailed,
    ModelNotFound,
    Overloaded,
    ProviderBroken,
    QuotaSpent,
    Unavailable,
    WorkerFailed,
)
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.report import report
from corral.gateway.generation.services import Services
from corral.gateway.jobs.leases import Job, LeaseLost

T = TypeVar("T")

_MAX_PAUSE_SECONDS = 5
_MAX_ASKED_SECONDS = 300
# The request itself may be the cause of these.
_CRASHES = WorkerFailed, HelperFailed
_MAX_CRASHES = 2
# These tries take about a minute.
_MAX_PROVIDER_ERRORS = 20


class Attempts:
    """The attempts at one request of a job. The last keeps its reservation until `close`."""

    def __init__(self, services: Services, job: Job, route: str) -> None:
        self._services, self._job, self._route = services, job, route
        self._crashes = 0
        self.waiting_for: str | None = None
        """Why the last attempt has to be repeated."""
        self.context: RequestContext | None = None
        """That of the last attempt."""

    def close(self) -> None:
        """Call this once the tokens are charged, or other requests could spend them too."""
        if self.context:
            self.context.close()

    def note_progress(self) -> None:
        self._crashes, self.waiting_for = 0, None

    async def run(self, attempt: Callable[[RequestContext], Awaitable[T]], size: int) -> T:
        """Return the result of the attempt that succeeds, or raise the error that is final.

        Each attempt reads the request's `size` bytes itself, once there is memory for them.
        """
        pause = 0.25
        while True:
            try:
                async with self._services.job_memory.holding(self._job.owner, size):
                    context = self.context = self._new_context()
                    result = await attempt(context)
            except LeaseLost:
                raise
            except Exception as cause:
                error = context.fail(cause)
                self._crashes += isinstance(error, _CRASHES)
                is_final = not self._is_retryable(error)
                if is_final or not self.waiting_for:
                    report(context, self._route, error.status)
                if is_final:
                    raise error from None
                self.waiting_for = str(error)
            else:
                report(context, self._route, 200)
                return result
            context.close()
            # Only its bill is still needed, and these hold its prompt.
            context.dispatchers.clear()
            context.images.clear()
            context.documents.clear()
            # A provider's word on when to come back counts. Corral's own is only for clients.
            asked = (context.provider_call and context.error and context.error.retry_after) or 0
            await asyncio.sleep(max(pause * random.uniform(0.5, 1), min(asked, _MAX_ASKED_SECONDS)))
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _new_context(self) -> RequestContext:
        job, services = self._job, self._services
        caller = services.directory.of_owner(job.owner, job.key)
        if not caller:
            raise LeaseLost  # It waits for its owner to get their rights back, or for its end.
        context = RequestContext(services, secrets.token_hex(12), caller=caller, job_id=job.id)
        context.trace({})
        return context

    def _is_retryable(self, error: CorralError) -> bool:
        """Return whether a later attempt may be spared this error."""
        match error:
            case QuotaSpent():
                return error.is_retryable
            case ProviderBroken():
                return self._crashes < _MAX_PROVIDER_ERRORS
            case ModelNotFound():  # A controller may have restarted empty.
                return not set(self._job.models) <= self._services.fleet.all_names
        if isinstance(error, _CRASHES):
            return self._crashes < _MAX_CRASHES
        return isinstance(error, Overloaded | Unavailable)
