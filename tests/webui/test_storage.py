"""What a page keeps when a second tab is open, and when the browser's storage is full."""

import json
import re

import pytest
from playwright.sync_api import expect

from harness.processes import wait_until
from tests.support.dialogues import user
from tests.support.scripted import last_prompt
from tests.webui.browsing import (
    alerts,
    box,
    button,
    choose_files,
    delete,
    download,
    empty_trash,
    picker,
    press_in_trash,
    second_tab,
    send,
    set_up,
    stored_chats,
    submit,
    titles,
    turns,
)

pytestmark = pytest.mark.slow


def fill_storage(page):
    page.evaluate(
        """() => { for (let size = 2 ** 22; size >= 1; size /= 2) {
            try { localStorage.setItem(`filler${size}`, "x".repeat(size)); } catch {} } }"""
    )


def stored_questions(page):
    return sorted([turn["content"] for turn in c["messages"][::2]] for c in stored_chats(page))


def test_a_second_tab_follows_a_live_answer_and_does_not_split_the_chat(site, page):
    site.engine.stall_after = 1
    submit(page, "one")
    expect(turns(page).last).to_contain_text("Hello")
    twin = second_tab(page)
    expect(turns(twin).last).to_contain_text("Hello")
    expect(twin.get_by_role("log")).not_to_contain_text("interrupted")
    set_up(twin, System_prompt="Be brief.")
    box(twin).fill("two")
    box(twin).press("Enter")
    expect(alerts(twin)).to_contain_text("still coming")
    site.engine.stall_after = None
    expect(turns(twin).last).to_contain_text(re.compile("Hello there.*tokens/s", re.DOTALL))

    site.engine.stall_after = 1
    button(twin, "Send").click()
    expect(turns(page).nth(3)).to_contain_text("Hello")
    assert "Be brief." in last_prompt(site)
    button(page, "Stop").click()
    for tab in (page, twin):
        expect(turns(tab).last).to_contain_text("stopped")
    assert stored_questions(page) == [["one", "two"]]


@pytest.mark.full
def test_if_a_tab_seems_dead_and_another_goes_on_both_versions_are_kept(site, page):
    send(page, "one")
    twin = second_tab(page)
    expect(turns(twin)).to_have_count(2)
    send(twin, "two")
    expect(turns(page)).to_have_count(4)

    site.engine.stall_after = 1
    submit(page, "three")
    expect(turns(twin)).to_have_count(6)
    expect(button(twin, "Stop")).to_be_visible()
    # To this tab, the other's last sign of life is now a minute old.
    twin.evaluate("() => { const now = Date.now; Date.now = () => now() + 60_000; }")
    submit(twin, "four")
    wait_until(lambda: site.load() == (2, 0))
    site.engine.stall_after = None
    for tab in (page, twin):
        expect(turns(tab).last).to_contain_text("tokens/s")
    asked = stored_questions(page)
    assert ["one", "two", "three"] in asked and ["one", "two", "three", "four"] in asked


@pytest.mark.full
def test_a_chat_that_another_tab_deletes_closes_and_comes_back_with_its_draft(page):
    send(page, "one")
    box(page).fill("Draft")
    delete(second_tab(page), "one")
    expect(alerts(page)).to_contain_text("Another tab has moved this chat to Deleted")
    expect(turns(page).or_(titles(page))).to_have_count(0)
    press_in_trash(page, "Restore")
    expect(turns(page)).to_have_count(2)
    expect(box(page)).to_have_value("Draft")


@pytest.mark.full
def test_an_edit_from_another_tab_shows_when_it_is_in_the_way(page):
    send(page, "one")
    twin = second_tab(page)
    expect(turns(twin)).to_have_count(2)
    button(turns(page).first, "Edit").click()
    box(page, "Edited text").fill("uno")
    wait_until(lambda: "uno" in twin.evaluate("JSON.stringify(localStorage)"))
    button(turns(twin).last, "Retry").click()
    expect(alerts(twin)).to_contain_text("Finish or cancel the edit")
    expect(box(twin, "Edited text")).to_have_value("uno")


def test_a_full_storage_is_told_and_chats_are_kept_until_there_is_room(page):
    send(page, "Old " * 500)
    button(page, "New chat").click()
    fill_storage(page)
    send(page, "Unsaved")
    expect(alerts(page)).to_contain_text("storage is full")
    assert json.loads(download(page, "Export"))["messages"][0] == user("Unsaved")
    choose_files(page, "Import", chat_json=json.dumps([user("Imported")]).encode())
    expect(titles(page)).to_contain_text(["Imported", "Unsaved", "Old"])

    with page.expect_event("dialog") as asked:
        page.evaluate("setTimeout(() => location.reload())")
    assert asked.value.type == "beforeunload"
    asked.value.dismiss()
    page.once("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(titles(page)).to_contain_text(["Imported", "Unsaved", "Old"])

    button(page, "Dismiss").click()
    delete(page, "Old")
    expect(alerts(page)).to_contain_text("storage is full")
    empty_trash(page)
    page.reload()
    expect(titles(page)).to_have_text(["Imported", "Unsaved"])


@pytest.mark.full
@pytest.mark.parametrize("twin_goes_on", [False, True])
def test_an_unsaved_chat_gets_the_room_from_another_tab_and_replaces_nothing(page, twin_goes_on):
    send(page, "Old " * 900)
    button(page, "New chat").click()
    send(page, "one")
    twin = second_tab(page)
    expect(picker(twin)).to_have_value("smol")
    fill_storage(page)
    send(page, "ours")
    expect(alerts(page)).to_contain_text("storage is full")
    delete(twin, "Old")
    empty_trash(twin)
    expect(titles(page)).to_have_count(1)
    if twin_goes_on:
        send(twin, "theirs")
        expect(alerts(page)).to_contain_text("Both versions are in the list")
    page.reload()
    assert stored_questions(page) == [["one", "ours"], *[["one", "theirs"]] * twin_goes_on]


def test_a_key_that_cannot_be_remembered_lasts_as_long_as_the_tab(page):
    fill_storage(page)
    button(page, "Key").click()
    page.get_by_label("Remember on this device").check()
    button(page, "Use this key").click()
    expect(alerts(page)).to_contain_text("the key lasts only as long as this tab")
    send(page, "Hi")
    expect(turns(page).last).to_contain_text("Hello there")
