"""From tokens to replies, where the exact split into tokens matters."""

import openai
import pytest

from tests.support import models


def test_no_delta_splits_a_character(scripted):
    scripted.engine.will_say("a🦩鬱z")
    assert len(scripted.engine.script) > 4
    deltas = [
        chunk.choices[0].delta.content or "" for chunk in scripted.chat(stream=True, max_tokens=30)
    ]
    assert "".join(deltas) == scripted.say()[0] == "a🦩鬱z"


@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_a_cut_character_reads_the_same_streamed_and_whole(scripted, max_tokens):
    scripted.engine.will_say("a🦩鬱z")
    expected = models.reference_tokenizer(models.SMOL).decode(scripted.engine.script[:max_tokens])
    assert (
        scripted.say(max_tokens=max_tokens)[0]
        == scripted.say(max_tokens=max_tokens, stream=True)[0]
        == expected
    )


def test_invalid_bytes_become_one_mark_and_spoil_nothing_else(scripted, stream):
    encode = scripted.engine.tokenizer.encode
    scripted.engine.script = encode("a") + encode("🦩")[:-1] + encode("b🦩")
    assert scripted.say(stream=stream) == ("a�b🦩", "stop")


def test_a_completion_finishes_the_character_that_its_prompt_began(scripted, stream):
    *prompt, last = scripted.engine.tokenizer.encode("a🦩")
    scripted.engine.script = [last]
    replies = scripted.complete(prompt, stream=stream)
    assert "".join(reply.choices[0].text for reply in (replies if stream else [replies])) == "🦩"


def test_sentencepiece_drops_the_leading_space_of_a_turn_but_not_of_a_continuation(
    stack, sentencepiece
):
    stack.add("mistral", models.profile(sentencepiece, "mistral")).script = [
        9510,
        28705,
        243,
        162,
        169,
        172,
    ]
    assert stack.say()[0] == stack.say(stream=True)[0] == "tea 🦩"
    assert stack.complete([1, 6100]).choices[0].text == " tea 🦩"
    assert stack.complete("warm", echo=True).choices[0].text == "warm tea 🦩"
    assert stack.complete([1]).choices[0].text == "tea 🦩"
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "warm"}]
    assert stack.say(begun, continue_final_message=True)[0] == " tea 🦩"


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("green pepper soup today", {"stop": ["pepper soup"]}, ("green ", "stop")),
        ("green pepper soup", {"stop": ["soup kitchen"]}, ("green pepper soup", "stop")),
        (
            "green pepper soup kitchen",
            {"stop": ["soup kitchen"], "max_tokens": 3},
            ("green pepper soup", "length"),
        ),
        ("green pepper soup", {"stop": "per so"}, ("green pep", "stop")),
        ("green pepper soup", {"stop": "soup", "max_tokens": 3}, ("green pepper ", "stop")),
        ("a🦩鬱z", {"stop": "鬱"}, ("a🦩", "stop")),
        ("one, two, three, four", {"stop": ",", "min_tokens": 3}, ("one, two", "stop")),
        ("one two three four", {"stop": "two three", "min_tokens": 3}, ("one ", "stop")),
        ("green<|im_start|> pepper", {}, ("green pepper", "stop")),
    ],
)
def test_stops(scripted, stream, text, fields, expected):
    scripted.engine.will_say(text)
    assert scripted.say(stream=stream, **fields) == expected


def test_a_stop_token_id_ends_the_answer_without_its_text(scripted):
    scripted.engine.will_say("green", " pepper", " soup")
    assert scripted.say(stop_token_ids=scripted.engine.script[1:2]) == ("green", "stop")


def test_usage_and_logprobs_end_where_the_stop_string_does(scripted):
    scripted.engine.will_say("green", " pepper", " soup", " today" * 500)
    reply = scripted.chat(stop=" pepper soup", logprobs=True)
    assert reply.usage.completion_tokens == 3
    assert [entry.token for entry in reply.choices[0].logprobs.content] == ["green"]


def test_streamed_logprobs_spell_the_text(scripted):
    scripted.engine.will_say("a🦩 soup")
    chunks = [chunk.choices[0] for chunk in scripted.chat(stream=True, logprobs=True, stop="soup!")]
    entries = [entry for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "a🦩 soup"


def test_each_of_n_streams_has_a_role_a_text_and_a_finish_and_usage_comes_last(scripted):
    *chunks, last = scripted.chat(stream=True, n=3, stream_options={"include_usage": True})
    for index in range(3):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert own[0].delta.role == "assistant"
        assert "".join(choice.delta.content or "" for choice in own) == "Hello there"
        assert [choice.finish_reason for choice in own if choice.finish_reason] == ["stop"]
    prompt = models.chat_ids(models.SMOL, [{"role": "user", "content": "Hi"}])
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == (
        [],
        len(prompt),
        9,
    )


def test_batched_prompts_answer_in_order(scripted):
    reply = scripted.complete([f"{number}: " for number in range(150)], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == [
        f"{index // 2}: Hello there" for index in range(300)
    ]


def test_an_answer_moves_to_another_worker_in_the_middle_of_a_character(stack, stream):
    dying, heir = (stack.add("smol", models.profile(models.SMOL)) for _ in range(2))
    for engine in (dying, heir):
        engine.will_say("a🦩鬱z")
    dying.die_after = 2
    while not dying.submits:
        assert stack.say(stream=stream) == ("a🦩鬱z", "stop")
    assert heir.submits[-1].resume_ids == heir.script[: len(heir.submits[-1].resume_ids)]


def test_a_request_that_kills_workers_is_given_up_after_two_resumes(stack):
    for _ in range(4):
        stack.add("smol", models.profile(models.SMOL)).die_after = 1
    with pytest.raises(openai.APIError, match="3 workers were lost"):
        stack.say(stream=True)
    assert len(stack.workers()) == 1
