"""The real controller, links and gateway around an engine that says what a test tells it to."""

import asyncio
import contextlib
import functools
import tempfile
import threading
from dataclasses import replace

from corral.controller.app import running_controller
from corral.gateway.app import running_gateway
from corral.gateway.output.text import Decoder
from corral.model.adapters import open_adapter, parse_pairs
from corral.model.tokenizer import load_tokenizer
from corral.protocol.features import STANDARD_FEATURES
from corral.protocol.wire import Load, Logprob, Output
from corral.runtime.server import Stop, listen
from corral.settings import ControllerSettings, GatewaySettings, WorkerSettings
from corral.workers.worker import run_worker
from harness.api import Api
from harness.policies import publish
from harness.processes import Process, wait_until
from harness.programs import vllm_worker
from tests.support.forks import Forked

# While one is kept, the gateways in this process find it loaded too.
_kept_tokenizer = functools.cache(load_tokenizer)


class ScriptedEngine:
    """Emits `script` one token a step, and then a stop id."""

    name = "scripted"
    features = STANDARD_FEATURES
    is_full = False

    def __init__(self, profile, context_length):
        self.tokenizer = _kept_tokenizer(profile.tokenizer)
        self.context_length, self.vocab_size = context_length, len(self.tokenizer)
        self.load = Load()
        self.cache_tokens = 100_000
        self.submits = []
        self.reset()
        self._active, self.cancelled = {}, set()

    def reset(self):
        self.script = self.tokenizer.encode("Hello there")
        self.failure = self.fail_after = None
        self.die_after = self.stall_after = self.drop_after = self.length_cap = None
        self.reports_running = True
        self.interval = 0
        self.all_at_once = self.is_paused = False
        self.after_resume = None
        """What a resumed sequence says, if not the rest of the script."""
        self.script_for = None
        """A function from a prompt's ids to its own script."""

    def will_say(self, *pieces):
        """Each piece is tokenized by itself, so tokens end where pieces do."""
        self.script = [token for piece in pieces for token in self.tokenizer.encode(piece)]

    async def start(self):
        pass

    def submit(self, submit):
        self.submits.append(submit)
        self._active[submit.id] = submit, len(submit.resume_ids)

    def cancel(self, submit_id):
        self.cancelled.add(submit_id)

    async def steps(self):
        outputs = []
        while True:
            await asyncio.sleep(self.interval if outputs else 0.002)
            outputs = [out for entry in self._active.values() if (out := self._advance(*entry))]
            for output in outputs:
                if output.finish:
                    del self._active[output.id]
            self.load = Load(running=len(self._active) * self.reports_running)
            yield outputs

    def _advance(self, submit, done):
        if submit.id in self.cancelled:
            return Output(submit.id, finish="cancelled")
        if self.is_paused:
            return None
        if done == self.drop_after and not submit.resume_ids:
            return Output(submit.id, finish="cancelled")
        if not submit.max_tokens:
            scored = (
                len(submit.prompt_ids) - submit.score_from + len(submit.score_next)
                if submit.score_from
                else 0
            )
            return Output(submit.id, prompt_logprobs=[Logprob(-1.0, [])] * scored, finish="length")
        if self.failure:
            return Output(submit.id, finish="error", error=self.failure)
        if done == self.fail_after:
            return Output(submit.id, finish="error", error="It failed, as scripted.")
        if done == self.die_after:
            raise RuntimeError("the engine died, as scripted")
        if done == self.stall_after:
            return None
        script = self.script_for(submit.prompt_ids) if self.script_for else self.script
        if submit.resume_ids and self.after_resume:
            script = submit.resume_ids + self.after_resume
        elif self.all_at_once:
            return self._whole_answer(submit, script)
        token = script[done] if done < len(script) else min(submit.stop_ids)
        self._active[submit.id] = submit, done + 1
        finish = (
            "stop"
            if token in submit.stop_ids
            else "length"
            if done + 1 in (submit.max_tokens, self.length_cap)
            else None
        )
        logprobs = (
            [] if submit.logprobs is None else [Logprob(-1.0, [(token, -1.0)][: submit.logprobs])]
        )
        scores = (
            [Logprob(-1.0, [])] * len(submit.prompt_ids[submit.score_from :])
            if submit.score_from
            else []
        )
        return Output(submit.id, [token], logprobs, scores, finish=finish)

    def _whole_answer(self, submit, script):
        tokens = [*script, min(submit.stop_ids)]
        logprobs = [Logprob(-1.0, [])] * len(tokens) * (submit.logprobs is not None)
        scored = len(submit.prompt_ids[submit.score_from :]) if submit.score_from else 0
        return Output(submit.id, tokens, logprobs, [Logprob(-1.0, [])] * scored, finish="stop")


class Stack(Api):
    """Runs on a thread of its own, so that tests can use ordinary clients."""

    # Alembic has global state, so two gateways of one process must not migrate at once.
    _starting = threading.Lock()

    def __init__(self, settings=None):
        private, public = listen(), listen()
        super().__init__(public.url)
        self.controller = private.url
        self._workers = []
        self._fleet = None
        self._loop = asyncio.new_event_loop()
        self._stop = Stop()
        self._folder = tempfile.TemporaryDirectory()
        settings = settings or GatewaySettings()
        self.database = settings.storage.database or f"sqlite:///{self._folder.name}/corral.db"
        settings = replace(settings, storage=replace(settings.storage, database=self.database))
        serve = self._serve(private, public, settings)
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[serve], daemon=True
        )
        self._thread.start()

    async def _serve(self, private, public, settings):
        async with contextlib.AsyncExitStack() as running:
            await running.enter_async_context(running_controller(private, ControllerSettings()))
            gateway = running_gateway(public, [self.controller], settings, self._stop)
            with self._starting:
                self._fleet = await running.enter_async_context(gateway)
            await self._stop.wait()

    def apply(self, **sections):
        """Give the gateway a policy, with the sections of a cluster file and `prices`."""

        def is_applied():
            return (
                publish(self.controller, **sections) == getattr(self._fleet, "policy", None)
                and self._fleet.has_policy
            )

        wait_until(is_applied)

    def add(self, name, profile, context_length=8192, wait=True, says=(), **settings):
        """Start a worker, and make its model the one that this client asks for.

        `says` sets the script before work that is already waiting can reach the worker.
        """
        engine = ScriptedEngine(profile, context_length)
        if says:
            engine.will_say(*says)
        return self.run(engine, name, profile, wait, **settings)

    def run(self, engine, /, name, profile, wait=True, aliases=(), **settings):
        """Like `add`, for an engine of any kind."""
        listener, stop = listen(), Stop()
        known = {worker["id"] for worker in self.workers()}
        settings = WorkerSettings(name=[name, *aliases], **settings)
        pairs = parse_pairs(settings.adapters.lora).items()
        worker = run_worker(
            engine,
            profile,
            settings,
            adapters=tuple(open_adapter(*pair)[0] for pair in pairs),
            controllers=[self.controller],
            listener=listener,
            url=listener.url,
            stop=stop,
        )
        engine.life = asyncio.run_coroutine_threadsafe(worker, self._loop)
        engine.stop = lambda: self._loop.call_soon_threadsafe(stop.set)
        self._workers.append(engine)
        if wait:
            wait_until(lambda: {worker["id"] for worker in self.workers()} - known)
        self.model, self.engine = name, engine
        return engine

    @contextlib.contextmanager
    def joined_by(self, process):
        """Wait for a real worker that was started with this controller."""
        with process:
            worker_id = process.wait_for(r"Worker (\S+) serves")[1]
            wait_until(lambda: worker_id in [worker["id"] for worker in self.workers()])
            process.worker_id = worker_id
            yield process

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for engine in self._workers:
            engine.stop()
        for engine in self._workers:
            with contextlib.suppress(ExceptionGroup):  # Some are scripted to die.
                engine.life.result(60)
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(60)
        self._folder.cleanup()


@contextlib.contextmanager
def real_worker(model, *flags, engine="hf", name="m"):
    """A gateway in this process, in front of one real worker."""
    with Stack() as api:
        flags = ["--controller", api.controller, f"--name={name}", *flags]
        worker = (
            vllm_worker(model, *flags)
            if engine == "vllm"
            else Process("worker", model, f"--engine={engine}", *flags, program=Forked)
        )
        with api.joined_by(worker):
            api.model = name
            yield api


def last_prompt(api):
    """The text of the prompt that the scripted engine got last."""
    return Decoder(api.engine.tokenizer).decode(api.engine.submits[-1].prompt_ids)
