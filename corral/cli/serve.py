"""`corral serve`: every role on one machine."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import uvloop

from corral.cli.flags import Port
from corral.cli.printing import show
from corral.cli.terminal import set_up_logging, stop_on_signal
from corral.errors import SetupError
from corral.model.gguf.names import check_distinct_names
from corral.settings import (
    DEFAULT_MODEL,
    GatewaySettings,
    ServerSettings,
    WorkerSettings,
    flag_name,
    flat_fields,
)

if TYPE_CHECKING:
    from corral.deploy.sections import ClusterFile
    from corral.runtime.files import Stamp

_OF_ONE_MODEL = ("name", "revision", "lora", "remote_url")
# A replaced worker's answers cannot move to another revision, so it may finish even long ones.
_DRAIN_SECONDS = 900


def serve(
    context: typer.Context,
    worker: WorkerSettings,
    gateway: GatewaySettings,
    server: ServerSettings,
    model: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Hub ids, folders or GGUF files, or a cluster file. Default: {DEFAULT_MODEL}."
        ),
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
    no_standby: Annotated[
        bool, typer.Option("--no-standby", help="Keep no process ready for models on demand.")
    ] = False,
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
    flags["max_memory"] = _parse_size(max_memory) if max_memory else None
    if not any(map(_is_cluster_file, models)):
        if check:
            raise SetupError("--check is for a cluster file. For a model, run corral inspect.")
        _serve(_cluster_of(models, replicas, worker, flags), flags)
    elif len(models) == 1:
        _serve_file(Path(models[0]).expanduser(), flags)
    else:
        raise SetupError("A cluster file goes alone. Add the other models to it.")


def _cluster_of(
    models: list[str], replicas: int, worker: WorkerSettings, flags: dict[str, Any]
) -> "ClusterFile":
    """Return the cluster file that the models on the command line stand for."""
    from corral.deploy.sections import ClusterFile, ModelSection
    from corral.workers.engines.selection import check_can_run

    check_distinct_names(models)
    for model in models:
        check_can_run(model, worker)
    single = [name for name in _OF_ONE_MODEL if flags.get(name)]
    if single and len(models) > 1:
        raise SetupError(
            f"{flag_name(single[0])} goes with one model. For more, write a cluster file and run: "
            "corral serve FILE.yaml"
        )
    sections = [
        ModelSection.model_construct(model=model, name=worker.names_of(model), replicas=replicas)
        for model in models
    ]
    return ClusterFile.model_construct(models=sections)


def _serve_file(path: Path, flags: dict[str, Any]) -> None:
    from corral.deploy.cluster_file import read_cluster_file
    from corral.runtime.files import stamp_of

    if single := [name for name in (*_OF_ONE_MODEL, "replicas") if name in flags]:
        raise SetupError(
            f"{flag_name(single[0])} belongs to one model. Write it there in {path}, "
            f"as {single[0]}."
        )
    stamp = stamp_of(path)
    _serve(read_cluster_file(path), flags, path, stamp)


def _serve(
    cluster: "ClusterFile", flags: dict[str, Any], path: Path | None = None, stamp: "Stamp" = None
) -> None:
    from corral.deploy.local.options import check_secrets, warn_of_unused_keys
    from corral.deploy.local.plans import Planner
    from corral.deploy.local.reloading import Reloader, check_mixing
    from corral.deploy.local.roles import LocalFleet
    from corral.deploy.local.supervisor import ModelFailed, Supervisor
    from corral.gateway.accounts.keyring import has_keys

    defaults = {f.name: flags[f.name] for f in flat_fields(WorkerSettings) if f.name in flags}
    if path:
        defaults.setdefault("drain_seconds", _DRAIN_SECONDS)
    planner = Planner(defaults, is_file=bool(path))
    reloader = Reloader(planner, flags, cluster)
    set_up_logging(as_json=reloader.options.server.log_format == "json")
    warn_of_unused_keys(cluster)
    check_secrets(cluster)
    settings = reloader.options.gateway
    if settings.sign_in and not (cluster.teams and (cluster.sign_in.oidc or has_keys(settings))):
        raise SetupError(
            "Nobody could sign in. A cluster file needs teams, and either sign_in.oidc or a key "
            "file with a key made by `corral key --proxy`."
        )
    if flags.get("check"):
        has_keys(settings)  # This reads the key file.
        plans, _ = uvloop.run(
            planner.plan(cluster.local_models, reloader.memory_limit(cluster), {})
        )
        check_mixing(cluster, plans)
        names = [name for plan in plans for name in plan.names]
        names += [*cluster.policy.hosted, *cluster.routes]
        show(f"{path} is valid. It serves: {', '.join(names)}")
        return
    fleet = LocalFleet(reloader.options)

    async def manage(supervisor: Supervisor) -> None:
        await reloader.start(supervisor)
        names = [*supervisor.served_names, *cluster.policy.hosted, *cluster.routes]
        print(f"\n{await fleet.directions(names)}\n", flush=True)
        if path:
            await reloader.watch(supervisor, path, stamp)

    async def run() -> None:
        await fleet.run(manage, flags.get("generation", 0), stop_on_signal())

    try:
        uvloop.run(run())
    except* ModelFailed as errors:
        error = next(each for each in errors.exceptions if isinstance(each, ModelFailed))
        raise (SystemExit(2) if error.failure.is_printed and not path else error) from None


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
