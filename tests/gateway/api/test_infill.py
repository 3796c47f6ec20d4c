"""`suffix` on completions, in each spelling of the markers."""

import pytest
import tokenizers
from msgspec.structs import replace

from corral.gateway.prompt.model import Model
from corral.model.tokenizer import joined
from tests.support import models
from tests.support.scripted import Stack, last_prompt

PATH = "/v1/completions"
SPELLINGS = {
    "qwen": ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    "starcoder": ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    "deepseek": ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
}


def with_markers(base, markers, special=True):
    profile = models.profile(base)
    backend = tokenizers.Tokenizer.from_str(profile.tokenizer)
    (backend.add_special_tokens if special else backend.add_tokens)(list(markers))
    return Model(replace(profile, tokenizer=backend.to_str()))


def pieces(model, prefix, suffix):
    ids = joined(model.completion_parts(prefix, suffix, with_bos=True))
    return list(map(model.tokenizer.piece, ids))


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("markers", SPELLINGS.values(), ids=SPELLINGS)
def test_markers_stand_around_the_texts_and_typed_ones_stay_text(markers, special):
    model, typed = with_markers(models.SMOL, markers, special), "".join(markers)
    assert pieces(model, "a", "b") == [markers[0], "a", markers[1], "b", markers[2]]
    assert [each for each in pieces(model, typed, typed) if each in markers] == list(markers)


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (("▁<PRE>", "▁<SUF>", "▁<MID>"), ["<s>", "▁<PRE>", "▁a", "▁<SUF>", "b", "▁<MID>"]),
        (("[SUFFIX]", "[PREFIX]"), ["<s>", "[SUFFIX]", "b", "[PREFIX]", "▁a"]),
    ],
    ids=["codellama", "codestral"],
)
def test_sentencepiece_adds_a_space_to_the_prefix_alone(sentencepiece, markers, expected):
    model, typed = with_markers(sentencepiece, markers), " ".join(markers) + " <PRE>"
    assert pieces(model, "a", "b") == expected
    assert [each for each in pieces(model, typed, typed) if each in markers] == list(markers)


@pytest.fixture(scope="module")
def api():
    with Stack() as stack:
        stack.add("granite", models.profile(models.GRANITE))
        yield stack


def test_the_middle_ends_at_a_marker_and_the_count_equals_the_usage(api, stream):
    api.engine.will_say("x + y", "<|fim_pad|>", "and more")
    reply = api.complete("return ", stream, suffix="\n", max_tokens=20)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert ("".join(each.text for each in choices), choices[-1].finish_reason) == ("x + y", "stop")
    assert last_prompt(api) == "<|fim_prefix|>return <|fim_suffix|>\n<|fim_middle|>"
    counted = api.ok("/tokenize", prompt="return ", suffix="\n")
    assert counted["tokens"] == api.engine.submits[-1].prompt_ids


def test_the_prefix_may_be_empty(api):
    api.complete("", suffix="b")
    assert last_prompt(api) == "<|fim_prefix|><|fim_suffix|>b<|fim_middle|>"


def test_a_model_without_markers_says_so(scripted):
    error = scripted.refusal(PATH, prompt="a", suffix="b")
    assert error["param"] == "suffix" and "no markers" in error["message"]
    assert scripted.ok(PATH, prompt="a", suffix="")


def test_echo_is_refused(api):
    assert api.refusal(PATH, prompt="a", suffix="b", echo=True)["param"] == "echo"
