"""What the HF engine refuses from a checkpoint's small files alone. This needs no torch."""

from typing import Any

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.weights import find_weights
from corral.settings import ProfileSettings
from corral.workers.engines.hub_kernels import STOCK_IMPLEMENTATIONS

_GENERATORS = {
    "AutoModelForCausalLM": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_OTHER_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")


def check_generator(checkpoint: Checkpoint, settings: ProfileSettings) -> tuple[Any, list[str]]:
    """Return a text generator's config, and the names of the auto classes that load the model.

    The one for text alone comes first. Some models, such as Mistral 3, have no class for only that.
    """
    config = _read_config(checkpoint, settings)
    architecture = (config.architectures or [config.model_type])[0]
    if not (config.is_encoder_decoder or architecture.endswith(_OTHER_HEADS)):
        own_classes = getattr(config, "auto_map", None) or {}
        auto_classes = [
            auto_class
            for auto_class, model_types in _GENERATORS.items()
            if config.model_type in model_types
            or (auto_class in own_classes and settings.trust_remote_code)
        ]
        if auto_classes:
            return config, auto_classes
        if own_classes.keys() & _GENERATORS:
            raise checkpoint.untrusted_code_refusal()
    raise SetupError(
        f"{checkpoint.model} is a {architecture}, which the hf engine cannot run. "
        "Pass a decoder-only language model, an embedding model, a reranker with one label, "
        "or Whisper."
    )


def check_pooler(checkpoint: Checkpoint, settings: ProfileSettings) -> Any:
    """Return the config of an embedding model or a reranker."""
    config = _read_config(checkpoint, settings)
    for module in checkpoint.read_list("modules.json"):
        kind, own_config = str(module.get("type")), f"{module.get('path')}/config.json"
        if not kind.startswith("sentence_transformers."):
            if not settings.trust_remote_code:
                raise checkpoint.untrusted_code_refusal()
        elif kind.endswith((".Pooling", ".Dense")) and not checkpoint.has(own_config):
            raise SetupError(
                f"{checkpoint.model} lacks {own_config}, which its modules.json names. "
                "Download or copy the model again, with its folders."
            )
    return config


def check_transcriber(checkpoint: Checkpoint, settings: ProfileSettings) -> Any:
    """Return the config of a Whisper model."""
    config = _read_config(checkpoint, settings)
    if getattr(config, "quantization_config", None):
        raise SetupError(f"{checkpoint.model} is quantized. Serve the model that it was made from.")
    if not any(map(checkpoint.has, ("preprocessor_config.json", "processor_config.json"))):
        raise SetupError(
            f"{checkpoint.model} has no preprocessor_config.json. Save its processor beside it."
        )
    return config


def _read_config(checkpoint: Checkpoint, settings: ProfileSettings) -> Any:
    """Return the config. Refuse a checkpoint whose weights or class transformers will not find."""
    if (entry := find_weights(checkpoint).entry) is None:
        raise SetupError(
            f"{checkpoint.model} has files of weights, but no index that names them. "
            "Add its model.safetensors.index.json or pytorch_model.bin.index.json."
        )
    if entry.endswith(".json") and "metadata" not in checkpoint.read_json(entry):
        raise SetupError(
            f"{entry} of {checkpoint.model} has no metadata, which transformers needs. "
            'Add "metadata": {} to it, or try --engine vllm.'
        )
    stated = checkpoint.read_json("config.json")
    model_type = stated.get("model_type")
    if "AutoConfig" not in (stated.get("auto_map") or {}):
        if not isinstance(model_type, str):
            raise SetupError(
                f"{checkpoint.model} has no config.json with a model_type. "
                "Pass a checkpoint in the format of transformers."
            )
        if model_type not in transformers.CONFIG_MAPPING:
            raise SetupError(
                f"{checkpoint.model} has the architecture {model_type}, which transformers "
                f"{transformers.__version__} does not know. Upgrade Corral, or try --engine vllm."
            )
    with checkpoint.explaining_failures("config"):
        return transformers.AutoConfig.from_pretrained(
            checkpoint.folder,
            trust_remote_code=settings.trust_remote_code,
            **STOCK_IMPLEMENTATIONS,
        )
