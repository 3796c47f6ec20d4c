"""The state of one request, from its arrival to its end."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping

from opentelemetry.trace import SpanKind

from corral.errors import CorralError, Overloaded, RouteForbidden, Unavailable
from corral.gateway.accounts.billing import Bill
from corral.gateway.accounts.callers import STRANGER, Caller
from corral.gateway.accounts.credentials import Credential
from corral.gateway.accounts.payers import Payer
from corral.gateway.accounts.permissions import AllowedModels
from corral.gateway.fleet.dispatch import Dispatcher
from corral.gateway.fleet.pool import Pool
from corral.gateway.fleet.sequence import Timeline
from corral.gateway.generation.services import Services
from corral.gateway.prompt.conversation import LoadedImage
from corral.protocol.profile import Kind
from corral.runtime.database import Queries
from corral.runtime.threads import Threads

log = logging.getLogger(__name__)

_MAX_IGNORED = 2000
_MAX_NAME_LENGTH = 200


class RequestContext:
    """Who sent a request, and what it has started. Whoever makes one must `close` it."""

    def __init__(self, services: Services, request_id: str, *, job_id: str = "") -> None:
        self.services = services
        self.limits = services.settings.limits
        self.request_id = request_id
        self.job_id = job_id
        """The batch or background response that it runs for or has made, if any."""
        self.is_job = bool(job_id)
        """It runs with no client attached, on what live requests leave."""
        self.arrived = time.monotonic()
        self.caller: Caller = STRANGER
        self.credential: Credential | None = None
        """The session or the person's own key that has proved the caller, if one has."""
        self.model = ""
        """The name that it asks for, whether or not that is served."""
        self.fingerprint = ""
        self.size = 0
        """The bytes of its body, and of the stored text and the images that it refers to."""
        self.images: dict[str, dict[str, LoadedImage]] = {}
        """The images that it has loaded, by revision and URL."""
        self.ignored: dict[str, None] = {}
        """The fields that were accepted but not used."""
        self.error: CorralError | None = None
        self.conceal: Callable[[CorralError], CorralError] | None = None
        """Set if the client must not learn the model. It rewords errors, and hides the worker."""
        self.bill = Bill(services.accounts, only_reserves=self.is_job)
        self.timeline = Timeline(services.tracer)
        self.finishes: dict[str, None] = {}
        """The reasons for which its answers have ended."""
        self.dispatchers: list[Dispatcher] = []

    @property
    def models(self) -> AllowedModels:
        return AllowedModels(self.services.fleet, self.caller)

    @property
    def tenant(self) -> str:
        """The name under which it takes turns. A caller's jobs queue apart from requests."""
        name = self.caller.tenant
        return f"{name} jobs" if self.is_job else name

    @property
    def threads(self) -> Threads:
        pools = self.services.job_threads if self.is_job else self.services.threads
        return Threads(pools, self.tenant, self.size)

    @property
    def database(self) -> Queries:
        return Queries(self.services.database, self.owner, is_job=self.is_job)

    @property
    def owner(self) -> str:
        """The name under which things are stored for this caller."""
        return self.caller.id

    @property
    def payer(self) -> Payer:
        """Who pays for the model that has been found."""
        return self.services.directory.payer(self.caller, self.model)

    @property
    def worker_id(self) -> str:
        """The worker that began the answer, or "" if none has."""
        return self.dispatchers[-1].worker_id if self.dispatchers else ""

    @property
    def awaited_worker_id(self) -> str:
        """The worker that has the request now, or "" if none has."""
        return self.dispatchers[-1].awaited_worker_id if self.dispatchers else ""

    def find_pool(self, name: str | None, kind: Kind | None = None) -> Pool:
        """Return the pool of the model that the request is for, and note it for the log."""
        self.model = (name or "")[:_MAX_NAME_LENGTH]
        pool = self.models.find(name)
        self.model, self.fingerprint = pool.name, pool.fingerprint
        if kind:
            pool.check_kind(kind)
        return pool

    async def pool_to_run(self, name: str | None, kind: Kind) -> Pool:
        """Like `find_pool`, for a request that is to reach a worker.

        A spent quota is refused here if the request is large. A small one is quicker to prepare
        than the quota is to ask twice.
        """
        pool = self.find_pool(name, kind)
        if not self.threads.is_small:
            await self.check_quotas()
        return pool

    async def check_quotas(self) -> None:
        """Raise `QuotaSpent` now if the request would be refused, to spare costly work."""
        await self.bill.check(self.payer)

    def person(self) -> str:
        """Return the caller's address, or refuse a caller who is no person."""
        if not self.caller.person:
            raise RouteForbidden(
                "This route is for people: someone who is signed in, is named by a proxy key, or "
                "uses a key that they have made."
            )
        return self.caller.person

    def trace(self, parent: Mapping[str, str]) -> None:
        """Begin the request's span if tracing is on. `report` ends it."""
        if self.services.tracer.is_on:
            self.timeline.span = self.services.tracer.start("request", SpanKind.SERVER, parent)

    def ignore(self, fields: Iterable[str]) -> None:
        """Note fields as ignored. No reply could name more than the first thousands."""
        for name in fields:
            if len(self.ignored) >= _MAX_IGNORED:
                return
            self.ignored[name] = None

    def fail(self, error: Exception) -> CorralError:
        """Note why the request failed, and return the error to give its client."""
        if not isinstance(error, CorralError):
            log.error("Request %s failed", self.request_id, exc_info=error)
            error = CorralError(
                f"The gateway failed. Its log has the cause, under {self.request_id}."
            )
        # Its frames hold the request's text and this context, a cycle that would stay for long.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        self.error = error
        return self.conceal(error) if self.conceal else error

    def close(self) -> None:
        """Stop what still runs, and charge for what was done, however the request ended."""
        for dispatcher in self.dispatchers:
            dispatcher.close()
        if isinstance(self.error, Overloaded | Unavailable) and not self.worker_id:
            self.bill.waive()  # No worker took it.
        self.bill.settle()
