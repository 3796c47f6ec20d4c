"""Remembered words give the ids that the tokenizer gives for the whole text."""

import functools
import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.model.word_cache import keeps_words_apart
from tests.support import models
from tests.support.models import tokenizer_of


@functools.cache
def backend_of(model):
    return tokenizers.Tokenizer.from_str(models.profile(model).tokenizer)


AWKWARD = [
    *(" ", "  ", "\n", "\r\n", "\t", "\x1c", "\x85", "\xa0", "\u180e", "\u2003", "\u200b"),
    *("a", "The", "'s", "'LL", "12345", ".", "?!", "/", "e\u0301", "\u0301", "東京", "🦩"),
    *("<|im_end|>", "<|end_of_text|>", "<tool_call>", "</s>"),
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3)).map("".join))
def test_remembered_words_give_the_tokens_of_the_whole_text(any_model, text):
    assert (
        tokenizer_of(any_model).encode(text)
        == backend_of(any_model).encode(text, add_special_tokens=False).ids
    )


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}}, False),
        ({"pre_tokenizer": None}, False),
        ({"pre_tokenizer": {"type": "Digits", "individual_digits": True}}, False),
        ({"added_tokens": [{"content": "<|end|>", "rstrip": True}]}, False),
        ({"added_tokens": [{"content": "New York", "rstrip": False}]}, False),
    ],
)
def test_words_are_remembered_only_where_their_neighbours_cannot_matter(change, expected):
    spec = json.loads(models.profile(models.SMOL).tokenizer)
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec | change | {"added_tokens": []}))
    assert keeps_words_apart(backend, spec | change) == expected


def test_more_words_than_are_remembered_still_encode_right():
    text = " ".join(f"w{number}" + " a" * 16 for number in range(35_000))
    assert tokenizer_of(models.SMOL).encode(text) == backend_of(models.SMOL).encode(text).ids
