"""Turns a cluster file's models into plans for `corral serve`."""

import asyncio
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from corral.deploy.declarations import Declaration
from corral.deploy.local.launch import Imports, Launch, WorkerSpec, plan_launches
from corral.deploy.local.replicas import ModelPlan
from corral.deploy.scaling import must_fit
from corral.deploy.sections import ModelSection
from corral.errors import SetupError
from corral.model.gguf.metadata import GGUF_SOURCE
from corral.model.gguf.names import default_name
from corral.runtime.waiting import gather_or_cancel
from corral.secret_values import secret_value
from corral.settings import (
    REMOTE_KEY_VARIABLE,
    WEIGHTLESS_ENGINES,
    AdapterSettings,
    EngineSettings,
    WorkerSettings,
    as_flags,
    flat_fields,
    flat_values,
    from_flat,
)
from corral.workers.engines.hf.options import HfOptions
from corral.workers.engines.remote.gguf_options import USED_FLAGS
from corral.workers.engines.remote.options import read_options
from corral.workers.engines.selection import (
    check_installed,
    check_llama_cpp,
    is_installed,
    runs_on_llama_cpp,
)
from corral.workers.preloading import Part

# A remote engine loads nothing, so these flags of the command are not for it.
_OF_LOADING = {
    each.name for kind in (EngineSettings, AdapterSettings) for each in flat_fields(kind)
} - {"max_context"}


@dataclass(frozen=True)
class Planner:
    """Plans models with the flags of the command."""

    defaults: Mapping[str, Any]
    """The flags for the settings that a model leaves out."""
    is_file: bool = True
    """Models that are named on the command line never change, so they need not be read here."""

    async def plan(
        self,
        sections: list[ModelSection],
        max_memory: int | None,
        running: Mapping[str, ModelPlan],
        optional: Collection[ModelSection] = (),
        *,
        is_saved: bool = True,
    ) -> tuple[list[ModelPlan], list[SetupError]]:
        """Return the plans, and why any `optional` models cannot be served. Raise for others.

        A running model whose files have changed is read again only if the file `is_saved`.
        """
        if not sections:  # Providers run all of the file's models.
            return [], []
        results = await gather_or_cancel(
            self._read(section, running.get(section.name[0]), section in optional, is_saved)
            for section in sections
        )
        left_out = [each for each in results if isinstance(each, SetupError)]
        models = [each for each in results if not isinstance(each, SetupError)]
        if not models:
            raise SetupError("\n".join(map(str, left_out)))
        specs = [spec for _, spec, _ in models]
        may_change = self.is_file or bool(max_memory)
        launches = await asyncio.to_thread(plan_launches, specs, may_change=may_change)
        plans = []
        for (section, _, declaration), own in zip(models, launches, strict=True):
            own = [replace(each, imports=_imports(each, declaration)) for each in own]
            plans.append(ModelPlan(section.name[0], own, section.scaling, declaration))
        _check_memory(plans, max_memory)
        return plans, left_out

    async def _read(
        self, section: ModelSection, running: ModelPlan | None, is_optional: bool, is_saved: bool
    ) -> tuple[ModelSection, WorkerSpec, Declaration | None] | SetupError:
        try:
            spec = await asyncio.to_thread(_spec, section, self.defaults)  # It may ask the hub.
            declaration = running.declaration if running else None
            if self.is_file and (is_saved or not declaration):
                declaration = await _declaration(section, spec, declaration)
        except SetupError as error:
            refusal = SetupError(f"{section.name[0]} cannot be served: {error}")
            if is_optional:
                return refusal
            raise refusal from None
        return section, spec, declaration


def _spec(section: ModelSection, defaults: Mapping[str, Any]) -> WorkerSpec:
    gpus = section.gpus if "gpus" in section.model_fields_set else None
    may_be_vllm = gpus != 0 and defaults.get("engine") != "hf" and is_installed("vllm")
    own = section.worker_flags(auto_may_be_vllm=may_be_vllm)
    if section.engine == "remote":
        defaults = {name: value for name, value in defaults.items() if name not in _OF_LOADING}
    elif "cpus" in section.model_fields_set:
        own.setdefault("threads", max(int(section.cpus), 1))
    own["engine_arg"] = [*defaults.get("engine_arg", ()), *own["engine_arg"]]
    names = [] if section.name == [default_name(section.model)] else section.name
    settings = from_flat(WorkerSettings, {**defaults, **own, "name": names})
    if runs_on_llama_cpp(section.model, settings):
        unused = _OF_LOADING - USED_FLAGS
        defaults = {name: value for name, value in defaults.items() if name not in unused}
        settings = from_flat(WorkerSettings, {**defaults, **own, "name": names})
        check_llama_cpp(settings)
    else:
        _check_engine(settings)
    env = _remote_env(settings, section.remote_key)
    return WorkerSpec(section.model, settings, section.scaling.min, section.scaling.max, gpus, env)


def _check_engine(settings: WorkerSettings) -> None:
    """Refuse now what the worker of a model on demand would refuse only at its first request."""
    engine = settings.engine
    check_installed(engine)
    if engine.engine == "remote":
        read_options(settings)
    elif engine.engine == "hf" or (engine.engine == "auto" and not is_installed("vllm")):
        HfOptions.parse(engine.engine_arg)


def _remote_env(settings: WorkerSettings, secret: str | None) -> dict[str, str]:
    key = secret_value(secret) if secret else os.environ.get(REMOTE_KEY_VARIABLE)
    return {REMOTE_KEY_VARIABLE: key} if key and settings.engine.remote_url else {}


async def _declaration(
    section: ModelSection, spec: WorkerSpec, earlier: Declaration | None
) -> Declaration:
    adapters = replace(spec.settings.adapters, lora=section.lora_pairs)
    flags = as_flags(flat_values(replace(spec.settings, adapters=adapters)))
    arguments = [*flags, "--", spec.model]
    if earlier and not earlier.is_outdated(arguments):
        return earlier
    return await Declaration.read(arguments, {})


def _imports(launch: Launch, declaration: Declaration | None) -> Imports | None:
    """Return what can be imported ahead for a worker. One without weights must not hold torch."""
    engine = launch.settings.engine.engine
    if not declaration or engine in WEIGHTLESS_ENGINES:
        return None
    if GGUF_SOURCE in declaration.description.profile.sources:
        return None
    part: Part
    if engine == "vllm" or (engine == "auto" and launch.gpus and is_installed("vllm")):
        part = "torch"
    elif declaration.description.profile.kind == "generation":
        part = "generation"
    elif declaration.description.profile.kind == "transcription":
        part = "speech"
    else:
        part = "pooling"
    return Imports(frozenset([part]), launch.settings.profile.trust_remote_code)


def _check_memory(plans: list[ModelPlan], limit: int | None) -> None:
    """Refuse models of which one could never be loaded within --max-memory."""
    for replicas in must_fit(plans, lambda plan: plan.scaling.min):
        needed = sum(plan.launches[index].memory_bytes for plan, index in replicas)
        if limit and needed > limit:
            on_demand = [plan.name for plan, _ in replicas if not plan.scaling.min]
            models = " and ".join(["The models that always run", *on_demand])
            raise SetupError(
                f"{models} need about {needed / 1e9:.1f} GB; "
                f"the limit is {limit / 1e9:.1f} GB (--max-memory)."
            )
