"""Reads what config.json says of a model: which kind it is, and how long its context is."""

from typing import Any

from corral.model.checkpoint import Checkpoint
from corral.model.sentence_config import MODEL_FILE, read_transformer_config
from corral.protocol.profile import Kind
from corral.settings import ProfileSettings

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
)
# The other two are usual in multimodal models that come with their own code.
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")


def stated_text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return config.json, with the values of a nested text model in place of the outer ones."""
    config = checkpoint.read_json("config.json")
    return config | {key: value for key, value in _text_section(config).items() if value}


def read_kind(checkpoint: Checkpoint) -> Kind:
    """Return whether the model generates, embeds, reranks or transcribes.

    It reranks if its head gives one number for a text. Else it embeds if sentence-transformers
    saved it, or if it has no head that generates.
    """
    config = checkpoint.read_json("config.json")
    if _architecture(config) == "WhisperForConditionalGeneration":
        return "transcription"
    if _is_saved_cross_encoder(checkpoint) or _has_one_label(config):
        return "rerank"
    if checkpoint.has("modules.json"):
        return "embedding"
    parts = (config, _text_section(config))
    if any("AutoModelForCausalLM" in (part.get("auto_map") or {}) for part in parts):
        return "generation"
    architectures = [part["architectures"][0] for part in parts if part.get("architectures")]
    return "embedding" if architectures and all(map(_is_headless, architectures)) else "generation"


def is_classifier(config: dict[str, Any]) -> bool:
    return _architecture(config).endswith("ForSequenceClassification")


def has_several_labels(config: dict[str, Any]) -> bool:
    return is_classifier(config) and not _has_one_label(config)


def is_causal_lm(config: dict[str, Any]) -> bool:
    return _architecture(config).endswith("ForCausalLM")


def read_context_length(
    checkpoint: Checkpoint, settings: ProfileSettings, tokenizer_limit: int
) -> int | None:
    """Return the most tokens that the model takes, or None if nothing says so."""
    if own_length := read_transformer_config(checkpoint).stated_length:
        return int(own_length)
    stated, completed = stated_text_config(checkpoint), _completed_text_config(checkpoint, settings)
    lengths = [getattr(completed, key, None) for key in _CONTEXT_KEYS]
    lengths += [stated.get(key) for key in _CONTEXT_KEYS]
    length = next((each for each in lengths if isinstance(each, int | float) and each > 0), None)
    if length is None:
        # A tokenizer with no limit reports 1e30.
        return tokenizer_limit if tokenizer_limit < 2**31 else None
    if stated.get("model_type") in ("roberta", "xlm-roberta", "mpnet"):
        length -= 2  # Their positions start at 2.
    if read_kind(checkpoint) != "generation":
        return int(min(length, tokenizer_limit))  # That is the length that it was trained with.
    if rope := _yarn(stated):
        stretched = rope.get("original_max_position_embeddings", length) * rope["factor"]
        return int(max(length, stretched))
    return int(length)


def stretched_positions(checkpoint: Checkpoint, context: int | None) -> dict[str, Any]:
    """Return the change to config.json that spells out a length which YaRN has stretched."""
    stated, config = stated_text_config(checkpoint), checkpoint.read_json("config.json")
    if not (context and _yarn(stated)) or stated.get("max_position_embeddings", 0) >= context:
        return {}
    change = {"max_position_embeddings": context}
    section = next((key for key in _TEXT_SECTIONS if isinstance(config.get(key), dict)), None)
    return {section: change} if section else change


def _yarn(config: dict[str, Any]) -> dict[str, Any] | None:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_yarn = rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor")
    return rope if is_yarn else None


def _completed_text_config(checkpoint: Checkpoint, settings: ProfileSettings) -> Any:
    """Return the text model's config as its class reads it, or None if no class can.

    A saved config may leave out the values that equal its class's defaults.
    """
    from transformers import AutoConfig  # Slow to import.

    try:
        return AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=settings.trust_remote_code
        ).get_text_config(decoder=True)
    except Exception:  # Such a model can still be counted for, and vLLM may know it.
        return None


def _text_section(config: dict[str, Any]) -> dict[str, Any]:
    return next((config[key] for key in _TEXT_SECTIONS if isinstance(config.get(key), dict)), {})


def _is_saved_cross_encoder(checkpoint: Checkpoint) -> bool:
    """Return whether sentence-transformers saved the model as a `CrossEncoder` of modules."""
    return checkpoint.read_json(MODEL_FILE).get("model_type") == "CrossEncoder"


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _has_one_label(config: dict[str, Any]) -> bool:
    labels = len(config.get("id2label") or ()) or config.get("num_labels")
    return is_classifier(config) and labels == 1


def _is_headless(architecture: str) -> bool:
    return architecture.endswith(("Model", "ForMaskedLM")) and "LMHead" not in architecture
