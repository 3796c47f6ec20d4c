"""Reads what sentence-transformers saves beside a model, in the way that the library reads it."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.protocol.profile import EncoderSettings, Kind

MODEL_FILE = "config_sentence_transformers.json"

_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLD_NAMES = {
    "config_args": "config_kwargs",
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
}
# They stand among a template's variables, and are none.
_TOKENIZING_KEYS = ("max_length", "padding", "restore_suffix", "return_tensors", "truncation")
_FLAT_MODEL_TYPES = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")
_SIGNS_OF_PARTS = ("content[0]", "message.content[", ".type", "'type'", '"type"')

Section = dict[str, Any]


class TransformerConfig(msgspec.Struct, frozen=True):
    """The settings of a model's first module, which tokenizes and runs the network."""

    transformer_task: str | None = None
    modality_config: dict[str, Section] | None = None
    module_output_name: str | None = None
    max_seq_length: int | None = None
    query_length: int | None = None
    document_length: int | None = None
    do_lower_case: bool | None = False
    processing_kwargs: dict[str, Section] = {}
    processor_kwargs: Section = {}
    model_kwargs: Section = {}
    config_kwargs: Section = {}
    query_expansion: Section | None = None
    tokenizer_name_or_path: str | None = None
    unpad_inputs: bool | None = None

    @property
    def tokenizing(self) -> Section:
        """The arguments with which the tokenizer is called."""
        sections = self.processing_kwargs
        return sections.get("text", {}) | sections.get("common", {})

    @property
    def templating(self) -> Section:
        """The arguments with which the chat template is applied."""
        return self.processing_kwargs.get("chat_template", {})

    @property
    def fixed_length(self) -> int | None:
        """The most tokens of an input, if one number holds for queries and documents alike."""
        uses_template = "message" in (self.modality_config or {})
        arguments = self.tokenizing | (self.templating if uses_template else {})
        return arguments.get("max_length")

    @property
    def stated_length(self) -> int | None:
        """The most tokens of an input, unless that stands only in the tokenizer."""
        in_arguments = self.processor_kwargs.get("model_max_length")
        return self.fixed_length or in_arguments or self.max_seq_length


@dataclass(frozen=True)
class Module:
    """One of the layers that modules.json lists."""

    name: str
    """Its class, such as `Pooling`. A class of the checkpoint's own has its whole path."""
    path: str
    config: Section


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    modules = []
    for listed in checkpoint.read_list("modules.json"):
        name, path = str(listed.get("type")), str(listed.get("path") or "")
        if name.startswith("sentence_transformers."):
            name = name.rpartition(".")[2]
        config = checkpoint.read_json(f"{path}/config.json") if path else {}
        modules.append(Module(name, path, config))
    return modules


def read_transformer_config(checkpoint: Checkpoint) -> TransformerConfig:
    """Return the first module's settings. Without modules.json, the library reads none."""
    for architecture in _ARCHITECTURES if checkpoint.has("modules.json") else ():
        name = f"sentence_{architecture}_config.json"
        if stated := checkpoint.read_json(name):
            renamed = {_OLD_NAMES.get(key, key): value for key, value in stated.items()}
            try:
                return msgspec.convert(renamed, TransformerConfig, strict=False)
            except msgspec.ValidationError as error:
                raise SetupError(f"{name} has a wrong value: {error}.") from error
    return TransformerConfig()


def read_model_config(checkpoint: Checkpoint, kind: Kind) -> Section:
    """Return the settings of the whole model, if the library would load it from its modules."""
    stated = checkpoint.read_json(MODEL_FILE)
    is_other_class = kind == "rerank" and stated.get("model_type") != "CrossEncoder"
    return stated if checkpoint.has("modules.json") and not is_other_class else {}


def read_encoder_settings(
    checkpoint: Checkpoint, kind: Kind, template: str | None, tokenizer: Any
) -> EncoderSettings:
    """Return what a gateway must know to give an embedder or a reranker its input.

    The tokenizer is that of transformers.
    """
    if kind not in ("embedding", "rerank"):
        return EncoderSettings()
    model, first = read_model_config(checkpoint, kind), read_transformer_config(checkpoint)
    prompts = model.get("prompts") or {}
    if isinstance(prompts, dict):
        always = {"query": "", "document": ""} if kind == "embedding" else {}
        prompts = always | {name: text or "" for name, text in prompts.items()}
    lengths = {"query": first.query_length, "document": first.document_length}
    message_format = _message_format(checkpoint, first, template) if template else None
    # A tokenizer adds nothing around a template's text, and a processor does.
    has_processor = any(map(checkpoint.has, ("preprocessor_config.json", "processor_config.json")))
    may_add = has_processor or not message_format
    variables = {k: v for k, v in first.templating.items() if k not in _TOKENIZING_KEYS}
    fields = {
        "prompts": prompts,
        "default_prompt_name": model.get("default_prompt_name"),
        "truncate_dim": model.get("truncate_dim"),
        "task_lengths": {} if first.fixed_length else {k: v for k, v in lengths.items() if v},
        "adds_special_tokens": may_add and first.tokenizing.get("add_special_tokens", True),
        "named_special_ids": tokenizer.all_special_ids,
        "message_format": message_format,
        "template_variables": variables,
        "restores_suffix": first.templating.get("restore_suffix", True),
        "truncation_side": first.processor_kwargs.get("truncation_side", tokenizer.truncation_side),
    }
    try:
        settings = msgspec.convert(fields, EncoderSettings)
    except msgspec.ValidationError as error:
        raise SetupError(f"{MODEL_FILE} has a wrong value: {error}.") from error
    if settings.default_prompt_name not in (None, *settings.prompts):
        raise SetupError(
            f"{MODEL_FILE} has the default_prompt_name {settings.default_prompt_name}, "
            "and no prompt of that name. Add the prompt, or remove the name."
        )
    return settings


def _message_format(
    checkpoint: Checkpoint, first: TransformerConfig, template: str
) -> Literal["flat", "structured"] | None:
    """Return the form in which the template gets a text, or None if the template is not used."""
    if checkpoint.has("modules.json"):
        message = (first.modality_config or {}).get("message")
        if message is None:
            return None
        if message.get("format", "auto") != "auto":
            return "flat" if message["format"] == "flat" else "structured"
    if checkpoint.read_json("config.json").get("model_type") in _FLAT_MODEL_TYPES:
        return "flat"
    return "structured" if any(sign in template for sign in _SIGNS_OF_PARTS) else "flat"
