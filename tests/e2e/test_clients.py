"""The clients that people use, against the default model."""

import asyncio
import json
import os
import sys
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest

from harness.processes import call
from harness.programs import ROOT, program
from tests.support import models
from tests.support.dialogues import assistant, object_of, system, user
from tests.support.openai_spec import check

pytestmark = pytest.mark.slow

os.environ |= {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}

QUESTION = "What is the weather in Oslo?"
CITY = object_of(city={"type": "string"})


class Capital(pydantic.BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"It is 17 degrees and sunny in {city}."


@pytest.fixture(scope="module")
def api(granite):
    with anthropic.Anthropic(
        base_url=granite.url, api_key="unused", max_retries=0
    ) as granite.claude:
        yield granite


def test_chat_responses_and_messages_give_the_same_text_and_counts(api):
    rule, history, previous = "Answer in one short sentence.", [], None
    greedy = {"model": api.model, "extra_body": {"temperature": 0}}
    for question in ("Name a pink bird 🦩.", "Where does it live?"):
        history.append(user(question))
        chat = api.chat([system(rule), *history], max_tokens=30)
        text, usage = chat.choices[0].message.content, chat.usage
        response = api.client.responses.create(
            input=question,
            instructions=rule,
            previous_response_id=previous,
            max_output_tokens=30,
            **greedy,
        )
        message = api.claude.messages.create(system=rule, messages=history, max_tokens=30, **greedy)
        assert text and text == response.output_text == message.content[0].text
        for other in (response.usage, message.usage):
            assert other.input_tokens == usage.prompt_tokens
            assert other.output_tokens == usage.completion_tokens
        history, previous = [*history, assistant(text)], response.id


def test_structured_output_in_responses_and_messages(api):
    ask = {"model": api.model, "extra_body": {"temperature": 0}}
    question = "What is the capital of France? Answer in JSON."
    response = api.client.responses.parse(input=question, text_format=Capital, **ask)
    message = api.claude.messages.parse(
        messages=[user(question)], output_format=Capital, max_tokens=30, **ask
    )
    assert response.output_parsed == message.parsed_output == Capital(city="Paris")


def test_anthropics_tool_loop(api):
    tool = {"name": "get_weather", "description": get_weather.__doc__, "input_schema": CITY}
    ask = {"model": api.model, "tools": [tool], "max_tokens": 40, "extra_body": {"temperature": 0}}
    with api.claude.messages.stream(messages=[user(QUESTION)], **ask) as events:
        (use,) = events.get_final_message().content
    outcome = {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
    history = [user(QUESTION), assistant([use]), user([outcome])]
    assert "17" in api.claude.messages.create(messages=history, **ask).content[0].text


def test_the_agents_sdk_calls_a_tool(api):
    import agents

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                name="Forecaster",
                model=agents.OpenAIResponsesModel(api.model, client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=40),
                tools=[agents.function_tool(get_weather)],
            )
            streamed = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in streamed.stream_events():
                pass
            return streamed, await agents.Runner.run(agent, QUESTION)

    for outcome in asyncio.run(converse()):
        assert outcome.new_items[1].output == get_weather("Oslo")
        assert "17" in outcome.final_output


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_chats_calls_tools_and_structures(api, use_responses_api):
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(
        base_url=f"{api.url}/v1",
        api_key="unused",
        model=api.model,
        temperature=0,
        max_tokens=30,
        use_responses_api=use_responses_api,
    )
    expected = api.say("Say hello.", max_tokens=30)[0]
    assert llm.invoke("Say hello.").text == expected
    assert "".join(chunk.text for chunk in llm.stream("Say hello.")) == expected
    (called,) = llm.bind_tools([get_weather]).invoke(QUESTION).tool_calls
    assert (called["name"], called["args"]) == ("get_weather", {"city": "Oslo"})
    structured = llm.with_structured_output(Capital)
    assert structured.invoke("What is the capital of France? Answer in JSON.").city == "Paris"


def test_langchain_embeds(api):
    from langchain_openai import OpenAIEmbeddings

    embedder = OpenAIEmbeddings(
        base_url=f"{api.url}/v1",
        api_key="unused",
        model=models.MINILM,
        check_embedding_ctx_length=False,
    )
    direct = api.ok("/v1/embeddings", model=models.MINILM, input=["pear", "plum"])
    check("CreateEmbeddingResponse", direct)
    for vector, item in zip(
        embedder.embed_documents(["pear", "plum"]), direct["data"], strict=True
    ):
        assert vector == pytest.approx(item["embedding"], abs=1e-5)


def test_the_node_client(api):
    script, modules = ROOT / "tests/support/client.cjs", Path(sys.prefix) / "node/node_modules"
    node = ["env", f"NODE_PATH={modules}", program("node")]
    got = json.loads(call(*node, script, f"{api.url}/v1", api.model, models.MINILM))
    assert got["chat"] == got["response"] == api.say("Say hello.", max_tokens=20)[0]
    assert got["cities"] == ["Oslo"]
    direct = api.ok("/v1/embeddings", model=models.MINILM, input="pear")["data"][0]["embedding"]
    assert got["embedding"] == pytest.approx(direct, abs=1e-5)
