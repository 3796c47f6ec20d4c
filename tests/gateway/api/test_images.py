"""Images in each dialect, up to the worker's door."""

import base64
import contextlib
import http.server
import json
import struct
import threading
import zlib

import anthropic
import pytest

from corral.cli.inspect import inspect
from corral.errors import SetupError
from corral.gateway.images.sources import Fetcher
from corral.model.processor import load_processor
from corral.settings import EngineSettings, GatewaySettings, ImageSettings, Limits, ProfileSettings
from harness.pictures import content, data_url, file_of, picture
from harness.processes import call, run
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.scripted import ScriptedEngine, Stack, last_prompt
from tests.support.tiers import repeats
from tests.support.vision import make_seeing, messages_of, reference_inputs

CHAT = "/v1/chat/completions"
RED, BLUE = file_of(picture("red")), file_of(picture("blue"))


@contextlib.contextmanager
def file_server(elsewhere=""):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            target = {"/moved": "/red", "/loop": "/loop", "/away": f"{elsewhere}/red"}.get(
                self.path
            )
            self.send_response(302 if target else 404 if self.path == "/gone" else 200)
            self.send_header("location", target or "")
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(bytes(2**21) if self.path == "/huge" else RED)
                while self.path == "/slow" and not done.wait(0.1):
                    self.wfile.write(b"\0")

        def log_message(self, *arguments):
            pass

    done = threading.Event()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        done.set()
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_seeing(tmp_path_factory.mktemp("seeing"), "gemma3")


def add_seeing(stack, name, profile):
    engine = ScriptedEngine(profile, 512)
    engine.features = (*engine.features, "images")
    return stack.run(engine, name, profile)


@pytest.fixture(scope="module")
def api(folder):
    with file_server() as unlisted, file_server(unlisted.url) as listed:
        settings = GatewaySettings(
            images=ImageSettings([listed.host], image_timeout=3),
            limits=Limits(max_images=30, max_body_bytes=2**20),
        )
        with Stack(settings) as stack:
            stack.add("blind", models.profile(models.SMOL))
            add_seeing(stack, "seeing", models.profile(folder))
            stack.listed, stack.unlisted = listed, unlisted
            yield stack


def linked(url):
    return [user([{"type": "image_url", "image_url": {"url": url}}])]


def sent(api):
    """The last prompt's ids, and its images' files."""
    submit = api.engine.submits[-1]
    for image in submit.images:
        span = submit.prompt_ids[image.start : image.end]
        assert span[0] == image.placeholder_id and len(span) == 18
    return submit.prompt_ids, [image.data for image in submit.images]


def block(data):
    encoded = base64.b64encode(data).decode()
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded},
    }


def test_every_dialect_sends_the_processors_prompt_and_counts_it(api, folder):
    turns = [["Compare\n", picture("red"), picture("blue"), "please."]]
    ids = reference_inputs(folder, turns)["input_ids"][0].tolist()
    chat = [user(content(*turns[0]))]
    first, last = ({"type": "input_text", "text": text} for text in ("Compare\n", "please."))
    images = [{"type": "input_image", "image_url": data_url(data)} for data in (RED, BLUE)]
    items = [user([first, *images, last])]
    blocks = [user([*content("Compare\n"), block(RED), block(BLUE), *content("please.")])]
    claude = anthropic.Anthropic(base_url=api.url, api_key="unused").messages
    for usage in [
        lambda: api.chat(chat).usage.prompt_tokens,
        lambda: api.client.responses.create(model="seeing", input=items).usage.input_tokens,
        lambda: claude.create(model="seeing", messages=blocks, max_tokens=9).usage.input_tokens,
    ]:
        assert (usage(), sent(api)) == (len(ids), (ids, [RED, BLUE]))
    assert api.ok("/tokenize", messages=chat)["tokens"] == ids
    assert api.ok("/tokenlen", inputs=["a", chat])["results"][1]["count"] == len(ids)
    assert api.ok("/v1/responses/input_tokens", input=items)["input_tokens"] == len(ids)
    assert claude.count_tokens(model="seeing", messages=blocks).input_tokens == len(ids)


def test_results_images_follow_them_in_the_order_of_the_calls(api):
    calls = [{"id": key, "function": {"name": "shoot", "arguments": "{}"}} for key in "ab"]
    results = {"b": ["Second", BLUE], "a": ["First", RED]}
    messages = [user("Look."), {"role": "assistant", "tool_calls": calls}]
    messages += [
        {"role": "tool", "tool_call_id": key, "content": content(*parts)}
        for key, parts in results.items()
    ]
    api.chat(messages)
    expected, prompt = sent(api), last_prompt(api)
    assert expected[1] == [RED, BLUE] and "'type'" not in prompt
    assert prompt.index("First") < prompt.index("Second") < prompt.index("<start_of_image>")

    items = [{"type": "function_call", "call_id": key, "name": "shoot"} for key in "ab"]
    uses = [{"type": "tool_use", "id": key, "name": "shoot", "input": {}} for key in "ab"]
    answers = []
    for key, (text, data) in results.items():
        output = [*content(text), {"type": "input_image", "image_url": data_url(data)}]
        items.append({"type": "function_call_output", "call_id": key, "output": output})
        blocks = [*content(text), block(data)]
        answers.append({"type": "tool_result", "tool_use_id": key, "content": blocks})
    api.ok("/v1/responses", input=[user("Look."), *items])
    assert sent(api) == expected
    api.ok("/v1/messages", messages=[user("Look."), assistant(uses), user(answers)])
    assert sent(api) == expected


def test_a_stored_response_keeps_its_image_and_truncation_counts_it(api):
    asked = [user([{"type": "input_image", "image_url": data_url(RED)}])]
    first = api.ok("/v1/responses", input=asked)
    api.ok("/v1/responses", input="And?", previous_response_id=first["id"])
    assert sent(api)[1] == [RED]
    long = [*asked, assistant("Yes.")] * 25 + [user(content(BLUE))]
    assert api.refusal("/v1/responses", input=long)["code"] == "context_length_exceeded"
    api.ok("/v1/responses", input=long, truncation="auto")
    assert 5 < len(sent(api)[1]) < 25 and sent(api)[1][-1] == BLUE


def test_truncation_is_not_stopped_by_the_images_that_it_drops(api):
    expired = user([{"type": "input_image", "image_url": f"{api.listed.url}/gone"}])
    turns = [expired, assistant("Yes."), *[user(content(RED)), assistant("Yes.")] * 40]
    api.listed.paths.clear()
    api.ok("/v1/responses", input=[*turns, user(content(BLUE))], truncation="auto")
    assert sent(api)[1][-2:] == [RED, BLUE] and api.listed.paths == []
    wordy = [expired, assistant("Yes."), *[user("Tell me more. " * 9), assistant("Yes.")] * 30]
    api.ok("/v1/responses", input=[*wordy, user(content(BLUE))], truncation="auto")
    assert sent(api)[1] == [BLUE]
    error = api.refusal("/v1/responses", input=[*wordy[:4], user("And?")], truncation="auto")
    assert "404" in error["message"]
    crowded = [user(content(*[RED] * 30)), assistant("Yes."), user(content(BLUE))]
    api.ok("/v1/responses", input=crowded, truncation="auto")
    assert sent(api)[1] == [BLUE]


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize("images", [[], [RED]])
def test_a_typed_placeholder_stays_text(api, role, images):
    typed = "<start_of_image><image_soft_token>"
    api.chat([{"role": role, "content": typed}, user(content(*images, "Hi"))])
    (ids, files), placeholder = sent(api), api.engine.tokenizer.marker_ids["<start_of_image>"]
    assert typed in last_prompt(api) and (ids.count(placeholder), files) == (len(images), images)


def test_data_urls_are_read_as_tools_write_them(api):
    plain = data_url(RED)
    for url in [
        plain.rstrip("="),
        plain.replace("+", "%2B").replace("image/png", "application/octet-stream"),
        f"DATA:image/jpg;name=a.jpg;BASE64,{base64.encodebytes(RED).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(RED).decode()}",
    ]:
        api.chat(linked(url))
        assert sent(api)[1] == [RED]


def with_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(RED[:-60]), "damaged"),
        (data_url(b"%PDF-1.7"), "not a PNG"),
        (data_url(b""), "empty"),
        (data_url(with_size(60_000, 50_000)), "60000x50000 pixels"),
        ("data:image/png;base64,é", "not base64"),
        ("data:image/png,abc", "data URL"),
        ("file:///picture.png", "no data, http or https URL"),
        ("picture.png", "no data, http or https URL"),
        ("http://[", "URL"),
        ("{unlisted}/red", "--image-host"),
        ("{listed}/away", "redirected to"),
        ("{listed}/loop", "more than 5 times"),
        ("{listed}/gone", "404"),
        ("{listed}/huge", "--max-body-bytes"),
        ("{listed}/slow", "--image-timeout"),
    ],
    ids=lambda value: value[:24],
)
def test_an_image_that_cannot_be_used_is_named(api, url, cause):
    url = url.format(listed=api.listed.url, unlisted=api.unlisted.url)
    error = api.refusal(CHAT, messages=[user(content(RED, "Hi")), assistant("Hi"), *linked(url)])
    assert error["param"] == "messages[2].content[0]"
    assert error["param"] in error["message"] and cause in error["message"]
    assert api.unlisted.paths == []


def test_a_listed_host_is_asked_once_for_a_request(api):
    api.listed.paths.clear()
    api.chat(linked(f"{api.listed.url}/moved") * 2, n=2)
    assert sent(api)[1] == [RED, RED] and api.listed.paths == ["/moved", "/red"]


@pytest.mark.parametrize("listed", ["*", "http://example.com", "example.com/a", "a:b", "a,b", ""])
def test_what_is_no_host_cannot_be_listed(listed):
    with pytest.raises(SetupError, match="--image-host"):
        Fetcher(ImageSettings([listed]))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user(content(*[RED] * 31))], "31 images; the limit is 30 (--max-images)"),
        ([{"role": "system", "content": content(RED)}], "messages[0].content[0].type"),
        ([user([{"type": "image_url"}])], "messages[0].content[0].image_url"),
        ([user([block(RED)])], 'an image is an "image_url"'),
        ([{"role": "system", "content": [block(RED)]}], "goes directly in a user's message"),
        ([user([{"type": "input_audio"}])], "only text, images and files"),
    ],
)
def test_other_refusals_name_their_cause(api, messages, cause):
    assert cause in api.refusal(CHAT, messages=messages)["message"]


def test_a_detail_that_is_not_kept_to_is_named(api):
    for detail, ignored in [("high", None), ("low", "messages.content.image_url.detail")]:
        part = {"type": "image_url", "image_url": {"url": data_url(RED), "detail": detail}}
        response = api.post(CHAT, messages=[user([part])])
        assert (response.status_code, response.headers.get("x-corral-ignored")) == (200, ignored)


def test_a_text_model_names_those_that_can_see(api):
    error = api.refusal(CHAT, model="blind", messages=[user(content(RED))])
    assert "blind takes only text. These can see: seeing." in error["message"]
    listing = api.http.get("/v1/models?client_version=1").json()
    for cards in (listing["data"], listing["models"]):
        assert [card["input_modalities"] for card in cards] == [["text"], ["text", "image"]]


def test_the_processors_template_is_for_chats_with_images(stack, tmp_path):
    own = (make_seeing(tmp_path, "gemma3") / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").unlink()
    models.edit_json(tmp_path / "chat_template.json", chat_template=own)
    for_text = "{% for m in messages %}TEXT {{ m.content }}{% endfor %}"
    models.edit_json(tmp_path / "tokenizer_config.json", chat_template=for_text)
    add_seeing(stack, "m", models.profile(tmp_path))
    stack.chat("Hi")
    assert last_prompt(stack) == "TEXT Hi"
    stack.chat([user(content(RED))])
    assert sent(stack)[1] == [RED] and "TEXT" not in last_prompt(stack)


@pytest.mark.parametrize("family", ["qwen3_5", *repeats("gemma3", "gemma4", "qwen3_vl")])
def test_a_familys_own_template_gives_the_processors_prompt(stack, family, tmp_path):
    template = models.template_source(family)
    (make_seeing(tmp_path, family) / "chat_template.jinja").write_text(template)
    models.edit_json(tmp_path / "tokenizer_config.json", bos_token="<|endoftext|>")
    add_seeing(stack, "m", models.profile(tmp_path))
    turns = [["Compare", picture("red"), picture("blue")], ["They differ."], [picture(), "And?"]]
    ids = reference_inputs(tmp_path, turns)["input_ids"][0].tolist()
    assert stack.ok("/tokenize", messages=messages_of(turns))["tokens"] == ids


def inspected(folder, capsys):
    inspect(ProfileSettings(), EngineSettings(engine="synthetic"), str(folder), json=True)
    return json.loads(capsys.readouterr().out)


def test_inspect_says_that_a_model_can_see(folder, capsys):
    report = inspected(folder, capsys)
    assert (report["input_modalities"], report["image_refusal"]) == (["text", "image"], None)


def test_the_processor_is_the_one_that_the_files_name(tmp_path):
    path = make_seeing(tmp_path, "qwen2_5_vl") / "processor_config.json"
    assert type(load_processor(tmp_path)).__name__ == "Qwen2_5_VLProcessor"
    models.edit_json(path, processor_class="Qwen2VLProcessor")
    assert type(load_processor(tmp_path)).__name__ == "Qwen2VLProcessor"


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("processor_config.json", '{"processor_class": "Idefics2Processor"}', "does not say which"),
        pytest.param(
            "preprocessor_config.json",
            '{"image_processor_type": "No"}',
            "cannot be loaded",
            marks=pytest.mark.full,
        ),
        pytest.param(
            "chat_template.jinja",
            "{{ messages }}",
            "writes 0 of their 1 images",
            marks=pytest.mark.full,
        ),
    ],
)
def test_inspect_says_why_a_model_would_take_no_image(file, text, cause, tmp_path, capsys):
    (make_seeing(tmp_path, "idefics3") / file).write_text(text)
    models.edit_json(tmp_path / "tokenizer_config.json", image_boundary_token="<global-img>")
    report = inspected(tmp_path, capsys)
    assert report["input_modalities"] == ["text"]
    assert cause in report["image_refusal"] and len(report["image_refusal"]) < 400


def test_corral_chat_sends_its_images_with_the_first_question(api, tmp_path):
    (tmp_path / "blue.png").write_bytes(BLUE)
    flags = [f"--url={api.url}", "--model=seeing", f"--image={tmp_path / 'blue.png'}"]
    flags.append(f"--image={api.listed.url}/red")
    assert run("chat", *flags, input="One\nTwo\n").stdout == "Hello there\n" * 2
    assert sent(api)[1] == [BLUE, RED] and "Two" in last_prompt(api)
    assert "Cannot read the image" in run("chat", *flags, "--image=/no/such.png").stderr


@pytest.mark.slow
def test_counting_needs_no_worker_and_no_torch(api, folder, base_install, tmp_path):
    messages = [user(content(RED, "Hi"))]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    flags = [tmp_path / "chats.jsonl", f"--model={folder}", "--json"]
    (record,) = json.loads(call(*base_install, "count", *flags))["records"]
    assert record["count"] == api.chat(messages).usage.prompt_tokens
