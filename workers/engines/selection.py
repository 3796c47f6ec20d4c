"""Chooses and creates a model's engine. Only that one is imported, since each takes seconds."""

import importlib.util
import logging
import os
from pathlib import Path

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint, is_gguf
from corral.model.encoder_checks import check_encoder, check_for_vllm
from corral.model.generation_config import check_generation_config
from corral.model.gguf.files import GgufFiles
from corral.model.gguf.metadata import check_generates
from corral.model.gguf.names import is_gguf_file
from corral.protocol.profile import Profile
from corral.settings import WEIGHTLESS_ENGINES, EngineSettings, WorkerSettings
from corral.workers.engines.base import Engine
from corral.workers.engines.hub_kernels import block_hub_kernels
from corral.workers.engines.remote.gguf_options import read_gguf_options
from corral.workers.engines.remote.llama_process import find_program

log = logging.getLogger(__name__)

_NEEDS = {
    "hf": ("torch", "sentence_transformers"),
    "vllm": ("vllm",),
    "remote": (),
    "synthetic": (),
}


def check_installed(settings: EngineSettings) -> None:
    """Refuse an engine that is not installed or has no server, before anything is downloaded."""
    _check_remote_url(settings)
    if settings.engine != "auto" or not is_installed("vllm"):
        _require("hf" if settings.engine == "auto" else settings.engine)


def runs_on_llama_cpp(model: str, settings: WorkerSettings) -> bool:
    """Return whether a worker starts a `llama-server` for the model."""
    return settings.engine.engine not in WEIGHTLESS_ENGINES and is_gguf(model, settings.profile)


def check_can_run(model: str, settings: WorkerSettings) -> None:
    """Refuse a model whose engine is not installed, before its weights are downloaded.

    A GGUF file on this machine is refused too if it is missing, damaged or of another kind.
    """
    if is_gguf_file(model):
        check_generates(GgufFiles.at(Path(model).expanduser()).header)
    if runs_on_llama_cpp(model, settings):
        check_llama_cpp(settings)
    else:
        check_installed(settings.engine)


def check_llama_cpp(settings: WorkerSettings) -> None:
    """Refuse settings that a GGUF file cannot be run with, and a machine that cannot run one."""
    _check_remote_url(settings.engine)
    if settings.engine.engine != "auto":
        raise SetupError(
            f"The {settings.engine.engine} engine runs no GGUF file. "
            "Leave out --engine, and llama.cpp runs it."
        )
    read_gguf_options(settings)
    find_program()


def create_engine(checkpoint: Checkpoint, profile: Profile, settings: WorkerSettings) -> Engine:
    _check_remote_url(settings.engine)
    if checkpoint.gguf and settings.engine.engine not in WEIGHTLESS_ENGINES:
        from corral.workers.engines.remote.gguf_engine import GgufEngine

        check_llama_cpp(settings)
        return GgufEngine(checkpoint, profile, settings)
    if not settings.profile.trust_remote_code:
        block_hub_kernels()
    name = choose_engine(settings.engine)
    if name == "vllm" and settings.engine.engine == "auto" and _needs_hf(checkpoint, profile):
        name = "hf"
    _require(name)
    check_settings(checkpoint, profile, name)
    if name == "remote":
        from corral.workers.engines.remote.engine import RemoteEngine

        return RemoteEngine(checkpoint, profile, settings)
    if settings.engine.quantize and (name != "hf" or profile.kind != "generation"):
        raise SetupError(
            "--quantize is for the hf engine and models that generate text. "
            "vLLM has its own: --engine-arg quantization=METHOD."
        )
    if name == "synthetic":
        from corral.workers.engines.synthetic import SyntheticEngine

        return SyntheticEngine(profile, settings)
    if settings.engine.token_interval is not None:
        raise SetupError("--token-interval is for --engine synthetic.")
    if name == "vllm":
        _prepare_for_vllm(settings.engine)
        from corral.workers.engines.vllm.engine import VllmEngine

        return VllmEngine(checkpoint, profile, settings)
    if profile.kind == "transcription":
        from corral.workers.engines.hf.speech.engine import SpeechEngine

        return SpeechEngine(checkpoint, profile, settings)
    if profile.kind != "generation":
        from corral.workers.engines.hf.pooling import PoolingEngine

        return PoolingEngine(checkpoint, profile, settings)
    from corral.workers.engines.hf.engine import HfEngine

    return HfEngine(checkpoint, profile, settings)


def check_settings(checkpoint: Checkpoint, profile: Profile, engine: str) -> None:
    """Refuse a checkpoint with a setting that the engine would not apply."""
    if profile.kind == "generation":
        check_generation_config(checkpoint)
        return
    if profile.kind == "transcription":
        if engine != "hf":
            raise SetupError(f"The {engine} engine serves no speech model. Use --engine hf.")
        check_generation_config(checkpoint)
        return
    check_encoder(checkpoint, profile)
    if engine == "remote" and profile.kind == "rerank":
        raise SetupError("The remote engine serves no reranker. Use --engine hf or --engine vllm.")
    if engine == "remote" and not checkpoint.has("modules.json"):
        raise SetupError(
            f"{checkpoint.model} has no modules.json, so a server pools its vectors in a way of "
            "its own. Save it with sentence-transformers, or use --engine hf or --engine vllm."
        )
    if engine in ("vllm", "remote"):
        check_for_vllm(checkpoint, profile)


def choose_engine(settings: EngineSettings) -> str:
    """Return the name of the engine that was asked for, or for `auto`, of the best one here."""
    if settings.engine != "auto":
        return settings.engine
    if not is_installed("vllm"):
        name, reason = "hf", "vLLM is not installed"
    else:
        from corral.workers.engines.device import choose_device

        on_gpu = choose_device(settings.device).type == "cuda"
        name, reason = ("vllm", "it has a GPU") if on_gpu else ("hf", "vLLM would have no GPU")
    log.info("Using the %s engine, because %s", name, reason)
    return name


def is_installed(engine: str) -> bool:
    return all(map(importlib.util.find_spec, _NEEDS[engine]))


def _needs_hf(checkpoint: Checkpoint, profile: Profile) -> bool:
    """Return whether the model is one that only the HF engine runs."""
    if profile.kind == "transcription":
        return True
    if profile.kind == "generation" or not is_installed("hf"):
        return False
    try:
        check_for_vllm(checkpoint, profile)
    except SetupError as error:
        log.info("Using the hf engine after all. %s", error)
        return True
    return False


def _require(engine: str) -> None:
    if not is_installed(engine):
        raise SetupError.missing_extra(f"The {engine} engine", engine)


def _check_remote_url(settings: EngineSettings) -> None:
    if settings.engine == "remote" and not settings.remote_url:
        raise SetupError("--engine remote needs --remote-url, such as http://127.0.0.1:8080.")
    if settings.remote_url and settings.engine != "remote":
        raise SetupError("--remote-url is for --engine remote.")


def _prepare_for_vllm(settings: EngineSettings) -> None:
    """Set the environment variables that vLLM and its engine core read. Refuse `cuda:N`."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # Without this, vLLM looks for an address that the network can reach, and listens on it.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    # A fork would copy our event loop, and keep our port open after we are gone.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    if settings.threads:
        os.environ["OMP_NUM_THREADS"] = str(settings.threads)
    if settings.device.startswith("cuda:"):
        raise SetupError(
            f"vLLM takes no --device {settings.device}. Choose its GPUs with CUDA_VISIBLE_DEVICES."
        )
