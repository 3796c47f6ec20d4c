"""The UI in a real Chromium."""

import asyncio
import contextlib
import json
import re
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from corral.gateway.http.uploads import Uploads
from corral.settings import GatewaySettings
from harness.api import Api
from harness.processes import Process, run, wait_until
from harness.programs import program
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.scripted import Stack

pytestmark = pytest.mark.slow

expect.set_options(timeout=30_000)
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a page as a new visitor. None may ask another host for anything."""
    asked = []
    with contextlib.ExitStack() as visitors:

        def visit(url, model=None):
            context = visitors.enter_context(
                browser.new_context(permissions=["clipboard-read", "clipboard-write"])
            )
            context.on("request", lambda request: asked.append(request.url))
            page = context.new_page()
            page.goto(url)
            if model:
                expect(page.get_by_label("Model", exact=True)).to_have_value(model)
            return page

        yield visit
    assert [
        url for url in asked if not url.startswith(("http://127.0.0.1:", "blob:", "data:"))
    ] == []


@pytest.fixture(scope="module")
def real():
    with Process("serve", models.SMOL, "--name=smol", "--port=0") as process:
        api = Api(process.wait_for(r"ready at (\S+)/v1")[1], "smol")
        api.page = process.wait_for(r"browser: (\S+)")[1]
        yield api


@pytest.fixture(scope="module")
def standalone():
    with Stack() as stack, Process("ui", "--port=0", "--url", stack.url) as process:
        stack.page = process.wait_for(r"UI is at (\S+)")[1]
        yield stack


def message_box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text, wait=True):
    answers = page.locator("#log .assistant").count()
    message_box(page).fill(text)
    message_box(page).press("Enter")
    if wait:
        expect(page.locator("#log .assistant").nth(answers)).to_contain_text("tokens/s")
        expect(button(page, "Send")).to_be_enabled()


def constrain(page, kind, constraint):
    page.get_by_role("button", name="Settings").click()
    page.get_by_role("radio", name=kind).check()
    page.get_by_role("textbox", name="Constraint").fill(constraint)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def test_chat_streams_emoji_meters_the_context_and_is_kept_and_exported(real, visit):
    page = visit(real.page, "smol")
    message_box(page).fill("Hello 🦩")
    expect(page.locator(".meter")).to_have_text(
        f"{len(models.chat_ids(models.SMOL, [user('Hello 🦩')]))} of 8,192 tokens"
    )
    constrain(page, "Regex", "a🦩鬱[yz]🦩")
    send(page, "Hello 🦩")
    expect(page.locator("#log .assistant")).to_contain_text(
        re.compile(r"a🦩鬱[yz]🦩\d+ tokens · \d+ tokens/s · first token in")
    )
    expect(page.get_by_label("Conversation", exact=True)).to_have_value("Hello 🦩")
    page.reload()
    expect(page.locator("#log")).to_contain_text("a🦩鬱")
    with page.expect_download() as download:
        button(page, "Export").click()
    assert json.loads(download.value.path().read_text())["messages"][0] == user("Hello 🦩")
    button(page, "Clear").click()
    expect(page.locator("#log .turn")).to_have_count(0)
    assert (
        page.evaluate("Object.keys(localStorage).filter((key) => key.startsWith('corral'))") == []
    )


def test_two_visitors_stream_at_once_and_stop_or_closing_ends_each_generation(real, visit):
    ann, bob = visit(real.page, "smol"), visit(real.page, "smol")
    for page, word in ((ann, "Ann"), (bob, "Bob")):
        constrain(page, "Regex", f"{word}[a-z ]{{9000}}")
        page.get_by_role("spinbutton", name="Max tokens").fill("8000")
        send(page, f"I am {word}", wait=False)
        expect(page.locator("#log .assistant")).to_contain_text(word)
    assert real.load() == (2, 0)
    expect(ann.locator("#log")).not_to_contain_text("Bob")
    button(ann, "Stop").click()
    expect(ann.locator("#log .assistant")).to_contain_text("stopped")
    wait_until(lambda: real.load() == (1, 0), seconds=20)
    bob.close()
    wait_until(lambda: real.load() == (0, 0), seconds=30)


def test_compare_tokens_choose_and_fleet(real, visit, tmp_path):
    page = visit(real.page, "smol")
    open_tab(page, "Compare")
    for index, side in enumerate("AB"):
        page.get_by_role("button", name=f"Sampling of {side}").click()
        page.get_by_role("spinbutton", name="Max tokens").nth(index).fill(str(2 + index))
    page.get_by_label("Prompt for both").fill("Write a long story.")
    button(page, "Run both").click()
    expect(page.locator("#side-A")).to_contain_text("2 tokens ·")
    expect(page.locator("#side-B")).to_contain_text("3 tokens ·")

    open_tab(page, "Tokens")
    page.get_by_role("radio", name="One user turn").check()
    page.get_by_label("Text to split").fill("Hi 🦩")
    expect(page.locator(".token small")).to_have_text(
        list(map(str, models.chat_ids(models.SMOL, [user("Hi 🦩")])))
    )
    expect(page.locator("#split")).to_contain_text("stop ids: 2")
    (tmp_path / "records.csv").write_text(f"Question;Answer\nShort?;Yes\nLong?;{'word ' * 9000}\n")
    page.locator("input[type=file]").last.set_input_files(tmp_path / "records.csv")
    expect(page.locator("#verdicts")).to_contain_text("1 of 2 fit in 8,192 tokens")

    open_tab(page, "Choose")
    page.get_by_label("Question or text").fill("The capital of France is")
    page.get_by_label("Options").fill("Paris\nrefrigerator")
    button(page, "Score").click()
    expect(page.locator("#chart")).to_contain_text(
        re.compile(r"Paris100.0%refrigerator0.0%Coverage")
    )

    open_tab(page, "Fleet")
    expect(page.locator("#fleet")).to_contain_text(
        re.compile(rf"{real.workers()[0]['id']}smolhfready00\d+%")
    )


TYPE_AS_SOON_AS_SHOWN = """
([opener, selector, value]) => new Promise((done) => {
  const usable = (box) => box.checkVisibility({ visibilityProperty: true });
  const shown = () => [...document.querySelectorAll(selector)].filter(usable);
  const before = shown();
  const watcher = new MutationObserver(type);
  let typed = false;
  function type() {
    const box = shown().find((it) => !before.includes(it));
    if (typed || !box) return;
    typed = true;
    watcher.disconnect();
    box.value = value;
    box.dispatchEvent(new Event("input", { bubbles: true }));
    requestAnimationFrame(() => requestAnimationFrame(() => done(box.value)));
  }
  const eachFrame = () => typed || (type(), requestAnimationFrame(eachFrame));
  watcher.observe(document.body, { childList: true, subtree: true, attributes: true });
  opener.click();
  eachFrame();
})
"""


def test_what_is_typed_in_the_moment_that_a_tab_or_section_opens_is_kept(standalone, visit):
    page = visit(standalone.page)
    expect(message_box(page)).to_be_focused()
    for role, name, selector in [
        ("button", "Settings", "input[aria-label='Max tokens']"),
        ("tab", "Compare", "textarea"),
        ("button", "Sampling of A", "input[aria-label='Max tokens']"),
        ("button", "Sampling of B", "input[aria-label='Max tokens']"),
        ("tab", "Choose", "textarea"),
        ("tab", "Tokens", "textarea"),
    ]:
        opener = page.get_by_role(role, name=name).element_handle()
        assert page.evaluate(TYPE_AS_SOON_AS_SHOWN, [opener, selector, "7"]) == "7", name


def test_the_model_list_follows_the_fleet(standalone, visit):
    page = visit(standalone.page)
    expect(page.get_by_role("alert")).to_contain_text("No model is ready")
    send(page, "Kept", wait=False)
    expect(page.get_by_role("alert")).to_have_count(2)
    expect(message_box(page)).to_have_value("Kept")
    first, second = (
        standalone.add(name, models.profile(models.SMOL)) for name in ("first", "second")
    )
    picker = page.get_by_label("Model", exact=True)
    expect(picker).to_have_value("first")
    page.reload()
    picker.click()
    expect(page.get_by_role("option")).to_have_text([re.compile("first"), re.compile("second")])
    picker.blur()
    first.stop()
    expect(page.get_by_role("alert")).to_contain_text("first has no ready worker")
    expect(picker).to_have_value("first")
    page.reload()
    expect(picker).to_have_value("second")
    second.stop()
    expect(page.get_by_role("alert")).to_contain_text("No model is ready")


def test_a_slow_count_of_an_older_draft_never_replaces_a_newer_one(standalone, visit, monkeypatch):
    engine = standalone.add("smol", models.profile(models.SMOL))
    page = visit(standalone.page, "smol")
    expect(page.locator(".meter")).to_be_visible()
    receive, delays = Uploads.receive, []

    async def delay_the_empty_draft(*arguments):
        body = await receive(*arguments)
        if re.search(rb'"content": ?""', body):
            delays.append("began")
            await asyncio.sleep(1)
            delays.append("ended")
        return body

    monkeypatch.setattr(Uploads, "receive", delay_the_empty_draft)
    button(page, "New chat").click()
    wait_until(lambda: delays)
    message_box(page).fill("Hello 🦩")
    wait_until(lambda: delays.count("began") == delays.count("ended"))
    page.wait_for_timeout(500)
    tokens = len(models.chat_ids(models.SMOL, [user("Hello 🦩")]))
    expect(page.locator(".meter")).to_have_text(f"{tokens} of 8,192 tokens")
    engine.stop()
    wait_until(lambda: not standalone.workers())


def test_no_second_tab_reload_edit_or_retry_loses_text(standalone, visit):
    engine = standalone.add("smol", models.profile(models.SMOL))
    page = visit(standalone.page, "smol")

    def questions():
        stored = page.evaluate(
            "Object.entries(localStorage).filter(([key]) => key.startsWith('corral'))"
        )
        return sorted(
            [turn["content"] for turn in json.loads(chat)["messages"][::2]] for _, chat in stored
        )

    send(page, "one")
    wait_until(lambda: questions() == [["one"]])
    twin = page.context.new_page()
    twin.goto(standalone.page)
    expect(twin.locator("#log")).to_contain_text("one")
    expect(twin.get_by_label("Model", exact=True)).to_have_value("smol")
    send(twin, "two")
    wait_until(lambda: questions() == [["one", "two"]])
    twin.close()
    send(page, "three")
    wait_until(lambda: questions() == [["one", "three"], ["one", "two"]])

    message_box(page).fill("draft")
    button(page, "Edit").first.click()
    expect(message_box(page)).to_have_value("one")
    button(page, "Cancel editing").click()
    expect(message_box(page)).to_have_value("draft")

    engine.stall_after = 1
    button(page, "Retry").click()
    expect(button(page, "Stop")).to_be_enabled()
    wait_until(lambda: standalone.load() == (1, 0))
    message_box(page).press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("still coming")
    button(page, "Stop").click()
    expect(button(page, "Send")).to_be_enabled()
    message_box(page).press("Enter")
    expect(page.locator("#log .assistant").nth(2)).to_contain_text("Hello")
    page.reload()
    expect(page.locator("#log .assistant").last).to_contain_text(re.compile(r"Hello\s*interrupted"))
    assert questions() == [["one", "three", "draft"], ["one", "two"]]
    engine.stop()
    wait_until(lambda: not standalone.workers())


def test_a_conversation_that_the_released_ui_stored_opens_and_goes_on(standalone, visit, released):
    engine = standalone.add("smol", models.profile(models.SMOL))
    engine.will_say("<think>Private.</think>Pink 🦩")
    with Process("ui", "--port=0", "--url", standalone.url, program=released) as old_ui:
        page = visit(old_ui.wait_for(r"UI is at (\S+)")[1], "smol")
        send(page, "Which colour?")
        stored = wait_until(
            lambda: page.evaluate(
                "Object.entries(localStorage).filter(([key]) => key.startsWith('corral'))"
            )
        )
        page.goto(standalone.page)
    page.evaluate("(entries) => entries.forEach((entry) => localStorage.setItem(...entry))", stored)
    page.reload()
    expect(page.get_by_label("Model", exact=True)).to_have_value("smol")
    expect(page.locator("#log")).to_contain_text(
        re.compile(r"Which colour\?.*Private\..*Pink 🦩.*tokens/s", re.DOTALL)
    )
    send(page, "Why?")
    history = [user("Which colour?"), assistant("Pink 🦩"), user("Why?")]
    assert engine.submits[-1].prompt_ids == models.chat_ids(models.SMOL, history)
    engine.stop()
    wait_until(lambda: not standalone.workers())


def test_text_stays_text_and_the_history_sent_back_is_the_original(standalone, visit):
    hostile = "<img src=x onerror='window.ran=1'> {{7}} ${8} ![p](http://127.0.0.1:9/p.png)"
    reply = f"Use List<Item> here <think>hm</think> {hostile}\n\n```html\n<b>bold</b> &amp;\n```"
    engine = standalone.add("smol", models.profile(models.SMOL))
    engine.will_say(f"<think>Private.</think>{reply}")
    page = visit(standalone.page, "smol")
    send(page, f"  <i>{hostile}")
    log = page.locator("#log")
    for shown in (
        "Use List<Item> here <think>hm</think> <img",
        "{{7}} ${8}",
        "<i><img",
        "<b>bold</b> &amp;",
    ):
        expect(log.get_by_text(shown).first).to_be_visible()
    expect(log.get_by_text("Private.")).to_be_hidden()
    assert log.locator("img, b, i").count() == 0 and page.evaluate("window.ran") is None
    button(page, "Copy").click()
    assert (
        wait_until(lambda: page.evaluate("navigator.clipboard.readText()")) == "<b>bold</b> &amp;\n"
    )

    engine.will_say("Second")
    send(page, "More")
    history = [user(f"  <i>{hostile}"), assistant(reply)]
    assert engine.submits[-1].prompt_ids == models.chat_ids(models.SMOL, [*history, user("More")])

    engine.will_say("Retried")
    button(page, "Retry").click()
    expect(log.locator(".assistant").last).to_contain_text("Retried")
    button(page, "Edit").last.click()
    expect(message_box(page)).to_have_value("More")
    engine.will_say("Edited")
    send(page, "Less", wait=False)
    expect(log.locator(".assistant")).to_have_text([re.compile("List"), re.compile("Edited")])
    assert engine.submits[-1].prompt_ids == models.chat_ids(models.SMOL, [*history, user("Less")])
    engine.stop()


def test_a_key_is_asked_for_and_each_trouble_is_told_plainly_and_keeps_the_text(visit, tmp_path):
    key = run("key", "ann", "--keys", tmp_path / "keys.yaml", "--requests=1/hour").stdout.strip()
    with Stack(GatewaySettings(api_key=["unused"])) as stack:
        stack.add("smol", models.profile(models.SMOL), context_length=100)
        with Process(
            "gateway",
            "--port=0",
            "--controller",
            stack.controller,
            "--keys",
            tmp_path / "keys.yaml",
        ) as gateway:
            url = gateway.wait_for(r"listens at (\S+)/v1")[1]
            with Process("ui", "--port=0", "--url", url) as ui:
                page = visit(ui.wait_for(r"UI is at (\S+)")[1])
                expect(page.get_by_role("alert")).to_contain_text("needs a valid API key")
                page.get_by_label("API key").fill(key)
                expect(page.get_by_label("Model", exact=True)).to_have_value("smol")

                def refused(text, words):
                    send(page, text, wait=False)
                    expect(page.get_by_role("alert").last).to_contain_text(words)
                    expect(button(page, "Send")).to_be_enabled()
                    expect(message_box(page)).to_have_value(text)

                refused("word " * 200, "The context is full")
                send(page, "Hi")
                refused("Again", "quota of requests")
                gateway.stop(signal.SIGKILL)
                refused("Anyone?", "does not answer")
