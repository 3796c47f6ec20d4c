import functools
import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.gateway.output.text import Decoder, StopScanner
from corral.model.tokenizer import load_tokenizer
from corral.model.word_cache import keeps_words_apart
from tests.support import models


@functools.cache
def backend_of(model):
    return tokenizers.Tokenizer.from_str(models.profile(model).tokenizer)


@functools.cache
def tokenizer_of(model):
    return load_tokenizer(models.profile(model).tokenizer)


@pytest.fixture(params=[models.SMOL, models.GRANITE, "llama3", "sentencepiece"])
def model(request):
    return request.param if "/" in request.param else request.getfixturevalue(request.param)


def any_ids(tokenizer):
    # The first few hundred are single bytes, which make broken characters likely.
    return st.lists(st.integers(0, 400) | st.integers(0, len(tokenizer) + 10), max_size=30)


@settings(max_examples=300)
@given(st.data())
def test_any_ids_decode_one_by_one_as_their_bytes_do_at_once(model, data):
    tokenizer = tokenizer_of(model)
    ids = data.draw(any_ids(tokenizer))
    whole = b"".join(map(tokenizer.bytes_of, ids)).decode(errors="replace")
    assert Decoder(tokenizer, at_start=False).decode(ids) == whole


@pytest.mark.parametrize("model", [models.SMOL, models.GRANITE])
@given(st.data())
def test_any_ids_decode_as_in_transformers(model, data):
    ids = data.draw(any_ids(tokenizer_of(model)))
    expected = models.reference_tokenizer(model).decode(ids, clean_up_tokenization_spaces=False)
    assert Decoder(tokenizer_of(model)).decode(ids) == expected


@given(
    st.text(
        st.characters(
            exclude_categories=["Cs", "Cc"], max_codepoint=0x1FFFF, exclude_characters="�▁"
        )
    )
)
def test_text_comes_back_with_no_character_split(model, text):
    tokenizer, text = tokenizer_of(model), f"a{text}"
    decoder = Decoder(tokenizer)
    pieces = [decoder.feed(token) for token in tokenizer.encode(text)]
    assert "".join(pieces) == text
    assert decoder.flush() == ""


AWKWARD = [
    *(" ", "  ", "\n", "\r\n", "\t", "\x1c", "\x85", "\xa0", "\u180e", "\u2003", "\u200b"),
    *("a", "The", "'s", "'LL", "12345", ".", "?!", "/", "e\u0301", "\u0301", "東京", "🦩"),
    *("<|im_end|>", "<|end_of_text|>", "<tool_call>", "</s>"),
]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3)).map("".join))
def test_remembered_words_give_the_tokens_of_the_whole_text(model, text):
    assert (
        tokenizer_of(model).encode(text)
        == backend_of(model).encode(text, add_special_tokens=False).ids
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


def test_sentencepiece_keeps_the_spaces_between_words(sentencepiece):
    decoder = Decoder(tokenizer_of(sentencepiece))
    pieces = [decoder.feed(token) for token in [6100, 9510, 28705, 243, 162, 169, 172]]
    assert pieces == ["warm", " tea", " ", "", "", "", "🦩"]


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))], True
    return text, False


@settings(max_examples=1000)
@given(
    st.lists(st.text("ab🦩", max_size=4), max_size=8),
    st.lists(st.text("ab🦩", min_size=1, max_size=5), max_size=4),
)
def test_a_stop_is_found_however_the_text_is_split(pieces, stops):
    scanner, sent, seen = StopScanner(stops), "", ""
    for piece in pieces:
        sent += scanner.feed(piece)
        seen += piece
        if scanner.match:
            break
        held = seen[len(sent) :]
        assert not held or any(stop.startswith(held) for stop in stops)
    assert (sent + scanner.flush(), bool(scanner.match)) == first_stop("".join(pieces), stops)
