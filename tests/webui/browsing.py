"""What the tests of the UI do in a page, in the words that a person would use."""

import contextlib
import json
import re

from playwright.sync_api import expect

from harness.processes import Process, wait_until
from harness.programs import program
from tests.support.forks import Forked
from tests.support.scripted import ScriptedEngine

KEY = "unused"
BOTH, BATTLE = "Prompt for both", "Prompt for the battle"
TABS = "Chat", "Compare", "Arena", "Tokens", "Choose", "Fleet"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


def launch(playwright):
    return playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@contextlib.contextmanager
def ui_for(gateway_url, port=0, program=Forked):
    """Run `corral ui`, whose address is its `page`."""
    with Process("ui", f"--port={port}", "--url", gateway_url, program=program) as ui:
        ui.page = ui.wait_for(r"UI is at (\S+)")[1]
        yield ui


@contextlib.contextmanager
def also_serving(site, name, profile, features=()):
    """Add a scripted model to a shared site for the time of the block."""
    default, engine = (site.model, site.engine), ScriptedEngine(profile, 8192)
    engine.features = (*engine.features, *features)
    site.run(engine, name, profile)
    site.model, site.engine = default
    try:
        yield engine
    finally:
        engine.stop()
        wait_until(lambda: site.http.delete(f"/v1/models/{name}").is_success)


def box(page, name="Message"):
    return page.get_by_role("textbox", name=name, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def picker(page, name="Model"):
    return page.get_by_role("combobox", name=name, exact=True)


def alerts(page):
    return page.get_by_role("alert")


def turns(page, role=""):
    return page.get_by_role("log").locator(f".turn.{role}" if role else ".turn")


def titles(page):
    return page.get_by_role("navigation").locator("button.title")


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def submit(page, text, into="Message"):
    box(page, into).fill(text)
    button(page, "Send").click()


def send(page, text, into="Message"):
    """Send a message, and wait for the end of its answer."""
    asked = turns(page, "user").count()
    submit(page, text, into)
    expect(turns(page, "user").nth(asked)).to_be_attached()
    expect(button(page, "Send")).to_be_visible()


def set_up(page, **fields):
    """Fill in settings. A name's underscores stand for spaces."""
    if not box(page, "System prompt").is_visible():
        button(page, "Settings").click()
    for name, value in fields.items():
        if name == "Output":
            picker(page, name).select_option(label=value)
        else:
            box(page, name.replace("_", " ")).fill(value)


def press_in_trash(page, name):
    """Press a button of the one deleted chat."""
    if not page.locator(".trash li").is_visible():
        page.get_by_text("Deleted", exact=True).click()
    page.locator(".trash li").hover()
    button(page, name).click()


def delete(page, title):
    row = page.get_by_role("navigation").get_by_role("listitem").filter(has_text=title)
    row.hover()
    button(row, "Delete").click()


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    button(page, "Use this key").click()


def empty_trash(page):
    page.once("dialog", lambda dialog: dialog.accept())
    press_in_trash(page, "Delete for good")


def choose_files(page, opener, **files):
    """Pick files in the dialog that a button opens. The last underscore of a name is its dot."""
    kinds = {"png": "image/png", "json": "application/json"}
    with page.expect_file_chooser() as dialog:
        button(page, opener).click()
    dialog.value.set_files(
        [
            {
                "name": re.sub(r"_(?=[^_]*$)", ".", name),
                "mimeType": kinds.get(name.rpartition("_")[2], "text/plain"),
                "buffer": content,
            }
            for name, content in files.items()
        ]
    )


def download(page, name):
    with page.expect_download() as saved:
        button(page, name).click()
    return saved.value.path().read_bytes()


def stored_chats(page):
    entries = page.evaluate("Object.entries(localStorage)")
    return [json.loads(chat) for key, chat in entries if key.startswith("corral.v1.chat.")]
