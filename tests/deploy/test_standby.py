"""The idle process of `corral serve`: who gets it, what it may hold, and what it becomes."""

import asyncio
import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from corral.deploy.local import standby
from corral.deploy.local.launch import Imports, Launch
from corral.deploy.local.machine import Machine
from corral.runtime import child
from corral.runtime.child import Child
from corral.settings import WorkerSettings
from harness.programs import program

PLAIN, TRUSTING = (Imports(frozenset(["generation"]), trust) for trust in (False, True))
GB = 10**9

# The real command line, with a worker that prints what it was started with.
REPORTER = """
import json, os, sys
from corral import cli
from corral.runtime import child
from corral.workers import preloading

child._CORRAL = (sys.executable, __file__)
if not os.environ.get("REAL_IMPORTS"):
    preloading._MODULES = {"torch": os.environ.get("IMPORTS", "").split()}

@cli.app.command()
def report(text: str):
    imported = {"uses_cuda", "transformers.integrations.hub_kernels"} & sys.modules.keys()
    found = {"text": text, "env": dict(os.environ), "is_preloaded": bool(imported)}
    print(json.dumps(found | {"may_fetch": bool(sys.modules.get("kernels"))}))

cli.main()
"""
DRIVER = """
static int code = 3;
int cuInit(unsigned flags) { return code = 0; }
int cuDeviceGetCount(int *count) { return code; }
"""


@pytest.fixture(autouse=True)
def _quick_children(tmp_path, monkeypatch):
    (tmp_path / "reporter.py").write_text(REPORTER)
    monkeypatch.setattr(child, "_CORRAL", (sys.executable, str(tmp_path / "reporter.py")))
    monkeypatch.setattr(standby, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(standby, "_MEASURE_SECONDS", 0)


def worker(imports=PLAIN, *, is_optional=True):
    launch = Launch("m", WorkerSettings(), memory_bytes=GB, imports=imports)
    state = {"state": "loading", "ready_at": None, "idle_since": None}
    return SimpleNamespace(
        launch=launch, is_optional=is_optional, resident_bytes=lambda: 0, **state
    )


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


async def some_rounds():
    for _ in range(10):
        await asyncio.sleep(standby._POLL_SECONDS)


@contextlib.asynccontextmanager
async def standing_by(max_memory=None):
    machine = Machine(None, list)
    machine.max_memory = max_memory
    keeper = standby.Standby(machine)
    keeper.prepare_for([worker().launch])
    running = asyncio.create_task(keeper.run())
    try:
        await until(lambda: machine.spare)
        yield machine, keeper
    finally:
        last = machine.spare
        running.cancel()
        await asyncio.wait([running])
    assert not (last and psutil.pid_exists(last.process.pid))


async def started(keeper, resident):
    process = await keeper.start_worker(resident, ["--version"])
    await process.stop(grace=0)
    return process


def test_only_a_worker_that_it_suits_takes_it_and_its_successor_waits_for_the_first_answers():
    async def check():
        async with standing_by() as (machine, keeper):
            first = machine.spare
            for other in worker(TRUSTING), worker(None), worker(is_optional=False):
                assert await started(keeper, other) is not first
            woken = worker()
            assert await started(keeper, woken) is first
            await some_rounds()
            woken.state, woken.ready_at = "ready", standby.time.monotonic()
            await some_rounds()
            assert not machine.spare
            woken.idle_since = woken.ready_at
            second = await until(lambda: machine.spare)

            keeper.prepare_for([worker(None).launch])
            await until(lambda: second.process.returncode)
            await some_rounds()
            assert not machine.spare

    asyncio.run(check())


def test_it_has_only_memory_that_no_worker_needs():
    async def check():
        async with standing_by(max_memory=1.2 * GB) as (machine, keeper):
            first, other = machine.spare, worker(TRUSTING)
            async with machine.room_for(other):
                cold = await keeper.start_worker(other, ["--version"])
                assert first.process.returncode is not None
                await cold.stop(grace=0)
                await some_rounds()
                assert not machine.spare
            await until(lambda: machine.spare)

    asyncio.run(check())


def test_one_that_dies_is_replaced_after_a_growing_pause(monkeypatch, caplog):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(standby, "time", clock)

    async def check():
        async with standing_by() as (machine, _):
            for pause in 1, 2, 4:
                machine.spare.process.kill()
                await until(lambda: not machine.spare)
                clock.now += pause - 0.25
                await some_rounds()
                assert not machine.spare and f"starting another in {pause} s" in caplog.text
                clock.now += 0.25
                await until(lambda: machine.spare)

    asyncio.run(check())


async def report(env, *, flags=None):
    """Return what a worker finds, from a standby process with these flags or else from cold."""
    arguments, pipe = ["report", "--", "a\nb é"], asyncio.subprocess.PIPE
    if flags is None:
        process = await Child.start(arguments, env, stdout=pipe)
    else:
        process = await Child.start(["standby", *flags], stdout=pipe)
        await until(lambda: process.told("standby") or process.process.returncode)
        await process.send_command(arguments, env)
    output, _ = await process.process.communicate()
    await process.stop(grace=0)
    return json.loads(output)


def test_a_worker_gets_the_arguments_and_the_environment_of_a_cold_one(monkeypatch):
    for name in "CORRAL_CLUSTER_TOKEN", "CORRAL_PORT", "HF_TOKEN", "CUDA_VISIBLE_DEVICES":
        monkeypatch.setenv(name, "1")
    env = {"CUDA_VISIBLE_DEVICES": "GPU-2"}
    woken = asyncio.run(report(env, flags=["--trust-remote-code"]))
    assert woken == asyncio.run(report(env))
    assert woken["env"].items() >= {*env.items(), ("CORRAL_CLUSTER_TOKEN", "1")}


def test_if_an_import_has_initialized_cuda_a_worker_with_its_own_gpus_starts_afresh(
    tmp_path, monkeypatch
):
    driver = tmp_path / "libcuda.so.1"
    build = [program("gcc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-"]
    subprocess.run([*build, "-o", driver], input=DRIVER, text=True, check=True)
    monkeypatch.setenv("IMPORTS", "uses_cuda")

    def is_preloaded(call, env):
        (tmp_path / "uses_cuda.py").write_text(f"import ctypes; ctypes.CDLL('{driver}'){call}")
        found = asyncio.run(report(env, flags=[]))
        assert found["env"].items() >= env.items()
        return found["is_preloaded"]

    assert is_preloaded("", {"CUDA_VISIBLE_DEVICES": "1"})
    assert is_preloaded(".cuInit(0)", {})
    assert not is_preloaded(".cuInit(0)", {"CUDA_VISIBLE_DEVICES": "1"})


@pytest.mark.full
@pytest.mark.parametrize("trusts", [False, True])
def test_the_real_imports_may_fetch_kernels_only_with_trust(trusts, monkeypatch):
    monkeypatch.setenv("REAL_IMPORTS", "1")
    flags = ["--trust-remote-code"] if trusts else []
    found = asyncio.run(report({}, flags=[*flags, "generation", "pooling"]))
    assert found["is_preloaded"] and found["may_fetch"] == trusts
