"""Converts a tokenizer that comes as a tiktoken file and a Python class, as Kimi's does.

The file holds only the ranks of byte strings. The pattern that splits a text into words is in the
class, and transformers' own conversion puts GPT-4's in its place.
"""

import ast
import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, normalizers, processors
from transformers import AutoTokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

from corral.errors import SetupError
from corral.model.checkpoint import Checkpoint
from corral.settings import ProfileSettings

_RANKS_FILES = ("tiktoken.model", "*.tiktoken", "tokenizer.model")
_RANK_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\s*")
# A class with one of these changes a text or its ids in a way that only running it can show.
_MORE_THAN_SPLITTING = re.compile(r"\bnormalize\(|def build_inputs_with_special_tokens\b")
_DECOMPOSED = "Cafe\u0301"
_PROBE = f"{_DECOMPOSED} isn't eBay's:  1234567 + 3.14!\r\n\n\tx/y 東京タワーabc Привет 🦩 \n "


@dataclass(frozen=True)
class _Encoding:
    """All that decides the ids of a tiktoken tokenizer."""

    ranks: dict[bytes, int]
    pattern: str
    added_tokens: dict[int, str]
    size: int
    """The number of ids, reserved ones included."""
    composes: bool = False
    """Whether a text is first brought into Unicode's normal form C."""
    prefix_ids: list[int] = field(default_factory=list)


class _Converter(TikTokenConverter):
    """transformers' converter, for ranks that are already read.

    Its own reader needs the tiktoken package, which caches a file by its path and misses changes.
    """

    def __init__(self, ranks: dict[bytes, int], pattern: str) -> None:
        super().__init__(pattern=pattern)  # type: ignore[no-untyped-call]
        self._ranks = ranks

    def load_tiktoken_bpe(self, _: str) -> dict[bytes, int]:  # type: ignore[override]
        return self._ranks


def find_ranks_file(checkpoint: Checkpoint) -> Path | None:
    """Return the checkpoint's tiktoken file, unless it has tokenizer.json too."""
    if checkpoint.has("tokenizer.json"):
        return None
    for path in (path for name in _RANKS_FILES for path in sorted(checkpoint.folder.glob(name))):
        with path.open("rb") as file:
            if _RANK_LINE.fullmatch(file.readline(1024)):
                return path
    return None


def own_class(checkpoint: Checkpoint) -> str | None:
    """Return the tokenizer class that comes with the checkpoint, as `module.Class`."""
    auto_map = checkpoint.read_json("tokenizer_config.json").get("auto_map") or {}
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return next(filter(None, classes or ()), None)


def convert(checkpoint: Checkpoint, settings: ProfileSettings, ranks_file: Path) -> tuple[Any, str]:
    """Return a tokenizer with the ids of the checkpoint's own class, and its split pattern.

    The class is run only with --trust-remote-code. Otherwise its source is read.
    """
    if not settings.trust_remote_code:
        encoding = _read_encoding(checkpoint, ranks_file)
        return _build(checkpoint, encoding), encoding.pattern
    own = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=True)
    encoding = _encoding_of(checkpoint, own)
    converted = _build(checkpoint, encoding, **own.special_tokens_map)
    converted.chat_template = own.chat_template
    if converted.encode(_PROBE) != own.encode(_PROBE):
        raise SetupError(
            f"The tokenizer of {checkpoint.model} does more than Corral can convert: "
            "the ids of a sample text differ. Add a tokenizer.json."
        )
    return converted, encoding.pattern


def _read_encoding(checkpoint: Checkpoint, ranks_file: Path) -> _Encoding:
    """Return the encoding that the files and the class's source state, or refuse to guess."""
    module = f"{(own_class(checkpoint) or '').rpartition('.')[0]}.py"
    source = checkpoint.read_source(module)
    pattern = _constant(source, "pat_str")
    listed = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder")
    if not (isinstance(pattern, str) and listed) or _MORE_THAN_SPLITTING.search(source):
        raise SetupError(
            f"The tokenizer of {checkpoint.model} is defined by {module}, and Corral cannot tell "
            "its ids without running that. If you trust that code, pass --trust-remote-code."
        )
    pairs = map(bytes.split, ranks_file.read_bytes().strip().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in pairs}
    added = {int(token_id): token["content"] for token_id, token in listed.items()}
    reserved = _constant(source, "num_reserved_special_tokens") or 0
    return _Encoding(ranks, pattern, added, max(len(ranks) + int(reserved), max(added) + 1))


def _constant(source: str, name: str) -> Any:
    """Return the one literal that the source assigns to a name, or None. Nothing is run."""
    values = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                if ast.unparse(target).removeprefix("self.").lower() == name:
                    values.add(_literal(value))
            case ast.AugAssign(target) if name in ast.unparse(target).lower():
                return None
    return values.pop() if len(values) == 1 else None


def _literal(node: ast.expr) -> Any:
    """Return the value of a constant or of a join of constants, and None for anything else."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Call(
            ast.Attribute(ast.Constant(str(separator)), "join"),
            [ast.List(items) | ast.Tuple(items)],
        ):
            parts = list(map(_literal, items))
            return separator.join(parts) if all(isinstance(part, str) for part in parts) else None
    return None


def _encoding_of(checkpoint: Checkpoint, own: Any) -> _Encoding:
    """Return the encoding of a running tokenizer, from the `tiktoken.Encoding` that it holds."""
    inner = next((each for each in vars(own).values() if hasattr(each, "_mergeable_ranks")), None)
    if inner is None:
        raise SetupError(
            f"The tokenizer of {checkpoint.model} holds no tiktoken encoding that Corral could "
            "convert. Add a tokenizer.json."
        )
    bare = own.encode(_DECOMPOSED, add_special_tokens=False)
    # tiktoken's README gives these three names as the way to build on an encoding.
    return _Encoding(
        inner._mergeable_ranks,
        inner._pat_str,
        {token_id: text for text, token_id in inner._special_tokens.items()},
        inner.n_vocab,
        composes=bare != inner.encode(_DECOMPOSED),
        prefix_ids=own.encode(_DECOMPOSED)[: -len(bare)],
    )


def _build(checkpoint: Checkpoint, encoding: _Encoding, **named_tokens: Any) -> Any:
    """Return a tokenizer with the encoding's ids, and the checkpoint's template and settings."""
    config = checkpoint.read_json("tokenizer_config.json")
    listed = config.get("added_tokens_decoder") or {}
    backend = _Converter(encoding.ranks, _for_oniguruma(encoding.pattern)).converted()
    # Added tokens are numbered as they come, so every id up to the last needs one.
    backend.add_tokens(
        [
            AddedToken(
                encoding.added_tokens.get(token_id, f"<|reserved_token_{token_id}|>"),
                special=listed.get(str(token_id), {}).get("special", True),
                normalized=False,
            )
            for token_id in range(len(encoding.ranks), encoding.size)
        ]
    )
    for token_id, text in encoding.added_tokens.items():
        if backend.token_to_id(text) != token_id:
            raise SetupError(
                f"Cannot convert the tokenizer of {checkpoint.model}: {text} cannot get its id "
                f"{token_id}, which clashes with the vocabulary. Add a tokenizer.json."
            )
    if encoding.composes:
        backend.normalizer = normalizers.NFC()
    if prefix := [(backend.id_to_token(token_id), token_id) for token_id in encoding.prefix_ids]:
        backend.post_processor = processors.TemplateProcessing(
            [*(text for text, _ in prefix), "$A"], special_tokens=prefix
        )
    stated = checkpoint.read_json("special_tokens_map.json") | config | named_tokens
    names = {}
    for name in TokenizersBackend.SPECIAL_TOKENS_ATTRIBUTES:
        if token := stated.get(name):
            names[name] = token["content"] if isinstance(token, dict) else token
    template_file = checkpoint.folder / "chat_template.jinja"
    template = template_file.read_text("utf-8") if template_file.exists() else None
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=template or config.get("chat_template"),
        model_max_length=config.get("model_max_length"),
        **names,
    )


def _for_oniguruma(pattern: str) -> str:
    """Respell what the regex engine of `tokenizers` reads otherwise than tiktoken's does.

    There `{1,3}+` repeats a repetition instead of being possessive, and `$` ends any line.
    """
    pattern = re.sub(r"(\{\d+,\d*\})\+(?=\||$)", r"\1", pattern)
    return re.sub(r"(?<!\\)\$(?=\||$)", r"\\z", pattern)
