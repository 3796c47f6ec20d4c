import re
import subprocess

import anthropic
import pytest

from corral.settings import GatewaySettings
from harness.api import Api
from harness.processes import Process, wait_until
from harness.programs import ROOT, node_program
from tests.support import models
from tests.support.dialogues import HISTORY, TOOL, assistant, call, calling, result, system, user
from tests.support.scripted import Stack

PAGE = "http://localhost:5173"
FUNCTION = TOOL["function"]
MESSAGES = [
    system("Be brief."),
    user("Lamp on 🦩"),
    calling(call("c1", "set_lamp", '{"on": true}'), content="At once."),
    result("c1", "done"),
    user("Thanks."),
]


@pytest.fixture(scope="module")
def fleet():
    with Stack(GatewaySettings(cors_origin=[PAGE])) as stack:
        for model in (models.GRANITE, models.SMOL):
            stack.add(model, models.profile(model), context_length=1000)
        yield stack


def every_count(api, model):
    """The same conversation, in each dialect."""
    items = [
        user("Lamp on 🦩"),
        assistant([{"type": "output_text", "text": "At once."}]),
        {"type": "function_call", "call_id": "c1", "name": "set_lamp", "arguments": '{"on": true}'},
        {"type": "function_call_output", "call_id": "c1", "output": "done"},
        user([{"type": "input_text", "text": "Thanks."}]),
    ]
    blocks = [
        user("Lamp on 🦩"),
        assistant(
            [
                {"type": "text", "text": "At once."},
                {"type": "tool_use", "id": "c1", "name": "set_lamp", "input": {"on": True}},
            ]
        ),
        user(
            [
                {"type": "tool_result", "tool_use_id": "c1", "content": "done"},
                {"type": "text", "text": "Thanks."},
            ]
        ),
    ]
    claude_tool = {
        "name": "set_lamp",
        "description": FUNCTION["description"],
        "input_schema": FUNCTION["parameters"],
    }
    claude = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0)
    responses_tools = [{"type": "function", **FUNCTION}]
    return {
        api.ok("/tokenize", model=model, messages=MESSAGES, tools=[TOOL])["count"],
        api.ok("/tokenlen", model=model, inputs=[MESSAGES], tools=[TOOL])["results"][0]["count"],
        api.ok("/tokenlen", model=model, inputs=[{"messages": MESSAGES}], tools=[TOOL])["results"][
            0
        ]["count"],
        api.client.responses.input_tokens.count(
            model=model, instructions="Be brief.", input=items, tools=responses_tools
        ).input_tokens,
        claude.messages.count_tokens(
            model=model, system="Be brief.", messages=blocks, tools=[claude_tool]
        ).input_tokens,
    }


@pytest.mark.parametrize("model", [models.GRANITE, models.SMOL])
def test_every_count_equals_the_usage_tools_included(fleet, model):
    usage = fleet.ok(
        "/v1/chat/completions", model=model, messages=MESSAGES, tools=[TOOL], max_tokens=1
    )["usage"]
    assert every_count(fleet, model) == {usage["prompt_tokens"]}
    assert usage["prompt_tokens"] > fleet.ok("/tokenize", model=model, messages=MESSAGES)["count"]


def test_granites_tool_prompt_equals_apply_chat_template(fleet):
    ids = fleet.ok("/tokenize", model=models.GRANITE, messages=HISTORY, tools=[TOOL])["tokens"]
    assert ids == models.chat_ids(models.GRANITE, HISTORY, tools=[TOOL])


def test_counts_go_beyond_the_context_and_say_what_fits(fleet):
    assert fleet.complete(" word" * 990).usage.prompt_tokens == 990
    assert fleet.ok(
        "/tokenlen", inputs=["", " word" * 990, " word" * 991, " word" * 5000], max_tokens=10
    ) == {
        "context_length": 1000,
        "results": [
            {"count": 0, "remaining": 1000, "fits": True},
            {"count": 990, "remaining": 10, "fits": True},
            {"count": 991, "remaining": 9, "fits": False},
            {"count": 5000, "remaining": -4000, "fits": False},
        ],
    }
    prompts = [
        {"model": models.SMOL, "prompt": " word" * 990, "max_tokens": room} for room in (10, 11)
    ]
    assert fleet.ok("/api/v1/token_check", prompts=prompts)["prompts"] == [
        {"fits": fits, "tokenCount": 990, "contextLength": 1000} for fits in (True, False)
    ]


def test_counting_works_with_every_worker_dead(stack):
    engine = stack.add("m", models.profile(models.GRANITE))
    before = every_count(stack, "m")
    engine.stop()
    wait_until(lambda: not stack.http.get("/status").json()["workers"])
    assert every_count(stack, "m") == before


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/tokenlen", {"inputs": ["a", []]}, "inputs[1]: messages is empty"),
        ("/tokenlen", {"inputs": ["a", [{"role": "robot"}]]}, "inputs[1][0].role"),
        ("/tokenlen", {"inputs": ["a"] * 10_001}, "10001"),
        ("/v1/responses/input_tokens", {"input": [{"content": "a"}]}, "input[0].role is required"),
        (
            "/v1/responses/input_tokens",
            {"input": "a", "tools": [{"type": "namespace", "name": "a", "tools": [{}]}]},
            "tools[0].tools[0].name is required",
        ),
        ("/v1/messages/count_tokens", {"messages": [user([{"type": "video"}])]}, '"video"'),
        (
            "/v1/messages/count_tokens",
            {"messages": [user([{"type": "tool_use", "id": "1", "name": "f"}])]},
            "no user message",
        ),
    ],
)
def test_what_cannot_be_counted_is_refused(fleet, path, body, words):
    assert words in fleet.refusal(path, **body)["message"]


def test_anthropics_route_has_anthropics_error_body(fleet):
    reply = fleet.post("/v1/messages/count_tokens", model="other", messages=[user("Hi")]).json()
    assert (reply["type"], reply["error"]["type"]) == ("error", "not_found_error")


def test_only_the_named_origins_may_read_replies_errors_included(fleet, scripted):
    def allowed(api, origin):
        asking = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "content-type",
        }
        replies = (
            api.http.options("/tokenlen", headers=asking),
            api.http.post("/tokenlen", headers={"origin": origin}),
        )
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    assert allowed(fleet, PAGE) == [PAGE, PAGE]
    assert allowed(fleet, "http://localhost:1") == allowed(scripted, PAGE) == [None, None]


def test_every_counting_route_has_a_typed_request_and_reply(fleet):
    document = fleet.http.get("/openapi.json").json()
    for path in (
        "/tokenize",
        "/tokenlen",
        "/api/v1/token_check",
        "/v1/responses/input_tokens",
        "/v1/messages/count_tokens",
    ):
        route = document["paths"][path]["post"]
        for part in (route["requestBody"], route["responses"]["200"]):
            name = part["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            assert document["components"]["schemas"][name]["properties"]


@pytest.mark.slow
def test_the_typescript_example_compiles_strictly_and_runs(fleet, tmp_path):
    (example,) = re.findall(r"```ts\n(.*?)```", (ROOT / "docs/counting.md").read_text(), re.DOTALL)
    (tmp_path / "example.mts").write_text(example.replace("http://127.0.0.1:8000", fleet.url))
    compiler = [
        node_program("tsc"),
        "--strict",
        "--target",
        "es2022",
        "--module",
        "nodenext",
        "example.mts",
    ]
    subprocess.run(compiler, cwd=tmp_path, check=True)
    printed = subprocess.check_output(["node", "example.mjs"], cwd=tmp_path, text=True)
    size = len(models.chat_ids(models.GRANITE, [user("Why are flamingos pink?")]))
    assert printed == f"{size} tokens, {1000 - size} to spare\n"


@pytest.mark.slow
def test_a_gateway_counts_with_no_controller_no_torch_and_no_weights(base_install, tmp_path):
    assert not list(base_install[0].parent.parent.glob("lib/*/site-packages/torch"))
    flags = ["gateway", "--tokenizer", models.SMOL, "--port=0"]
    with Process(
        *flags, program=base_install, env={"HF_HUB_CACHE": str(tmp_path)}, cwd=tmp_path
    ) as gateway:
        api = Api(gateway.wait_for(r"listens at (\S+)/v1")[1], models.SMOL)
        assert api.ok("/tokenize", messages=[user("Hi 12")])["tokens"] == models.chat_ids(
            models.SMOL, [user("Hi 12")]
        )
        assert len(every_count(api, models.SMOL)) == 1
        assert api.refusal("/v1/completions", 503, prompt="Hi")
        assert all(" INFO " in line for line in gateway.output.splitlines()), gateway.output
    assert not list(tmp_path.rglob("*.safetensors"))
