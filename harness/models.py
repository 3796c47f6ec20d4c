"""The real models that tests and benchmarks use. Each is read once in a process."""

import functools
import json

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
    """transformers' own, but with SentencePiece's order of merges where it has no other."""
    from sentencepiece import SentencePieceProcessor
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer
    from transformers.tokenization_utils_base import generate_merges

    files = checkpoint(model)
    tokenizer = AutoTokenizer.from_pretrained(files.folder)
    if files.has("tokenizer.model") and not files.has("tokenizer.json"):
        pieces = SentencePieceProcessor(str(files.folder / "tokenizer.model"))
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        vocabulary = spec["model"]["vocab"]
        scores = {piece: pieces.get_score(token_id) for piece, token_id in vocabulary.items()}
        spec["model"]["merges"] = generate_merges(vocabulary, scores)
        tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(spec)).model
    return tokenizer
