"""What released UIs stored in a browser, or exported, opens and goes on."""

import json
import re
import time

import pytest
from playwright.sync_api import expect

from tests.released import DATA, commits_with, differences, recorded
from tests.support.scripted import last_prompt
from tests.webui.browsing import (
    KEY,
    box,
    button,
    choose_files,
    download,
    press_in_trash,
    send,
    titles,
    turns,
)

pytestmark = pytest.mark.slow


def revisit(site, visit, commit, key=KEY):
    """Open a page with the commit's storage, as if its chats had been deleted just now."""
    stored = json.dumps(recorded(commit, "browser.json"))
    stored = re.sub(r'(?<=deleted\\":)\d+', str(int(time.time() * 1000)), stored)
    origin = json.loads(stored) | {"origin": site.page.rstrip("/")}
    return visit(site.page, "smol", key=key, storage_state={"origins": [origin]})


@pytest.mark.parametrize("commit", commits_with("browser.json"))
def test_a_conversation_opens_and_goes_on(site, visit, commit):
    page = revisit(site, visit, commit)
    expect(titles(page)).to_have_count(1)
    expect(turns(page).last).to_contain_text(re.compile(r"Private\..*Pink 🦩.*tokens/s", re.DOTALL))
    send(page, "Why?")
    assert re.search(r"Which colour\?.*\nPink 🦩<.*\nWhy\?<", last_prompt(site), re.DOTALL)


def test_the_key_the_draft_settings_files_versions_and_the_trash_are_kept(site, visit):
    page = revisit(site, visit, "b7d9f04", key=None)
    expect(titles(page)).to_have_text(["Birds"])
    expect(box(page)).to_have_value("A draft")
    button(turns(page).last, "Earlier version").click()
    send(page, "Why?")
    assert re.search(r"Be brief\..*Flamingo.*Which colour\?.*Grey", last_prompt(site), re.DOTALL)
    assert site.engine.submits[-1].sampling.temperature == 0.25
    press_in_trash(page, "Restore")
    expect(turns(page)).to_contain_text(["Unwanted", "It failed, as scripted."])


@pytest.mark.parametrize("commit", commits_with("export.json"))
def test_an_export_imports_and_loses_nothing(page, commit):
    choose_files(page, "Import", chat_json=(DATA / commit / "export.json").read_bytes())
    expect(titles(page)).to_have_text(["Birds"])
    assert differences(recorded(commit, "export.json"), json.loads(download(page, "Export"))) == []
