"""The state of one request, from its arrival to its end."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from opentelemetry.trace import SpanKind

from corral.errors import (
    CorralError,
    ModelReplaced,
    Overloaded,
    RouteForbidden,
    Unavailable,
)
from corral.gateway.accounts.billing import Bill
from corral.gateway.accounts.callers import STRANGER, Caller, Grant
from corral.gateway.accounts.credentials import Credential
from corral.gateway.accounts.payers import Payer
from corral.gateway.accounts.permissions import AllowedModels, Candidate, Opening
from corral.gateway.fleet.dispatch import Dispatcher
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool
from corral.gateway.fleet.sequence import Timeline
from corral.gateway.generation.choice import ModelChoice
from corral.gateway.generation.services import Services
from corral.gateway.prompt.conversation import Content, LoadedImage
from corral.gateway.providers.client import ProviderCall
from corral.protocol.profile import Kind
from corral.runtime.database import Queries
from corral.runtime.threads import Threads

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_IGNORED = 2000
_MAX_NAME_LENGTH = 200


class RequestContext:
    """Who sent a request, and what it has started. Whoever makes one must `close` it."""

    def __init__(
        self, services: Services, request_id: str, *, caller: Caller = STRANGER, job_id: str = ""
    ) -> None:
        self.services = services
        self.limits = services.settings.limits
        self.request_id = request_id
        self.job_id = job_id
        """The batch or background response that it runs for or has made, if any."""
        self.is_job = bool(job_id)
        """It runs with no client attached, on what live requests leave."""
        self.arrived = time.monotonic()
        self.caller = caller
        self.credential: Credential | None = None
        """The session or the person's own key that has proved the caller, if one has."""
        self.model = ""
        """The name that it asks for, and once that is resolved, the model that it is with."""
        self.choice: ModelChoice | None = None
        self.passed_by: dict[str, str] = {}
        """The models that it has left for a fallback, each with its error's code."""
        self.fingerprint = ""
        self.size = 0
        """The bytes of its body, and of the stored text and the images that it refers to."""
        self.images: dict[str, dict[str, LoadedImage]] = {}
        """The images that it has loaded, by revision and URL."""
        self.documents: dict[tuple[str, bool], Content] = {}
        """Its documents' contents, by their place and by whether the model can see."""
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
        self.provider_call: ProviderCall | None = None
        self.provider_has_begun = False
        self.needs_no_worker = False
        """Its model's answer is known without one, as for a silent recording."""
        self._ignored_by_all: dict[str, None] = {}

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
        assert self.choice
        name, grant = self.choice.current
        return Payer(self.caller, grant, name, self.services.fleet.policy.prices.get(name))

    @property
    def worker_id(self) -> str:
        """The worker that began the answer, or "" if none has."""
        return self.dispatchers[-1].worker_id if self.dispatchers else ""

    @property
    def awaited_worker_id(self) -> str:
        """The worker that has the request now, or "" if none has."""
        return self.dispatchers[-1].awaited_worker_id if self.dispatchers else ""

    @property
    def has_begun(self) -> bool:
        """Whether a worker or a provider has begun to answer."""
        return self.provider_has_begun or self.needs_no_worker or bool(self.worker_id)

    @property
    def has_fallback(self) -> bool:
        """Whether another model may yet answer in place of the current one."""
        return bool(self.choice and self.choice.has_fallback)

    def check_name(self, name: str | None) -> str:
        """Return the name that the request is for, or refuse it. The log has it in either case."""
        self.model = (name or "")[:_MAX_NAME_LENGTH]
        return self.models.check(name)

    async def find_pool(
        self, name: str | None, opening: Opening = str, *, has_ids: bool = False
    ) -> Pool:
        """Return the pool whose tokens a name has, which is the one that would be asked first."""
        name = self.check_name(name)
        await self.services.fleet.wait_for_arrivals(name)
        model = self._note(self.models.candidates(name, opening)[0].name)
        if isinstance(model, Hosted):
            raise model.lacks("counting tokens")
        if has_ids:
            self.models.check_token_ids(name, model)
        return model

    async def model_to_run(
        self, name: str | None, kind: Kind, opening: Opening = str, *, needs_ids: bool = False
    ) -> Pool | Hosted:
        """Return the model that is to answer now. A route is resolved at the first call.

        A spent quota is refused here if the request is large. A small one is quicker to prepare
        than the quota is to ask twice.
        """
        if not self.choice:
            name = self.check_name(name)
            await self.services.fleet.wait_for_arrivals(name)
            self.models.check_mixing(name, kind)
            self._choose(name, self.models.candidates(name, opening, own_only=needs_ids))
        assert self.choice
        model = self._note(self.choice.current.name)
        model.check_kind(kind)
        if not self.threads.is_small:
            await self.check_quotas()
        return model

    async def pool_to_run(
        self, name: str | None, kind: Kind, opening: Opening = str, *, what: str = "this route"
    ) -> Pool:
        """Like `model_to_run`, for `what` no provider can do."""
        model = await self.model_to_run(name, kind, opening, needs_ids=True)
        if isinstance(model, Hosted):
            raise model.lacks(what)
        return model

    def stay_with(self, name: str, model: str) -> None:
        """Have a request go on with the model that has begun it, wherever its name leads now."""
        grant = self.caller.grant_for((self.models.check(name), model))
        self._choose(name, [Candidate(model, grant or Grant())])

    def check_own_ids(self, model: Pool) -> None:
        """Refuse a model to which the client's token ids may mean something else."""
        assert self.choice
        self.models.check_token_ids(self.choice.asked, model)

    async def with_fallbacks(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Return the result of an attempt, which is repeated for each model that must be tried."""
        while True:
            try:
                return await attempt()
            except ModelReplaced:
                pass
            except CorralError as error:
                self.fall_back(error)

    def fall_back(self, error: CorralError) -> None:
        """Leave the current model for the next, or raise the error that the client is to get."""
        if not self.choice:
            raise error
        failed = self.choice.current.name
        self.choice.fall_back(error)
        self.services.metrics.fallbacks.labels(self.choice.asked, failed).inc()
        self.passed_by[failed] = error.code
        self.ignored = dict(self._ignored_by_all)
        self._stop_work()
        self.dispatchers.clear()
        self.bill.waive()

    async def check_quotas(self) -> None:
        """Raise `QuotaSpent` now if the request would be refused, to spare costly work."""
        if self.choice:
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
        self._stop_work()
        if isinstance(self.error, Overloaded | Unavailable) and not self.has_begun:
            self.bill.waive()  # No worker took it.
        self.bill.settle()

    def _stop_work(self) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.close()
        if self.provider_call:
            self.provider_call.close()

    def _choose(self, asked: str, candidates: list[Candidate]) -> None:
        # A job has time, and may have a million lines that a provider would charge for.
        self.choice = ModelChoice(asked, candidates, waits_if_full=self.is_job)
        self._ignored_by_all = dict(self.ignored)

    def _note(self, name: str) -> Pool | Hosted:
        """Return a model, and note it for the reply's headers and the log."""
        self.model, self.fingerprint = name, ""
        model = self.services.fleet.model(name)
        self.fingerprint = model.fingerprint
        return model
