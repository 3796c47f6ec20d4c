"""One command for each role."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from typing import Annotated
from urllib.parse import urlsplit

import typer
import uvloop

from corral.cli.flags import Port, parse_url
from corral.cli.terminal import stop_on_signal
from corral.errors import SetupError
from corral.model.gguf.names import check_distinct_names, default_name
from corral.protocol.cluster_token import adopt_token
from corral.runtime.child import tell_parent
from corral.settings import (
    WEIGHTLESS_ENGINES,
    ControllerSettings,
    GatewaySettings,
    ProfileSettings,
    ServerSettings,
    WorkerSettings,
)

log = logging.getLogger(__name__)

_CONTROLLER = "http://127.0.0.1:21001"
Controllers = Annotated[
    str | None,
    typer.Option(
        "--controller",
        "--controller-address",
        help=f"URLs with commas, or @FILE that holds one. Default: {_CONTROLLER}.",
    ),
]


def controller(settings: ControllerSettings, server: ServerSettings, port: Port = 21001) -> None:
    """Keep track of workers and models."""
    from corral.controller.app import running_controller
    from corral.runtime.server import listen_for_cluster

    async def run() -> None:
        stop, listener = stop_on_signal(), listen_for_cluster(port, server)
        async with running_controller(listener, settings):
            log.info("The controller listens at %s", listener.url)
            await stop.wait()

    uvloop.run(run())


def gateway(
    settings: GatewaySettings,
    profile: ProfileSettings,
    server: ServerSettings,
    controller: Controllers = None,
    tokenizer: Annotated[
        list[str] | None, typer.Option(help="A model to offer for counting alone. May repeat.")
    ] = None,
    port: Port = 8000,
    processes: Annotated[int, typer.Option(min=1, help="Processes that share the port.")] = 1,
) -> None:
    """Offer the APIs for the models that a controller knows."""
    from corral.cli.processes import run_copies
    from corral.gateway.accounts.keyring import may_listen_anywhere
    from corral.gateway.prompt.model import Model
    from corral.model.profile_builder import block_torch_import, read_profile
    from corral.runtime.server import Stop, listen

    if profile != ProfileSettings() and not tokenizer:
        raise SetupError("The profile's flags go to the worker, or here beside --tokenizer.")
    if processes > 1 and not settings.redis and not settings.storage.has_database:
        if settings.keys or settings.sign_in:
            raise SetupError(
                "With --processes, --keys or --sign-in needs --redis or a database, or each "
                "process would allow a whole quota."
            )
        log.info("Responses are not stored: the processes share neither Redis nor a database")
        settings = replace(settings, store_bytes=0)
    controllers = [] if tokenizer and not controller else controller_urls(controller)
    listener = listen(port, server, is_guarded=may_listen_anywhere(settings))
    block_torch_import(profile)
    check_distinct_names(tokenizer or [])
    offered = {default_name(name): Model(read_profile(name, profile)) for name in tokenizer or ()}

    async def run(stop: Stop) -> None:
        from corral.gateway.app import running_gateway

        async with running_gateway(listener, controllers, settings, stop) as fleet:
            for name, model in offered.items():
                fleet.offer(name, model)
            log.info("The gateway listens at %s/v1", listener.url)
            await stop.wait()

    run_copies(run, processes)


def worker(
    settings: WorkerSettings,
    server: ServerSettings,
    model: Annotated[str | None, typer.Argument(help="A hub id, a folder or a GGUF file.")] = None,
    model_path: Annotated[str | None, typer.Option(help="FastChat's spelling of MODEL.")] = None,
    controller: Controllers = None,
    port: Port = 0,
    advertise: Annotated[
        str | None,
        typer.Option(
            "--advertise", "--worker-address", help="The URL at which gateways reach this worker."
        ),
    ] = None,
) -> None:
    """Run one model for a controller's gateways."""
    from corral.model.profile_builder import block_torch_import
    from corral.model.reading import read_model
    from corral.model.tokenizer import keeping_tokenizers
    from corral.runtime.server import listen_for_cluster
    from corral.workers.engines.selection import check_can_run, create_engine
    from corral.workers.sentinel import Sentinel
    from corral.workers.worker import run_worker

    if bool(model) == bool(model_path):
        raise SetupError("Name one model, as in: corral worker HuggingFaceTB/SmolLM2-135M-Instruct")
    model = model or model_path or ""
    settings = replace(settings, name=settings.names_of(model))
    controllers = controller_urls(controller)
    check_can_run(model, settings)
    if settings.engine.engine in WEIGHTLESS_ENGINES:
        block_torch_import(settings.profile)
    url = parse_url(advertise, "--advertise") if advertise else ""
    # Default to the advertised port, because that is where gateways will connect.
    listener = listen_for_cluster(port or urlsplit(url).port or 0, server)
    tell_parent("url", url or listener.url)
    log.info("Reading %s", model)
    with keeping_tokenizers():
        files = read_model(model, settings.profile)
        profile, adapters = files.served_profile(settings), files.adapters(settings)
        engine = create_engine(files.checkpoint, profile, settings)

    async def run() -> None:
        beating = asyncio.create_task(sentinel.run())
        await run_worker(
            engine,
            profile,
            settings,
            controllers=controllers,
            listener=listener,
            url=url or listener.url,
            stop=stop_on_signal(),
            adapters=adapters,
            on_loaded=sentinel.loaded,
        )
        beating.cancel()

    with contextlib.closing(Sentinel()) as sentinel, contextlib.closing(engine):
        uvloop.run(run())


def controller_urls(controllers: str | None) -> list[str]:
    """Return the addresses in a value of --controller, and find their token if none is set."""
    urls = [
        url if url.startswith("@") else parse_url(url, "--controller")
        for url in (controllers or _CONTROLLER).split(",")
    ]
    adopt_token(urls)
    return urls
