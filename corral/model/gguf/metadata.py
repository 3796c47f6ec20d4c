"""Reads what a GGUF file says of its model: its kind, context, ends, sampling and cache."""

from corral.errors import SetupError
from corral.model.gguf.files import GgufFiles
from corral.model.gguf.header import Header
from corral.protocol.profile import UNSTATED_CONTEXT
from corral.protocol.wire import Sampling
from corral.runtime.memory import total_bytes

GGUF_SOURCE = "GGUF metadata"
"""Among the sources of every profile that is read from a GGUF file."""

_TEMPLATE_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # For a file that names none.
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# Of a checkpoint's list of end tokens, a file keeps one. llama.cpp too finds the rest by name.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),  # Llama
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<|return|>", "<|call|>"),  # gpt-oss
)
# Unless a context is asked for, its cache takes at most this part of what the weights leave.
_CACHE_SHARE = 0.25
_LEAST_CONTEXT = 4096


def check_generates(header: Header) -> None:
    """Refuse a file that holds anything but a model which continues a text."""
    name = architecture(header)
    kind = header.get("general.type", str) or "model"
    pools = header.get(f"{name}.pooling_type", int)
    if name == "clip" or kind == "mmproj":
        content = "the vision or audio part of a model"
    elif kind != "model":
        content = f"no model, but is of the type {kind}"
    elif pools or header.get(f"{name}.attention.causal", bool) is False:
        content = "an embedding model, a reranker or another encoder"
    elif name.startswith("t5") or "tokenizer.ggml.tokens" not in header.metadata:
        content = f"a model of the architecture {name or 'unknown'}"
    else:
        return
    raise SetupError(
        f"{header.file} holds {content}. From a GGUF file, Corral serves only decoders that "
        "generate text."
    )


def architecture(header: Header) -> str:
    return header.get("general.architecture", str) or ""


def context_length(header: Header) -> int | None:
    return _size(header, "context_length") or None


def token_id(header: Header, role: str) -> int | None:
    """Return the id of the token with a role such as `bos`, if the file names one."""
    found = header.get(f"tokenizer.ggml.{role}_token_id", int)
    if found is None and header.get("tokenizer.ggml.model", str) == "llama":
        found = _SENTENCEPIECE_IDS.get(role)
    is_token = found in range(len(header.get_list("tokenizer.ggml.tokens", str)))
    return found if is_token else None


def template_tokens(header: Header) -> dict[str, str]:
    """Return the variables by which a chat template names special tokens."""
    tokens = header.get_list("tokenizer.ggml.tokens", str)
    ids = {variable: token_id(header, role) for variable, role in _TEMPLATE_TOKENS.items()}
    return {variable: tokens[found] for variable, found in ids.items() if found is not None}


def stated_ends(header: Header) -> list[int | None]:
    return [token_id(header, role) for role in ("eos", "eot", "eom")]


def named_ends(header: Header, marker_ids: dict[str, int]) -> list[int]:
    """Return the markers that end an answer in every model that has them."""
    found = [marker_ids[name] for name in _ENDS if name in marker_ids]
    return [each for each in found if each != token_id(header, "unknown")]


def default_sampling(header: Header) -> Sampling:
    """Return how the file wants its tokens to be chosen."""
    values = {}
    for field, key in _SAMPLING.items():
        value = header.get(f"general.sampling.{key}", float)
        if value is not None:
            values[field] = round(value, 6)  # In 32 bits, 0.6 was stored as 0.60000002.
    top_k = header.get("general.sampling.top_k", int) or 0
    return Sampling(top_k=max(top_k, 0), **values)  # type: ignore[arg-type]


def served_context(files: GgufFiles, asked: int | None) -> int:
    """Return the context to run with: the one asked for, or as much of the model's as fits.

    llama.cpp takes the memory for all of its context at the start.
    """
    if asked:
        return asked
    own = context_length(files.header) or UNSTATED_CONTEXT
    room = (total_bytes() - files.size) * _CACHE_SHARE
    fitting = int(room / max(_cache_bytes_per_token(files.header), 1))
    return min(own, max(fitting // 1024 * 1024, _LEAST_CONTEXT))


def memory_bytes(files: GgufFiles, asked_context: int | None) -> int:
    """Return an estimate of the memory for the weights and the cache."""
    return files.size + served_context(files, asked_context) * _cache_bytes_per_token(files.header)


def _cache_bytes_per_token(header: Header) -> int:
    """Return the size of a token's keys and values in 16 bits, as if no layer had a window."""
    heads = _per_layer(header, "attention.head_count")
    kv_heads = _per_layer(header, "attention.head_count_kv") or heads
    usual = _size(header, "embedding_length") // max([*heads, 1])
    key = _size(header, "attention.key_length") or usual
    value = _size(header, "attention.value_length") or usual
    return 2 * sum(kv_heads) * (key + value)


def _size(header: Header, key: str) -> int:
    return max(header.get(f"{architecture(header)}.{key}", int) or 0, 0)


def _per_layer(header: Header, key: str) -> list[int]:
    """Return each layer's value of a setting, which the file may state once for all."""
    whole_key = f"{architecture(header)}.{key}"
    if isinstance(header.metadata.get(whole_key), list):
        return header.get_list(whole_key, int)
    layers = min(_size(header, "block_count"), 2**12)
    return [_size(header, key)] * layers if whole_key in header.metadata else []
