"""Runs requests on the fleet, and checks their answers. All work reaches a worker from here."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from corral.errors import InvalidOutput
from corral.gateway.accounts.quotas import Demand
from corral.gateway.constraints.parts import Check, Criterion
from corral.gateway.fleet.dispatch import Dispatcher, Feed, Flush
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.request import GenerationRequest
from corral.gateway.interruption import Interruption
from corral.gateway.output.delta import Delta
from corral.gateway.output.options import AnswerFormat
from corral.gateway.output.stream import OutputStream, UncheckedAnswer, Usage
from corral.protocol.wire import Output, Submit

T = TypeVar("T")


class WorkerRun:
    """A request's run on one pool's workers."""

    def __init__(self, context: RequestContext, request: GenerationRequest) -> None:
        self.request = request
        self.output = _output_stream(request)
        self._context = context
        self._dispatcher: Dispatcher
        self._resume_ids: list[int] = []
        self._recorded: list[Output] | None = None

    @property
    def model(self) -> Pool:
        return self.request.pool

    def resume(self, earlier: Iterable[Output]) -> None:
        """Read the outputs of an earlier run of this request's one answer, and go on from there.

        From then on, `take_recorded` returns the outputs that a later run would need.
        """
        self._recorded = []
        for output in earlier:
            self._resume_ids += output.token_ids
            verdict = self.output.feed(0, output)
            if isinstance(verdict, Interruption):
                del self._resume_ids[-verdict.unread :]

    def take_recorded(self) -> list[Output]:
        recorded, self._recorded = self._recorded, []
        return recorded or []

    async def wait(self, flush: Flush | None = None) -> None:
        """Wait for more tokens. Those that `flush` takes as they arrive do not end the wait."""
        delivered = await self._dispatcher.deliver(flush)
        assert delivered, "every sequence has ended, but an answer has not"
        for draft in self.output.unchecked():
            form, checked = self.request.input.format, self.request.input.checked
            if error := await find_invalid_value(self._context, draft.values, form, checked):
                self._retry(draft, error)
            else:
                self.output.accept(draft.values.index)

    async def start(self) -> None:
        """Send the work, and return at its first token."""
        context, pool = self._context, self.request.pool
        if choose := self.request.input.choose_call_or_answer:
            self.request = dataclasses.replace(self.request, input=await choose(None))
            self.output = _output_stream(self.request)
        submits, feed = self.request.submits(), self.output.feed
        if self._recorded is not None:
            submits = iter([replace(next(submits), resume_ids=self._resume_ids)])
            feed = self._record
        context.finishes = self.output.finishes
        if context.timeline.span:
            context.timeline.span.set_attributes(self.request.span_attributes())
        demand = self.request.demand()
        self._dispatcher = await dispatch(context, pool, self.output.usage, demand, submits, feed)
        await self.wait()

    def _record(self, index: int, output: Output) -> bool | Interruption:
        assert self._recorded is not None
        self._recorded.append(replace(output, id=0))
        return self.output.feed(index, output)

    def _can_seed(self) -> bool:
        links = self._context.services.fleet.ready_links(self.request.pool)
        return any("seed" in link.worker.features for link in links)

    def _retry(self, draft: UncheckedAnswer, error: InvalidOutput) -> None:
        """Generate an invalid answer again, or raise its error with the reason why not."""
        index, allowed = draft.values.index, self._context.limits.max_schema_retries
        if draft.is_sent:
            reason = "Only an answer that is not streamed is generated again."
        elif draft.attempts > allowed:
            reason = f"It was generated again {allowed} times, the limit (--max-schema-retries)."
        elif submit := self.request.retry(index, draft.attempts, draft.tokens):
            self.output.discard(index)
            if self._recorded:
                self._recorded.clear()
            if self.request.sampling.seed is None and not self._can_seed():
                submit = replace(submit, sampling=replace(submit.sampling, seed=None))
            self._dispatcher.add(index, addressed(self._context, self.request.pool, submit))
            return
        else:
            reason = "max_tokens and the context leave no room to generate it again."
        raise InvalidOutput(f"{error} {reason}", param=error.param)


def _output_stream(request: GenerationRequest) -> OutputStream:
    return OutputStream(
        request.input.prompts,
        request.n,
        request.pool.model.tokenizer,
        request.output_options(),
        needs_check=bool(request.input.checked),
    )


async def evaluate(
    context: RequestContext,
    pool: Pool,
    submits: Iterator[Submit],
    usage: Usage,
    read: Callable[[Output], T],
) -> list[T]:
    """Run sequences that have one output each, such as scores or embeddings.

    Return what `read` makes of each output, in the order of the submits.
    """
    results: dict[int, T] = {}

    def keep(index: int, output: Output) -> bool:
        results[index] = read(output)
        return True

    demand = Demand(usage.total_tokens, one_answer=min(usage.total_tokens, pool.context_length))
    dispatcher = await dispatch(context, pool, usage, demand, submits, keep)
    while await dispatcher.deliver():
        pass
    return [results[index] for index in range(len(results))]


async def dispatch(
    context: RequestContext,
    pool: Pool,
    usage: Usage,
    demand: Demand,
    submits: Iterator[Submit],
    feed: Feed,
) -> Dispatcher:
    """Admit the work under its caller's quotas, and return its dispatcher."""
    services = context.services
    context.timeline.note_ready()
    await context.bill.open(context.payer, usage, demand)
    dispatcher = Dispatcher(
        pool,
        (addressed(context, pool, submit) for submit in submits),
        feed,
        fleet=services.fleet,
        settings=services.settings,
        metrics=services.metrics,
        timeline=context.timeline,
        has_fallback=context.has_fallback,
    )
    context.dispatchers.append(dispatcher)
    return dispatcher


def addressed(context: RequestContext, pool: Pool, submit: Submit) -> Submit:
    """Return a submit with its tenant, its adapter, and the salt that keeps their cache apart."""
    salt = "" if context.services.settings.share_cache else context.caller.cache_salt
    salt += pool.adapter.digest if pool.adapter else ""
    return replace(
        submit,
        tenant=context.tenant,
        cache_salt=salt,
        adapter=pool.adapter,
        is_batch=context.is_job,
    )


async def find_invalid_value(
    context: RequestContext, answer: Delta, form: AnswerFormat, checked: Mapping[str, Criterion]
) -> InvalidOutput | None:
    """Return the error for the first value in a whole answer that breaks its schema, if any."""
    if form.tool_use and form.tool_use.required and not answer.calls:
        return InvalidOutput("The model's output holds no call.", param="tool_choice")
    compilers, tenant = context.services.compilers, context.tenant
    for param, text in values_of(answer, form):
        if param not in checked:
            continue
        if flaw := await compilers.check(Check(checked[param], text), tenant):
            return InvalidOutput(f"The model's output breaks {param}: {flaw}.", param=param)
    return None


def values_of(answer: Delta, form: AnswerFormat) -> Iterator[tuple[str, str]]:
    """Yield the place of each value's schema in the request, and the value as JSON."""
    if form.tool_use and answer.calls:
        params = {tool.name: param for param, tool in form.tool_use.tools.items()}
        yield from ((params[call.name], call.arguments) for call in answer.calls)
    elif form.constraint:
        yield form.constraint.param, answer.text
