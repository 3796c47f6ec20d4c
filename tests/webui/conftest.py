import contextlib
import json
import sqlite3

import pytest
from playwright.sync_api import expect, sync_playwright

from corral.settings import GatewaySettings
from tests.support import models
from tests.support.scripted import Stack
from tests.webui.browsing import KEY, launch, picker, ui_for

expect.set_options(timeout=30_000)
GIVE_KEY = "sessionStorage.setItem('corral.v1.key', %s)"


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def visit(browser):
    """Opens a page as a new visitor. None may ask another host, or have a script fail."""
    asked, failures = [], []
    with contextlib.ExitStack() as visitors:

        def visit(url, model=None, key=KEY, **device):
            context = visitors.enter_context(
                browser.new_context(permissions=["clipboard-read", "clipboard-write"], **device)
            )
            context.on("request", lambda request: asked.append(request.url))
            context.on("weberror", lambda failure: failures.append(failure.error.stack))
            if key:
                context.add_init_script(f"if (origin !== 'null') {GIVE_KEY % json.dumps(key)}")
            page = context.new_page()
            page.goto(url)
            if model:
                expect(picker(page)).to_have_value(model)
            return page

        yield visit
    local = ("http://127.0.0.1:", "blob:", "data:")
    assert [url for url in asked if not url.startswith(local)] == []
    assert [stack for stack in failures if "/corral/static/" in stack] == []


@pytest.fixture(scope="package")
def _site():
    with Stack(GatewaySettings(api_key=[KEY])) as stack, ui_for(stack.url) as ui:
        stack.page = ui.page
        stack.tiny = stack.add("tiny", models.profile(models.SMOL), context_length=200)
        stack.add("smol", models.profile(models.SMOL))
        yield stack


@pytest.fixture
def site(_site):
    """A UI whose gateway has keys on, and the scripted models `smol` and `tiny`."""
    _site.engine.reset()
    _site.tiny.reset()
    path = _site.database.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
        database.execute("DELETE FROM battles")  # Each test has a leaderboard of its own.
    return _site


@pytest.fixture
def page(site, visit):
    return visit(site.page, "smol")
