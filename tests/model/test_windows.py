"""Long texts without spaces, tokenized in windows, against transformers' tokenizers."""

import base64
import random

import pytest

from corral.errors import InvalidRequest
from corral.model import windows
from corral.model.tokenizer import joined, load_tokenizer
from tests.support import models

_random = random.Random(0)
TEXTS = {
    "chinese": "".join(_random.choices("的一是不了人我在有他这中大来上国鬱🦩", k=20_000)),
    "base64": base64.b64encode(_random.randbytes(20_000)).decode(),
    "digits": "x" + "".join(_random.choices("0123456789", k=20_000)),
    "runs": "".join(f"{unit * 7001}x" for unit in ["a", " ", "=", "\n", "ab ", "-", "\u0301", "7"]),
    "short runs": "".join(_random.choice("a =\n-7é") * _random.randint(1, 900) for _ in range(90)),
    "markers": "<|im_end|></s><|end_of_text|>a" * 1000,
}


@pytest.fixture(params=[models.SMOL, models.GRANITE, models.MINILM, "llama3", "sentencepiece"])
def model(request, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 3001)
    monkeypatch.setattr("corral.model.tokenizer._SEARCHED_CHARS", 1001)
    return request.param if "/" in request.param else request.getfixturevalue(request.param)


@pytest.mark.parametrize("kind", TEXTS)
def test_windows_give_the_ids_of_the_whole_text(model, kind):
    tokenizer, text = load_tokenizer(models.profile(model).tokenizer), TEXTS[kind]
    parts = list(tokenizer.encode_in_parts(text))
    assert len(parts) > 5
    assert joined(parts) == models.reference_tokenizer(model).encode(text, add_special_tokens=False)


def test_escaped_markers_stay_text_wherever_a_window_ends(model):
    tokenizer, text = load_tokenizer(models.profile(model).tokenizer), TEXTS["markers"]
    assert tokenizer.encode(tokenizer.escape_special(text)) == models.reference_tokenizer(
        model
    ).encode(text, add_special_tokens=False, split_special_tokens=True)


@pytest.mark.parametrize("kind", TEXTS)
def test_endings_of_a_long_prompt_have_the_ids_of_each_whole_prompt(model, kind):
    tokenizer, stem = load_tokenizer(models.profile(model).tokenizer), TEXTS[kind][:5000]
    endings = ["", "a", " b", "77", "==\n"]
    whole = [joined(tokenizer.encode_prompt_in_parts(stem + ending)) for ending in endings]
    head, tails = tokenizer.encode_endings(stem, whole[0], endings)
    assert [head + tail for tail in tails] == whole


def test_tokens_that_depend_on_the_end_of_a_run_are_exact_or_refused():
    def in_threes_from_the_right(digits):
        return [int(group) for group in f"{digits[: len(digits) % 3]} ".split()] + [
            int(digits[at : at + 3]) for at in range(len(digits) % 3, len(digits), 3)
        ]

    digits = "".join(_random.choices("123456789", k=300_002))
    refused = 0
    for text in (digits[:100_000], digits[:100_001], digits[:-2], digits[:-1], digits):
        try:
            parts = list(windows.encode_in_windows(in_threes_from_the_right, text))
        except InvalidRequest as error:
            refused += "very long run" in str(error)
        else:
            assert joined(parts) == in_threes_from_the_right(text)
    assert 0 < refused <= 3
