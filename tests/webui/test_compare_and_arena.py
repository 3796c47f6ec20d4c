"""Compare and the Arena, in a real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import models
from tests.support.dialogues import assistant, user
from tests.webui.browsing import (
    BATTLE,
    BOTH,
    alerts,
    box,
    button,
    open_tab,
    picker,
    second_tab,
    send,
    submit,
    turns,
)

pytestmark = pytest.mark.slow


def assert_own_histories(site):
    for engine, said in ((site.engine, "Hello there"), (site.tiny, "Good day")):
        history = [user("One"), assistant(said), user("Two")]
        assert engine.submits[-1].prompt_ids == models.chat_ids(models.SMOL, history)


def test_compare_keeps_a_history_on_each_side_and_an_error_under_its_own(site, page):
    site.tiny.will_say("Good day")
    open_tab(page, "Compare")
    a, b = page.locator("#compare-a"), page.locator("#compare-b")
    expect(picker(page, "Model B")).to_have_value("tiny")
    send(page, "One", BOTH)
    page.reload()
    open_tab(page, "Compare")
    expect(turns(page)).to_have_count(4)
    send(page, "Two", BOTH)
    expect(turns(b)).to_contain_text(["One", "Good day", "Two", "Good day"])
    assert_own_histories(site)

    b.get_by_text("Settings of B").click()
    box(b, "Temperature").fill("warm")
    send(page, "Three", BOTH)
    expect(alerts(b)).to_contain_text("Temperature should be a number")
    expect(alerts(a)).to_have_count(0)
    expect(turns(a).last).to_contain_text("tokens/s")
    box(b, "Temperature").fill("1")
    b.get_by_text("Settings of B").click()
    button(b, "Retry").click()
    expect(turns(b).nth(5)).to_contain_text(re.compile("Good day.*tokens/s", re.DOTALL))

    submit(page, "word " * 9000, BOTH)
    for side, name in ((a, "smol"), (b, "tiny")):
        expect(alerts(side)).to_contain_text(re.compile(f"The context is full.* of {name} "))
    expect(box(page, BOTH)).to_have_value("word " * 9000)
    button(page, "New comparison").click()
    expect(turns(page)).to_have_count(0)
    button(page, "Undo").click()
    expect(turns(page)).to_have_count(12)


def test_a_battle_of_two_turns_names_its_models_only_after_its_one_vote(site, page):
    site.tiny.will_say("Good day")
    replies = []

    def record(route):
        reply = route.fetch()
        replies.append(reply.text())
        route.fulfill(response=reply)

    page.route(re.compile("/corral/battle"), record)
    open_tab(page, "Arena")
    expect(button(page, "A is better")).to_be_disabled()
    send(page, "One", BATTLE)
    page.reload()
    open_tab(page, "Arena")
    expect(turns(page)).to_have_count(4)
    send(page, "Two", BATTLE)
    assert_own_histories(site)
    known = "".join(replies) + page.locator(".arena-component").first.inner_html()
    known += page.evaluate("JSON.stringify(localStorage)")
    assert len(replies) == 5 and "smol" not in known and "tiny" not in known

    winner = "A" if "Good day" in page.locator("#arena-a").inner_text() else "B"
    other_tab = second_tab(page)
    open_tab(other_tab, "Arena")
    expect(button(other_tab, "Both are bad")).to_be_enabled()
    button(page, f"{winner} is better").dblclick()
    expect(page.locator(".contender.won")).to_have_text(f"Model {winner}: tiny")
    button(other_tab, "Both are bad").click()
    expect(other_tab.locator(".contender.won")).to_have_text(f"Model {winner}: tiny")
    expect(alerts(other_tab)).to_contain_text("You have voted already")
    page.reload()
    open_tab(page, "Arena")
    expect(page.locator(".contender")).to_contain_text([": ", ": "])
    expect(button(page, "It is a tie")).to_be_hidden()
    button(page, "Leaderboard").click()
    expect(page.get_by_role("dialog")).to_contain_text(
        re.compile(r"tiny1145788 to 1503100smol855497 to 1212010.* from 1 vote\.")
    )
    button(page, "Close").click()

    send(page, "Three", BATTLE)
    expect(turns(page)).to_have_count(12)
    expect(page.locator(".contender.won")).to_have_text(f"Model {winner}: tiny")

    button(page, "New battle").click()
    site.tiny.failure = "It broke."
    submit(page, "Next", BATTLE)
    expect(alerts(page)).to_have_text(re.compile(r"^Model [AB] cannot answer now"))
    expect(page.locator(".contender")).to_have_text(["Model A", "Model B"])
    button(page, "It is a tie").click()
    expect(alerts(page).last).to_contain_text("has not answered yet")
    other_tab.reload()
    open_tab(other_tab, "Arena")
    expect(other_tab.locator(".contender.won")).to_have_text(f"Model {winner}: tiny")
    expect(turns(other_tab, "user")).to_contain_text(["One", "Two"] * 2)


def begin_a_battle_that_stalls(site, page):
    site.engine.stall_after = site.tiny.stall_after = 1
    open_tab(page, "Arena")
    submit(page, "One", BATTLE)
    expect(turns(page, "assistant")).to_contain_text(["Hello"] * 2)


@pytest.mark.full
def test_a_second_tab_shows_a_battles_live_answers_and_can_stop_them(site, page):
    begin_a_battle_that_stalls(site, page)
    twin = second_tab(page)
    open_tab(twin, "Arena")
    expect(turns(twin, "assistant")).to_contain_text(["Hello"] * 2)
    expect(twin.get_by_text("interrupted")).to_have_count(0)
    button(twin, "Stop").click()
    for tab in (page, twin):
        expect(turns(tab, "assistant")).to_contain_text(["stopped"] * 2)
        expect(button(tab, "A is better")).to_be_enabled()


def test_a_stopped_answer_can_be_voted_on(site, page):
    begin_a_battle_that_stalls(site, page)
    button(page, "Stop").click()
    button(page, "It is a tie").click()
    expect(page.get_by_text("Your vote is counted")).to_be_visible()
