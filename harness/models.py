"""The real models that tests and benchmarks use. Each is read once in a process."""

import functools

from corral.model.checkpoint import Checkpoint
from corral.model.profile_builder import build_profile
from corral.settings import ProfileSettings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
GPT2 = "distilbert/distilgpt2"


@functools.cache
def checkpoint(model):
    return Checkpoint.open(str(model))


@functools.cache
def profile(model, chat_template=None):
    return build_profile(checkpoint(model), ProfileSettings(chat_template=chat_template))


@functools.cache
def reference_tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint(model).folder)
