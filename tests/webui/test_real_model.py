"""The UI of `corral serve` with a real model, in a real Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from harness.api import Api
from harness.processes import Process, run, wait_until
from tests.support import models
from tests.support.dialogues import user
from tests.webui.browsing import KEY, box, button, open_tab, send, set_up, submit, turns

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real():
    with Process("serve", models.SMOL, "--name=smol", "--port=0", f"--api-key={KEY}") as process:
        api = Api(process.wait_for(r"ready at (\S+)/v1")[1], "smol")
        api.page, api.process = process.wait_for(r"browser: (\S+)")[1], process
        yield api


def test_a_constrained_answer_streams_emoji_and_the_meter_and_tokens_are_exact(real, visit):
    page, ids = visit(real.page, "smol"), models.chat_ids(models.SMOL, [user("Hello 🦩")])
    box(page).fill("Hello 🦩")
    expect(page.locator(".meter")).to_have_text(f"{len(ids)} of 8,192 tokens")
    set_up(page, Output="Regex", Constraint=r"\*a\*🦩鬱[yz]🦩")
    send(page, "Hello 🦩")
    expect(turns(page).last).to_contain_text(
        re.compile(r"\*a\*🦩鬱[yz]🦩.*\d+ tokens · \d+\.\d tokens/s · first token in")
    )
    open_tab(page, "Tokens")
    page.get_by_role("radio", name="One user turn").check()
    box(page, "Text to split").fill("Hello 🦩")
    expect(page.locator(".piece small")).to_have_text(list(map(str, ids)))
    expect(page.locator("#split")).to_contain_text("stop ids: 2")


def test_without_the_space_the_page_and_the_command_score_what_the_route_does(real, visit):
    expected = real.ok("/v1/choose", prompt="flam", options=["ingo", "e"])["options"][0]
    page = visit(real.page, "smol")
    open_tab(page, "Choose")
    box(page, "Question or text").fill("flam")
    box(page, "Options").fill("ingo\ne")
    page.get_by_role("checkbox", name="Put a space").uncheck()
    button(page, "Score").click()
    expect(page.locator("#chart")).to_contain_text(f"flamingo{expected['probability']:.1%}")

    command = ["choose", "flam", "ingo", "e", "--url", real.url, f"--api-key={KEY}"]
    scored = json.loads(run(*command, "--no-space", "--json").stdout)["options"][0]
    assert scored == pytest.approx(expected, abs=1e-3)
    spaced = run(*command).stdout
    assert '" ingo"' in spaced and "--no-space" in spaced


def test_stop_or_closing_ends_one_visitors_answer_and_the_server_stops_with_pages_open(real, visit):
    pages = {word: visit(real.page, "smol") for word in ("One", "Two")}
    for word, page in pages.items():
        set_up(page, Output="Regex", Constraint=f"{word}[a-z ]{{9000}}")
        submit(page, f"I am {word}")
        expect(turns(page, "assistant")).to_contain_text(word)
    assert real.load() == (2, 0)
    expect(pages["One"].get_by_role("log")).not_to_contain_text("Two")
    button(pages["One"], "Stop").click()
    expect(turns(pages["One"]).last).to_contain_text("stopped")
    wait_until(lambda: real.load() == (1, 0), seconds=20)
    pages["Two"].close()
    wait_until(lambda: real.load() == (0, 0), seconds=30)

    open_tab(pages["One"], "Fleet")
    expect(pages["One"].locator("#fleet")).to_contain_text(
        re.compile(rf"{real.workers()[0]['id']}smolhfready00\d+%")
    )
    assert real.process.stop() == 0
    # A connection that outlasts the drain is cancelled, with an error in the log.
    assert "Traceback" not in real.process.output and "ERROR" not in real.process.output
