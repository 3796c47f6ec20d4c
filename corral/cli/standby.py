"""`corral standby`: a process that does a worker's imports, and becomes one when it is told to."""

import os
from typing import Annotated

import typer

from corral.runtime.child import next_command, start_afresh, tell_parent


def standby(
    context: typer.Context,
    parts: Annotated[list[str] | None, typer.Argument(help="What to import beside torch.")] = None,
    trust_remote_code: Annotated[bool, typer.Option(help="As the worker will.")] = False,
) -> None:
    """Wait for `corral serve` to name the worker that this process is to be."""
    from corral.workers.preloading import has_initialized_cuda, preload

    preload(parts or (), trust_remote_code=trust_remote_code, until=next_command.done)
    tell_parent("standby", "ready")
    arguments, env = next_command.result()
    os.environ.update(env)
    if "CUDA_VISIBLE_DEVICES" in env and has_initialized_cuda():
        start_afresh(arguments)
    context.find_root().command.main(arguments, prog_name="corral")
