"""Turns a worker's settings for a GGUF file into the flags of its `llama-server`."""

import re
from typing import Annotated, Literal

import msgspec

from corral.errors import SetupError
from corral.settings import WorkerSettings, flag_name, flat_values
from corral.workers.engines.base import convert_engine_args, parse_engine_args
from corral.workers.engines.remote.options import RemoteArguments

USED_FLAGS = {"device", "threads", "max_context", "engine_arg"}
"""Those of an engine's and the adapters' settings that apply to a GGUF file."""

Count = Annotated[int, msgspec.Meta(ge=0)]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]


class GgufArguments(RemoteArguments, frozen=True):
    """The values of `--engine-arg`. Those that are added here are flags of `llama-server`."""

    batch_size: Count | None = None
    cache_ram: Count = 0
    """The server's own default would take 8 GiB that no plan has counted."""
    cache_type_k: CacheType | None = None
    cache_type_v: CacheType | None = None
    flash_attn: Literal["on", "off", "auto"] | bool | None = None
    n_cpu_moe: Count | None = None
    n_gpu_layers: Count | Literal["auto", "all"] | None = None
    split_mode: Literal["none", "layer", "row"] | None = None
    tensor_split: str | None = None
    ubatch_size: Count | None = None


_OF_THE_SERVER = GgufArguments.__struct_fields__[len(RemoteArguments.__struct_fields__) :]
_OF_THE_WORKER = ("max_num_seqs", "server_seeds", "health_seconds", "stall_seconds")
_DEFAULT_SLOTS = 4
_ALWAYS = (
    *("--offline", "--no-webui", "--kv-unified"),
    # Without this, it tells its file's path to callers that have no key.
    *("--alias", "model"),
    # It is sent only ids, so it must not fail on a template that its own Jinja cannot read.
    *("--no-jinja", "--chat-template", "chatml"),
)


def read_gguf_options(settings: WorkerSettings) -> tuple[RemoteArguments, list[str]]:
    """Return the remote engine's arguments and the server's flags. Refuse what would be ignored."""
    engine = settings.engine
    given = flat_values(engine) | flat_values(settings.adapters)
    if unused := [name for name, value in given.items() if value != [] and name not in USED_FLAGS]:
        raise SetupError(
            f"A GGUF file takes no {', '.join(map(flag_name, unused))}: "
            "llama.cpp runs its weights as they are."
        )
    values = parse_engine_args(engine.engine_arg)
    arguments = convert_engine_args(
        values, GgufArguments, "llama.cpp", only=(*_OF_THE_WORKER, *_OF_THE_SERVER)
    )
    flags = [*_ALWAYS, "--parallel", str(arguments.max_num_seqs or _DEFAULT_SLOTS)]
    flags += _device_flags(engine.device)
    if engine.threads:
        flags += ["--threads", str(engine.threads)]
    for name in _OF_THE_SERVER:
        value = getattr(arguments, name)
        if isinstance(value, bool):  # YAML reads `on` so.
            value = "on" if value else "off"
        if value is not None:
            flags += [flag_name(name), str(value)]
    return msgspec.structs.replace(arguments, shared_context=True), flags


def _device_flags(device: str) -> list[str]:
    if device == "auto":
        return []
    if device == "cpu":
        return ["--device", "none"]
    if cuda := re.fullmatch(r"cuda(?::(\d+))?", device):
        return ["--device", f"CUDA{cuda[1] or 0}"]
    raise SetupError(
        f"A GGUF file takes no --device {device}. Pass cpu, cuda or cuda:N, or leave it out, and "
        "llama.cpp uses any GPU that it was built for."
    )
