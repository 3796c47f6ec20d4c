"""One suite for the memory store and a real Redis."""

import asyncio
import contextlib
import signal

import pytest
import redis
from msgspec.structs import replace

from corral.controller.app import remove_unused_profiles
from corral.controller.backends import MemoryBackend, RedisBackend
from corral.controller.store import Store
from corral.errors import Unavailable
from corral.protocol.membership import ModelInfo, Report, WorkerInfo
from harness.cluster import redis_server
from harness.processes import free_port

WORKER = WorkerInfo("a", "http://a", ("m", "größe"), "hf", "ready", "r1", {"weights": "1"}, 0, 100)


@pytest.fixture(params=["memory", "redis"])
def check(request):
    """Runs a scenario on a new store."""
    port = free_port()

    def check(scenario):
        async def run():
            store = Store(
                MemoryBackend()
                if request.param == "memory"
                else RedisBackend(f"redis://127.0.0.1:{port}")
            )
            async with contextlib.aclosing(store):
                await scenario(store)

        asyncio.run(run())

    if request.param == "memory":
        yield check
        return
    with redis_server(port):
        yield check
        assert all(key.startswith(b"corral:v1:") for key in redis.Redis(port=port).keys())  # noqa: SIM118


def test_workers_are_added_changed_and_removed(check):
    async def scenario(store):
        assert await store.leased(WorkerInfo) == []
        for worker in (WORKER, replace(WORKER, id="b"), replace(WORKER, state="draining")):
            await store.lease(worker, seconds=600)
        await store.remove_worker("b")
        await store.remove_worker("nobody")
        assert await store.leased(WorkerInfo) == [replace(WORKER, state="draining")]

    check(scenario)


def test_a_lease_runs_out_unless_it_is_renewed(check):
    async def scenario(store):
        await store.lease(replace(WORKER, id="b"), seconds=0.01)
        await store.lease(WORKER, seconds=0.01)
        await store.lease(WORKER, seconds=600)
        await asyncio.sleep(0.05)
        assert (await store.worker("a"), await store.worker("b")) == (WORKER, None)
        assert await store.leased(WorkerInfo) == [WORKER]

    check(scenario)


def test_a_report_is_replaced_and_runs_out(check):
    async def scenario(store):
        await store.lease(Report("gone", waiting={"m": 1}), seconds=0.01)
        for count in (1, 2):
            await store.lease(Report("g", waiting={"m": count}), seconds=600)
        await asyncio.sleep(0.05)
        assert await store.leased(Report) == [Report("g", waiting={"m": 2})]

    check(scenario)


def test_models_and_profiles_outlive_workers(check):
    async def scenario(store):
        assert (await store.has_profile("r1"), await store.profile("r1")) == (False, None)
        await store.put_profile("r1", b"profile")
        await store.put_model(ModelInfo("m", "r0", 10, 1))
        await store.put_model(ModelInfo("m", "r1", 20, 1))
        await store.lease(WORKER, seconds=600)
        await store.remove_worker(WORKER.id)
        await store.wait_for_change(0.01)
        assert (await store.has_profile("r1"), await store.profile("r1")) == (True, b"profile")
        assert await store.models() == [ModelInfo("m", "r1", 20, 1)]

    check(scenario)


def test_a_forgotten_name_loses_its_profile_and_can_be_used_again(check):
    async def scenario(store):
        for revision in ("r1", "r2", "r3"):
            await store.put_profile(revision, b"profile")
        await store.lease(WORKER, seconds=600)
        await store.put_model(ModelInfo("kept", "r2", 10, 1))
        await store.put_model(ModelInfo("typo", "r3", 10, 1))
        await store.forget("typo")
        assert [model.name for model in await store.models()] == ["kept"]
        assert await store.forgotten() == {"typo"}

        sweeping = asyncio.create_task(remove_unused_profiles(store, interval=0))
        while await store.has_profile("r3"):
            await asyncio.sleep(0.01)
        sweeping.cancel()
        assert await store.revisions() == {"r1", "r2"}
        await store.put_model(ModelInfo("typo", "r2", 10, 1))
        assert await store.forgotten() == set()

    check(scenario)


def test_a_cancellation_is_never_lost(check):
    """The controller ends its sweep by cancelling it once, at whichever step it is."""

    async def scenario(store):
        for steps in range(100):
            asking = asyncio.create_task(store.models())
            for _ in range(steps):
                await asyncio.sleep(0)
            was_running = asking.cancel()
            await asyncio.wait([asking])
            assert asking.cancelled() == was_running

    check(scenario)


def test_a_frozen_redis_is_unavailable():
    async def scenario(port, server):
        async with contextlib.aclosing(Store(RedisBackend(f"redis://127.0.0.1:{port}"))) as store:
            await store.lease(WORKER, seconds=600)
            server.popen.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(Unavailable, match="Redis does not answer"):
                    await store.models()
            finally:
                server.popen.send_signal(signal.SIGCONT)
            assert await store.leased(WorkerInfo) == [WORKER]

    with redis_server(port := free_port()) as server:
        asyncio.run(scenario(port, server))
