"""`corral serve`: every role on one machine."""

import asyncio
import contextlib
import logging
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
import uvloop

from corral.cli import ui
from corral.cli.flags import Port
from corral.cli.roles import model_names
from corral.cli.terminal import stop_on_signal
from corral.errors import SetupError
from corral.settings import (
    DEFAULT_MODEL,
    ControllerSettings,
    GatewaySettings,
    ServerSettings,
    WorkerSettings,
)

if TYPE_CHECKING:
    from corral.gateway.fleet.fleet import Fleet
    from corral.protocol.membership import WorkerInfo


def serve(
    worker: WorkerSettings,
    gateway: GatewaySettings,
    server: ServerSettings,
    model: Annotated[
        list[str] | None, typer.Argument(help=f"Hub ids or folders. Default: {DEFAULT_MODEL}.")
    ] = None,
    model_path: Annotated[str | None, typer.Option(help="FastChat's spelling of MODEL.")] = None,
    port: Port = 8000,
    replicas: Annotated[int, typer.Option(min=1, help="Workers for each model.")] = 1,
    no_ui: Annotated[bool, typer.Option("--no-ui", help="Serve the APIs alone.")] = False,
) -> None:
    """Run a controller, workers and a gateway on this machine."""
    from corral.cli.launch import plan_launches
    from corral.cli.supervisor import ChildFailed, Supervisor
    from corral.controller.app import running_controller
    from corral.gateway.app import running_gateway
    from corral.runtime.server import listen
    from corral.workers.engines.selection import check_installed

    models = list(dict.fromkeys([*(model or []), *filter(None, [model_path])])) or [DEFAULT_MODEL]
    if (worker.name or worker.profile.revision) and len(models) > 1:
        flag = "--name" if worker.name else "--revision"
        raise SetupError(f"{flag} goes with one model. For more, start a `corral worker` for each.")
    check_installed(worker.engine)
    worker = _with_divided_threads(worker, len(models) * replicas)
    with_ui = not no_ui and ui.is_installed()
    if not (with_ui or no_ui):
        logging.getLogger(__name__).info("%s", SetupError.missing_extra("The browser UI", "ui"))
    names = [model_names(each, worker)[0] for each in models]
    launches = plan_launches(models, replicas, worker)

    async def run() -> None:
        stop, public, private = stop_on_signal(), listen(port, server), listen()
        controller, url = private.url, public.url
        flags = [f"--controller={controller}", f"--log-format={server.log_format}"]
        announced = asyncio.Event()
        fleet: Fleet | None = None  # The workers start first, because they take the longest.
        supervisor = Supervisor(flags, lambda: _ready_workers(fleet), announced.is_set)
        async with running_controller(private, ControllerSettings()), asyncio.TaskGroup() as group:
            tasks = [group.create_task(supervisor.supervise(each)) for each in launches]
            async with contextlib.AsyncExitStack() as stack:
                wrap = await stack.enter_async_context(ui.gateway_wrapper(url)) if with_ui else None
                fleet = await stack.enter_async_context(
                    running_gateway(public, [controller], gateway, stop, wrap)
                )
                tasks.append(
                    group.create_task(_announce(fleet, names, replicas, url, with_ui, announced))
                )
                await stop.wait()
                print("Stopping", flush=True)
            for task in tasks:
                task.cancel()

    try:
        uvloop.run(run())
    except* ChildFailed:
        raise SystemExit(2) from None


def _with_divided_threads(worker: WorkerSettings, workers: int) -> WorkerSettings:
    """Divide the cores among the workers, unless --threads is given.

    Workers that each spin on every core slow one another down many times over.
    """
    if worker.engine.threads or workers == 1:
        return worker
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return replace(worker, engine=replace(worker.engine, threads=max(cores // workers, 1)))


def _ready_workers(fleet: "Fleet | None") -> list["WorkerInfo"]:
    return [link.worker for link in fleet.links.values() if link.ready] if fleet else []


async def _announce(
    fleet: "Fleet",
    names: list[str],
    replicas: int,
    url: str,
    with_ui: bool,
    announced: asyncio.Event,
) -> None:
    """Wait until all the workers are ready, and print how to reach the gateway."""
    while len(_ready_workers(fleet)) < len(names) * replicas:
        await asyncio.sleep(0.02)
    announced.set()
    print(
        f"\nCorral is ready at {url}/v1 with {', '.join(names)}\n"
        f"Chat with it: corral chat --url {url}\n" + f"Or in a browser: {url}/ui/\n" * with_ui,
        flush=True,
    )
