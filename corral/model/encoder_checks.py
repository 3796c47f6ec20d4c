"""Refuses an embedder or a reranker whose results would not be those of sentence-transformers."""

from corral.errors import InvalidRequest, SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import has_several_labels, is_classifier, stated_text_config
from corral.model.encoder import Encoder
from corral.model.sentence_config import (
    MODEL_FILE,
    Module,
    TransformerConfig,
    read_model_config,
    read_modules,
    read_transformer_config,
)
from corral.model.tokenizer import load_tokenizer
from corral.protocol.profile import Profile
from corral.settings import Limits

_KNOWN_TOKENIZING = {
    *("add_special_tokens", "logits_to_keep", "max_length", "pad_to_multiple_of", "padding"),
    *("padding_side", "return_attention_mask", "return_tensors", "truncation"),
}
_KNOWN_PROCESSOR_KWARGS = {
    *("model_max_length", "padding_side", "truncation_side", "trust_remote_code", "use_fast"),
    *("max_pixels", "min_pixels"),
}
_HARMLESS_MODEL_KWARGS = {"attn_implementation", "dtype", "torch_dtype", "trust_remote_code"}
_VLLM_POOLING = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}
_VLLM_ACTIVATIONS = ("GELU", "Identity", "ReLU", "SiLU", "Sigmoid", "Tanh")
_VLLM_OUTPUTS = {"embedding": "last_hidden_state", "rerank": "logits"}
_VLLM_BIDIRECTIONAL = ("gemma3_text", "llama", "mistral", "qwen2", "qwen3")
_LEGACY_MODES = {"cls_token": "cls", "mean_tokens": "mean"}


def check_encoder(checkpoint: Checkpoint, profile: Profile) -> None:
    """Refuse what no engine would apply."""
    fault = _fault_in_input(checkpoint)
    is_overridden = profile.template_origin not in (None, "checkpoint")
    if is_overridden and not profile.encoder.message_format:
        fault = fault or "takes plain text, and has no use for --chat-template"
    if profile.kind == "rerank":
        fault = fault or _fault_in_reranker(checkpoint, profile)
    if fault:
        raise SetupError(f"Corral cannot serve {checkpoint.model}: it {fault}.")


def check_for_vllm(checkpoint: Checkpoint, profile: Profile) -> None:
    """Refuse what vLLM would skip, or replace with a default of its own, without a word."""
    modules, config = read_modules(checkpoint), stated_text_config(checkpoint)
    fault = _fault_in_network(read_transformer_config(checkpoint), modules, profile)
    is_turned_decoder = config.get("is_causal") is False and "num_key_value_heads" in config
    if is_turned_decoder and config.get("model_type") not in _VLLM_BIDIRECTIONAL:
        fault = "is a decoder that attends both ways"
    if profile.kind == "rerank":
        if not is_classifier(checkpoint.read_json("config.json")) or modules[1:]:
            fault = "scores by a language model's next token, or by layers of its own"
        elif _last_ids(profile) == [config.get("pad_token_id")]:
            fault = "ends each pair with its padding, and is scored before that"
    elif modules:
        fault = fault or _fault_in_layers(modules[1:], profile) or _lost_layer(checkpoint, modules)
    if fault:
        raise SetupError(
            f"vLLM would not give the results of {checkpoint.model}: it {fault}. Use --engine hf."
        )


def vllm_pooler_config(checkpoint: Checkpoint) -> dict[str, object]:
    """Return how vLLM must pool for an embedder that `check_for_vllm` has passed.

    It finds the dense layers by itself.
    """
    modules = read_modules(checkpoint)
    (mode,) = _pooling_modes(modules[1]) if modules else ["mean"]
    normalizes = bool(modules) and modules[-1].name == "Normalize"
    return {"seq_pooling_type": _VLLM_POOLING[mode], "use_activation": normalizes}


def _fault_in_input(checkpoint: Checkpoint) -> str | None:
    model_type = checkpoint.read_json(MODEL_FILE).get("model_type")
    if model_type not in (None, "SentenceTransformer", "CrossEncoder"):
        return f"is a {model_type}, which gives no single dense vector"
    modules, first = read_modules(checkpoint), read_transformer_config(checkpoint)
    if modules and modules[0].name in ("Router", "Asym"):
        return "has a network for each kind of input. Serve each of them as a model of its own"
    unknown = [
        *(first.tokenizing.keys() - _KNOWN_TOKENIZING),
        *(first.processor_kwargs.keys() - _KNOWN_PROCESSOR_KWARGS),
        *(first.templating.keys() & {"chat_template", "continue_final_message"}),
    ]
    if first.query_expansion:
        unknown.append("query_expansion")
    if first.tokenizer_name_or_path:
        unknown.append("tokenizer_name_or_path")
    return f"sets {min(unknown)} for its tokenizer, which is not applied" if unknown else None


def _fault_in_reranker(checkpoint: Checkpoint, profile: Profile) -> str | None:
    config = checkpoint.read_json("config.json")
    if has_several_labels(config):
        return "is a classifier with several labels"
    activation = (
        read_model_config(checkpoint, "rerank").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if activation and not str(activation).endswith((".Identity", ".Sigmoid")):
        return f"has the activation {activation}, and a relevance score is a logit's sigmoid"
    encoder = Encoder(profile)
    if not encoder.has_template:
        return None if profile.encoder.adds_special_tokens else "joins a pair without separators"
    texts = ["Zq7query", "Zq7document"]
    try:
        rendered = encoder.render(texts, encoder.purpose(), Limits())
    except InvalidRequest:
        rendered = ""
    if not all(text in rendered for text in texts):
        return (
            "has a chat template that does not write messages of the roles query and document. "
            "Pass one that does with --chat-template"
        )
    return None


def _last_ids(profile: Profile) -> list[int]:
    """Return the id with which every pair ends, if there is one."""
    encoder = Encoder(profile)
    if encoder.has_template:
        return encoder.frame(encoder.purpose(), Limits()).after[-1:]
    return load_tokenizer(profile.tokenizer).pair_format.after[-1:]


def _fault_in_network(
    first: TransformerConfig, modules: list[Module], profile: Profile
) -> str | None:
    if modules and (modules[0].name != "Transformer" or modules[0].path):
        return f"begins with the module {modules[0].name} {modules[0].path}".rstrip()
    if others := (first.model_kwargs | first.config_kwargs).keys() - _HARMLESS_MODEL_KWARGS:
        return f"is loaded with the argument {min(others)}"
    for modality in ("text", "message"):
        stated = (first.modality_config or {}).get(modality, {})
        call = stated.get("method"), stated.get("method_output_name")
        if stated and call != ("forward", _VLLM_OUTPUTS[profile.kind]):
            return f"takes {call[1]} from its network's {call[0]}"
    return None


def _fault_in_layers(layers: list[Module], profile: Profile) -> str | None:
    """Describe how the layers differ from one pooling, some dense layers and a normalization."""
    if not layers or layers[0].name != "Pooling":
        return "does not pool right after its network"
    pooling, *others = layers
    modes = _pooling_modes(pooling)
    if len(modes) != 1 or modes[0] not in _VLLM_POOLING:
        return f"pools by {' and '.join(modes) or 'no stated mode'}"
    leaves_out_prompt = not pooling.config.get("include_prompt", True) and modes != ["lasttoken"]
    if leaves_out_prompt and any(profile.encoder.prompts.values()):
        return "leaves its prompt out of the pooling"
    for layer in others:
        ends = {layer.config.get("module_input_name"), layer.config.get("module_output_name")}
        is_last_norm = layer.name == "Normalize" and layer is others[-1]
        is_known = is_last_norm or layer.name == "Dropout" or _is_plain_dense(layer)
        if not is_known or ends - {None, "sentence_embedding"}:
            return f"has the module {layer.path or layer.name}"
    return None


def _lost_layer(checkpoint: Checkpoint, modules: list[Module]) -> str | None:
    """vLLM only logs it if a dense layer has no weights, and goes on without that layer."""
    files = checkpoint.file_sizes()
    for module in modules:
        names = {f"{module.path}/model.safetensors", f"{module.path}/pytorch_model.bin"}
        if module.name == "Dense" and names.isdisjoint(files):
            return f"lacks the weights of {module.path}"
    return None


def _is_plain_dense(layer: Module) -> bool:
    package, _, activation = str(layer.config.get("activation_function")).rpartition(".")
    return (
        layer.name == "Dense"
        and not layer.config.get("use_residual")
        and package.startswith("torch.nn.modules.")
        and activation in _VLLM_ACTIVATIONS
    )


def _pooling_modes(pooling: Module) -> list[str]:
    if stated := pooling.config.get("pooling_mode"):
        return [stated] if isinstance(stated, str) else list(stated)
    modes = []
    for key, is_on in pooling.config.items():
        if key.startswith("pooling_mode_") and is_on:
            mode = key.removeprefix("pooling_mode_")
            modes.append(_LEGACY_MODES.get(mode, mode))
    return modes
