"""The Chat tab, in a real Chromium."""

import asyncio
import json
import re

import pytest
from playwright.sync_api import expect

from corral.runtime.uploads import Uploads
from harness.pictures import file_of, picture
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.scripted import last_prompt
from tests.webui.browsing import (
    alerts,
    also_serving,
    box,
    button,
    choose_files,
    download,
    empty_trash,
    picker,
    press_in_trash,
    send,
    set_up,
    stored_chats,
    submit,
    titles,
    turns,
)

pytestmark = pytest.mark.slow


def system(text):
    return {"role": "system", "content": text}


def was_asked(engine, *messages):
    return engine.submits[-1].prompt_ids == models.chat_ids(models.SMOL, list(messages))


def test_each_conversation_keeps_its_model_settings_and_draft_and_exports_its_own(site, page):
    expect(box(page)).to_be_focused()
    set_up(page, System_prompt="Be a pirate.", Temperature="0.25")
    send(page, "Ahoy")
    box(page).fill("first draft")
    button(page, "New chat").click()
    expect(box(page, "System prompt")).to_have_value("")
    picker(page).select_option("tiny")
    set_up(page, System_prompt="Be brief.")
    send(page, "Hello")
    assert was_asked(site.tiny, system("Be brief."), user("Hello"))

    page.reload()
    expect(picker(page)).to_have_value("tiny")
    button(page, "Ahoy").click()
    expect(picker(page)).to_have_value("smol")
    expect(box(page)).to_have_value("first draft")
    history = [system("Be a pirate."), user("Ahoy"), assistant("Hello there")]
    assert json.loads(download(page, "Export"))["messages"] == history
    send(page, "More")
    assert was_asked(site.engine, *history, user("More"))
    assert site.engine.submits[-1].sampling.temperature == 0.25


def test_the_sidebar_searches_renames_and_deletes_with_two_ways_back(site, page):
    for text, reply in (("About cats", "They purr."), ("About dogs", "They bark.")):
        site.engine.will_say(reply)
        button(page, "New chat").click()
        send(page, text)
    search = page.get_by_role("searchbox")
    search.fill("PURR about")
    expect(titles(page)).to_have_text(["About cats"])
    search.fill("")

    dogs = page.get_by_role("listitem").first
    button(dogs, "Rename").click()
    page.keyboard.type("Pets\n")
    button(dogs, "Delete").click()
    expect(titles(page)).to_have_text(["About cats"])
    button(page, "Undo").click()
    expect(titles(page)).to_have_text(["Pets", "About cats"])

    button(dogs, "Delete").click()
    page.reload()
    press_in_trash(page, "Restore")
    expect(turns(page)).to_contain_text(["About dogs", "They bark."])

    button(dogs, "Delete").click()
    empty_trash(page)
    assert [chat["messages"][0]["content"] for chat in stored_chats(page)] == ["About cats"]


def test_retry_and_edit_keep_every_version_and_leave_the_draft_alone(site, page):
    send(page, "One")
    send(page, "Two")
    box(page).fill("draft")
    site.engine.will_say("Again")
    button(turns(page).nth(1), "Retry").click()
    expect(turns(page)).to_contain_text(["One", re.compile("Again.*2/2.*tokens/s", re.S)])
    assert was_asked(site.engine, user("One"))

    site.engine.will_say("Changed")
    button(turns(page).first, "Edit").click()
    box(page, "Edited text").fill("Uno")
    button(turns(page).last, "Retry").click()
    expect(alerts(page)).to_contain_text("Finish or cancel the edit")
    page.reload()
    box(page, "Edited text").press("Enter")
    expect(turns(page)).to_contain_text(["Uno", re.compile("Changed.*tokens/s", re.S)])
    button(turns(page).last, "Edit").click()
    box(page, "Edited text").fill("By hand")
    button(page, "Save").click()
    expect(box(page)).to_have_value("draft")
    send(page, "Dos")
    assert was_asked(site.engine, user("Uno"), assistant("By hand"), user("Dos"))

    for at in (0, 1):
        button(turns(page).nth(at), "Earlier version").click()
    expect(turns(page)).to_contain_text(["One", "Hello there", "Two", "Hello there"])
    button(turns(page).nth(2), "Copy").click()
    assert wait_until(lambda: page.evaluate("navigator.clipboard.readText()")) == "Two"


def test_typing_on_after_enter_and_stopping_before_the_first_token_lose_nothing(site, page):
    site.engine.stall_after = 0
    page.keyboard.type("question\nnext thought")
    wait_until(lambda: site.load() == (1, 0))
    expect(turns(page, "assistant")).to_contain_text("Waiting for the first token")
    box(page).press("Enter")
    expect(alerts(page)).to_contain_text("still coming")
    expect(box(page)).to_have_value("next thought")
    button(page, "Stop").click()
    expect(box(page)).to_have_value("question\n\nnext thought")
    expect(turns(page).or_(alerts(page))).to_have_count(0)
    wait_until(lambda: site.load() == (0, 0))

    site.engine.reset()
    send(page, "One")
    site.engine.stall_after = 0
    button(turns(page).first, "Edit").click()
    box(page, "Edited text").fill("Uno")
    box(page, "Edited text").press("Enter")
    button(page, "Stop").click()
    expect(box(page, "Edited text")).to_have_value("Uno")
    expect(turns(page).last).to_contain_text("Hello there")


def test_an_answer_goes_on_in_a_chat_that_is_left_and_a_reload_keeps_its_start(site, page):
    site.engine.stall_after = 1
    submit(page, "Slow")
    expect(turns(page).last).to_contain_text("Hello")
    button(page, "New chat").click()
    site.engine.stall_after = None
    send(page, "Quick")
    button(page, "Slow").click()
    expect(turns(page)).to_contain_text(["Slow", "Hello there"])

    site.engine.stall_after = 1
    submit(page, "Cut")
    expect(turns(page).nth(3)).to_contain_text("Hello")
    page.reload()
    expect(turns(page).nth(3)).to_contain_text(re.compile("Hello.*interrupted", re.DOTALL))
    wait_until(lambda: site.load() == (0, 0))


def test_sending_goes_to_the_end_but_an_answer_does_not_pull_a_reader_there(site, page):
    site.engine.will_say("A line.\n\n" * 60)
    send(page, "Long")
    site.engine.stall_after = 100
    page.get_by_role("log").hover()
    page.mouse.wheel(0, -9000)
    expect(turns(page).first).to_be_in_viewport()
    submit(page, "Longer")
    expect(turns(page).nth(3).locator("p:visible").nth(20)).to_be_in_viewport()
    page.get_by_role("log").hover()
    page.mouse.wheel(0, -9000)
    expect(turns(page).first).to_be_in_viewport()
    site.engine.stall_after = None
    expect(button(page, "Send")).to_be_visible()
    expect(turns(page).first).to_be_in_viewport()
    button(page, "Go to the end").click()
    expect(turns(page).last.locator("footer")).to_be_in_viewport()


def test_text_stays_text_code_is_highlighted_and_formulas_are_typeset(site, page):
    hostile = "<img src=x onerror='window.ran=1'> {{7}} ${8} ![p](http://127.0.0.1:9/p.png)"
    code = "def f():\n    return '<b>bold</b> &amp;'\n"
    reply = (
        f"Use List<Item> here <think>hm</think> {hostile}\n\n2*3*4 in __init__.py\n\n"
        rf"\(x_1\) and \(\nosuch{{x}}\) and \(\text{{<i>}}\)" + f"\n\n```python\n{code}```"
    )
    site.engine.will_say(f"<think>Private.</think>{reply}")
    send(page, f"  <i>{hostile}")
    log = page.get_by_role("log")
    for _ in ("as it came", "as it was stored"):
        for shown in ("List<Item> here <think>hm</think> <img", "{{7}} ${8}", "<i><img"):
            expect(log.get_by_text(shown).first).to_be_visible()
        expect(log.locator(".hl-k")).to_have_text(["def", "return"])
        expect(log.locator(".katex msub")).to_have_text("x1")
        expect(log).to_contain_text(
            re.compile(r"2\*3\*4 in __init__\.py.*\\\(\\nosuch\{x\}\\\)", re.S)
        )
        expect(log.get_by_text("Private.")).to_be_hidden()
        assert log.locator("img, b, i").count() == 0 and page.evaluate("window.ran") is None
        page.reload()
    button(page, "Copy code").click()
    assert wait_until(lambda: page.evaluate("navigator.clipboard.readText()")) == code
    send(page, "More")
    assert was_asked(site.engine, user(f"  <i>{hostile}"), assistant(reply), user("More"))


def test_a_text_file_as_windows_saves_it_is_attached_and_an_archive_is_refused(site, page):
    choose_files(
        page,
        "Attach files",
        notes_txt="Café\r\n🦩".encode("utf-16"),
        report_zip=b"PK\x03\x04",
        old_txt="Café".encode("cp1252"),
    )
    expect(alerts(page)).to_contain_text(
        re.compile(r"report\.zip.* not text.*old\.txt.*Save the file as UTF-8\.$")
    )
    page.reload()
    expect(button(page, "Remove notes.txt")).to_be_visible()
    send(page, "Read this")
    assert '<file name="notes.txt">\nCafé\n🦩\n</file>\nRead this<' in last_prompt(site)
    expect(turns(page).first).to_contain_text("notes.txt")


def test_an_image_reaches_a_model_that_sees_and_comes_back_from_one_that_does_not(site, page):
    image = file_of(picture())
    choose_files(page, "Attach files", disc_png=image)
    expect(button(page, "Remove disc.png")).to_be_visible()
    submit(page, "What is this?")
    expect(alerts(page)).to_contain_text("An attachment is an image, and smol takes only text")
    with also_serving(site, "vlm", models.profile(models.SMOLVLM), features=["images"]) as engine:
        picker(page).select_option("vlm")
        send(page, "What is this?")
        assert [each.data for each in engine.submits[-1].images] == [image]
    choose_files(page, "Import", chat_json=download(page, "Export"))
    expect(titles(page)).to_have_count(2)
    page.reload()
    expect(turns(page).get_by_role("img")).to_have_js_property("naturalWidth", 84)


def test_exports_import_again_and_a_wrong_file_is_explained(site, page, visit):
    set_up(page, System_prompt="Be brief.", Max_tokens="77")
    choose_files(page, "Attach files", a_txt=b"Attached")
    expect(button(page, "Remove a.txt")).to_be_visible()
    site.engine.will_say("<think>Hm.</think>Done")
    send(page, "First")
    button(page, "New chat").click()
    send(page, "Second")
    exported = download(page, "Export all")

    other = visit(site.page, "smol")
    choose_files(other, "Import", chats_json=exported.decode().encode("utf-16"))
    expect(titles(other)).to_have_count(2)
    by_title = lambda chats: {chat["corral"]["title"]: chat for chat in json.loads(chats)}  # noqa: E731
    assert by_title(download(other, "Export all")) == by_title(exported)
    button(other, "First").click()
    expect(turns(other).first).to_contain_text("a.txt")

    released = json.dumps({"messages": [system("Old."), user("Before"), assistant("Yes")]})
    choose_files(other, "Import", chat_json=released.encode())
    expect(turns(other)).to_contain_text(["Before", "Yes"])
    for content, cause in [
        (b"{", "is not JSON"),
        (b'{"a": 1}', "no list of messages"),
        (b'[{"role": "tool", "content": "x"}]', "message 1 is not"),
    ]:
        choose_files(other, "Import", bad_json=content)
        expect(alerts(other)).to_contain_text(re.compile(f"bad.json.*{cause}"))
    expect(titles(other)).to_have_count(3)


def test_a_slow_count_of_an_older_draft_never_replaces_a_newer_one(page, monkeypatch):
    receive, delays = Uploads.receive, []

    async def delay_the_old_draft(*arguments):
        body = await receive(*arguments)
        if b"old draft" in body:
            delays.append("began")
            await asyncio.sleep(2)
            delays.append("ended")
        return body

    monkeypatch.setattr(Uploads, "receive", delay_the_old_draft)
    box(page).fill("A much longer and old draft")
    wait_until(lambda: delays)
    box(page).fill("Hello 🦩")
    wait_until(lambda: "ended" in delays)
    page.wait_for_timeout(500)
    tokens = len(models.chat_ids(models.SMOL, [user("Hello 🦩")]))
    expect(page.locator(".meter")).to_have_text(f"{tokens} of 8,192 tokens")


def test_a_new_visitor_starts_on_a_chat_model_and_not_on_a_base_model(site, visit):
    with also_serving(site, "base", models.profile(models.GPT2)):
        page = visit(site.page, "smol")
        expect(picker(page).get_by_role("option")).to_have_text(["smol", "tiny", "base"])


def test_a_new_chat_does_not_inherit_a_model_that_is_not_served(site, page):
    with also_serving(site, "gone", models.profile(models.SMOL)):
        picker(page).select_option("gone")
        send(page, "One")
    expect(picker(page).locator("option:checked")).to_have_text("gone (not served)")
    button(page, "New chat").click()
    expect(picker(page)).to_have_value("smol")
    page.reload()
    expect(picker(page)).to_have_value("smol")
    button(page, "One").click()
    expect(picker(page)).to_have_value("gone")


def test_an_editor_keeps_its_focus_and_its_caret_when_an_answer_ends(site, page):
    send(page, "One")
    button(turns(page).first, "Edit").click()
    site.engine.stall_after = 1
    box(page).fill("Two")
    box(page).press("Enter")
    expect(turns(page).nth(3)).to_contain_text("Hello")
    box(page, "Edited text").press("Home")
    page.keyboard.type("ab")
    site.engine.stall_after = None
    expect(turns(page).last).to_contain_text("tokens/s")
    page.keyboard.type("cd")
    expect(box(page, "Edited text")).to_have_value("abcdOne")


def test_other_versions_and_files_names_are_searched_and_exported(site, page):
    choose_files(page, "Attach files", budget_txt=b"Attached")
    expect(button(page, "Remove budget.txt")).to_be_visible()
    site.engine.will_say("Walrus")
    send(page, "One")
    site.engine.will_say("299792458.")
    button(turns(page).last, "Retry").click()
    expect(turns(page).last).to_contain_text(re.compile(r"299792458\..*2/2", re.DOTALL))
    exported = download(page, "Export")
    choose_files(page, "Import", chat_json=exported)
    expect(titles(page)).to_have_count(2)
    button(turns(page).last, "Earlier version").click()
    expect(turns(page).last).to_contain_text("Walrus")
    for words, found in (("zebra", 0), ("walrus budget.txt", 2)):
        page.get_by_role("searchbox").fill(words)
        expect(titles(page)).to_have_count(found)

    damaged = json.loads(exported)
    damaged["corral"]["versions"][0]["at"] = 7
    choose_files(page, "Import", chat_json=json.dumps(damaged).encode())
    expect(alerts(page)).to_contain_text("versions of a message are damaged")
