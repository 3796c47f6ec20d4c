"""Tiny random networks for embedders."""

import tokenizers
import transformers
from tokenizers.processors import TemplateProcessing

from harness.random_models import trained_tokenizer
from tests.support import models

WIDTH = 64


def make_network(folder, architecture="bert", template=None, around="<|im_start|> $A <|im_end|>"):
    backend = tokenizers.Tokenizer.from_str(trained_tokenizer().backend_tokenizer.to_str())
    marks = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    backend.post_processor = TemplateProcessing(around, special_tokens=marks)
    transformers.TokenizersBackend(
        tokenizer_object=backend, pad_token="<|endoftext|>", chat_template=template
    ).save_pretrained(folder)
    settings = {"pad_token_id": 0, "vocab_size": 8000, "hidden_size": WIDTH, "head_dim": 32}
    settings |= {"num_attention_heads": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(architecture, **models.TINY["qwen3"] | settings)
    transformers.set_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder
