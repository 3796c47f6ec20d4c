"""Which worker gets a machine's memory, and when."""

import asyncio
from types import SimpleNamespace

import pytest

from corral.deploy.local import machine
from corral.deploy.local.launch import Launch
from corral.settings import WorkerSettings


class Worker:
    """One that is always in use, loads at once and ends as soon as it is stopped."""

    is_optional, idle_since, sequences = True, None, 1

    def __init__(self, host, name, load_seconds=1):
        self.launch = Launch(name, WorkerSettings(), memory_bytes=100)
        self.state, self.ready_at, self.load_seconds = "loading", None, load_seconds
        self._task = asyncio.create_task(self._run(host))

    async def _run(self, host):
        async with host.room_for(self):
            self.state, self.ready_at = "ready", machine.time.monotonic()
            await asyncio.Event().wait()

    def resident_bytes(self):
        return 0

    def stop(self):
        self.state = "stopping"
        self._task.cancel()


@pytest.fixture
def later(monkeypatch):
    """Moves the machine's clock on, and returns the workers' states once it has acted."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(machine, "time", clock)
    monkeypatch.setattr(machine, "_POLL_SECONDS", 0)

    async def wait(seconds, *workers):
        for step in (0, seconds):
            clock.now += step
            for _ in range(10):
                await asyncio.sleep(0)
        return [worker.state for worker in workers]

    return wait


def with_room_for(workers):
    host = machine.Machine(None, list)
    host.max_memory = 100 * workers
    return host


def test_a_model_in_use_has_one_turn_from_when_another_waits(later):
    async def check():
        host = with_room_for(1)
        first = Worker(host, "a")
        assert await later(1000, first) == ["ready"]
        slow = Worker(host, "b", load_seconds=20)
        assert await later(9, first, slow) == ["ready", "loading"]
        assert await later(2, first, slow) == ["stopping", "ready"]
        again = Worker(host, "a")
        assert await later(59, slow, again) == ["ready", "loading"]
        assert await later(2, slow, again) == ["stopping", "ready"]

    asyncio.run(check())


def test_a_further_worker_ends_no_turn_and_keeps_no_model_waiting(later):
    async def check():
        host = with_room_for(2)
        workers = [Worker(host, name) for name in "aba"]
        assert await later(1000, *workers) == ["ready", "ready", "loading"]
        workers[0].sequences = 2
        workers.append(Worker(host, "c"))
        assert await later(11, *workers) == ["ready", "stopping", "loading", "ready"]

    asyncio.run(check())


def test_a_further_worker_leaves_before_a_models_only_one(later):
    async def check():
        host = with_room_for(3)
        workers = [Worker(host, name) for name in "baac"]
        assert await later(11, *workers) == ["ready", "stopping", "ready", "ready"]

    asyncio.run(check())
