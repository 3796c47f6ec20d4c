"""The default model on the HF engine: exact answers, and tools that it chooses to call."""

import json
from typing import Literal

import pydantic
import pytest

from tests.support.dialogues import TOOL, json_format, object_of, result, tool, user
from tests.support.greedy import TOPICS, answer, answer_all, expected
from tests.support.models import GRANITE, SMOL
from tests.support.scripted import real_worker

pytestmark = pytest.mark.slow

WEATHER = tool("get_weather", object_of(city={"type": "string"}), "Gives the weather in a city.")


@pytest.mark.full
def test_greedy_equals_generate_alone_after_a_cache_hit_and_among_sixteen(granite):
    (cold, cached_before), (warm, cached_after) = answer(granite, "rain"), answer(granite, "rain")
    assert cold == warm == expected(GRANITE, "rain") and cached_before < cached_after
    assert answer_all(granite) == [expected(GRANITE, topic) for topic in TOPICS]


# Each in the process that already has transformers' answers for that model.
@pytest.mark.full
@pytest.mark.parametrize(
    "model",
    [
        pytest.param(SMOL, marks=pytest.mark.xdist_group("hf")),
        pytest.param(GRANITE, marks=pytest.mark.xdist_group("granite")),
    ],
)
def test_greedy_equals_generate_after_preemption(model):
    with real_worker(
        model, "--engine-arg=kv_cache_tokens=256", "--engine-arg=max_num_batched_tokens=48"
    ) as api:
        answers = answer_all(api)
        assert api.workers()[0]["preemptions"] > 0
    assert answers == [expected(model, topic) for topic in TOPICS]


class Colour(pydantic.BaseModel):
    name: Literal["pink", "grey"]
    bright: bool


class Bird(pydantic.BaseModel):
    species: str
    legs: int
    colours: list[Colour] = pydantic.Field(max_length=2)


def test_parse_returns_nested_pydantic_models(granite):
    reply = granite.client.chat.completions.parse(
        model=granite.model,
        messages=[user("Describe a flamingo in JSON.")],
        response_format=Bird,
        temperature=0,
        max_tokens=120,
    )
    assert "flamingo" in reply.choices[0].message.parsed.species.lower()


@pytest.mark.parametrize("strict", [False, True])
def test_a_two_turn_tool_loop(granite, strict):
    messages, tools = (
        [user("What is the weather in Oslo?")],
        [WEATHER | {"function": WEATHER["function"] | {"strict": strict}}],
    )
    first = granite.chat(messages, tools=tools, max_tokens=60).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    streamed = [
        call
        for chunk in granite.chat(messages, stream=True, tools=tools)
        for call in chunk.choices[0].delta.tool_calls or ()
    ]
    assert "".join(each.function.arguments for each in streamed) == call.function.arguments

    messages += [first.message.model_dump(), result(call.id, "It is 17 degrees and sunny.")]
    assert "17" in granite.say(messages, tools=tools, max_tokens=40)[0]


def test_tools_and_response_format_go_together(granite):
    fields = {
        "tools": [WEATHER, TOOL],
        "response_format": json_format(object_of(degrees={"type": "integer"})),
        "max_tokens": 60,
    }
    messages = [user("What is the weather in Oslo?")]
    message = granite.chat(messages, **fields).choices[0].message
    messages += [message.model_dump(), result(message.tool_calls[0].id, "17 degrees")]
    assert json.loads(granite.say(messages, **fields)[0]) == {"degrees": 17}


@pytest.mark.parametrize("name", ["count", "length"])
def test_the_middle_defines_what_the_suffix_uses(granite, name):
    reply = granite.client.completions.create(
        model=granite.model,
        prompt="def mean(values):\n    total = sum(values)\n",
        suffix=f"    return total / {name}\n",
        temperature=0,
        max_tokens=20,
    ).choices[0]
    assert (reply.text, reply.finish_reason) == (f"    {name} = len(values)\n", "stop")


def test_a_custom_tools_input_follows_its_grammar(granite):
    definition = 'start: "say " WORD "\\n" "\\"end\\""\nWORD: "pink" | "grey"'
    grammar = {"type": "grammar", "syntax": "lark", "definition": definition}
    reply = granite.client.responses.create(
        model=granite.model,
        input="Say the colour of a flamingo.",
        tools=[{"type": "custom", "name": "speak", "format": grammar}],
        tool_choice={"type": "custom", "name": "speak"},
        temperature=0,
    )
    (call,) = reply.output
    assert call.type == "custom_tool_call"
    assert call.input in ('say pink\n"end"', 'say grey\n"end"')
