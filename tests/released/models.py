"""Made-up models without weights, whose tokens are single bytes.

Recorded revisions are digests of these files, so not one byte of them may change.
"""

import json

from tokenizers.pre_tokenizers import ByteLevel

_MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_IMAGE_TEMPLATE = _TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)
_CONFIG = {"model_type": "llama", "eos_token_id": 2, "max_position_embeddings": 4096}
_TOKENIZER_CONFIG = {"tokenizer_class": "TokenizersBackend", "eos_token": "<|im_end|>"}
_CHAT_CONFIG = _TOKENIZER_CONFIG | {"chat_template": _TEMPLATE}
_FILES = {
    "chat": {"config.json": _CONFIG, "tokenizer_config.json": _CHAT_CONFIG},
    "embedder": {
        "config.json": _CONFIG | {"architectures": ["LlamaModel"]},
        "tokenizer_config.json": _TOKENIZER_CONFIG,
    },
    "reranker": {
        "config.json": _CONFIG
        | {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}},
        "tokenizer_config.json": _TOKENIZER_CONFIG,
    },
    "seeing": {
        "config.json": {
            "model_type": "llava",
            "text_config": _CONFIG,
            "vision_config": {"model_type": "clip_vision_model"},
        },
        "tokenizer_config.json": _CHAT_CONFIG
        | {
            "image_token": "<image>",
            "response_template": {"start_anchor": "assistant\n", "fields": {"content": {}}},
        },
        "chat_template.json": {"chat_template": _IMAGE_TEMPLATE},
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 28},
            "crop_size": {"height": 28, "width": 28},
        },
        "processor_config.json": {"patch_size": 14},
    },
}


def make_model(parent, name):
    """Write the model of this name into a new folder in `parent`, and return that."""
    folder = parent / name
    folder.mkdir()
    for file, content in (_FILES[name] | {"tokenizer.json": _tokenizer()}).items():
        (folder / file).write_text(json.dumps(content))
    return folder


def _tokenizer():
    vocab = {token: id for id, token in enumerate(_MARKERS + sorted(ByteLevel.alphabet()))}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocab[marker], "content": marker, "special": True, **plain}
            for marker in _MARKERS
        ],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
