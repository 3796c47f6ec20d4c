"""Rebuilds a checkpoint's tokenizer from the vocabulary in its GGUF file.

A file has the tokens and their merges, and only a name for how a text is split into words.
transformers' conversion guesses at names that it does not know, and leaves out normalizers.
"""

from dataclasses import dataclass

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from corral.errors import SetupError, first_line, quote
from corral.model.gguf.header import Header
from corral.model.gguf.metadata import architecture, token_id

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# The converter makes a control token of all that looks like one. Granite's and Qwen's are none.
_NOT_SPECIAL = {
    *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
    *("<|filename|>", "<|reponame|>", "<|file_sep|>", "<|repo_name|>"),
}

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = (
    rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


@dataclass(frozen=True)
class Family:
    """What the byte-level tokenizers of one name do, beside their merges."""

    patterns: tuple[str, ...]
    """Each splits the words that the one before has made."""
    ignores_merges: bool = False
    """Whether a word that is a token stays whole, even if no merges lead to it."""
    composes: bool = False
    """Whether a text is normalized to NFC."""
    adds_bos: bool = False
    """For a file that does not say."""


_LLAMA3 = Family((_GPT4,), ignores_merges=True, adds_bos=True)

FAMILIES = {
    "dbrx": Family((_GPT4,)),
    "deepseek-r1-qwen": Family((_QWEN2,), composes=True),
    "deepseek-v3": Family(_DEEPSEEK3),
    "glm4": Family((_GPT4,), ignores_merges=True),
    "gpt-2": Family((_GPT2,)),
    "gpt-4o": Family((_GPT4O,), ignores_merges=True),
    "lfm2": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "llama4": Family((_GPT4O,), ignores_merges=True),
    "qwen2": Family((_QWEN2,), composes=True),
    "qwen35": Family((_QWEN35,), composes=True),
    "refact": Family((r"\p{N}", _GPT2)),
    # As transformers loads it. llama.cpp splits off each digit first.
    "smollm": Family((_GPT2,)),
    "starcoder": Family((r"\p{N}", _GPT2)),
    "tekken": Family((_TEKKEN,), ignores_merges=True, adds_bos=True),
}
"""By the value of `tokenizer.ggml.pre`."""


def build_tokenizer(header: Header) -> Tokenizer:
    """Return the tokenizer that a file describes. Refuse one that would not be exact."""
    if architecture(header) in ("phi3", "phimoe"):
        raise _inexact(header, "it does not say which of Phi's markers swallow white space")
    types = _token_types(header)
    vocabulary = {token: index for index, token in enumerate(types)}
    kind = header.get("tokenizer.ggml.model", str)
    if kind == "gpt2":
        family = _family(header)
        tokenizer, adds_bos = _byte_level(header, vocabulary, family), family.adds_bos
    elif kind == "llama":
        tokenizer, adds_bos = _sentencepiece(header, vocabulary, types), True
    elif kind == "gemma4":
        model = _bpe(header, vocabulary, _stated_merges(header), byte_fallback=True)
        tokenizer, adds_bos = _with_marked_spaces(model, adds_space=False), True
    else:
        raise _inexact(header, f"Corral does not know its kind, {quote(kind)}")

    added = []
    for token, token_type in types.items():
        if token and token_type in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            is_special = token_type != _USER_DEFINED and token not in _NOT_SPECIAL
            added.append(AddedToken(token, special=is_special, normalized=False))
    tokenizer.add_tokens(added)

    stated = header.get("tokenizer.ggml.add_bos_token", bool)
    bos_id = token_id(header, "bos")
    if (adds_bos if stated is None else stated) and bos_id is not None:
        bos = {"id": "bos", "ids": [bos_id], "tokens": [tokenizer.id_to_token(bos_id)]}
        tokenizer.post_processor = TemplateProcessing("bos $A", special_tokens=[bos])
    return tokenizer


def _token_types(header: Header) -> dict[str, int]:
    """Return each token's type, in the order of the ids."""
    tokens = header.get_list("tokenizer.ggml.tokens", str)
    types = header.get_list("tokenizer.ggml.token_type", int)
    if not tokens or len(types) != len(tokens):
        raise _inexact(header, "it does not say which tokens are special")
    by_token = dict(zip(tokens, types, strict=True))
    if len(by_token) < len(tokens):
        raise _inexact(header, "it has a token twice")
    # The converter makes up tokens for the rows that pad a model's embeddings.
    for token in reversed(tokens):
        if by_token[token] != _UNUSED:
            break
        del by_token[token]
    return by_token


def _family(header: Header) -> Family:
    name = header.get("tokenizer.ggml.pre", str)
    if name in (None, "default"):
        raise _inexact(header, "it does not say how a text is split into words")
    if name not in FAMILIES:
        raise _inexact(header, f"Corral does not know its pre-tokenizer, {quote(name)}")
    return FAMILIES[name]


def _byte_level(header: Header, vocabulary: dict[str, int], family: Family) -> Tokenizer:
    merges = _stated_merges(header)
    tokenizer = Tokenizer(_bpe(header, vocabulary, merges, ignore_merges=family.ignores_merges))
    if family.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(header: Header, vocabulary: dict[str, int], types: dict[str, int]) -> Tokenizer:
    stated = header.get_list("tokenizer.ggml.scores", float)
    scores = {}
    for (token, token_type), score in zip(types.items(), stated, strict=False):
        if token_type == _NORMAL:
            scores[token] = score
    if len(stated) < len(types) or len(set(scores.values())) < 2:
        raise _inexact(header, "it has lost the order of the merges")
    # The scores of BPE are ranks, and those of Unigram are log-probabilities.
    if not all(score.is_integer() for score in scores.values()):
        raise _inexact(header, "it is SentencePiece's Unigram, not BPE")
    if any(types.get(f"<0x{byte:02X}>") != _BYTE for byte in range(256)):
        raise _inexact(header, "it has no tokens for single bytes")
    if header.get("tokenizer.ggml.remove_extra_whitespaces", bool):
        raise _inexact(header, "it normalizes a text in a way of its own")
    model = _bpe(header, vocabulary, _implied_merges(scores), byte_fallback=True)
    adds_space = header.get("tokenizer.ggml.add_space_prefix", bool) is not False
    return _with_marked_spaces(model, adds_space=adds_space)


def _with_marked_spaces(model: BPE, *, adds_space: bool) -> Tokenizer:
    """Return a tokenizer that writes a space as `▁`, and may put one before a text."""
    tokenizer = Tokenizer(model)
    scheme = "first" if adds_space else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _stated_merges(header: Header) -> list[tuple[str, str]]:
    merges = []
    for merge in header.get_list("tokenizer.ggml.merges", str):
        left, _, right = merge.partition(" ")
        merges.append((left, right))
    if not merges:
        raise _inexact(header, "it has no merges")
    return merges


def _implied_merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Return each way to make a piece from two others, with the best-scored piece first."""
    merges = []
    for piece in sorted(scores, key=lambda piece: -scores[piece]):
        for cut in range(1, len(piece)):
            left, right = piece[:cut], piece[cut:]
            if left in scores and right in scores:
                merges.append((left, right))
    return merges


def _bpe(
    header: Header, vocabulary: dict[str, int], merges: list[tuple[str, str]], **options: bool
) -> BPE:
    try:
        return BPE(vocabulary, merges, **options)
    except Exception as error:  # `tokenizers` has no class for its errors.
        raise header.damaged(f"its merges do not fit its tokens ({first_line(error)})") from error


def _inexact(header: Header, reason: str) -> SetupError:
    return SetupError(
        f"The tokenizer of {header.file} cannot be rebuilt exactly: {reason}. Run the file in "
        "llama-server yourself, and name the checkpoint that it was made from: "
        "corral serve CHECKPOINT --engine remote --remote-url URL"
    )
