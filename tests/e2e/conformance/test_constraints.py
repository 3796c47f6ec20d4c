"""Constraints, choosing and forced tool calls mean the same on every engine."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from harness.processes import run, wait_until
from tests.support import models
from tests.support.dialogues import json_format, object_of, tool, user
from tests.support.models import SMOL

pytestmark = pytest.mark.slow

BOOLEAN = {"type": "boolean"}
LAMP = object_of(on=BOOLEAN)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["red", "green"]}, "red|green"),
        ({"guided_regex": r"\d{3}"}, "[0-9]{3}"),
        ({"guided_json": json.dumps(LAMP)}, r'\{"on": (true|false)\}'),
        ({"guided_grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
        ({"structured_outputs": {"choice": ["hELLO"], "case_sensitive": False}}, "Hello"),
        ({"structured_outputs": {"regex": "[a-c]{2}"}}, "[a-c]{2}"),
        ({"structured_outputs": {"json": LAMP}}, r'\{"on": (true|false)\}'),
        (
            {"structured_outputs": {"grammar": 'start: "(" item ")"\nitem: "x" | "y"'}},
            r"\([xy]\)",
        ),
        ({"response_format": json_format(LAMP)}, r'\{"on": (true|false)\}'),
        ({"response_format": {"type": "json_object", "schema": LAMP}}, r'\{"on": (true|false)\}'),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 20}}, r"\{.*\}"),
    ],
    ids=str,
)
def test_every_spelling_constrains_chat_and_completions(api, fields, pattern):
    whole, streamed = (
        api.say("Say hello.", stream=stream, max_tokens=60, **fields) for stream in (False, True)
    )
    assert whole == streamed and whole[1] == "stop" and re.fullmatch(pattern, whole[0])
    choice = api.complete("Say it: ", max_tokens=60, **fields).choices[0]
    assert re.fullmatch(pattern, choice.text, re.IGNORECASE) and choice.finish_reason == "stop"


def test_one_choice_holds_for_200_calls_in_a_row_at_once_and_after_aborts(api):
    options, before = ["Sally", "Bob", "a refrigerator 🦩"], api.say(max_tokens=8)

    # One token more than a cache block, so that nearly all of the prompt is computed only once.
    question = "Your name?"

    def ask(number):
        if number % 10 == 0:
            with api.chat(
                question, stream=True, guided_choice=options, logprobs=True, temperature=2
            ) as aborted:
                next(aborted)
        reply = api.chat(question, guided_choice=options, temperature=1.5, n=1 + (number % 4 == 0))
        return [(choice.message.content, choice.finish_reason) for choice in reply.choices]

    with ThreadPoolExecutor(24) as pool:
        answers = [*map(ask, range(30)), *pool.map(ask, range(30, 200))]
    seen = {answer for choices in answers for answer in choices}
    assert {(option, "stop") for option in options} >= seen and len(seen) > 1
    assert api.say(max_tokens=8) == before
    assert wait_until(lambda: api.load() == (0, 0))


def test_constrained_and_free_requests_share_a_batch(api):
    pattern, free = "[A-C]{3}-[0-9]{2}", api.say(max_tokens=12)
    with ThreadPoolExecutor(5) as pool:
        beside = pool.submit(api.say, max_tokens=12)
        replies = list(
            pool.map(lambda _: api.chat(n=3, temperature=1, guided_regex=pattern), range(4))
        )
    assert all(
        re.fullmatch(pattern, choice.message.content)
        for reply in replies
        for choice in reply.choices
    )
    assert beside.result() == free


def test_json_does_not_run_on_in_whitespace(api):
    blanks = [models.reference_tokenizer(SMOL).encode(blank)[0] for blank in " \n"]
    text, finish = api.say(
        response_format=json_format(LAMP),
        max_tokens=200,
        logit_bias=dict.fromkeys(map(str, blanks), 100),
    )
    assert finish == "stop" and json.loads(text).keys() == {"on"}


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_keys_and_values_beyond_ascii_come_back_exactly(api, ensure_ascii):
    schema = object_of(größe={"enum": ["小", "très 🦩"]})
    body = {
        "messages": [user("Hi")],
        "response_format": json_format(schema),
        "n": 4,
        "temperature": 2,
    }
    reply = api.http.post(
        "/v1/chat/completions", content=json.dumps(body, ensure_ascii=ensure_ascii)
    ).json()
    for choice in reply["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_cut_output_says_length(api):
    assert api.say(guided_json=LAMP, max_tokens=2)[1] == "length"
    assert api.say(guided_json=LAMP, stop=":") == ('{"on"', "length")
    assert api.say(guided_choice=["a"], min_tokens=9) == ("a", "stop")


def test_forced_text_is_cut_and_stopped_like_any_other(api, stream):
    assert api.say(guided_choice=["a🦩鬱z <|im_end|>"], stream=stream) == (
        "a🦩鬱z <|im_end|>",
        "stop",
    )
    assert api.say(guided_choice=["a🦩鬱z"], stream=stream, max_tokens=2) == ("a�", "length")
    assert api.say(
        guided_choice=["green pepper soup today"], stream=stream, stop="pepper soup"
    ) == ("green ", "stop")


def test_references_are_followed_in_each_tools_own_schema(api):
    def nested(**fields):
        return object_of(at={"$ref": "#/$defs/P"}) | {"$defs": {"P": object_of(**fields)}}

    schemas = {"lift": nested(up=BOOLEAN), "turn": nested(way={"enum": ["left", "right"]})}
    tools = [tool(name, schema) for name, schema in schemas.items()]
    for choice in ({"type": "function", "function": {"name": "turn"}}, "required"):
        reply = api.chat(
            "Move.",
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=False,
            n=3,
            temperature=1.5,
        )
        for answer in reply.choices:
            (call,) = answer.message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
            assert answer.finish_reason == "tool_calls" and (
                choice == "required" or call.function.name == "turn"
            )
    jsonschema.validate(
        json.loads(api.say(response_format=json_format(schemas["lift"]))[0]), schemas["lift"]
    )


def test_a_call_matches_a_pattern_with_look_aheads(api):
    pattern = r"^(?!\.)(?!.*\.\.)[a-z0-9.]+@[a-z]+\.[a-z]{2,}$"
    schema = object_of(to={"type": "string", "format": "email", "pattern": pattern})
    reply = api.chat(
        "Write to ann.lee@example.com.",
        tools=[tool("send_mail", schema)],
        tool_choice="required",
        parallel_tool_calls=False,
        max_tokens=80,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert reply.choices[0].finish_reason == "tool_calls"
    jsonschema.validate(json.loads(call.function.arguments), schema)


def test_a_pattern_that_matches_only_a_listed_key_lets_the_answer_end(api):
    schema = object_of(a=BOOLEAN) | {"patternProperties": {"^a$": BOOLEAN}}
    comma = models.reference_tokenizer(SMOL).encode(",")[0]
    text, finish = api.say(response_format=json_format(schema), logit_bias={str(comma): 100})
    assert finish == "stop" and json.loads(text).keys() == {"a"}


def test_a_greedy_answer_that_breaks_its_schema_is_generated_again(api):
    # A server takes no seed. There the next attempts are random, and must not repeat by chance.
    size, budget = (8, 150) if api.server else (2, 60)
    array = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": size, "maxItems": size}
    greedy, _ = api.say(guided_json=array)
    # No grammar shuts out one array, so the first attempt is the same again.
    other = array | {"not": {"const": json.loads(greedy)}}
    text, finish = api.say(guided_json=other, max_tokens=budget)
    assert finish == "stop" and text != greedy
    if not api.server:
        assert api.say(guided_json=other, max_tokens=budget) == (text, finish)
    jsonschema.validate(json.loads(text), other)


@pytest.mark.parametrize(
    "prompt",
    ["The girl's name was", "The girl's name was ", "Once upon a time. " * 40 + "Her name was"],
    ids=len,
)
def test_choose_after_a_prompt_matches_a_forward_pass(api, prompt):
    names, encode = (
        ["Sally", "Bob", "refrigerator", "Sally Ann"],
        models.reference_tokenizer(SMOL).encode,
    )
    start, expected = len(encode(prompt.rstrip())), []
    for name in names:
        ids = encode(f"{prompt.rstrip()} {name}")
        expected.append(
            models.reference_logprobs(SMOL, ids)[range(start - 1, len(ids) - 1), ids[start:]]
            .sum()
            .item()
        )
    options = [name if prompt.endswith(" ") else f" {name}" for name in names]

    reply = api.ok("/v1/choose", prompt=prompt, options=options)
    chances = list(map(math.exp, expected))
    assert [option["logprob"] for option in reply["options"]] == pytest.approx(expected, abs=2e-3)
    assert [option["probability"] for option in reply["options"]] == pytest.approx(
        [c / sum(chances) for c in chances], abs=2e-3
    )
    assert reply["coverage"] == pytest.approx(sum(chances[:3]), rel=2e-3)
    assert reply["choice"] == options[0]
    assert api.ok("/v1/choose", prompt=prompt, options=options, min_coverage=0.5)["choice"] is None


def test_choose_after_messages_includes_ending_the_turn(api):
    messages, options = [user("Is snow cold? Answer Yes or No.")], ["Yes", "Yes.", "No", "Yes"]
    prompt, expected = models.chat_ids(SMOL, messages), []
    for option in options:
        ids = prompt + models.reference_tokenizer(SMOL).encode(option)
        rows = models.reference_logprobs(SMOL, ids)
        said = rows[range(len(prompt) - 1, len(ids) - 1), ids[len(prompt) :]].sum()
        expected.append((said + rows[-1, [0, 2]].logsumexp(0)).item())
    reply = api.ok("/v1/choose", messages=messages, options=options)
    assert [option["logprob"] for option in reply["options"]] == pytest.approx(expected, abs=2e-3)
    assert reply["coverage"] == pytest.approx(sum(map(math.exp, expected[:3])), rel=2e-3)
    assert reply["usage"]["prompt_tokens"] == len(prompt)


def test_choose_from_the_terminal(api):
    command = ["choose", "The capital of France is", "Paris", "Rome", "--url", api.url]
    assert "choice: Paris" in run(*command).stdout
    assert run(*command, "--min-coverage=0.99").returncode == 1


def test_a_refused_constraint_raises_before_the_stream_starts(api):
    with pytest.raises(openai.BadRequestError, match="unclosed group"):
        api.chat(stream=True, guided_regex="(")


def test_a_grammar_that_proves_too_costly_ends_its_own_request_alone(api):
    ambiguous = 'start: a\na: "1" | ' + " | ".join("a " * count for count in range(2, 20))
    with api.chat(stream=True, guided_regex="[a-z ]{300}", max_tokens=9) as neighbour:
        fields = {"messages": [user("Hi")], "max_tokens": 99, "min_tokens": 99}
        error = api.refusal("/v1/chat/completions", guided_grammar=ambiguous, **fields)
        assert "The constraint cannot be followed" in error["message"]
        assert list(neighbour)[-1].choices[0].finish_reason == "length"
