"""Arguments that stream, calls that are cut off, and the choice of tools, in every dialect."""

import json

import anthropic
import pytest

from corral.gateway.output.text import Decoder
from tests.support.dialogues import TOOL, call, calling, object_of, result, spell, tool, user
from tests.support.families import family

TAGS = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
NOTE = object_of(tags=TAGS, text={"type": "string"})
ARGUMENTS = {"tags": [1, 2], "text": "One two three\nfour five 🦩 six."}
CHAT_TOOLS = [tool("note", NOTE)]
RESPONSES_TOOLS = [{"type": "function", **CHAT_TOOLS[0]["function"]}]


@pytest.fixture
def noting(scripted):
    scripted.engine.will_say("Now.", spell("hermes", ("note", ARGUMENTS)))
    return scripted


def chat_call(api, **fields):
    whole = api.chat(tools=CHAT_TOOLS, **fields).choices[0]
    choices = [chunk.choices[0] for chunk in api.chat(tools=CHAT_TOOLS, stream=True, **fields)]
    first, *rest = [part for choice in choices for part in choice.delta.tool_calls or ()]
    assert (first.index, first.function.name, first.type) == (0, "note", "function") and first.id
    assert not any(part.index or part.id or part.function.name for part in rest)
    pieces = [part.function.arguments for part in (first, *rest)]
    assert "".join(pieces) == whole.message.tool_calls[0].function.arguments
    assert choices[-1].finish_reason == whole.finish_reason
    return pieces, whole.finish_reason


def responses_call(api, **fields):
    create = {"model": api.model, "input": "Hi", "tools": RESPONSES_TOOLS, **fields}
    whole = api.client.responses.create(**create)
    events = list(api.client.responses.create(**create, stream=True))
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(pieces) == whole.output[-1].arguments == events[-1].response.output[-1].arguments
    status = "incomplete" if "max_output_tokens" in fields else "completed"
    assert whole.status == events[-1].response.status == status
    assert whole.output[-1].status == events[-1].response.output[-1].status
    return pieces, whole.output[-1].status


def messages_call(api, max_tokens=999):
    client = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0)
    create = {"model": api.model, "messages": [user("Hi")], "max_tokens": max_tokens}
    create["tools"] = [{"name": "note", "input_schema": NOTE}]
    whole = client.messages.create(**create)
    with client.messages.stream(**create) as events:
        pieces = [event.partial_json for event in events if event.type == "input_json"]
        streamed = events.get_final_message()
    assert streamed.content[-1].input == whole.content[-1].input
    assert streamed.stop_reason == whole.stop_reason
    return pieces, whole.stop_reason


@pytest.mark.parametrize(
    ("dialect", "finish"),
    [(chat_call, "tool_calls"), (responses_call, "completed"), (messages_call, "tool_use")],
)
def test_streamed_arguments_equal_the_unstreamed_ones(noting, dialect, finish):
    pieces, found = dialect(noting)
    assert (json.loads("".join(pieces)), found) == (ARGUMENTS, finish)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", {"messages": [user("Hi")], "tools": CHAT_TOOLS}),
        ("/v1/responses", {"input": "Hi", "tools": RESPONSES_TOOLS}),
        ("/v1/messages", {"messages": [user("Hi")], "tools": [{"name": "note"}]}),
    ],
)
def test_arguments_arrive_while_they_are_generated(noting, route, fields):
    start, _, rest = spell("hermes", ("note", ARGUMENTS)).partition(" three")
    noting.engine.will_say(start, " three", rest)
    noting.engine.stall_after = len(noting.engine.tokenizer.encode(start))
    with noting.http.stream(
        "POST", route, json={"model": "smol", "stream": True, **fields}
    ) as reply:
        lines = reply.iter_lines()
        assert any(" two" in line for line in lines)
        noting.engine.stall_after = None
        assert any(" three" in line for line in lines)


@pytest.mark.parametrize(
    ("dialect", "limit", "finish"),
    [
        (chat_call, "max_tokens", "length"),
        (responses_call, "max_output_tokens", "incomplete"),
        (messages_call, "max_tokens", "max_tokens"),
    ],
)
def test_a_begun_call_that_is_cut_off_keeps_its_start_and_says_so(noting, dialect, limit, finish):
    start = spell("hermes", ("note", ARGUMENTS)).partition(" three")[0]
    noting.engine.will_say(start, " three")
    cut_by_limit = dialect(noting, **{limit: len(noting.engine.script) - 1})
    noting.engine.will_say(start)
    for pieces, found in (cut_by_limit, dialect(noting)):
        assert ("".join(pieces), found) == ('{"tags": [1, 2], "text": "One two', finish)


def test_what_breaks_a_begun_call_is_delivered_as_text(scripted):
    scripted.engine.will_say('<tool_call>{"name": "note", "arguments": {"tags": [1, oops]}}')
    assert chat_call(scripted)[1] == "length"
    assert scripted.say(tools=CHAT_TOOLS)[0] == "oops]}}"


def test_a_line_break_in_a_string_is_still_a_call(scripted):
    scripted.engine.will_say(
        '<tool_call>{"name": "note", "arguments": {"text": "a\nb"}}</tool_call>'
    )
    pieces, finish = chat_call(scripted)
    assert (json.loads("".join(pieces)), finish) == ({"text": "a\nb"}, "tool_calls")


@pytest.mark.parametrize("name", ["smollm2", "granite4", "qwen3_5", "gemma4", "llama3_1"])
def test_a_cut_call_in_the_history_is_shown_to_the_model(stack, name):
    engine, cut = stack.add("m", family(name).profile), '{"on": tr'
    ending = [result("c", "Not JSON."), user("Again.")]
    stack.chat([user("Hi"), calling(call("c", "set_lamp", cut)), *ending], tools=[TOOL])
    items = [
        user("Hi"),
        {"type": "function_call", "call_id": "c", "name": "set_lamp", "arguments": cut},
        {"type": "function_call_output", "call_id": "c", "output": "Not JSON."},
        user("Again."),
    ]
    stack.ok("/v1/responses", input=items, tools=[{"type": "function", **TOOL["function"]}])
    first, second = (submit.prompt_ids for submit in engine.submits)
    assert first == second
    assert cut in Decoder(engine.tokenizer).decode(first).replace('\\"', '"')


def test_allowed_tools_limits_the_calls_and_keeps_the_prompt(scripted):
    allowed = {
        "mode": "required",
        "tools": [{"type": "function", "function": {"name": "set_lamp"}}],
    }
    choice, tools = {"type": "allowed_tools", "allowed_tools": allowed}, [*CHAT_TOOLS, TOOL]
    scripted.engine.will_say(spell("hermes", ("set_lamp", {"on": True})))
    message = scripted.chat(tools=tools, tool_choice=choice).choices[0].message
    scripted.chat(tools=tools)
    limited, free = scripted.engine.submits[-2:]
    assert message.tool_calls[0].function.name == "set_lamp"
    assert "set_lamp" in limited.grammar and "note" not in limited.grammar
    assert limited.prompt_ids == free.prompt_ids


def test_arguments_in_tags_are_checked_against_their_schema(stack):
    kin = family("qwen3_coder")
    turn = calling(call("c", "note", '{"tags": [7, 7], "text": ""}'), content="")
    stack.add("m", kin.profile).will_say(kin.reply([user("Hi")], turn, CHAT_TOOLS))
    fields = {"messages": [user("Hi")], "tools": CHAT_TOOLS, "tool_choice": "required"}
    assert "uniqueItems" in stack.refusal("/v1/chat/completions", 422, **fields)["message"]
    stack.engine.will_say("No.")
    assert "no call" in stack.refusal("/v1/chat/completions", 422, **fields)["message"]


def test_kimi_gets_its_results_under_the_ids_that_it_wrote(stack):
    kin = family("kimi_k2")
    engine = stack.add("m", kin.profile)
    engine.will_say(kin.reply([user("Hi")], calling(call("c", "set_lamp"), content=""), [TOOL]))
    message = stack.chat(tools=[TOOL]).choices[0].message
    history = [user("Hi"), message.model_dump(), result(message.tool_calls[0].id, "done")]
    again = stack.chat(history, tools=[TOOL]).choices[0].message
    prompt = Decoder(engine.tokenizer).decode(engine.submits[-1].prompt_ids)
    assert "## Return of functions.set_lamp:0" in prompt
    assert again.tool_calls[0].id == "functions.set_lamp:1"
