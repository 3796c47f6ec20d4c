"""The Tokens, Choose and Fleet tabs, and every tab on a phone, in a real Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from harness.batches import chat_body, lines_of, start_batch
from harness.processes import wait_until
from tests.support import models
from tests.support.scripted import last_prompt
from tests.webui.browsing import (
    PHONE,
    alerts,
    also_serving,
    box,
    button,
    choose_files,
    open_tab,
    picker,
    send,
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
    page.reload()
    open_tab(page, "Tokens")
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
    check_file(page, "c.csv", "text\nCafé".encode("cp1252"))
    expect(alerts(page)).to_contain_text(re.compile(r"c\.csv, line 2.*Save the file as UTF-8\.$"))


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


def test_fleet_shows_states_plots_usage_and_the_progress_of_a_batch(site, page):
    send(page, "Hi")
    site.engine.stall_after = 0
    batch = start_batch(site.client, lines_of([chat_body("smol")] * 3))
    open_tab(page, "Fleet")
    expect(page.locator("#fleet")).to_contain_text("smolreadygeneration8,1921")
    expect(page.locator("#batches")).to_contain_text(re.compile(f"{batch.id}.*in progress0 of 3"))
    expect(page.locator("#usage")).to_contain_text(re.compile(r"\d{4}-\d\d-\d\dkey-1\d"))
    expect(page.locator("#latency .role-mark path").first).to_be_attached()
    expect(page.locator("#latency [aria-label^=Y-axis]")).to_have_attribute(
        "aria-label", re.compile(r"from 0(\.0+)? to")
    )
    expect(page.locator("#load [aria-label*=': 3; model: smol']").first).to_be_attached()
    site.engine.stall_after = None
    expect(page.locator("#batches")).to_contain_text("completed3 of 3")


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
        for tab in ("Chat", "Compare", "Arena", "Tokens", "Choose", "Fleet"):
            open_tab(page, tab)
            if tab == "Fleet":
                expect(page.locator("#fleet")).to_contain_text(name)
            assert page.evaluate(CUT_OFF) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
