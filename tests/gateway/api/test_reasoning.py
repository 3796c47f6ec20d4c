"""Thinking on, off and within a bound, and reasoning as history, in every dialect."""

import pytest

from tests.support import models
from tests.support.dialogues import TOOL, call, calling, json_format, object_of, result, user
from tests.support.families import Family, family
from tests.support.scripted import Stack, last_prompt, real_worker

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SWITCHED = ("command_r7b", "deepseek_v3_2", "gemma4", "qwen3", "qwen3_5")
NAMES = (*SWITCHED, "deepseekv3", "gptoss", "ministral3")
ASKING = {
    CHAT: {"messages": [user("Hi")]},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": [user("Hi")], "max_tokens": 999},
}
ON_AND_OFF = {
    CHAT: ({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    RESPONSES: ({"reasoning": {"effort": "high"}}, {"reasoning": {"effort": "none"}}),
    MESSAGES: ({"thinking": {"type": "adaptive"}}, {"thinking": {"type": "disabled"}}),
}


@pytest.fixture(scope="module")
def _thinkers():
    with Stack() as stack:
        stack.engines = {name: stack.add(name, family(name).profile) for name in NAMES}
        yield stack


@pytest.fixture
def api(_thinkers, name):
    _thinkers.model, _thinkers.engine = name, _thinkers.engines[name]
    _thinkers.engine.reset()
    return _thinkers


def bounded(route, budget):
    if route == MESSAGES:
        return {"thinking": {"type": "enabled", "budget_tokens": budget}}
    return ON_AND_OFF[route][0] | {"thinking_token_budget": budget}


def reasoning_and_text(route, reply):
    if route == CHAT:
        message = reply["choices"][0]["message"]
        return message.get("reasoning_content", ""), message["content"]
    if route == MESSAGES:
        parts = {block["type"]: block[block["type"]] for block in reply["content"]}
        return parts.get("thinking", ""), parts["text"]
    parts = {item["type"]: item["content"][0]["text"] for item in reply["output"]}
    return parts.get("reasoning", ""), parts["message"]


def think_without_end(api):
    """Have the model say " so" until its reasoning is closed for it, and then "Yes"."""
    form = family(api.model).model.builder(with_tools=False).replies.syntax.form
    is_opened = api.model in ("deepseek_v3_2", "deepseekv3", "qwen3_5")
    api.engine.will_say("" if is_opened else form.reasoning.opener.rstrip(), *[" so"] * 400)
    api.engine.after_resume = api.engine.tokenizer.encode("Yes")


@pytest.mark.parametrize("name", SWITCHED)
@pytest.mark.parametrize("route", ASKING)
def test_thinking_is_turned_on_and_off_as_the_template_does_it(api, name, route):
    for fields, thinking in zip(ON_AND_OFF[route], (True, False), strict=True):
        response = api.post(route, **ASKING[route], **fields)
        assert "x-corral-ignored" not in response.headers
        expected = family(name).render([user("Hi")], None, prompt=True, thinking=thinking)
        assert last_prompt(api) == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("route", ASKING)
@pytest.mark.parametrize("all_at_once", [False, True])
def test_at_the_bound_the_reasoning_is_closed_and_the_answer_follows(api, route, all_at_once):
    think_without_end(api)
    api.engine.all_at_once = all_at_once
    reply = api.ok(route, **ASKING[route], **bounded(route, 5))
    assert reasoning_and_text(route, reply) == (" so" * 5, "Yes")
    usage = reply["usage"]
    generated = usage.get("completion_tokens") or usage["output_tokens"]
    assert generated == len(api.engine.submits[-1].resume_ids) + 2


@pytest.mark.parametrize("name", ["deepseekv3", "gptoss", "ministral3"])
def test_a_template_without_a_switch_has_its_reasoning_closed_at_once(api):
    think_without_end(api)
    assert reasoning_and_text(CHAT, api.ok(CHAT, **ASKING[CHAT], reasoning_effort="none")) == (
        "",
        "Yes",
    )


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_an_effort_that_the_template_lacks_is_a_bound(api):
    think_without_end(api)
    message = api.chat(reasoning_effort="minimal").choices[0].message
    assert message.reasoning_content == " so" * 256


@pytest.mark.parametrize("name", ["gptoss"])
@pytest.mark.parametrize(
    ("asked", "given"), [("none", "low"), ("medium", "medium"), ("max", "high")]
)
def test_a_template_gets_the_nearest_effort_that_its_model_knows(api, asked, given):
    api.chat(reasoning_effort=asked)
    assert f"Reasoning: {given}\n" in last_prompt(api)


def test_an_effort_is_the_switch_of_a_template_that_has_no_other(stack):
    setting = (
        "{% set effort = reasoning_effort or 'none' %}[effort {{ effort }}]"
        "{{ raise_exception('No such effort.') if effort not in ('none', 'high') }}"
    )
    stack.add("m", Family(setting + models.template_source("ministral3")).profile)
    for route, fields, given in [
        (MESSAGES, bounded(MESSAGES, 1024), "high"),
        (CHAT, {"reasoning_effort": "low"}, "high"),
        (CHAT, {"reasoning_effort": "none"}, "none"),
    ]:
        stack.ok(route, **ASKING[route], **fields)
        assert last_prompt(stack).startswith(f"[effort {given}]")


@pytest.mark.parametrize(("name", "stop"), [("gptoss", "final"), ("qwen3_5", "\n\n")])
def test_no_stop_string_matches_in_a_header_or_where_the_reasoning_is_closed(api, stop):
    think_without_end(api)
    assert api.say(thinking_token_budget=2, stop=stop) == ("Yes", "stop")


@pytest.mark.parametrize("name", ["ministral3"])
def test_an_answer_that_was_cut_before_any_text_can_be_sent_back(api):
    api.chat([user("W1"), {"role": "assistant", "content": ""}, user("W2")])
    assert "W1\n\nW2" in last_prompt(api)


@pytest.mark.parametrize("name", ["qwen3_5"])
def test_closing_the_reasoning_counts_against_max_tokens(api, stream):
    think_without_end(api)
    for max_tokens in range(4, 10):
        reply = api.chat(
            stream=stream,
            max_tokens=max_tokens,
            thinking_token_budget=5,
            logprobs=True,
            stream_options={"include_usage": True} if stream else None,
        )
        *_, last = reply if stream else [reply]
        assert last.usage.completion_tokens == max_tokens


def test_a_model_that_does_not_think_names_the_field_as_ignored(scripted):
    for route, field in ((CHAT, "reasoning_effort"), (RESPONSES, "reasoning.effort")):
        response = scripted.post(route, **ASKING[route], **ON_AND_OFF[route][0])
        assert response.headers["x-corral-ignored"] == field


@pytest.mark.parametrize("name", ["qwen3", "ministral3", "gptoss"])
def test_reasoning_goes_back_under_either_name(api):
    prompts = set()
    for key in ("reasoning", "reasoning_content"):
        turn = calling(call("c", "set_lamp"), **{key: "It is dark."})
        api.chat([user("Hi"), turn, result("c", "done")], tools=[TOOL])
        prompts.add(last_prompt(api))
    assert len(prompts) == 1 and "It is dark." in prompts.pop()


def test_responses_takes_its_own_reasoning_back(scripted):
    scripted.engine.will_say("<think>Green is calm.</think>Green.")
    first = scripted.ok(RESPONSES, input="A colour?")
    assert [item["type"] for item in first["output"]] == ["reasoning", "message"]
    items = [user("A colour?"), *first["output"], user("Why?")]
    chained = scripted.ok(RESPONSES, input="Why?", previous_response_id=first["id"])
    resent = scripted.ok(RESPONSES, input=items)
    counted = scripted.ok(f"{RESPONSES}/input_tokens", input=items)
    assert chained["usage"]["input_tokens"] == resent["usage"]["input_tokens"]
    assert counted["input_tokens"] == resent["usage"]["input_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "gptoss"])
def test_a_real_engine_follows_the_format_with_its_special_tokens(tmp_path, name):
    from transformers import AutoConfig, AutoModelForCausalLM, set_seed

    set_seed(0)
    kin = family(name)
    settings = models.TINY["llama"] | {
        "vocab_size": len(kin.tokenizer),
        "max_position_embeddings": 2048,
    }
    settings["eos_token_id"] = sorted(kin.model.stop_ids)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **settings)).save_pretrained(
        tmp_path
    )
    kin.reference.save_pretrained(tmp_path)
    # It would rather reason than answer, and for ever.
    keen = {
        "logit_bias": {str(kin.tokenizer.encode("analysis")[0]): 20},
        "thinking_token_budget": 6,
    }
    with real_worker(tmp_path) as api:
        schema = object_of(ok={"const": True})
        message = api.chat(response_format=json_format(schema), **keen).choices[0].message
        assert (message.reasoning_content, message.content) == ("analysis" * 6, '{"ok": true}')

        choice = api.chat(
            tools=[TOOL], tool_choice="required", parallel_tool_calls=False, **keen
        ).choices[0]
        assert choice.finish_reason == "tool_calls"
        spellings = ['{"on": true}', '{"on": false}']
        if name == "gptoss":  # Its model is trained to write no spaces, so it may.
            spellings += ['{"on":true}', '{"on":false}']
        assert choice.message.tool_calls[0].function.arguments in spellings

        turn = {"role": "assistant", "reasoning": "User greets.", "content": "Hello!"}
        message = api.chat(guided_choice=[kin.reply([user("Hi")], turn, None)]).choices[0].message
        assert (message.reasoning_content, message.content) == ("User greets.", "Hello!")
