"""One request's view of the gateway, and what must be undone when the request ends."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from corral.errors import (
    CorralError,
    Forbidden,
    InvalidRequest,
    ModelNotFound,
    Overloaded,
    Unavailable,
    quote,
)
from corral.gateway.accounts.keys import Key
from corral.gateway.fleet.dispatch import Dispatch
from corral.gateway.fleet.fleet import Pool
from corral.gateway.generation.request import Generation
from corral.gateway.generation.run import Run, Usage
from corral.gateway.generation.services import Services
from corral.gateway.prompt.conversation import Conversation
from corral.protocol.profile import Kind
from corral.protocol.wire import Submit

T = TypeVar("T")

# Below this, work on a body takes less time than handing it to a thread.
_SMALL_BODY = 32 * 1024
# Big bodies queue by themselves, so that they hold up no chat and their memory does not add up.
_BIG_BODY = 256 * 1024
_BIG_WORK = ThreadPoolExecutor(max_workers=1, thread_name_prefix="big-text")
_SMALL_WORK = ThreadPoolExecutor(max_workers=4, thread_name_prefix="text")


class Exchange:
    def __init__(self, services: Services, request_id: str) -> None:
        self.services = services
        self.fleet, self.limits = services.fleet, services.settings.limits
        self.request_id = request_id
        self.arrived = time.monotonic()
        self.key: Key | None = None
        self.body = b""
        self.recalled_bytes = 0
        """Stored text that the request refers to, and that is as much work as its body."""
        self.ignored: list[str] = []
        self.model = ""
        """The model that it has sent work to."""
        self.usage: Usage | None = None
        self.error: CorralError | None = None
        self._dispatches: list[Dispatch] = []

    @property
    def worker_id(self) -> str:
        return self._dispatches[-1].worker_id if self._dispatches else ""

    @property
    def owner(self) -> str:
        """Whose stored responses it sees."""
        return self.key.sha256 if self.key else "anyone"

    @property
    def size(self) -> int:
        return len(self.body) + self.recalled_bytes

    def may_use(self, model: str) -> bool:
        return self.key is None or self.key.allows(model)

    def pools(self) -> list[Pool]:
        return [pool for pool in self.fleet.pools() if self.may_use(pool.name)]

    def pool(self, name: str | None, kind: Kind | None = None) -> Pool:
        """No name means the only model that the key may use."""
        if name is None or name not in self.fleet.names:
            if not self.fleet.is_informed:
                raise Unavailable("The gateway has not reached its controller yet.")
            names = sorted(filter(self.may_use, self.fleet.names))
            served = f"Served: {', '.join(names) or 'none'}."
            if name is not None:
                raise ModelNotFound(
                    f"The model {quote(name)} is not served. {served}", param="model"
                )
            if len(names) != 1:
                raise InvalidRequest(f"model is required. {served}", param="model")
            (name,) = names
        if not self.may_use(name):
            raise Forbidden(f"This key may not use the model {name}.", param="model")
        pool = self.fleet.pool(name)
        if kind not in (None, pool.model.kind):
            use = (
                "makes embeddings; use /v1/embeddings"
                if kind == "generation"
                else "generates text, not embeddings"
            )
            raise InvalidRequest(f"The model {name} {use}.", param="model")
        return pool

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Do work on text where it does not stall other requests' streams."""
        threads = _BIG_WORK if self.size > _BIG_BODY else _SMALL_WORK
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def off_loop_if_big(self, work: Callable[[], T]) -> T:
        return work() if self.size < _SMALL_BODY else await self.off_loop(work)

    def ignore(self, fields: Iterable[str]) -> None:
        self.ignored += fields

    async def chat_ids(self, pool: Pool, conversation: Conversation) -> list[int]:
        model, text = pool.model, None
        self.ignore(model.unused(conversation))
        if self.size < _SMALL_BODY:
            with contextlib.suppress(InvalidRequest):  # Perhaps it only needs more time.
                text = model.chat_text(conversation, self.services.hurried_limits)
        if text is None:
            return await self.off_loop(lambda: model.chat_ids(conversation, self.limits))
        if model.tokenizer.is_quick_with(text):
            return model.tokenizer.encode(text)
        return await self.off_loop(lambda: model.tokenizer.encode(text))

    async def dispatch(self, pool: Pool, submits: Iterator[Submit], usage: Usage) -> Dispatch:
        """The only way to a worker, and so the place where quotas apply."""
        if self.key and not self._dispatches:
            await self.services.quotas.admit(self.key)
        self.model, self.usage = pool.name, usage
        self._dispatches.append(
            Dispatch(self.services, pool, submits, self.key.name if self.key else "")
        )
        return self._dispatches[-1]

    async def start(self, generation: Generation) -> Run:
        """Wait for the first token, so that a refusal still gets its own HTTP status."""
        usage = Usage(sum(len(prompt.ids) for prompt in generation.prompts))
        dispatch = await self.dispatch(generation.pool, generation.submits(), usage)
        run = Run(generation, dispatch, usage, await dispatch.receive())
        self.services.metrics.first_token.labels(self.model).observe(
            time.monotonic() - self.arrived
        )
        return run

    def close(self) -> None:
        """Stop what still runs, and charge for what was done, however the request ended."""
        for dispatch in self._dispatches:
            dispatch.close()
        if isinstance(self.error, Overloaded | Unavailable) and not self.worker_id:
            self.usage = None  # No worker took it.
        if usage := self.usage:
            amounts = {
                "prompt": usage.prompt_tokens,
                "completion": usage.completion_tokens,
                "cached": usage.cached_tokens,
            }
            for kind, amount in amounts.items():
                self.services.metrics.tokens.labels(self.model, kind).inc(amount)
            if self.key:
                self.services.quotas.charge(self.key, usage.prompt_tokens + usage.completion_tokens)
