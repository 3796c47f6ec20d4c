"""Documents and providers' models in the chat, in a real Chromium."""

import anthropic
import pytest
from playwright.sync_api import expect

from harness.documents import assert_whole_and_in_order, by_chromium, by_reportlab, by_typst
from tests.support.dialogues import user
from tests.support.documents import document, encoded, file_part
from tests.support.providers import MockProvider
from tests.support.scripted import last_prompt
from tests.webui.browsing import KEY, picker, send, submit, turns

pytestmark = pytest.mark.slow


def attach(page, name, content):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach").click()
    chooser.value.set_files(
        {"name": name, "mimeType": "application/octet-stream", "buffer": content}
    )
    expect(page.locator(".attachment", has_text=name).last).to_be_visible()


def test_pdfs_by_three_programs_reach_the_model_whole(site, page, browser):
    pdfs = [by_chromium(browser), by_reportlab(), by_typst()]
    for number, pdf in enumerate(pdfs):
        attach(page, f"report{number}.pdf", pdf)
        send(page, "What is in it?")
        assert_whole_and_in_order(last_prompt(site).partition(f"report{number}.pdf")[2])

    site.chat([user([file_part(pdfs[0])])])
    assert_whole_and_in_order(last_prompt(site))
    content = [
        document({"type": "base64", "media_type": "application/pdf", "data": encoded(pdfs[0])})
    ]
    client = anthropic.Anthropic(base_url=site.url, api_key=KEY)
    client.messages.create(model="smol", messages=[user(content)], max_tokens=5)
    assert_whole_and_in_order(last_prompt(site))

    attach(page, "broken.pdf", b"%PDF-1.7")
    submit(page, "And this?")
    expect(page.get_by_text('"broken.pdf" cannot be used: it is a damaged PDF')).to_be_visible()


def test_a_providers_model_is_marked_and_a_route_says_who_answered(site, page):
    with MockProvider() as mock:
        hosted = {"far": {"provider": {"url": mock.url, "model": "large-5"}}}
        site.apply(hosted=hosted, routes={"prod": {"to": "far"}})
        try:
            picker(page).select_option(label="prod (external)")
            send(page, "Hi")
            expect(turns(page, "assistant")).to_contain_text("From afar")
            expect(turns(page, "assistant")).to_contain_text("by far")
        finally:
            site.apply()
