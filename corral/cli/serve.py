"""`corral serve`: every role on one machine."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import uvloop

from corral.cli.flags import Port
from corral.cli.printing import show
from corral.errors import SetupError
from corral.settings import (
    DEFAULT_MODEL,
    GatewaySettings,
    ServerSettings,
    WorkerSettings,
    flag_name,
    flat_fields,
)

if TYPE_CHECKING:
    from corral.cli.local.supervisor import Supervisor

log = logging.getLogger(__name__)

_OF_ONE_MODEL = ("name", "revision", "lora", "remote_url")
# The first part of a file is valid too, and looks like a removal. Its next write cancels that.
_REMOVAL_DELAY_SECONDS = 2


def serve(
    context: typer.Context,
    worker: WorkerSettings,
    gateway: GatewaySettings,
    server: ServerSettings,
    model: Annotated[
        list[str] | None,
        typer.Argument(help=f"Hub ids or folders, or a cluster file. Default: {DEFAULT_MODEL}."),
    ] = None,
    model_path: Annotated[
        str | None, typer.Option("--model-path", "--model", help="Other spellings of MODEL.")
    ] = None,
    port: Port = 8000,
    replicas: Annotated[int, typer.Option(min=1, help="Workers for each model.")] = 1,
    no_ui: Annotated[bool, typer.Option("--no-ui", help="Serve the APIs alone.")] = False,
    max_memory: Annotated[
        str | None, typer.Option(help="Main memory for all workers, as in 24GB. Default: all.")
    ] = None,
    controller_host: Annotated[
        str, typer.Option(help="The address at which further workers join.")
    ] = "127.0.0.1",
    controller_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Their port; 0 takes a free one.")
    ] = 0,
    check: Annotated[
        bool,
        typer.Option("--check", help="Check a cluster file and its models, and start nothing."),
    ] = False,
) -> None:
    """Run a controller, workers and a gateway on this machine."""
    # A cluster file fills in only the settings that were not given here.
    flags = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"
    }
    models = list(dict.fromkeys([*(model or []), *filter(None, [model_path])])) or [DEFAULT_MODEL]
    memory = _parse_size(max_memory) if max_memory else None
    if not any(map(_is_cluster_file, models)):
        if check:
            raise SetupError("--check is for a cluster file. For a model, run corral inspect.")
        _serve_models(models, replicas, worker, flags, memory)
    elif len(models) == 1:
        _serve_file(Path(models[0]).expanduser(), flags, memory)
    else:
        raise SetupError("A cluster file goes alone. Add the other models to it.")


def _serve_models(
    models: list[str],
    replicas: int,
    worker: WorkerSettings,
    flags: dict[str, Any],
    max_memory: int | None,
) -> None:
    from corral.cli.local.options import Options
    from corral.cli.local.plans import plans_of_arguments
    from corral.cli.local.running import LocalFleet
    from corral.cli.local.supervisor import ModelFailed

    if len(models) > 1 and (single := [name for name in _OF_ONE_MODEL if flags.get(name)]):
        raise SetupError(
            f"{flag_name(single[0])} goes with one model. For more, write a cluster file and run: "
            "corral serve FILE.yaml"
        )
    plans = plans_of_arguments(models, replicas, worker, max_memory)

    async def manage(supervisor: "Supervisor", announce: Callable[[], Awaitable[None]]) -> None:
        await supervisor.apply(plans, max_memory)
        await announce()

    try:
        uvloop.run(LocalFleet(Options.combine(flags, None)).run(manage, worker.generation))
    except* ModelFailed as errors:
        failure = next(e for e in errors.exceptions if isinstance(e, ModelFailed)).failure
        raise (SystemExit(2) if failure.is_printed else failure) from None


def _serve_file(path: Path, flags: dict[str, Any], max_memory: int | None) -> None:
    from corral.cli.local.following import follow
    from corral.cli.local.options import Options, warn_of_unused_keys
    from corral.cli.local.plans import plans_of_file
    from corral.cli.local.running import LocalFleet
    from corral.cli.terminal import set_up_logging
    from corral.deploy.cluster_file import read_cluster_file
    from corral.deploy.sections import ClusterFile
    from corral.gateway.accounts.keyring import Keyring
    from corral.runtime.files import stamp_of

    if single := [name for name in (*_OF_ONE_MODEL, "replicas") if name in flags]:
        raise SetupError(
            f"{flag_name(single[0])} belongs to one model. Write it there in {path}, "
            f"as {single[0]}."
        )
    defaults = {f.name: flags[f.name] for f in flat_fields(WorkerSettings) if f.name in flags}
    stamp, first = stamp_of(path), read_cluster_file(path)
    options = Options.combine(flags, first)
    set_up_logging(as_json=options.server.log_format == "json")

    if flags.get("check"):
        warn_of_unused_keys(first)
        Keyring(options.gateway)
        planning = plans_of_file(first.models, defaults, max_memory or first.max_memory, {})
        names = [name for plan in uvloop.run(planning) for name in plan.names]
        show(f"{path} is valid. It serves: {', '.join(names)}")
        return

    async def manage(supervisor: "Supervisor", announce: Callable[[], Awaitable[None]]) -> None:
        async def apply(cluster: ClusterFile) -> None:
            warn_of_unused_keys(cluster)
            unapplied = options.differences(Options.combine(flags, cluster))
            kept = {name for model in cluster.models for name in model.all_names}
            if any(name not in kept for plan in supervisor.plans.values() for name in plan.names):
                await asyncio.sleep(_REMOVAL_DELAY_SECONDS)
            limit = max_memory or cluster.max_memory
            plans = await plans_of_file(cluster.models, defaults, limit, supervisor.plans)
            await supervisor.apply(plans, limit)
            if unapplied:
                log.warning("Restart to apply the change of %s", ", ".join(unapplied))

        await apply(first)
        await announce()
        await follow(path, stamp, lambda: apply(read_cluster_file(path)))

    uvloop.run(LocalFleet(options).run(manage, flags.get("generation", 0)))


def _is_cluster_file(model: str) -> bool:
    path = Path(model).expanduser()
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def _parse_size(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError

    from corral.deploy.sections import Memory

    try:
        return TypeAdapter[int](Memory).validate_python(text)
    except ValidationError:
        raise SetupError(f"--max-memory {text} is not a size such as 24GB.") from None
