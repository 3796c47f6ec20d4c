"""Turns the models that `corral serve` is given, as arguments or in a cluster file, into plans."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from corral.cli.local.launch import Launch, WorkerSpec, plan_launches
from corral.cli.local.replicas import ModelPlan
from corral.cli.roles import model_names
from corral.deploy.declarations import Declaration
from corral.deploy.sections import Autoscaling, ModelSection
from corral.errors import SetupError
from corral.runtime.waiting import gather_or_cancel
from corral.secret_values import secret_value
from corral.settings import (
    REMOTE_KEY_VARIABLE,
    AdapterSettings,
    EngineSettings,
    WorkerSettings,
    as_flags,
    flat_fields,
    flat_values,
    from_flat,
)
from corral.workers.engines.hf.options import Options
from corral.workers.engines.remote.options import read_options
from corral.workers.engines.selection import check_installed, is_installed

# A replaced worker's answers cannot move to another revision, so it may finish even long ones.
_DRAIN_SECONDS = 900
# A remote engine loads nothing, so these flags of the command are not for it.
_OF_LOADING = {
    each.name for kind in (EngineSettings, AdapterSettings) for each in flat_fields(kind)
} - {"max_context"}


def plans_of_arguments(
    models: list[str], replicas: int, settings: WorkerSettings, max_memory: int | None
) -> list[ModelPlan]:
    """Return the plans for models that were named on the command line."""
    check_installed(settings.engine)
    env = _remote_env(settings, None)
    specs = [WorkerSpec(model, settings, replicas, replicas, env=env) for model in models]
    scaling = Autoscaling(min=replicas, max=replicas)
    launches = plan_launches(specs, may_change=bool(max_memory))
    plans = [
        ModelPlan(model_names(model, settings)[0], own, scaling)
        for model, own in zip(models, launches, strict=True)
    ]
    _check_memory(plans, max_memory)
    return plans


async def plans_of_file(
    sections: list[ModelSection],
    defaults: Mapping[str, Any],
    max_memory: int | None,
    running: Mapping[str, ModelPlan],
) -> list[ModelPlan]:
    """Return the plans for a cluster file's models, or raise why one cannot be served.

    `defaults` are the flags for the settings that a model leaves out.
    """
    specs = [_spec(section, defaults) for section in sections]
    declarations = await gather_or_cancel(
        _declaration(section, spec, running.get(section.name[0]))
        for section, spec in zip(sections, specs, strict=True)
    )
    launches = await asyncio.to_thread(plan_launches, specs, may_change=True)
    plans = [
        ModelPlan(section.name[0], own, section.scaling, declaration)
        for section, own, declaration in zip(sections, launches, declarations, strict=True)
    ]
    _check_memory(plans, max_memory)
    return plans


def _spec(section: ModelSection, defaults: Mapping[str, Any]) -> WorkerSpec:
    gpus = section.gpus if "gpus" in section.model_fields_set else None
    may_be_vllm = gpus != 0 and defaults.get("engine") != "hf" and is_installed("vllm")
    own = section.worker_flags(auto_may_be_vllm=may_be_vllm)
    if section.engine == "remote":
        defaults = {name: value for name, value in defaults.items() if name not in _OF_LOADING}
    elif "cpus" in section.model_fields_set:
        own.setdefault("threads", max(int(section.cpus), 1))
    own["engine_arg"] = [*defaults.get("engine_arg", ()), *own["engine_arg"]]
    values = {"drain_seconds": _DRAIN_SECONDS, **defaults, **own, "name": section.name}
    settings = from_flat(WorkerSettings, values)
    try:
        _check_engine(settings)
    except SetupError as error:
        raise _refusal(section, error) from None
    env = _remote_env(settings, section.remote_key)
    return WorkerSpec(section.model, settings, section.scaling.min, section.scaling.max, gpus, env)


def _check_engine(settings: WorkerSettings) -> None:
    """Refuse now what the worker of a model on demand would refuse only at its first request."""
    engine = settings.engine
    check_installed(engine)
    if engine.engine == "remote":
        read_options(settings)
    elif engine.engine == "hf" or (engine.engine == "auto" and not is_installed("vllm")):
        Options.parse(engine.engine_arg)


def _refusal(section: ModelSection, error: SetupError) -> SetupError:
    return SetupError(f"{section.name[0]} cannot be served: {error}")


def _remote_env(settings: WorkerSettings, secret: str | None) -> dict[str, str]:
    key = secret_value(secret) if secret else os.environ.get(REMOTE_KEY_VARIABLE)
    return {REMOTE_KEY_VARIABLE: key} if key and settings.engine.remote_url else {}


async def _declaration(
    section: ModelSection, spec: WorkerSpec, running: ModelPlan | None
) -> Declaration:
    adapters = replace(spec.settings.adapters, lora=section.lora_pairs)
    flags = as_flags(flat_values(replace(spec.settings, adapters=adapters)))
    arguments = [*flags, "--", spec.model]
    earlier = running.declaration if running else None
    if earlier and not earlier.is_outdated(arguments):
        return earlier
    try:
        return await Declaration.read(arguments, {})
    except SetupError as error:
        raise _refusal(section, error) from None


def _check_memory(plans: list[ModelPlan], limit: int | None) -> None:
    """Refuse models of which one could never be loaded within --max-memory."""

    def size(launches: list[Launch]) -> int:
        return sum(launch.memory_bytes for launch in launches)

    always = sum(size(plan.launches[: plan.scaling.min]) for plan in plans)
    for plan in plans:
        needed = always if plan.scaling.min else always + size(plan.launches[:1])
        if limit and needed > limit:
            raise SetupError(
                f"With the models that always run, {plan.name} needs about {needed / 1e9:.1f} GB; "
                f"the limit is {limit / 1e9:.1f} GB (--max-memory)."
            )
