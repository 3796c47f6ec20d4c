"""The Tokens and Choose tabs, and every tab on a phone, in a real Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from corral.webui.settings import Settings
from harness.processes import wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.support.scripted import last_prompt
from tests.support.workbooks import workbook
from tests.webui.browsing import (
    BATTLE,
    BOTH,
    PHONE,
    TABS,
    alerts,
    also_serving,
    box,
    button,
    choose_files,
    open_tab,
    picker,
    send,
    set_up,
    turns,
)

pytestmark = pytest.mark.slow


def is_outdated(result):
    mark = "(node) => getComputedStyle(node, '::before').content"
    return "outdated" in result.locator(".result").evaluate(mark)


def check_file(page, name, content):
    open_tab(page, "A file")
    choose_files(page, "Choose a file", **{name.replace(".", "_"): content})
    expect(page.locator(".chosen-file")).to_have_text(name)
    button(page, "Check the file").click()


def test_the_table_takes_every_character_and_marks_a_result_that_is_outdated(page):
    open_tab(page, "Tokens")
    box(page, "Question of row 1").click()
    page.keyboard.type("Why?")
    button(page, "Add a row").click()
    page.keyboard.type("A much longer context.\tWhat then?")
    box(page, "Limit in tokens").fill("35")
    page.reload()  # It opens at the same tab.
    expect(box(page, "Limit in tokens")).to_have_value("35")
    verdicts = page.locator("#table-verdicts")
    changes = [
        lambda: box(page, "Answer of row 1").fill("So."),
        lambda: picker(page).select_option("tiny"),
        lambda: box(page, "Limit in tokens").fill("many"),
    ]
    for change in changes:
        button(page, "Check the table").click()
        wait_until(lambda: not is_outdated(verdicts))
        expect(verdicts).to_contain_text(re.compile(r"of 2 fit in 35 .*1Why\?.*2A much.*What then"))
        change()
        wait_until(lambda: is_outdated(verdicts))
    button(page, "Check the table").click()
    expect(alerts(page)).to_contain_text("Limit in tokens should be a whole number")


def test_a_files_errors_name_its_line_and_no_flag(page):
    open_tab(page, "Tokens")
    check_file(page, "a.csv", f"Question;Answer\nShort?;Yes\nLong?;{'word ' * 9000}\n".encode())
    expect(page.locator("#file-verdicts")).to_contain_text("1 of 2 fit in 8,192 tokens of smol")
    lines = [{"messages": [{"role": "user", "content": "Hi"}]}] * 800
    for field, message in {"role": {"role": "pilot"}, "content": {"role": "user"}}.items():
        lines[701] = {"messages": [message]}
        check_file(page, f"{field}.jsonl", "\n".join(map(json.dumps, lines)).encode())
        expect(alerts(page)).to_contain_text(re.compile(rf"^Line 702: messages\[0\]\.{field}"))
    check_file(page, "d.xlsx", workbook(".xlsx", {"A": [["Question"], ["From a sheet?"]]}))
    expect(page.locator("#file-verdicts")).to_contain_text("From a sheet?")
    check_file(page, "c.csv", "text\nCafé".encode("cp1252"))
    expect(alerts(page)).to_contain_text(re.compile(r"c\.csv, line 2.*Save the file as UTF-8\.$"))
    page.reload()
    expect(button(page, "Check the file")).to_be_visible()


def test_choose_shows_what_it_scored_and_its_progress(site, page):
    open_tab(page, "Choose")
    box(page, "Question or text").fill("flam")
    box(page, "Options").fill("ingo")
    chart = page.locator("#chart")
    button(page, "Score").click()
    expect(chart.locator(".scored")).to_have_text("flam␣ingo")
    assert last_prompt(site) == "flam ingo"

    page.get_by_role("checkbox", name="Put a space").uncheck()
    wait_until(lambda: is_outdated(chart))
    site.engine.is_paused = True
    button(page, "Score").click()
    expect(chart).to_have_text("Scoring the options…Stop")
    box(page, "Options").fill("ingo\nenco")
    site.engine.is_paused = False
    expect(chart.locator(".scored")).to_have_text("flamingo")
    assert last_prompt(site) == "flamingo" and is_outdated(chart)

    site.engine.is_paused = True
    for text in ("first", "second"):
        box(page, "Question or text").fill(text)
        button(page, "Score").click()
        wait_until(lambda text=text: last_prompt(site).startswith(text))
    site.engine.is_paused = False
    expect(chart.locator(".scored")).to_have_text(["secondingo", "secondenco"])
    assert not is_outdated(chart)

    site.engine.is_paused = True
    button(page, "Score").click()
    button(page, "Stop").click()
    expect(chart).to_have_text("")


def test_spaces_that_nobody_sees_decide_nothing_and_one_message_is_a_conversation(site, page):
    open_tab(page, "Choose")
    box(page, "Question or text").fill("It is \n")
    box(page, "Options").fill("Paris \n  Rome\u00a0\u200b\n\u200b")
    button(page, "Score").click()
    expect(page.locator(".scored")).to_have_text(["It is␣Paris", "It is␣Rome"])

    open_tab(page, "Tokens")
    page.get_by_role("radio", name="Conversation (JSON)").check()
    box(page, "Text to split").fill(json.dumps(user("Hi")))
    ids = models.chat_ids(models.SMOL, [user("Hi")])
    expect(page.locator(".piece small")).to_have_text(list(map(str, ids)))

    open_tab(page, "Chat")
    set_up(page, System_prompt=" \n", Output="Regex", Constraint="Hello there \n")
    send(page, "Hi")
    expect(turns(page).last).to_contain_text("Hello there")
    assert site.engine.submits[-1].prompt_ids == ids


@pytest.mark.parametrize(
    ("typed", "regex"),
    [(" a|b \n", "a|b"), ("a\\ \n", "a\\ "), ("a\\\\ ", "a\\\\"), ("a\nb", "a\\nb")],
)
def test_a_regex_keeps_only_the_spaces_that_can_be_seen(typed, regex):
    fields = Settings(output="regex", constraint=typed).request_fields()
    assert fields == {"structured_outputs": {"regex": regex}}


def test_compare_and_the_arena_show_their_answers_on_a_phone_held_sideways(site, visit):
    page = visit(site.page, "smol", **PHONE | {"viewport": {"width": 667, "height": 320}})
    for tab, field in (("Compare", BOTH), ("Arena", BATTLE)):
        open_tab(page, tab)
        send(page, "Hi", field)
        for side in (0, 1):
            answer = page.get_by_role("log").nth(side).get_by_text("Hello there")
            expect(answer).to_be_in_viewport(ratio=1)
        expect(box(page, field)).to_be_in_viewport(ratio=1)


CUT_OFF = """() => [...document.querySelectorAll(
    ".picker span, .report td span, .author, .action, .icon-button, #tabs [role=tab]"
  )].filter((node) => node.checkVisibility({ visibilityProperty: true }))
    .filter((node) => [...node.getClientRects()].some((r) => r.left < 0 || r.right > 360))
    .map((node) => node.outerHTML)"""


def test_nothing_is_cut_or_covered_on_a_phone(site, visit):
    name = "an-organisation/A-Model-With-A-Very-Long-Name-235B-A22B-Instruct-2507"
    with also_serving(site, name, models.profile(models.SMOL)) as engine:
        page = visit(site.page, name, **PHONE)
        row = "| Straightforward " * 6 + "|\n"
        engine.will_say(f"{row}{'| - ' * 6}|\n{row}\n```python\nx = '{'long ' * 30}'\n```")
        send(page, "Wide")
        cell, code = turns(page).locator("td").first, turns(page).locator("pre")
        assert cell.bounding_box()["height"] < 40
        copy = button(page, "Copy code").bounding_box()
        assert copy["y"] + copy["height"] <= code.bounding_box()["y"]
        for tab in TABS:
            open_tab(page, tab)
            if tab == "Fleet":
                expect(page.locator("#fleet")).to_contain_text(name)
            assert page.evaluate(CUT_OFF) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
