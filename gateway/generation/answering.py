"""Gets a request its answer, from workers or a provider, or else from the next fallback."""

import time
from collections.abc import Awaitable, Callable, Iterable

from corral.errors import CorralError, ModelReplaced
from corral.gateway.fleet.dispatch import Flush
from corral.gateway.fleet.hosted import Hosted
from corral.gateway.fleet.pool import Pool
from corral.gateway.generation.context import RequestContext
from corral.gateway.generation.hosted_request import HostedRequest
from corral.gateway.generation.hosted_run import ProviderRun
from corral.gateway.generation.request import GenerationRequest
from corral.gateway.generation.run import WorkerRun
from corral.gateway.output.delta import Delta
from corral.gateway.output.stream import OutputStream, Usage
from corral.gateway.providers.answers import ProviderStream
from corral.model.tokenizer import Tokenizer
from corral.protocol.wire import Output
from corral.runtime.threads import Threads

AnyRequest = GenerationRequest | HostedRequest
Build = Callable[[RequestContext], Awaitable[AnyRequest]]
"""Makes a request for the context's current model, as that is now."""

# About what each takes as JSON.
_TOKEN_BYTES, _LOGPROB_BYTES = 4, 64


class Generation:
    """A request's answers. Get them `whole`, or `start`, take deltas from `output` and `wait`.

    Until it has started, its model may change, and its `request` and `output` with that.
    """

    def __init__(self, context: RequestContext, build: Build, run: WorkerRun | ProviderRun) -> None:
        self.on_start: Callable[[], Awaitable[None]] | None = None
        """Is awaited at the first token, before any client sees that."""
        self._context = context
        self._build = build
        self._run = run
        self._is_recorded = False

    @property
    def model(self) -> Pool | Hosted:
        return self._run.model

    @property
    def may_change_model(self) -> bool:
        return self._context.has_fallback

    @property
    def request(self) -> AnyRequest:
        return self._run.request

    @property
    def output(self) -> OutputStream | ProviderStream:
        return self._run.output

    @property
    def usage(self) -> Usage:
        return self._run.output.usage

    @property
    def tokenizer(self) -> Tokenizer:
        """For spelling scored tokens, which only workers give."""
        return self.on_workers.model.model.tokenizer

    @property
    def on_workers(self) -> WorkerRun:
        """The run of a request that no provider takes."""
        assert isinstance(self._run, WorkerRun)
        return self._run

    def resume(self, earlier: Iterable[Output]) -> None:
        """Like `WorkerRun.resume`. A run on another model is then recorded too."""
        self._is_recorded = True
        self.on_workers.resume(earlier)

    async def start(self) -> None:
        """Send the work, and return at its first token, by when any refusal has been raised."""
        context = self._context
        if context.is_job:
            await self._start_first_that_answers()
        else:
            with context.services.database.priority.starting():
                await self._start_first_that_answers()
            model, waited = self.model.name, time.monotonic() - context.arrived
            context.services.metrics.first_token.labels(model).observe(waited)
            context.services.history.note_first_token(model, waited)
        if self.on_start:
            await self.on_start()

    def threads(self, delta: Delta | None = None) -> Threads:
        """Return the threads for writing a delta, or else the whole reply."""
        logprob_bytes = self.request.logprobs_per_token * _LOGPROB_BYTES
        if delta is None:
            tokens = self.request.echoed_tokens + self.usage.completion_tokens
            return self._context.threads.for_size(tokens * (_TOKEN_BYTES + logprob_bytes))
        # An answer's last event may repeat all that came before.
        tokens = len(delta.tokens) + (self.usage.completion_tokens if delta.finish else 0)
        return self._context.threads.for_size(len(delta.text) + tokens * logprob_bytes)

    async def wait(self, flush: Flush | None = None) -> None:
        """Wait for more tokens. Those that `flush` takes as they arrive do not end the wait."""
        await self._run.wait(flush)

    async def whole(self) -> list[Delta]:
        """Run to the end, and return each answer as one delta."""

        def check_size() -> bool:
            self.request.check_reply(self._context.limits, self.usage.completion_tokens)
            return True

        await self.start()
        while self.output.unfinished:
            # Deltas that are not taken add up, so no token has to wake this task.
            await self.wait(flush=check_size)
            check_size()
        return sorted(self.output.take(), key=lambda delta: delta.index)

    async def _start_first_that_answers(self) -> None:
        context = self._context
        while True:
            try:
                await self._run.start()
                break
            except ModelReplaced:
                pass
            except CorralError as error:
                context.fall_back(error)
            self._run = await _prepare(context, self._build)
            if self._is_recorded:
                self.on_workers.resume(())
        assert context.choice
        context.choice.settle()


async def prepare_generation(context: RequestContext, build: Build) -> Generation:
    """Return a request's run, ready to start. Nothing here waits for a quota or a worker.

    `build` is called again for a fallback, or if the model is replaced before it has begun.
    """
    return Generation(context, build, await _prepare(context, build))


async def _prepare(context: RequestContext, build: Build) -> WorkerRun | ProviderRun:
    request = await context.with_fallbacks(lambda: build(context))
    if isinstance(request, HostedRequest):
        return ProviderRun(context, request)
    request.check_reply(context.limits)
    threads = context.threads.for_size(request.echoed_tokens * _TOKEN_BYTES)
    return await threads.run_unless_small(lambda: WorkerRun(context, request))
