"""Documents in requests of every dialect."""

import anthropic
import openai
import pytest

from corral.gateway.documents.loader import DocumentLoader
from harness.documents import assert_whole_and_in_order, by_reportlab, by_typst, drawn, scan
from tests.support import models
from tests.support.dialogues import call, calling, user
from tests.support.documents import document, encoded, file_part
from tests.support.lasting import as_key
from tests.support.people import team_gateway
from tests.support.providers import MockProvider
from tests.support.scripted import ScriptedEngine, last_prompt

QUESTION = "How many are there?"


@pytest.fixture(scope="module")
def api():
    with team_gateway({"name": "other", "models": ["*", "far"]}, max_document_bytes=10**6) as api:
        api.anthropic = anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0)
        yield api


@pytest.mark.parametrize("write", [by_reportlab, by_typst])
def test_a_pdf_gives_one_prompt_and_count_in_every_dialect_inline_or_stored(api, write):
    pdf, text = write(), {"type": "text", "text": QUESTION}
    messages = [user([file_part(pdf), text])]
    tokens = api.chat(messages).usage.prompt_tokens
    prompt = last_prompt(api)
    assert_whole_and_in_order(prompt)
    assert "<title>report.pdf</title>" in prompt and f"</document>\n{QUESTION}" in prompt
    assert api.ok("/tokenize", messages=messages)["count"] == tokens
    assert api.ok("/tokenlen", inputs=[messages])["results"][0]["count"] == tokens

    stored = api.client.files.create(file=("report.pdf", pdf), purpose="user_data")
    api.chat([user([{"type": "file", "file": {"file_id": stored.id}}, text])])
    assert last_prompt(api) == prompt
    for fields in ({"file_id": stored.id}, {"file_data": encoded(pdf), "filename": "report.pdf"}):
        content = [{"type": "input_file", **fields}, {"type": "input_text", "text": QUESTION}]
        api.client.responses.create(model="smol", input=[user(content)])
        assert last_prompt(api) == prompt

    uploaded = api.anthropic.beta.files.upload(file=("report.pdf", pdf, "application/pdf"))
    assert (uploaded.size_bytes, uploaded.mime_type) == (len(pdf), "application/pdf")
    inline = {"type": "base64", "media_type": "application/pdf", "data": encoded(pdf)}
    for source in (inline, {"type": "file", "file_id": uploaded.id}):
        fields = {"model": "smol", "messages": [user([document(source), text])]}
        api.anthropic.messages.create(**fields, max_tokens=5)
        assert last_prompt(api) == prompt
        assert api.anthropic.messages.count_tokens(**fields).input_tokens == tokens


def test_a_tools_result_may_hold_a_document(api):
    pdf, asked = by_reportlab(), user("Fetch it.")
    result = {"role": "tool", "tool_call_id": "c", "content": [file_part(pdf)]}
    api.chat([asked, calling(call("c", "fetch", "{}")), result])
    assert_whole_and_in_order(last_prompt(api))

    made = {"type": "function_call", "call_id": "c", "name": "fetch", "arguments": "{}"}
    output = [{"type": "input_file", "file_data": encoded(pdf)}]
    api.ok(
        "/v1/responses",
        input=[asked, made, {"type": "function_call_output", "call_id": "c", "output": output}],
    )
    assert_whole_and_in_order(last_prompt(api))

    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "fetch"}]}
    content = [document({"type": "base64", "data": encoded(pdf)})]
    result = user([{"type": "tool_result", "tool_use_id": "c", "content": content}])
    api.ok("/v1/messages", messages=[asked, used, result])
    assert_whole_and_in_order(last_prompt(api))


def test_a_follow_up_reads_no_file_again_and_nobody_else_gains_from_that(api, monkeypatch):
    reads, read = [], DocumentLoader._read
    monkeypatch.setattr(DocumentLoader, "_read", lambda *each: reads.append(1) or read(*each))
    stored = api.client.files.create(file=("notes.txt", b"Pink birds"), purpose="user_data")
    content = [{"type": "input_file", "file_id": stored.id}, file_part(b"Grey birds")]
    first = api.ok("/v1/responses", input=[user(content)], truncation="auto")
    api.ok("/v1/responses", input="And then?", previous_response_id=first["id"])
    assert "Pink birds" in last_prompt(api) and len(reads) == 2

    other = as_key(api, "other")
    other.ok("/v1/responses", input=[user(content[1:])])
    assert len(reads) == 3
    other.refusal("/v1/responses", 404, input=[user(content)])
    api.client.files.delete(stored.id)
    api.refusal("/v1/responses", 404, input="Still?", previous_response_id=first["id"])


def test_a_scanned_page_goes_as_a_picture_or_is_named(api):
    messages = [user([file_part(drawn(lambda canvas: canvas.drawString(9, 9, "Typed"), scan))])]
    with pytest.raises(openai.BadRequestError, match=r"report\.pdf.*page 2 has no text"):
        api.chat(messages)

    profile = models.profile(models.SMOLVLM)
    engine = ScriptedEngine(profile, 8192)
    engine.features = (*engine.features, "images")
    api.run(engine, "seeing", profile)
    api.model, api.engine = "smol", api._workers[0]
    reply = api.ok("/v1/chat/completions", model="seeing", messages=messages)
    assert len(engine.submits[-1].images) == 1
    assert (
        api.ok("/tokenize", model="seeing", messages=messages)["count"]
        == reply["usage"]["prompt_tokens"]
    )

    with MockProvider() as mock:
        api.apply(hosted={"far": {"provider": {"url": mock.url, "model": "m"}}})
        as_key(api, "other").ok("/v1/chat/completions", model="far", messages=messages)
    before, picture, _ = mock.requests[0]["messages"][0]["content"]
    assert "Typed" in before["text"] and picture["image_url"]["url"].startswith("data:image/jpeg")


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user([file_part(b"x" * (10**6 + 1))]), "the limit is 1000000 (--max-document-bytes)"),
        (user([file_part(b"x")] * 101), "the limit is 100 (--max-documents)"),
        (
            user([file_part(b"%PDF-1.7", "a.pdf")]),
            '"a.pdf" in messages[0].content[0] cannot be used',
        ),
        (user([{"type": "file", "file": {}}]), "exactly one of"),
        (user([{"type": "file", "file": {"file_data": "data:text/plain,Hi"}}]), "lacks ;base64"),
        (user([{"type": "input_file", "file_url": "http://127.0.0.1:1/a.pdf"}]), "--image-host"),
        ({"role": "system", "content": [file_part(b"x")]}, "goes directly in a user's message"),
    ],
    ids=range(7),
)
def test_a_bad_file_gets_a_refusal_that_names_it(api, message, words):
    assert words in api.refusal("/v1/chat/completions", messages=[message])["message"]


def test_a_file_that_takes_too_long_is_refused_and_the_gateway_goes_on():
    with team_gateway(max_document_seconds=0.001) as api:
        error = api.refusal("/v1/chat/completions", messages=[user([file_part(by_reportlab())])])
        assert "--max-document-seconds" in error["message"] and api.say()[0] == "Hello there"
