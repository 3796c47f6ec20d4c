"""Tiny random models that can see, and transformers as the reference for any such model."""

import copy
import functools

import torch
import transformers
from PIL import Image

from corral.model.processor import load_processor
from corral.model.weights import fetch_weights
from harness.pictures import content
from harness.random_models import trained_tokenizer
from tests.support import models

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.4}
_SQUARE = _TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
_SMALL = {"vocab_size": 8064, "max_position_embeddings": 512}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 14}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
_QWEN_MARKERS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def _qwen(text, mrope_section, **tower):
    rope = {"rope_parameters": _AXES | {"mrope_section": mrope_section}}
    return {
        "config": {
            "text_config": models.TINY[text] | _SMALL | rope,
            "vision_config": _QWEN_TOWER | tower,
        },
        "markers": _QWEN_MARKERS,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": {"size": {"shortest_edge": 56 * 56, "longest_edge": 168 * 168}},
    }


FAMILIES = {
    # Tiles, with markers and line breaks between them.
    "idefics3": {
        "config": {
            "text_config": models.TINY["llama"] | _SMALL,
            "vision_config": _SQUARE,
            "scale_factor": 2,
        },
        "markers": {"image_token": "<image>"},
        "more": [
            *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
            *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
        ],
        "written": "<image>",
        "images": {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}},
        "processor": {"image_seq_len": 4},
    },
    # An image's tokens attend both ways, and its line breaks merge with the text's.
    "gemma3": {
        "config": {
            "text_config": models.TINY["gemma3_text"] | _SMALL,
            "vision_config": _SQUARE,
            "mm_tokens_per_image": 16,
        },
        "markers": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "written": "<start_of_image>",
        "images": {"size": {"height": 56, "width": 56}},
        "processor": {"image_seq_length": 16},
    },
    # They do so only in the sliding layers, and each layer has an input of its own.
    "gemma4": {
        "config": {
            "text_config": models.TINY["gemma3_text"]
            | _SMALL
            | {
                "global_head_dim": 16,
                "vocab_size_per_layer_input": 8064,
                "hidden_size_per_layer_input": 4,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": _TOWER
            | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
            | {"head_dim": 8, "position_embedding_size": 256},
        },
        "markers": {
            "image_token": "<|image|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "video_token": "<|video|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "written": "<|image|>",
        "images": {"max_soft_tokens": 70},
    },
    # Its template leaves the BOS to the tokenizer.
    "llava": {
        "config": {
            "text_config": models.TINY["llama"] | _SMALL,
            "vision_config": _SQUARE | {"model_type": "clip_vision_model"},
            "vision_feature_layer": -1,
        },
        "markers": {"image_token": "<image>"},
        "tokenizer": {"bos_token": "<|endoftext|>", "add_bos_token": True},
        "written": "<image>\\n",
        "images": {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}},
        "processor": {
            "patch_size": 14,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    },
    # Positions have three axes. Qwen 3 also adds images to later layers, and 3.5 is a hybrid.
    "qwen2_5_vl": _qwen("qwen2", [2, 1, 1], fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen("qwen3", [4, 2, 2], deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen("qwen3_5_text", [4, 2, 2]),
}


def template(written):
    """ChatML. Like most, it takes parts in a user's message, and only a text in a tool's."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string or m.role == 'tool' %}{{ m.content }}{% else %}"
        "{% for part in m.content %}"
        f"{{{{ '{written}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}"
        "{% for call in m.tool_calls or () %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def make_seeing(folder, architecture):
    family, tokenizer = FAMILIES[architecture], copy.deepcopy(trained_tokenizer())
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template(family["written"]),
        **family["markers"] | family.get("tokenizer", {}),
    )
    tokenizer.add_tokens(family.get("more", []), special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        architecture, tie_word_embeddings=False, **copy.deepcopy(family["config"])
    )
    for name, marker in family["markers"].items():
        setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(marker))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma 3's projector would hide the picture.
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder)
    names = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    kind = names[architecture]["torchvision"]
    models.edit_json(
        folder / "preprocessor_config.json", image_processor_type=kind, **family["images"]
    )
    models.edit_json(folder / "processor_config.json", **family.get("processor", {}))
    return folder


@functools.cache
def reference_processor(model):
    folder = models.checkpoint(model).folder
    try:
        return transformers.AutoProcessor.from_pretrained(folder)
    except ImportError:  # Its video part needs torchvision.
        return load_processor(folder)


def _reference_model(model):
    fetch_weights(models.checkpoint(model))
    folder = models.checkpoint(model).folder
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def messages_of(turns):
    """OpenAI's messages for turns, which are the user's and the assistant's lists of parts."""
    roles = ["user", "assistant"] * len(turns)
    return [{"role": roles[at], "content": content(*turn)} for at, turn in enumerate(turns)]


def reference_inputs(model, turns):
    processor, messages = reference_processor(model), messages_of(turns)
    for part in (part for message in messages for part in message["content"]):
        part["type"] = part["type"].removesuffix("_url")
    text = processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    images = [part for turn in turns for part in turn if isinstance(part, Image.Image)]
    # As the processor's own apply_chat_template decides it.
    has_bos = text.startswith(processor.tokenizer.bos_token or ())
    return processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=not has_bos,
        return_tensors="pt",
    )


def reference_answer(model, turns, max_tokens):
    """The prompt's length, and each greedy token's bytes and log-probability."""
    inputs = reference_inputs(model, turns)
    found = _reference_model(model).generate(
        **inputs,
        max_new_tokens=max_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    rows = [row[0].log_softmax(-1) for row in found.logits]
    rows = [row for row in rows if int(row.argmax()) not in models.profile(model).stop_ids]
    spelling = models.tokenizer_of(model).bytes_of
    return (
        inputs["input_ids"].shape[1],
        [spelling(int(row.argmax())) for row in rows],
        [float(row.max()) for row in rows],
    )


def answer(api, turns, max_tokens):
    """The same from a server, and how much of the prompt was cached."""
    reply = api.chat(messages_of(turns), max_tokens=max_tokens, logprobs=True)
    entries = reply.choices[0].logprobs.content
    tokens, logprobs = [bytes(each.bytes) for each in entries], [each.logprob for each in entries]
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return (reply.usage.prompt_tokens, tokens, logprobs), cached
