"""Answers whose schema the grammar cannot enforce whole are checked before they finish."""

import json

import pytest

from corral.gateway.constraints.calls import ToolUse
from corral.gateway.constraints.schema.validation import find_violation
from corral.gateway.generation.run import values_of
from corral.gateway.output.delta import Delta
from corral.gateway.output.options import AnswerFormat
from corral.gateway.prompt.conversation import Tool, ToolCall
from corral.settings import GatewaySettings, Limits
from tests.support import models
from tests.support.dialogues import json_format, object_of, tool, user
from tests.support.scripted import Stack

CHAT, HI = "/v1/chat/completions", [user("Hi")]
TAGS = object_of(tags={"type": "array", "uniqueItems": True})
VALID, INVALID = '{"tags": [1, 2]}', '{"tags": [7, 7]}'
VIOLATION = "$.tags is [7, 7], which breaks uniqueItems"
FLAT = {"type": "json_schema", "schema": TAGS}
ANSWERS = {
    CHAT: {"messages": HI, "response_format": json_format(TAGS)},
    "/v1/completions": {"prompt": "Tags: ", "echo": True, "guided_json": TAGS, "max_tokens": 99},
    "/v1/responses": {"input": "Hi", "text": {"format": FLAT}},
    "/v1/messages": {"messages": HI, "max_tokens": 200, "output_config": {"format": FLAT}},
}
CALLS = {
    CHAT: {"messages": HI, "tools": [tool("other", {}), tool("tag", TAGS, strict=True)]},
    "/v1/responses": {
        "input": "Hi",
        "tools": [{"type": "function", "name": "tag", "parameters": TAGS}],
        "tool_choice": "required",
    },
    "/v1/messages": {
        "messages": HI,
        "max_tokens": 200,
        "tools": [{"name": "tag", "input_schema": TAGS}],
        "tool_choice": {"type": "tool", "name": "tag"},
    },
}
ENDINGS = ('"finish_reason":"', "response.completed", "message_delta")


def call(arguments):
    return f'<tool_call>\n{{"name": "tag", "arguments": {arguments}}}\n</tool_call>'


EVERY_WAY = pytest.mark.parametrize(
    ("path", "body", "spell"),
    [
        *(pytest.param(*entry, str, id=f"answer {entry[0]}") for entry in ANSWERS.items()),
        *(pytest.param(*entry, call, id=f"call {entry[0]}") for entry in CALLS.items()),
    ],
)


@pytest.fixture
def says(scripted, monkeypatch):
    """Gives each new sequence the next of some texts, and returns the list of their submits."""
    engine, advance = scripted.engine, scripted.engine._advance

    def set_texts(*texts):
        submits = []

        def advance_own_text(submit, done):
            if submit not in submits:
                submits.append(submit)
            engine.will_say(texts[min(submits.index(submit), len(texts) - 1)])
            return advance(submit, done)

        monkeypatch.setattr(engine, "_advance", advance_own_text)
        return submits

    return set_texts


def tokens(scripted, text):
    return len(scripted.engine.tokenizer.encode(text)) + 1


@EVERY_WAY
def test_an_invalid_value_is_generated_again(scripted, says, path, body, spell):
    submits = says(spell(INVALID), spell(VALID))
    reply = json.dumps(scripted.ok(path, **body))
    assert len(submits) == 2 and "[1, 2]" in reply and "[7, 7]" not in reply


@EVERY_WAY
def test_retries_end_in_an_error_that_names_the_keyword(scripted, says, path, body, spell):
    submits = says(spell(INVALID))
    message = scripted.refusal(path, 422, **body)["message"]
    assert VIOLATION in message and "--max-schema-retries" in message and len(submits) == 4


@EVERY_WAY
def test_a_stream_finishes_only_if_it_is_valid(scripted, says, path, body, spell):
    scripted.engine.interval = 0.001
    says(spell(VALID))
    events = scripted.post(path, stream=True, **body).text
    assert any(ending in events for ending in ENDINGS) and "breaks" not in events
    says(spell(INVALID))
    events = scripted.post(path, stream=True, **body).text
    assert VIOLATION in events and not any(ending in events for ending in ENDINGS)


def test_a_stream_that_has_sent_nothing_is_generated_again(scripted, says):
    scripted.engine.all_at_once = True
    says(INVALID, VALID)
    assert scripted.say(stream=True, guided_json=TAGS) == (VALID, "stop")


def test_a_stream_that_has_begun_is_not_generated_again(scripted, says):
    scripted.engine.interval = 0.01
    submits = says(INVALID, VALID)
    events = scripted.post(CHAT, stream=True, **ANSWERS[CHAT]).text
    assert json.loads(events.split("data: ")[-1])["error"]["code"] == "invalid_output"
    assert len(submits) == 1


def test_only_the_invalid_answers_of_several_are_generated_again_and_all_are_counted(
    scripted, says
):
    submits = says(VALID, INVALID, VALID, '{"tags": []}')
    reply = scripted.chat(guided_json=TAGS, n=3, logprobs=True)
    texts = [choice.message.content for choice in reply.choices]
    assert texts == [VALID, '{"tags": []}', VALID]
    assert "".join(each.token for each in reply.choices[1].logprobs.content).startswith(texts[1])
    assert reply.usage.prompt_tokens == len(submits[0].prompt_ids)
    assert reply.usage.completion_tokens == sum(
        tokens(scripted, text) for text in [*texts, INVALID]
    )


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"seed": 5, "top_k": 1}], ids=str)
def test_retries_differ_from_each_other_and_are_reproducible(scripted, says, fields):
    runs = []
    for _ in range(2):
        submits = says(INVALID)
        scripted.refusal(CHAT, 422, **ANSWERS[CHAT], **fields)
        runs.append([submit.sampling for submit in submits])
    assert runs[0] == runs[1] and len({sampling.seed for sampling in runs[0]}) == 4
    assert all(each.temperature > 0 and each.top_k > 1 for each in runs[0][1:])


def test_attempts_share_max_tokens(scripted, says):
    spent = tokens(scripted, INVALID)
    says(INVALID, VALID)
    reply = scripted.chat(guided_json=TAGS, max_tokens=spent + 2)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", spent + 2)
    says(INVALID)
    assert "no room" in scripted.refusal(CHAT, 422, **ANSWERS[CHAT], max_tokens=spent)["message"]


def test_a_tool_that_is_not_held_to_its_schema_is_not_checked(scripted, says):
    says(call(INVALID))
    (made,) = (
        scripted.chat(tools=[tool("tag", TAGS)], parallel_tool_calls=False)
        .choices[0]
        .message.tool_calls
    )
    assert made.function.arguments == INVALID


def test_the_pieces_of_a_call_are_checked_as_one_value():
    tools = {f"tools[{at}]": Tool(name, None, TAGS) for at, name in enumerate("ab")}
    form = AnswerFormat(tool_use=ToolUse(tools, required=True, parallel=True))
    pieces = [ToolCall("1", "b", '{"x"'), ToolCall("1", "b", ": 1}"), ToolCall("2", "a", "{}")]
    answer = Delta(0)
    answer.extend(Delta(0, calls=pieces))
    assert [*values_of(answer, form)] == [
        ("tools[1]", '{"x": 1}'),
        ("tools[0]", "{}"),
    ]


def test_checking_is_bounded_and_the_next_value_is_still_checked():
    with Stack(
        GatewaySettings(limits=Limits(max_grammar_seconds=1, max_schema_retries=0))
    ) as stack:
        engine = stack.add("smol", models.profile(models.SMOL))
        engine.will_say(json.dumps("a" * 60))
        costly = {"type": "string", "pattern": r"^(a+)+\1b"}
        message = stack.refusal(CHAT, 422, messages=HI, guided_json=costly)["message"]
        assert "too costly" in message and "--max-grammar-seconds" in message
        engine.will_say(INVALID)
        assert VIOLATION in stack.refusal(CHAT, 422, **ANSWERS[CHAT])["message"]
        assert len(engine.submits) == 2


def test_half_of_a_surrogate_pair_in_a_key_is_named_in_the_error(scripted, says):
    schema = {"properties": {"a": {}}, "additionalProperties": {"uniqueItems": True}}
    text = r'{"\ud800": [7, 7]}'
    assert find_violation(schema, text).isascii()  # Or the gateway would wait for a verdict.
    says(text)
    assert r"\ud800" in scripted.refusal(CHAT, 422, messages=HI, guided_json=schema)["message"]


def test_an_unknown_format_is_named_as_ignored_each_time(scripted):
    schema = object_of(id={"type": "integer", "format": "int64"})
    for _ in range(2):
        reply = scripted.post(CHAT, messages=HI, guided_json=schema)
        assert reply.headers["x-corral-ignored"] == "guided_json.properties.id.format"


def test_a_schema_beside_json_object_is_enforced(scripted, says):
    says(INVALID)
    beside = {"type": "json_object", "schema": TAGS}
    error = scripted.refusal(CHAT, 422, messages=HI, response_format=beside)
    assert error["param"] == "response_format.schema"
