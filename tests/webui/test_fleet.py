"""The Fleet tab, in a real Chromium."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.processes import wait_until
from tests.gateway.fleet.test_dispatch import declared
from tests.support import models
from tests.webui.browsing import (
    KEY,
    PHONE,
    alerts,
    also_serving,
    box,
    button,
    enter_key,
    open_tab,
    send,
    set_up,
    submit,
    ui_for,
)

pytestmark = pytest.mark.slow

POLL_MS = 2000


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


def test_fleet_says_why_a_batch_waits_or_has_failed(site, page):
    failed = batch_when(site.client, start_batch(site.client, b"no JSON\n"))
    with also_serving(site, "gone", models.profile(models.SMOL)) as engine:
        engine.stop()
        wait_until(lambda: "gone" not in [worker["model"] for worker in site.workers()])
        waiting = start_batch(site.client, lines_of([chat_body("gone")]))
        cause = batch_when(site.client, waiting, lambda batch: batch.to_dict().get("waiting_for"))
        open_tab(page, "Fleet")
        rows = page.locator("#batches tr")
        assert "gone" in cause.waiting_for
        expect(rows.filter(has_text=waiting.id)).to_contain_text(re.compile("It waits: .*gone"))
        expect(rows.filter(has_text=failed.id)).to_contain_text(failed.errors.data[0].message)
        site.client.batches.cancel(waiting.id)


def test_requests_that_wait_for_a_load_are_in_the_history(stack):
    def most_waiting():
        points = stack.http.get("/status/history").json()["points"]
        return max((point["waiting"] for point in points if point["model"] == "m"), default=0)

    with declared(stack) as pool:
        answers = [pool.submit(stack.say) for _ in range(2)]
        wait_until(lambda: most_waiting() == 2)
        stack.add("m", models.profile(models.SMOL))
        assert [answer.result()[0] for answer in answers] == ["Hello there"] * 2


def test_fleet_shows_a_refused_save_as_text(stack, visit):
    with declared(stack, ["The save was refused: <b>line 2</b>"]), ui_for(stack.url) as ui:
        open_tab(page := visit(ui.page), "Fleet")
        expect(page.locator("#fleet")).to_contain_text("The save was refused: <b>line 2</b>")


# Stands in for the server, with half an hour of points that move on at each refresh.
REPLAY = """([status, report]) => {
  window.refreshes = 0;
  window.fetch = async (url) => {
    if (!url.pathname.endsWith("/fleet")) return { ok: true, json: async () => status };
    const now = ++window.refreshes;
    const history = Array.from({ length: 360 }, (_, at) => (
      { time: 5 * (now + at), model: "smol", load: (now + at) % 7, latency: at / 100 }
    ));
    return { ok: true, json: async () => ({ ...report, history, usage: `<p>${now}</p>` }) };
  };
}"""


def test_fleet_does_not_grow_in_300_refreshes_and_its_time_labels_stay_apart(site, visit):
    page = visit(site.page, "smol", **PHONE)
    page.clock.install()
    with page.expect_response("**/corral/fleet") as report:
        open_tab(page, "Fleet")
    with page.expect_response("**/corral/status") as status:
        pass
    page.evaluate(REPLAY, [status.value.json(), report.value.json()])
    browser = page.context.new_cdp_session(page)

    def size_after(refreshes):
        while page.evaluate("window.refreshes") < refreshes:
            page.clock.run_for(10 * POLL_MS)
        browser.send("HeapProfiler.collectGarbage")
        counters = browser.send("Memory.getDOMCounters")
        heap = browser.send("Runtime.getHeapUsage")["usedSize"]
        return counters["nodes"], counters["jsEventListeners"], heap

    nodes, listeners, heap = size_after(20)
    later_nodes, later_listeners, later_heap = size_after(320)
    # One drawing may still be held. A leak of a node or a listener for each refresh is more.
    assert later_nodes < nodes + 150 and later_listeners < listeners + 20
    assert later_heap < heap + 1_000_000
    assert int(page.locator("#usage p").text_content()) >= 320

    edges = "(all) => all.map((label) => label.getBoundingClientRect().toJSON())"
    labels = page.locator("#load .times span").evaluate_all(edges)
    assert len(labels) == 3
    assert all(first["right"] < second["left"] for first, second in itertools.pairwise(labels))


def test_nothing_of_the_last_key_stays_after_a_change_of_key(page):
    set_up(page, Temperature="warm")
    submit(page, "Hi")
    expect(alerts(page)).to_contain_text("Temperature")
    open_tab(page, "Choose")
    button(page, "Score").click()
    expect(alerts(page)).to_contain_text("is empty")
    open_tab(page, "Fleet")
    expect(page.locator("#usage")).to_contain_text("Usage")

    button(page, "Key").click()
    enter_key(page, "another")
    expect(page.locator(".notice")).to_have_text([re.compile("key is not valid")])
    expect(page.locator("#fleet, #history, #usage, #batches")).to_have_text([""] * 4)
    enter_key(page, KEY)
    expect(page.locator("#usage")).to_contain_text("Usage")
    open_tab(page, "Chat")
    expect(box(page)).to_have_value("Hi")
