import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.gateway.output.text import Decoder, StopScanner
from tests.support import models
from tests.support.models import tokenizer_of


def any_ids(tokenizer):
    # The first few hundred are single bytes, which make broken characters likely.
    return st.lists(st.integers(0, 400) | st.integers(0, len(tokenizer) + 10), max_size=30)


@settings(max_examples=300)
@given(st.data())
def test_any_ids_decode_one_by_one_as_their_bytes_do_at_once(any_model, data):
    tokenizer = tokenizer_of(any_model)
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
def test_text_comes_back_with_no_character_split(any_model, text):
    tokenizer, text = tokenizer_of(any_model), f"a{text}"
    decoder = Decoder(tokenizer)
    pieces = [decoder.feed(token) for token in tokenizer.encode(text)]
    assert "".join(pieces) == text
    assert decoder.flush() == ""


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
