"""What a page does with a wrong key, a gateway that fails, and a server that goes away."""

import json
import re
import signal
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from harness.processes import Process, run, wait_until
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.forks import Forked
from tests.webui.browsing import (
    BATTLE,
    BOTH,
    KEY,
    TABS,
    alerts,
    also_serving,
    box,
    button,
    choose_files,
    enter_key,
    open_tab,
    picker,
    second_tab,
    send,
    set_up,
    submit,
    titles,
    turns,
    ui_for,
)

pytestmark = pytest.mark.slow


def assert_refused(page, text, words):
    submit(page, text)
    expect(alerts(page).last).to_contain_text(words)
    expect(box(page)).to_have_value(text)


def test_a_wrong_key_is_called_that_everywhere_and_a_right_one_is_remembered_if_asked(site, visit):
    page = visit(site.page, key=None)
    expect(alerts(page)).to_contain_text("needs an API key")
    enter_key(page, "wrong 🦩")
    expect(alerts(page)).to_contain_text("key is not valid")
    assert_refused(page, "Hi", "key is not valid")
    open_tab(page, "Tokens")
    box(page, "Text to split").fill("Hi")
    expect(alerts(page)).to_contain_text(["key is not valid"] * 2)
    enter_key(page, f" {KEY} ")
    expect(page.locator(".piece")).to_have_count(1)
    open_tab(page, "Chat")
    expect(alerts(page)).to_have_count(0)

    def new_tab_has_a_key():
        with second_tab(page) as tab:
            expect(
                alerts(tab).or_(tab.locator(".chat-bar .picker", has_text="smol"))
            ).to_be_visible()
            return not alerts(tab).count()

    assert not new_tab_has_a_key()
    button(page, "Key").click()
    page.get_by_label("Remember on this device").check()
    button(page, "Use this key").click()
    assert new_tab_has_a_key()
    button(page, "Key").click()
    button(page, "Forget the key").click()
    assert not new_tab_has_a_key()


@pytest.mark.full
def test_a_key_can_be_typed_through_an_outage_and_a_second_tab_learns_it(site, visit):
    page = visit(site.page, key=None)
    twin = second_tab(page)
    expect(alerts(twin)).to_contain_text("needs an API key")
    page.get_by_label("API key").fill(KEY[:3])
    page.context.set_offline(True)
    expect(alerts(page)).to_contain_text("cannot reach its server")
    page.keyboard.type(KEY[3:])
    page.context.set_offline(False)
    expect(alerts(page)).to_contain_text("needs an API key")
    page.get_by_label("Remember on this device").check()
    button(page, "Use this key").click()
    expect(twin.get_by_label("API key")).to_be_hidden()
    button(twin, "Key").click()
    expect(twin.get_by_label("API key")).to_have_value(KEY)
    expect(twin.get_by_label("Remember on this device")).to_be_checked()


def test_tokens_and_fleet_catch_up_after_an_outage_and_no_event_could_reload_the_page(site, page):
    events = page.evaluate("window.gradio_config.dependencies")
    assert events and not any(event["backend_fn"] for event in events)
    open_tab(page, "Tokens")
    page.context.set_offline(True)
    expect(page.locator(".banner")).to_contain_text("cannot reach its server")
    box(page, "Text to split").fill("Hi")
    expect(page.locator("#split")).to_contain_text("could not reach its server")
    page.context.set_offline(False)
    expect(page.locator(".piece")).to_have_count(1)

    open_tab(page, "Fleet")
    expect(page.locator("#fleet")).to_contain_text("smolready")
    with page.expect_event("requestfailed"):
        page.route("**/corral/fleet", lambda route: route.abort(), times=1)
    expect(page.locator("#fleet")).to_contain_text("smolready")
    with also_serving(site, "late", models.profile(models.SMOL)):
        expect(page.locator("#fleet")).to_contain_text("lateready")


def test_an_error_names_the_field_as_the_page_does_and_keeps_the_text(page):
    for settings, words in [
        ({"Temperature": "0,7"}, "^Temperature should be a number"),
        ({"Temperature": "-1"}, "^Temperature .*-1"),
        ({"Temperature": "", "Top_p": "7"}, "^Top p .*7"),
        ({"Top_p": "", "Max_tokens": "1.5"}, "^Max tokens .*1.5"),
        ({"Max_tokens": "0"}, "^Max tokens is 0; use at least 1, or leave it empty"),
        ({"Max_tokens": "", "Output": "JSON Schema"}, "^The JSON Schema is empty"),
        ({"Constraint": "{"}, "^The JSON Schema is not a JSON object"),
        ({"Constraint": '{"type": "strin"}'}, "^The JSON Schema(?!.*structured_outputs).*strin"),
        ({"Output": "Regex", "Constraint": "("}, "^The regex(?!.*structured_outputs)"),
    ]:
        set_up(page, **settings)
        assert_refused(page, "Kept", re.compile(words))
    set_up(page, Output="Free text")
    picker(page).select_option("tiny")
    assert_refused(page, "word " * 200, "The context is full")


@pytest.mark.full
def test_a_gateway_that_fills_up_hangs_dies_and_returns(stack, visit, tmp_path):
    keys = ["--keys", tmp_path / "keys.yaml"]
    key = run("key", "team", *keys).stdout.strip()
    spent = run("key", "spent", *keys, "--requests=1/hour").stdout.strip()

    def start(port):
        flags = [f"--port={port}", "--controller", stack.controller, *keys]
        return Process("gateway", *flags, program=Forked)

    with start(0) as gateway, ui_for(url := gateway.wait_for(r"listens at (\S+)/v1")[1]) as ui:
        page = visit(ui.page, key=spent)
        expect(alerts(page)).to_contain_text("No model is ready")
        assert_refused(page, "Early", "No model is ready")
        first, engine = (stack.add(name, models.profile(models.SMOL)) for name in ("a", "b"))
        expect(picker(page).locator("option")).to_have_text(["a", "b"])
        expect(alerts(page)).to_have_count(0)
        first.stop()
        expect(picker(page).locator("option:checked")).to_have_text("a (no ready worker)")
        picker(page).select_option("b")
        send(page, "Hi")
        assert_refused(page, "Again", "quota of requests")
        button(page, "Key").click()
        enter_key(page, key)

        gateway.popen.send_signal(signal.SIGSTOP)
        submit(page, "Anyone?")
        expect(alerts(page)).to_contain_text("will keep trying")
        button(page, "Stop").click()
        expect(box(page)).to_have_value("Anyone?")
        gateway.popen.send_signal(signal.SIGCONT)
        expect(alerts(page)).to_have_count(0)

        engine.stall_after = 1
        button(page, "Send").click()
        expect(turns(page).last).to_contain_text("Hello")
        gateway.stop(signal.SIGKILL)
        expect(turns(page).last).to_contain_text(re.compile("Hello.*in the middle", re.DOTALL))
        expect(alerts(page).first).to_contain_text("will keep trying")
        assert_refused(page, "Still there?", "did not answer")
        engine.reset()
        with start(urlsplit(url).port):
            expect(alerts(page)).to_have_text([re.compile("in the middle")])
            send(page, "Back")
            expect(turns(page).last).to_contain_text("Hello there")


@pytest.mark.full
def test_nothing_typed_is_lost_offline_or_in_a_restart_and_the_server_stops_cleanly(site, visit):
    def assert_all_is_kept(draft):
        expect(box(page)).to_have_value(draft)
        set_up(page)
        expect(box(page, "System prompt")).to_have_value("Be brief.")
        expect(box(page, "Constraint")).to_have_value('{"type": "string"}')

    with ui_for(site.url) as ui:
        page = visit(ui.page, "smol")
        page.evaluate("window.isSamePage = true")
        set_up(page, System_prompt="Be brief.", Output="JSON Schema")
        set_up(page, Constraint='{"type": "string"}')
        page.context.set_offline(True)
        expect(alerts(page)).to_contain_text("cannot reach its server")
        assert_refused(page, "Offline", "could not reach its server")
        page.wait_for_timeout(5000)
        page.context.set_offline(False)
        expect(alerts(page)).to_have_count(0)
        assert_all_is_kept("Offline")

        site.engine.stall_after = 1
        button(page, "Send").click()
        wait_until(lambda: site.load() == (1, 0))
        box(page).fill("Draft")
        assert ui.stop() == 0
        assert "Traceback" not in ui.output and "ERROR" not in ui.output
    with ui_for(site.url, urlsplit(ui.page).port) as ui:
        expect(page.locator(".banner")).to_be_empty()
        assert_all_is_kept("Draft")
        assert page.evaluate("window.isSamePage")
        open_tab(page, "Choose")
        ui.stop()

    box(page, "Question or text").fill("Typed")
    button(page, "Score").click()
    expect(page.locator("#chart")).to_contain_text("could not reach its server")
    box(page, "Options").fill("while away")
    page.get_by_role("radio", name="Each answers").check()
    with ui_for(site.url, urlsplit(ui.page).port):
        site.engine.reset()
        expect(page.locator(".banner")).to_be_empty()
        button(page, "Score").click()
        expect(page.locator(".scored")).to_have_text("while␣away")
        assert page.evaluate("window.isSamePage")
        page.reload()
        expect(box(page, "Question or text")).to_have_value("Typed")
        expect(box(page, "Options")).to_have_value("while away")
        expect(page.get_by_role("radio", name="Each answers")).to_be_checked()
        open_tab(page, "Chat")
        assert_all_is_kept("Draft")


def test_each_tab_can_first_be_opened_offline_and_a_chat_is_rendered_afterwards(site, page):
    answer = assistant(r"**Bold** \(x_1\)")
    chats = [{"messages": [user("First")]}, {"messages": [user("Second"), answer]}]
    page.route("**/corral/render", lambda route: route.abort())
    page.route("**/katex-*", lambda route: route.abort())
    choose_files(page, "Import", chats_json=json.dumps(chats).encode())
    expect(titles(page)).to_have_text(["First", "Second"])
    page.context.set_offline(True)
    button(page, "Second").click()
    expect(turns(page).last).to_contain_text("**Bold**")
    for tab in TABS:
        open_tab(page, tab)
    page.unroute("**/corral/render")
    page.context.set_offline(False)

    expect(page.locator("#fleet")).to_contain_text("smolready")
    expect(page.locator("#load svg")).to_be_visible()
    fields = {"Compare": BOTH, "Arena": BATTLE, "Tokens": "Question of row 1", "Choose": "Options"}
    for tab, field in fields.items():
        open_tab(page, tab)
        expect(box(page, field)).to_be_editable()
    open_tab(page, "Chat")
    expect(turns(page).locator("strong")).to_have_text("Bold")
    expect(page.locator(".meter")).to_contain_text("of 8,192 tokens")
    page.unroute("**/katex-*")
    expect(turns(page).locator(".katex msub")).to_have_text("x1")
