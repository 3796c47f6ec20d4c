"""An engine with no weights, for load tests: it recites one text at a set pace."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from corral.errors import SetupError
from corral.model.tokenizer import load_tokenizer
from corral.protocol.features import FEATURES
from corral.protocol.profile import Profile
from corral.protocol.wire import Load, Logprob, Output, Submit
from corral.settings import WorkerSettings
from corral.workers.engines.base import choose_context, parse_engine_args
from corral.workers.fair_queue import FairQueue

# Each position can be told from its neighbours, and some characters take several tokens.
TEXT = " one two three 🦩 four five six 鬱 seven eight nine."


class SyntheticEngine:
    """The engine that repeats `TEXT` in place of running a model.

    A token depends only on its position, so a client can check every stream.
    """

    name = "synthetic"
    features = tuple(FEATURES)

    def __init__(self, profile: Profile, settings: WorkerSettings) -> None:
        arguments = parse_engine_args(settings.engine.engine_arg)
        self._max_running: int = arguments.pop("max_num_seqs", 2**31)
        if arguments or not isinstance(self._max_running, int) or self._max_running < 1:
            raise SetupError("The synthetic engine's only --engine-arg is max_num_seqs, from 1 up.")
        if profile.kind != "generation":
            raise SetupError("The synthetic engine stands in for models that generate text.")
        tokenizer = load_tokenizer(profile.tokenizer)
        self._script = tokenizer.encode(TEXT)
        interval = settings.engine.token_interval
        self._interval = 0.02 if interval is None else interval
        self.context_length = choose_context(profile, settings.engine.max_context)
        self.vocab_size = len(tokenizer)
        self.cache_tokens = 0
        self._waiting = FairQueue[Submit]()
        self._running: dict[int, tuple[Submit, int]] = {}
        self._arrivals: dict[int, float] = {}
        self._cancelled: set[int] = set()
        self._has_work = asyncio.Event()

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting))

    @property
    def is_full(self) -> bool:
        return len(self._running) >= self._max_running

    def check(self) -> None:
        """Do nothing: this engine needs no more than a profile."""

    async def start(self) -> None:
        """Do nothing: there is no model to load."""

    def close(self) -> None:
        """Do nothing: this engine holds nothing outside the process."""

    def submit(self, submit: Submit) -> None:
        self._waiting.add(submit.id, submit.tenant, submit)
        self._arrivals[submit.id] = time.monotonic()
        self._has_work.set()

    def cancel(self, submit_id: int) -> None:
        if self._waiting.remove(submit_id) or submit_id in self._running:
            self._running.pop(submit_id, None)
            self._arrivals.pop(submit_id, None)
            self._cancelled.add(submit_id)

    async def steps(self) -> AsyncIterator[list[Output]]:
        loop = asyncio.get_running_loop()
        due = loop.time()
        while True:
            if not (self._running or self._waiting or self._cancelled):
                self._has_work.clear()
                await self._has_work.wait()
            due = max(due, loop.time() - self._interval / 2) + self._interval
            await asyncio.sleep(due - loop.time())
            if self._waiting:
                self._admit()
            outputs = [Output(submit_id, finish="cancelled") for submit_id in self._cancelled]
            self._cancelled.clear()
            yield outputs + [self._advance(*entry) for entry in list(self._running.values())]

    def _admit(self) -> None:
        running = Counter(submit.tenant for submit, _ in self._running.values())
        while self._waiting and not self.is_full:
            submit = self._waiting.pop(running)
            running[submit.tenant] += 1
            self._running[submit.id] = submit, len(submit.resume_ids)

    def _advance(self, submit: Submit, position: int) -> Output:
        token = self._script[position % len(self._script)]
        output = Output(submit.id, [token] if submit.max_tokens else [])
        if arrived := self._arrivals.pop(submit.id, None):
            output.queue_seconds = time.monotonic() - arrived
        if submit.logprobs is not None:
            output.logprobs = [Logprob(0.0, [(token, 0.0)][: submit.logprobs])]
        if submit.grammar or submit.score_from is not None:
            problem = "The synthetic engine neither constrains nor scores."
            output = Output(submit.id, finish="invalid", error=problem)
        elif token in submit.stop_ids:
            output.finish = "stop"
        elif position + 1 >= submit.max_tokens:
            output.finish = "length"
        self._running[submit.id] = submit, position + 1
        if output.finish:
            del self._running[submit.id]
        return output
