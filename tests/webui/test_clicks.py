"""A double click on any button does what one click does, and Undo destroys nothing."""

import json
import re

import pytest
from playwright.sync_api import expect

from harness.processes import wait_until
from tests.support.dialogues import user
from tests.webui.browsing import (
    BATTLE,
    BOTH,
    PHONE,
    alerts,
    box,
    button,
    choose_files,
    delete,
    empty_trash,
    open_tab,
    second_tab,
    send,
    stored_chats,
    submit,
    titles,
    turns,
)

pytestmark = pytest.mark.slow

# Notes each button that is ever made, and each click that gets through to the page.
WATCH = """() => {
  const nameOf = (node) => node?.ariaLabel ?? node?.textContent.trim();
  Object.assign(window, { made: new Set(), clicked: [] });
  const note = () => document
    .querySelectorAll(".html-container button:not(.title), .form-tab button.primary")
    .forEach((node) => made.add(nameOf(node)));
  new MutationObserver(note).observe(document.body, { childList: true, subtree: true });
  document.addEventListener("click", ({ target, isTrusted }) => {
    if (isTrusted) clicked.push(nameOf(target.closest("button")));
  }, { capture: true });
}"""


class DoubleClicker:
    """Double-clicks buttons, and checks that the page gets one click of each."""

    def __init__(self, page):
        self.page = page
        self.pressed = set()
        page.evaluate(WATCH)

    def __call__(self, name, within=None):
        self.page.evaluate("clicked.length = 0")
        button(within or self.page, name).first.dblclick()
        assert self.page.evaluate("clicked") == [name]
        self.pressed.add(name)

    def missed(self):
        return set(self.page.evaluate("[...made]")) - self.pressed


def press_all_in_a_chat(site, page, press):
    press("Attach files")
    page.locator(".chat input[type=file]").last.set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"}
    )
    press("Remove a.txt")
    site.engine.will_say("Hello", "\n\n```\ncode\n```" + "\n\nA line." * 30)
    site.engine.stall_after = 1
    box(page).fill("One")
    press("Send")
    expect(turns(page)).to_contain_text(["One", "Hello"])
    box(page).fill("Draft")
    press("Stop")
    expect(turns(page).last).to_contain_text("stopped")
    expect(box(page)).to_have_value("Draft")

    site.engine.stall_after = None
    press("Retry", turns(page).last)
    expect(turns(page).last).to_contain_text(re.compile("2/2.*tokens/s"))
    page.get_by_role("log").hover()
    page.mouse.wheel(0, -9000)
    for name in ("Go to the end", "Copy code", "Copy", "Earlier version", "Later version"):
        press(name)
    press("Edit", turns(page).last)
    expect(box(page, "Edited text")).to_be_focused()
    press("Cancel")
    press("Edit", turns(page).last)
    box(page, "Edited text").fill("By hand")
    press("Save")
    expect(turns(page).last).to_contain_text(re.compile("By hand.*3/3", re.DOTALL))
    for name in ("Export", "Settings", "Close", *["Show or hide the chats"] * 2):
        press(name)


def press_all_in_the_sidebar(page, press):
    press("New chat")
    box(page).fill("Two")
    for name in ("Import", "Export all", "Rename"):
        press(name)
    page.keyboard.type("Renamed\n")
    press("Delete")
    expect(titles(page)).to_have_text(["One"])
    press("Undo")
    press("Delete")
    press("Dismiss")
    page.get_by_text("Deleted", exact=True).click()
    page.locator(".trash li").hover()
    press("Restore")
    expect(titles(page)).to_have_text(["Renamed", "One"])
    press("Delete")
    page.locator(".trash li").hover()
    page.once("dialog", lambda dialog: dialog.accept())
    press("Delete for good")
    assert len(stored_chats(page)) == 1


def press_all_in_the_duels(page, press):
    open_tab(page, "Compare")
    send(page, "One", BOTH)
    press("New comparison")
    open_tab(page, "Arena")
    for vote in ("A is better", "B is better", "It is a tie", "Both are bad"):
        send(page, "One", BATTLE)
        press(vote)
        expect(page.get_by_text(f"Your vote is counted: {vote}.")).to_be_visible()
        expect(turns(page)).to_have_count(4)
        press("New battle")
    press("Leaderboard")
    expect(page.get_by_role("dialog")).to_contain_text("4 votes")
    press("Close")


def press_all_in_the_forms(page, press):
    open_tab(page, "Tokens")
    press("Add a row")
    press("Remove row 2")
    press("Check the table")
    press("Remove row 1")
    open_tab(page, "A file")
    press("Choose a file")
    press("Check the file")
    open_tab(page, "Choose")
    press("Score")
    for name in ("Key", "Use this key", "Key", "Forget the key"):
        press(name)


def test_a_double_click_on_every_button_is_one_click(site, page):
    page.on("filechooser", lambda dialog: None)
    press = DoubleClicker(page)
    press_all_in_a_chat(site, page, press)
    press_all_in_the_sidebar(page, press)
    press_all_in_the_duels(page, press)
    press_all_in_the_forms(page, press)
    assert press.missed() == set()


@pytest.mark.full
def test_a_second_tap_on_send_does_not_stop_the_answer(site, visit):
    page = visit(site.page, "smol", **PHONE)
    site.engine.stall_after = 1
    box(page).fill("One")
    place = button(page, "Send").bounding_box()
    # With the page's animations held, the second tap is soon enough however slow this machine is.
    page.context.new_cdp_session(page).send("Animation.setPlaybackRate", {"playbackRate": 0})
    for offset in (10, 16):
        page.touchscreen.tap(place["x"] + offset, place["y"] + offset)
    wait_until(lambda: site.load() == (1, 0))
    site.engine.stall_after = None
    expect(turns(page).last).to_contain_text(re.compile("Hello there.*tokens/s", re.DOTALL))


def test_undo_never_breaks_a_chat_or_replaces_newer_text(page):
    box(page).fill("x")
    box(page).fill("")
    delete(page, "New chat")
    button(page, "Undo").click()
    send(page, "Kept")
    button(turns(page).first, "Edit").click()
    box(page, "Edited text").fill("Edited")
    page.keyboard.press("Escape")
    button(page, "Undo").click()
    expect(box(page, "Edited text")).to_have_value("Edited")
    delete(page, "Kept")
    empty_trash(page)
    expect(button(page, "Undo")).to_have_count(0)
    send(page, "Next")
    assert [chat["messages"][0]["content"] for chat in stored_chats(page)] == ["Next"]

    for tab, field, clear in (("Compare", BOTH, "New comparison"), ("Arena", BATTLE, "New battle")):
        open_tab(page, tab)
        send(page, "Older", field)
        button(page, clear).click()
        expect(button(page, "Undo")).to_be_visible()
        submit(page, "Newer", field)
        expect(turns(page, "user")).to_have_text(["Newer"] * 2)
        assert button(page, "Undo").count() == 0


@pytest.mark.full
def test_undo_says_so_if_another_tab_has_deleted_the_chat_for_good(page):
    choose_files(page, "Import", chat_json=json.dumps([user("One")]).encode())
    twin = second_tab(page)
    expect(titles(twin)).to_have_text(["One"])
    page.clock.install()
    # Undo stays, however long this takes.
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    delete(page, "One")
    empty_trash(twin)
    wait_until(lambda: not stored_chats(page))
    button(page, "Undo").click()
    expect(alerts(page)).to_contain_text("deleted for good")
    page.clock.resume()
    send(page, "Next")
    expect(titles(page)).to_have_text(["Next"])
