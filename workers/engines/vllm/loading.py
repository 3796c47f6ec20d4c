"""Starts vLLM for a checkpoint."""

import difflib
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm import AsyncEngineArgs
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from corral.errors import SetupError, first_line
from corral.model.checkpoint import Checkpoint
from corral.model.config import stretched_positions
from corral.model.encoder_checks import vllm_pooler_config
from corral.model.weights import fetch_weights
from corral.protocol.profile import Profile
from corral.settings import AdapterSettings, WorkerSettings
from corral.workers.engines.base import choose_context, parse_engine_args
from corral.workers.engines.device import choose_device
from corral.workers.engines.hub_kernels import use_stock_implementations
from corral.workers.engines.vllm.adapters import lora_arguments
from corral.workers.engines.vllm.scheduler import extended_scheduler

# It decides the default batch sizes. Without it, an H100 runs an eighth as many sequences at once.
_USAGE = UsageContext.OPENAI_API_SERVER

# These would make the worker's answers differ from its profile, or have a flag of Corral's.
_RESERVED_ARGUMENTS = {
    "model",
    "tokenizer",
    "revision",
    "runner",
    "logits_processors",
    "logprobs_mode",
    "pooler_config",
    "trust_remote_code",
}


def engine_arguments(
    checkpoint: Checkpoint,
    profile: Profile,
    settings: WorkerSettings,
    adapter_ranks: Sequence[int] = (),
) -> Any:
    """Return vLLM's engine arguments, from Corral's settings and --engine-arg.

    vLLM's own parser reads them, so that a value means what it means to `vllm serve`.
    """
    engine, device = settings.engine, choose_device(settings.engine.device)
    fixed_context = engine.max_context or profile.kind != "generation"
    chosen: dict[str, Any] = {
        "model": str(checkpoint.folder),
        "runner": "generate" if profile.kind == "generation" else "pooling",
        "dtype": "float32" if engine.dtype == "auto" and device.type == "cpu" else engine.dtype,
        # -1 is as much of the model's context as fits in memory.
        "max_model_len": choose_context(profile, engine.max_context) if fixed_context else -1,
        "scheduling_policy": "priority",
        "max_logprobs": -1,
        "generation_config": "vllm",
        "trust_remote_code": settings.profile.trust_remote_code,
        "disable_log_stats": True,
    }
    if overrides := stretched_positions(checkpoint, profile.context_length):
        chosen["hf_overrides"] = overrides  # vLLM takes the stated length as already stretched.
    if profile.kind == "embedding":
        # vLLM's own defaults are not those of sentence-transformers.
        chosen["pooler_config"] = vllm_pooler_config(checkpoint)
    if profile.processor_files:
        # Or vLLM would keep memory for videos, and 4 GB for processed images in each process.
        chosen |= {"limit_mm_per_prompt": {"video": 0, "audio": 0}, "mm_processor_cache_gb": 1}
    given = parse_engine_args(engine.engine_arg)
    if profile.kind == "generation" and _wants_adapters(settings.adapters, given):
        bound = settings.adapters.max_lora_bytes
        chosen |= lora_arguments(checkpoint, adapter_ranks, bound, given)
    parser = AsyncEngineArgs.add_cli_args(_Parser(allow_abbrev=False))
    defaults = vars(parser.parse_args([]))
    for key in given:
        if key.partition(".")[0] in _RESERVED_ARGUMENTS:
            raise SetupError(f"--engine-arg {key} is set by Corral itself.")
        if key.partition(".")[0] not in defaults:
            similar = difflib.get_close_matches(key, defaults, n=1)
            hint = f" Did you mean {similar[0]}?" if similar else ""
            raise SetupError(f"vLLM has no engine argument {key}.{hint}")
    flags = []
    for key, value in (chosen | given).items():
        flags += _flags(key, value, defaults.get(key))
    return AsyncEngineArgs.from_cli_args(parser.parse_args(flags))


def engine_config(checkpoint: Checkpoint, arguments: Any) -> Any:
    """Return vLLM's config. Refuse an architecture, quantization or context that it cannot run."""
    try:
        config = arguments.create_engine_config(usage_context=_USAGE)
    except Exception as error:  # Each of its checks raises an error of its own.
        raise _refusal(checkpoint, error) from error
    if not arguments.trust_remote_code:
        # vLLM builds some models from transformers' classes, in processes of its own.
        use_stock_implementations(config.model_config.hf_config)
    return config


def start_vllm(checkpoint: Checkpoint, profile: Profile, arguments: Any) -> Any:
    """Fetch the weights and start vLLM, with our scheduler and logits processor."""
    fetch_weights(checkpoint)
    config = engine_config(checkpoint, arguments)
    try:
        with _extended(config, profile):
            return AsyncLLM.from_vllm_config(
                config, usage_context=_USAGE, disable_log_stats=arguments.disable_log_stats
            )
    except Exception as error:  # vLLM has printed the core's own traceback, if there is one.
        raise _refusal(checkpoint, error) from error


def can_steer(config: Any) -> bool:
    """Return whether vLLM takes our logits processor. With speculation, its old runner does not."""
    return not (config.speculative_config and _has_legacy_runner(config))


def _has_legacy_runner(config: Any) -> bool:
    return not getattr(config, "use_v2_model_runner", True)


def _wants_adapters(settings: AdapterSettings, given: dict[str, Any]) -> bool:
    wanted = bool(given.get("enable_lora", settings.lora or settings.enable_lora))
    if settings.lora and not wanted:
        raise SetupError("--lora needs vLLM's enable_lora. Leave out that --engine-arg.")
    if wanted and "worker_extension_cls" in given:
        raise SetupError(
            "With adapters, --engine-arg worker_extension_cls is set by Corral itself."
        )
    return wanted


def _extended(config: Any, profile: Profile) -> AbstractContextManager[None]:
    if profile.kind != "generation":
        return nullcontext()
    if can_steer(config):
        module = "legacy_processor" if _has_legacy_runner(config) else "processor"
        config.model_config.logits_processors = [
            f"corral.workers.engines.vllm.{module}:SteeringProcessor"
        ]
    return extended_scheduler(config, profile)


def _refusal(checkpoint: Checkpoint, error: Exception) -> SetupError:
    if "trust_remote_code=True" in str(error):
        return checkpoint.untrusted_code_refusal()
    reason = " ".join(str(error).split())[:600] or first_line(error)
    return SetupError(f"vLLM cannot start {checkpoint.model}: {reason}")


def _flags(key: str, value: Any, default: Any) -> list[str]:
    name = key if "." in key else key.replace("_", "-")
    if isinstance(value, bool) and "." not in key:
        return [] if value == default else [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list) and "." not in key:
        return [f"--{name}", *map(str, value)]
    if value is None:
        return []
    return [f"--{name}", value if isinstance(value, str) else json.dumps(value)]


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> None:
        raise SetupError(f"--engine-arg: {message}")
