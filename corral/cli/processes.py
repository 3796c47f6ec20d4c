"""Runs several copies of a server on one socket."""

import asyncio
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import uvloop

from corral.cli.terminal import stop_on_signal
from corral.errors import SetupError

if TYPE_CHECKING:
    from corral.runtime.server import Stop

Serve = Callable[["Stop"], Coroutine[Any, Any, None]]


def run_copies(serve: Serve, count: int) -> None:
    """Run `serve` in `count` processes, of which this is one.

    They end together, so that a supervisor restarts them all.
    """
    if count == 1:
        uvloop.run(_serve(serve, []))
        return
    with tempfile.TemporaryDirectory() as folder:
        # prometheus-client reads this when it is imported, and then adds up all the processes.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        forks = multiprocessing.get_context("fork")
        children = [forks.Process(target=_run_child, args=[serve]) for _ in range(count - 1)]
        for child in children:
            child.start()
        try:
            uvloop.run(_serve(serve, children))
        finally:
            for child in children:
                child.terminate()
                child.join()
    if codes := [child.exitcode for child in children if child.exitcode not in (0, -15)]:
        raise SetupError(f"One of the gateway's processes ended with code {codes[0]}.")


def _run_child(serve: Serve) -> None:
    uvloop.run(_serve(serve, [multiprocessing.parent_process()]))


async def _serve(serve: Serve, watched: list[Any]) -> None:
    stop, loop = stop_on_signal(), asyncio.get_running_loop()

    def on_exit(sentinel: int) -> None:
        loop.remove_reader(sentinel)
        stop.set()

    async def stop_children() -> None:
        await stop.wait()
        for child in multiprocessing.active_children():
            child.terminate()

    for process in watched:
        loop.add_reader(process.sentinel, on_exit, process.sentinel)
    await asyncio.gather(serve(stop), stop_children())
