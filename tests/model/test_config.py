"""A model's context length and kind, from configs as they are published."""

import pytest

from corral.model.checkpoint import Checkpoint
from corral.model.config import read_context_length, read_kind
from corral.settings import ProfileSettings
from tests.support import models

NO_LIMIT = int(1e30)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}


def checkpoint_with(folder, config):
    models.edit_json(folder / "config.json", **config)
    return Checkpoint.open(str(folder))


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, 131072),
        ({"model_type": "gemma3", "text_config": {"max_position_embeddings": 500}}, 500),
        ({"model_type": "gemma3", "text_config": None}, 131072),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, 2048),
        ({"model_type": "gpt2", "n_positions": 77}, 77),
        ({"model_type": "roberta", "max_position_embeddings": 514}, 512),
        ({"model_type": "qwen2", "max_position_embeddings": 1000, "rope_scaling": YARN}, 4000),
        ({"model_type": "mamba"}, None),
        ({"model_type": "xlnet"}, None),
        ({"model_type": "llama", "hidden_size": "wide", "max_position_embeddings": 99}, 99),
        ({"model_type": "unheard_of", "seq_length": 123}, 123),
        ({"auto_map": {"AutoConfig": "own.Config"}, "llm_config": {"max_seq_len": 321}}, 321),
    ],
)
def test_the_context_is_the_config_classes_or_else_the_stated_one(tmp_path, config, length):
    checkpoint = checkpoint_with(tmp_path, config)
    assert read_context_length(checkpoint, ProfileSettings(), NO_LIMIT) == length


@pytest.mark.parametrize(
    ("outer", "nested", "kind"),
    [
        ("Qwen3_5ForConditionalGeneration", None, "generation"),
        ("Mistral3ForConditionalGeneration", "MistralModel", "generation"),
        ("InternVLChatModel", "Qwen2ForCausalLM", "generation"),
        ("GPT2LMHeadModel", None, "generation"),
        ("Gemma3Model", None, "embedding"),
        ("BertForMaskedLM", None, "embedding"),
    ],
)
def test_a_model_generates_if_it_or_its_text_model_has_a_head(tmp_path, outer, nested, kind):
    config = {"architectures": [outer], "text_config": {"architectures": nested and [nested]}}
    assert read_kind(checkpoint_with(tmp_path, config)) == kind
