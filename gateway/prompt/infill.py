"""Builds the prompt that asks a model for the text between a prefix and a suffix."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from corral.model.tokenizer import Tokenizer

PREFIX, SUFFIX = "$PREFIX", "$SUFFIX"
_LAYOUTS = (
    ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),  # Granite 4, Qwen
    ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", PREFIX, "<fim-suffix>", SUFFIX, "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", PREFIX, "<｜fim▁hole｜>", SUFFIX, "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"),  # CodeLlama
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),  # Codestral
)
# What ends a middle in training. A chat checkpoint lists only the end of a turn as its stop.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "▁<EOT>"),
    *("<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    *("<|repo_name|>", "<repo_name>"),
)


@dataclass(frozen=True)
class Infill:
    """A tokenizer's fill-in-the-middle format."""

    tokenizer: Tokenizer
    layout: tuple[int | str, ...]
    """The ids of its markers, and `PREFIX` and `SUFFIX` where those texts go."""
    stop_ids: frozenset[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Infill | None":
        """Return the format whose markers the tokenizer has, if any."""
        for layout in _LAYOUTS:
            found = [part if part in (PREFIX, SUFFIX) else tokenizer.id_of(part) for part in layout]
            parts = tuple(part for part in found if part is not None)
            if len(parts) == len(layout):
                stops = [*parts, *map(tokenizer.id_of, _ENDS)]
                return cls(tokenizer, parts, frozenset(i for i in stops if isinstance(i, int)))
        return None

    def parts(self, prefix: str | list[int], suffix: str, *, with_bos: bool) -> Iterator[list[int]]:
        """Return the prompt's ids. Any marker in the two texts stays text."""
        tokenizer, escape = self.tokenizer, self.tokenizer.escape_markers
        before = [prefix] if isinstance(prefix, list) else tokenizer.encode_in_parts(escape(prefix))
        texts = {PREFIX: before, SUFFIX: tokenizer.encode_continuation_in_parts(escape(suffix))}
        return itertools.chain(
            [tokenizer.bos_ids] if with_bos else [],
            *([[part]] if isinstance(part, int) else texts[part] for part in self.layout),
        )
