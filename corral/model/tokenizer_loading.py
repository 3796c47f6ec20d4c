"""Loads a checkpoint's tokenizer with transformers, and corrects it where that goes wrong."""

import json
import logging
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from corral.errors import SetupError
from corral.model import tiktoken_conversion
from corral.model.checkpoint import Checkpoint
from corral.model.config import stated_text_config
from corral.model.sentence_config import read_transformer_config
from corral.settings import ProfileSettings

log = logging.getLogger(__name__)

_MISTRAL_TYPES = ("mistral", "ministral", "mixtral", "pixtral", "voxtral")
# How Tekken, Mistral's tokenizer, splits a text into words.
_TEKKEN_PATTERN = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def read_tokenizer(
    checkpoint: Checkpoint, settings: ProfileSettings
) -> tuple[Any, dict[str, bytes]]:
    """Return the checkpoint's tokenizer, with the ids that its model was trained on.

    Also return what decides those ids besides the usual files. It becomes part of the revision.
    """
    with checkpoint.explaining_failures("tokenizer"):
        tokenizer, sources = _load(checkpoint, settings)
    # Without its files, transformers makes up a tokenizer that knows only special tokens.
    has_words = len(tokenizer) > len(tokenizer.added_tokens_decoder)
    if not (has_words and hasattr(tokenizer, "backend_tokenizer")):
        raise SetupError(
            f"{checkpoint.model} has no tokenizer that Corral reads: add tokenizer.json."
        )
    if read_transformer_config(checkpoint).do_lower_case:
        _lowercase_first(tokenizer.backend_tokenizer)
    if _is_tekken_with_wrong_pattern(checkpoint, tokenizer.backend_tokenizer):
        split = pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), behavior="isolated")
        tokenizer.backend_tokenizer.pre_tokenizer[0] = split
        sources["split pattern"] = _TEKKEN_PATTERN.encode()
    if _order_merges_by_score(checkpoint, tokenizer.backend_tokenizer):
        sources["merge order"] = b"by score"
    return tokenizer, sources


def _load(checkpoint: Checkpoint, settings: ProfileSettings) -> tuple[Any, dict[str, bytes]]:
    if ranks_file := tiktoken_conversion.find_ranks_file(checkpoint):
        if tiktoken_conversion.own_class(checkpoint):
            tokenizer, pattern = tiktoken_conversion.convert(checkpoint, settings, ranks_file)
            sources = {ranks_file.name: ranks_file.read_bytes(), "split pattern": pattern.encode()}
            return tokenizer, sources
        log.warning(
            "%s does not say how %s splits a text into words, so transformers' default pattern is "
            "used. If the model was trained with another, add its tokenizer.json.",
            checkpoint.model,
            ranks_file.name,
        )
    # Unless it is told, transformers advises its fix for tokenizers that the fix would break.
    fix = checkpoint.read_json("tokenizer_config.json").get("fix_mistral_regex", False)
    tokenizer = AutoTokenizer.from_pretrained(
        checkpoint.folder,
        trust_remote_code=settings.trust_remote_code,
        mistral_format=False,
        **({} if fix else {"fix_mistral_regex": False}),
    )
    return tokenizer, {}


def _lowercase_first(backend: Any) -> None:
    """Make the tokenizer lowercase all but its special tokens, as sentence-transformers does."""
    own = [backend.normalizer] if backend.normalizer is not None else []
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])


def _is_tekken_with_wrong_pattern(checkpoint: Checkpoint, backend: Any) -> bool:
    """Return whether a Mistral tokenizer was converted with GPT-4's pattern in place of its own.

    That pattern keeps digits together, and Tekken's vocabulary has single ones only. transformers'
    `fix_mistral_regex` goes by config.json alone, so it misses a fine-tune that a newer version
    saved, and breaks a model of Mistral's architecture that has another tokenizer.
    """
    steps = backend.pre_tokenizer
    return (
        str(stated_text_config(checkpoint).get("model_type")).startswith(_MISTRAL_TYPES)
        and isinstance(steps, pre_tokenizers.Sequence)
        and isinstance(steps[0], pre_tokenizers.Split)
        and [word for word, _ in steps[0].pre_tokenize_str("1000")] == ["100", "0"]
        and backend.token_to_id("10") is None
    )


def _order_merges_by_score(checkpoint: Checkpoint, backend: Any) -> bool:
    """Give a tokenizer that was made from SentencePiece's file its order of merges.

    transformers goes by the ids, but Mistral's runs of spaces have the first ids and the last
    scores. Return whether the order has changed.
    """
    is_converted = checkpoint.has("tokenizer.model") and not checkpoint.has("tokenizer.json")
    if not (is_converted and isinstance(backend.model, models.BPE) and backend.model.byte_fallback):
        return False
    pieces = SentencePieceProcessor(str(checkpoint.folder / "tokenizer.model"))
    spec = json.loads(backend.to_str())
    merges = spec["model"]["merges"]
    ordered = sorted(merges, key=lambda pair: -pieces.get_score(pieces.piece_to_id("".join(pair))))
    if ordered == merges:
        return False
    spec["model"]["merges"] = ordered
    backend.model = Tokenizer.from_str(json.dumps(spec)).model
    return True
