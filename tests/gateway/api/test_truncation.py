"""`truncation: "auto"` on the Responses API."""

import re

import pytest

from tests.support import models
from tests.support.dialogues import RESPONSES_TOOL, assistant, system, user
from tests.support.responses import respond
from tests.support.scripted import Stack, last_prompt

PATH, CONTEXT, FILLER = "/v1/responses", 1000, " word" * 60
AUTO = {"truncation": "auto", "instructions": "Rule0", "tools": [RESPONSES_TOOL]}


@pytest.fixture(scope="module")
def api():
    with Stack() as stack:
        stack.add("smol", models.profile(models.SMOL), context_length=CONTEXT)
        yield stack


def chat(count):
    pairs = ([user(f"Ask{n}{FILLER}"), assistant(f"Say{n}")] for n in range(count))
    return [message for pair in pairs for message in pair]


def step(number):
    """Two calls, and then their results."""
    ids = [f"{number}a", f"{number}b"]
    made = {"type": "function_call", "name": "set_lamp", "arguments": f'{{"on": "Call{number}"}}'}
    output = {"type": "function_call_output", "output": f"Got{number}{FILLER}"}
    return [item | {"call_id": call_id} for item in (made, output) for call_id in ids]


def numbers(api, word):
    return [int(number) for number in re.findall(rf"{word}(\d+)", last_prompt(api))]


def test_what_fits_is_left_whole(api):
    reply = api.post(PATH, input=[*chat(2), user("Ask2")], **AUTO)
    assert numbers(api, "Ask") == [0, 1, 2] and "x-corral-ignored" not in reply.headers


def test_the_fewest_old_turns_go_and_instructions_stay(api):
    items = [*chat(1), system("Rule1"), *chat(20)[2:], user("Ask20")]
    assert api.refusal(PATH, input=items)["code"] == "context_length_exceeded"
    reply = api.post(PATH, input=items, max_output_tokens=100, **AUTO)
    first, size = numbers(api, "Ask")[0], reply.json()["usage"]["input_tokens"]
    assert numbers(api, "Ask") == list(range(first, 21))
    assert numbers(api, "Say") == list(range(first, 20))
    assert numbers(api, "Rule") == [0, 1]
    assert CONTEXT - 100 - 80 < size <= CONTEXT - 100
    named = set(reply.headers["x-corral-ignored"].split(", "))
    assert named == {f"input[{at}]" for at in range(2 * first + 1) if at != 2}
    count = api.ok(f"{PATH}/input_tokens", input=items, max_output_tokens=100, **AUTO)
    assert count["input_tokens"] == size


def test_an_agent_keeps_its_task_and_never_half_a_step(api, stream):
    steps = [item for number in range(12) for item in step(number)]
    respond(api, stream, input=[*chat(1), user("Ask1"), *steps], **AUTO)
    calls = numbers(api, "Call")
    assert numbers(api, "Ask") == [1]
    assert calls == numbers(api, "Got") == sorted([*range(calls[0], 12)] * 2) and calls[0] > 0


def test_a_follow_up_keeps_the_end_of_the_run_before_it_and_that_runs_task(api):
    steps = [item for number in range(12) for item in step(number)]
    respond(api, input=[user("Ask0"), *steps, assistant("Say0"), user("Ask1")], **AUTO)
    calls = numbers(api, "Call")
    assert (numbers(api, "Ask"), numbers(api, "Say")) == ([0, 1], [0])
    assert calls == numbers(api, "Got") == sorted([*range(calls[0], 12)] * 2) and calls[0] > 0


def test_questions_in_a_row_go_one_by_one(api):
    respond(api, input=chat(30)[::2], **AUTO)
    asked = numbers(api, "Ask")
    assert asked == list(range(asked[0], 30)) and 0 < asked[0] < 25


def test_a_question_between_a_call_and_its_result_does_not_part_them(api):
    first = step(0)
    items = [user("Ask90"), *first[:2], user("Ask91"), *first[2:], *chat(9), user("Ask92")]
    respond(api, input=items, **AUTO)
    assert numbers(api, "Call") == numbers(api, "Got") == []


def test_a_stored_chain_is_cut_for_the_prompt_alone(api):
    first = respond(api, input=[*chat(20), user("Ask20")], **AUTO)
    whole = api.ok(f"{PATH}/input_tokens", input="More.", previous_response_id=first.id)
    assert whole["input_tokens"] > CONTEXT


def test_a_last_turn_that_does_not_fit_is_still_refused(api):
    error = api.refusal(PATH, input=[*chat(2), user(FILLER * 20)], **AUTO)
    assert error["code"] == "context_length_exceeded"
