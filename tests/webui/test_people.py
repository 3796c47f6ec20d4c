"""People sign in, at a real provider or a real nginx, and have their chats on every device."""

import contextlib
import json
import re
import sqlite3
import uuid

import httpx
import openai
import pytest
import yaml
from playwright.sync_api import expect

from harness.nginx import PASSWORD, nginx
from harness.oidc import CLIENT_SECRET, OidcProvider, sign_in
from harness.pictures import data_url, picture
from harness.processes import Process, free_port, wait_until
from tests.support import models
from tests.support.dialogues import assistant, user
from tests.support.forks import Forked
from tests.support.people import (
    ADMIN_KEY,
    PRICES,
    PROXY_KEY,
    TEAMS,
    as_person,
    team_gateway,
    write_keys,
)
from tests.support.scripted import last_prompt
from tests.webui.browsing import (
    BOTH,
    PHONE,
    alerts,
    box,
    button,
    choose_files,
    delete,
    download,
    empty_trash,
    enter_key,
    open_tab,
    picker,
    press_in_trash,
    second_tab,
    send,
    stored_chats,
    submit,
    titles,
    turns,
    ui_for,
)

pytestmark = pytest.mark.slow

ATTACH = "Attach files"
ON_DEVICE = """async () => {
  const done = (asked) => new Promise((resolve) => (asked.onsuccess = () => resolve(asked.result)));
  const database = await done(indexedDB.open("corral.v1.files"));
  const store = () => database.transaction("files").objectStore("files");
  const files = [await done(store().getAllKeys()), await done(store().getAll())];
  const values = [{ ...localStorage }, { ...sessionStorage }];
  return JSON.stringify([values, files, document.body.innerText]);
}"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The URL of `corral serve` with a team, which people enter by a provider or a proxy."""
    folder, port = tmp_path_factory.mktemp("team"), free_port()
    url = f"http://127.0.0.1:{port}"
    with OidcProvider(url) as provider:
        provider.add("ann")
        model = {"model": models.SMOL, "name": "smol", "engine": "synthetic"}
        cluster = {
            "gateway": {"keys": str(write_keys(folder)), "database": f"sqlite:///{folder}/db"},
            "sign_in": {"oidc": provider.section},
            "teams": {"staff": {"members": ["*@example.com"], "budget": "200/month"}},
            "models": [model | {"price": PRICES["smol"], "token_interval": 0}],
        }
        (folder / "team.yaml").write_text(yaml.safe_dump(cluster))
        flags = folder / "team.yaml", f"--port={port}"
        with Process("serve", *flags, env=provider.env, program=Forked) as process:
            process.wait_for("ready at")
            yield url


@pytest.fixture(scope="module")
def _team():
    with pytest.MonkeyPatch.context() as patch, team_gateway(max_chats=3) as api:
        patch.setenv("OIDC_SECRET", CLIENT_SECRET)
        with ui_for(api.url) as ui, OidcProvider(ui.page.rstrip("/")) as api.provider:
            api.page = ui.page
            yield api


@pytest.fixture
def team(_team):
    """A gateway whose UI has a port of its own. `ann` is the name of a new person."""
    _team.engine.reset()
    _team.apply(teams=TEAMS, prices=PRICES, sign_in={"oidc": _team.provider.section})
    _team.ann = f"ann-{uuid.uuid4().hex[:8]}"
    _team.provider.add(_team.ann)
    _team.chats = as_person(_team, _team.ann).http
    return _team


def enter_as(page, name):
    button(page, "Sign in").click()
    page.get_by_label("Name").fill(name)
    button(page, "Continue").click()
    expect(button(page, "Account")).to_have_text(f"{name}@example.com")
    expect(picker(page)).to_have_value("smol")
    return page


def session_of(team, name):
    secret = sign_in(team.page, name)[0].cookies["corral_session"]
    return {"name": "corral_session", "value": secret, "domain": "127.0.0.1", "path": "/"}


def device(team, visit, name=None, **options):
    """Open the page in a new browser, in which someone has signed in already."""
    state = {"cookies": [session_of(team, name or team.ann)]}
    return visit(team.page, "smol", key=None, storage_state=state, **options)


def catch_up(page):
    page.evaluate("dispatchEvent(new Event('focus'))")


def wait_until_sent(page):
    page.wait_for_function("!Object.keys(localStorage).some((key) => key.includes('/chat.'))")


def questions_on_server(team):
    listed = team.chats.get("/chats").json()["data"]
    chats = [team.chats.get(f"/chats/{each['id']}").json() for each in listed]
    return sorted([turn["content"] for turn in chat["messages"][::2]] for chat in chats)


@contextlib.contextmanager
def failing_database(team):
    path = team.database.removeprefix("sqlite:///")
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
        database.execute("ALTER TABLE chats RENAME TO away")
        try:
            yield
        finally:
            database.execute("ALTER TABLE away RENAME TO chats")


def rename(page, title):
    titles(page).first.hover()
    button(page, "Rename").first.click()
    box(page, "Title").fill(title)
    box(page, "Title").press("Enter")


def check_a_first_day(url, address, open_browser):
    """A new person chats, makes a key, uses it, and finds the chat in a second browser."""
    page = open_browser()
    choose_files(page, ATTACH, notes_txt=b"Flamingos are pink.")
    expect(page.locator(".composer .attachment")).to_have_text("notes.txt")
    button(page, "Settings").click()
    box(page, "Max tokens").fill("5")
    send(page, "Which colour?")
    expect(turns(page).last).to_contain_text("5 tokens")

    button(page, "Account").click()
    panel = page.get_by_role("dialog", name="Account")
    expect(panel).to_contain_text(
        re.compile(f"{address}.*Budget: 200.*Shared by staff199\\.", re.S)
    )
    expect(panel.locator("#account-usage tr", has_text="smol")).to_contain_text(
        re.compile(r"0\.\d+$")
    )
    box(page, "Name of the key").fill("laptop")
    button(page, "Make a key").dblclick()
    key = panel.locator(".secret code").inner_text()
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    answer = client.chat.completions.create(model="smol", messages=[user("Hi")], max_tokens=2)
    assert answer.usage.completion_tokens == 2
    button(panel, "Close").click()
    button(page, "Account").click()
    expect(panel.locator("#keys tbody tr")).to_have_text([re.compile("laptop")])
    assert key not in page.content() + page.evaluate(ON_DEVICE)
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Revoke").click()
    expect(panel.locator("#keys")).to_contain_text("no keys yet")
    with pytest.raises(openai.AuthenticationError):
        client.models.list()

    wait_until_sent(page)
    other = open_browser()
    expect(titles(other)).to_have_text(["Which colour?"])
    expect(turns(other).first).to_contain_text("notes.txt")
    assert b"Flamingos are pink." in download(other, "Export")
    return page


def test_a_new_person_signs_in_at_the_provider_chats_and_makes_a_key(served, visit):
    check_a_first_day(served, "ann@example.com", lambda: enter_as(visit(served, key=None), "ann"))


def test_a_new_person_does_the_same_behind_nginx(served, visit):
    login = {"username": "kim@example.com", "password": PASSWORD}
    forged = {"x-forwarded-email": "ann@example.com"}
    with nginx(served, PROXY_KEY, login["username"]) as url:

        def open_browser():
            return visit(url, "smol", key=None, http_credentials=login, extra_http_headers=forged)

        page = check_a_first_day(url, login["username"], open_browser)
        page.route("**/corral/status", lambda route: route.fulfill(status=401), times=2)
        expect(page.locator(".banner")).to_contain_text("Reload the page to sign in again")
        button(page, "Sign out").click()
        expect(page.get_by_role("status")).to_contain_text("proxy still knows you")
        assert not re.search("Flamingo|colour|kim", page.evaluate(ON_DEVICE))


def test_two_devices_that_go_on_with_one_chat_keep_both_versions(team, visit):
    laptop = device(team, visit)
    choose_files(laptop, ATTACH, notes_txt=b"Flamingos")
    expect(laptop.locator(".composer .attachment")).to_be_visible()
    send(laptop, "one")
    wait_until_sent(laptop)
    phone = device(team, visit)
    expect(turns(phone)).to_have_count(2)
    phone.route("**/corral/list-chats", lambda route: route.abort())  # So it hears of nothing.

    rename(laptop, "Birds")
    wait_until_sent(laptop)
    send(phone, "two")
    assert "Flamingos" in last_prompt(team)
    wait_until_sent(phone)
    expect(titles(phone)).to_have_text(["Birds"])
    catch_up(laptop)
    expect(turns(laptop)).to_have_count(4)

    send(laptop, "laptop")
    wait_until_sent(laptop)
    send(phone, "phone")
    box(phone).fill("Draft")
    expect(alerts(phone)).to_contain_text("Both versions are in the list")
    expect(box(phone)).to_have_value("Draft")
    send(phone, "more")
    wait_until_sent(phone)
    assert questions_on_server(team) == [["one", "two", "laptop"], ["one", "two", "phone", "more"]]
    for chat in team.chats.get("/chats").json()["data"]:
        assert team.chats.get(f"/chats/{chat['id']}/attachments").json()["data"]


def test_signing_out_leaves_nothing_in_any_tab(team, visit):
    page = enter_as(visit(team.page, key=None), team.ann)
    choose_files(page, ATTACH, private_txt=b"Private file")
    expect(page.locator(".composer .attachment")).to_be_visible()
    send(page, "Private question")
    box(page).fill("Private draft")
    choose_files(page, ATTACH, unsent_txt=b"Private attachment")
    expect(page.locator(".composer .attachment")).to_be_visible()
    twin = second_tab(page)
    open_tab(twin, "Compare")
    send(twin, "Private comparison", BOTH)
    open_tab(twin, "Tokens")
    box(twin, "Text to split").fill("Private text")
    held = set(re.findall(r"Private (\w+)", twin.evaluate(ON_DEVICE)))
    assert held >= {"draft", "attachment", "comparison", "text"}

    button(page, "Account").click()
    button(page, "Sign out").click()
    for tab in (page, twin):
        expect(button(tab, "Sign in")).to_be_visible()
        assert not re.search(f"(?i)private|{team.ann}", tab.evaluate(ON_DEVICE))
    expect(box(twin, "Text to split")).to_have_value("")
    assert questions_on_server(team) == [["Private question"]]


@pytest.mark.full
def test_the_browsers_chats_are_brought_in_once_and_only_by_choice(team, visit):
    page = visit(team.page, key=None)
    enter_key(page, ADMIN_KEY)
    expect(picker(page)).to_have_value("smol")
    choose_files(page, ATTACH, notes_txt=b"Flamingos")
    expect(page.locator(".composer .attachment")).to_be_visible()
    send(page, "Earlier")
    box(page).fill("Draft")
    button(page, "Key").click()
    enter_as(page, team.ann)
    expect(page.get_by_role("navigation")).to_contain_text("This browser holds 1 chat")
    assert titles(page).count() == 0 and questions_on_server(team) == []

    button(page, "Bring in").click()
    button(page, "Earlier").click()
    expect(box(page)).to_have_value("Draft")
    expect(button(page, "Bring in")).to_be_hidden()
    assert stored_chats(page) == [] and questions_on_server(team) == [["Earlier"]]
    assert "Flamingos" not in page.evaluate(ON_DEVICE)
    page.reload()
    assert b"Flamingos" in download(page, "Export")


def test_the_door_keeps_people_apart_and_other_sites_out(team):
    def post(route, headers, **body):
        return httpx.post(f"{team.page}corral/{route}", headers=headers, json=body)

    session = {"cookie": f"corral_session={session_of(team, team.ann)['value']}"}
    proxied = {"x-corral-proxy-key": PROXY_KEY, "x-forwarded-email": "bob@example.com"}
    other = proxied | {"x-forwarded-email": "zoë@example.com".encode()}
    seen = [post("status", each).json().get("person") for each in (session, proxied, other, {})]
    assert seen == [f"{team.ann}@example.com", "bob@example.com", "zoë@example.com", None]
    for headers in (session, proxied):
        assert post("make-key", headers | {"origin": "http://127.0.0.1:1"}).status_code == 403
        stale = headers | {"x-corral-person": "root%40example.com"}
        assert post("put-chat", stale, id="c", chat={}).json()["code"] == "other_person"
        assert post("get-chat", headers, id="../keys").status_code == 400
        policy = httpx.get(team.page, headers=headers).headers["content-security-policy"]
        assert "frame-ancestors 'self'" in policy
    assert "frame-ancestors" not in httpx.get(team.page).headers["content-security-policy"]
    foreign = session | {"origin": "http://127.0.0.1:1"}
    assert httpx.post(f"{team.page}auth/sign-out", headers=foreign).status_code == 403


@pytest.mark.full
def test_an_ended_session_loses_nothing_and_shows_nothing_to_the_next_person(team, visit):
    def end_session():
        team.http.delete(f"/people/{team.ann}@example.com").raise_for_status()
        page.context.clear_cookies()
        expect(page.locator(".banner")).to_contain_text("no longer signed in")

    page = device(team, visit)
    send(page, "Private question")
    wait_until_sent(page)
    box(page).fill("Private")
    end_session()
    box(page).press_sequentially(" draft")
    rename(page, "Private title")
    page.reload()
    expect(button(page, "Sign in")).to_be_visible()
    assert "Private" not in page.content() and box(page).input_value() == ""
    enter_as(page, team.ann)
    expect(box(page)).to_have_value("Private draft")
    expect(turns(page)).to_have_count(2)
    wait_until_sent(page)
    assert team.chats.get("/chats").json()["data"][0]["title"] == "Private title"

    end_session()
    rename(page, "Private and unsent")
    team.provider.add("next")
    with second_tab(page) as tab:
        enter_as(tab, "next")
    expect(button(page, "Account")).to_have_text("next@example.com")
    assert not re.search(f"Private|{team.ann}", page.evaluate(ON_DEVICE))
    assert as_person(team, "next").http.get("/chats").json() == {"data": []}


@pytest.mark.full
def test_chats_that_were_never_opened_here_are_found_exported_and_deleted(team, visit):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for name, question in (("a", "Herons?"), ("b", [image]), ("c", "Storks?")):
        chat = {"title": name, "messages": [user(question), assistant(f"Answer-{name}")]}
        team.chats.put(f"/chats/{name}", json=chat).raise_for_status()
    page = device(team, visit)
    expect(titles(page)).to_have_text(["c", "b", "a"])
    page.get_by_role("searchbox").fill("HERONS answer-a")
    expect(titles(page)).to_have_text(["a"])
    delete(page, "a")
    page.get_by_role("searchbox").fill("")
    expect(titles(page)).to_have_text(["c", "b"])
    exported = json.loads(download(page, "Export all"))
    assert [chat["messages"][0]["content"] for chat in exported] == ["Storks?", [image]]

    wait_until_sent(page)
    other = device(team, visit)
    press_in_trash(other, "Restore")
    expect(turns(other).first).to_contain_text("Herons?")
    delete(other, "a")
    empty_trash(other)
    wait_until(lambda: team.chats.get("/chats/a").status_code == 404)
    catch_up(page)
    expect(page.locator(".trash")).to_be_hidden()


@pytest.mark.full
def test_a_long_list_is_drawn_a_part_at_a_time(team, visit):
    chats = [
        {"id": f"c{n}", "revision": 1, "title": f"Chat {n}", "updated": -n} for n in range(450)
    ]
    page = device(team, visit)
    page.route("**/corral/list-chats", lambda route: route.fulfill(json={"data": chats}))
    catch_up(page)
    expect(titles(page)).to_have_count(200)
    for count in (400, 450):
        button(page, "Show more").click(delay=500)
        expect(titles(page)).to_have_count(count)
    expect(button(page, "Show more")).to_be_hidden()


@pytest.mark.full
def test_an_image_follows_its_chat_and_a_second_tab_splits_nothing(team, visit):
    page = device(team, visit)
    team.engine.stall_after = 1
    submit(page, "one")
    expect(turns(page).last).to_contain_text("Hello")
    twin = second_tab(page)
    expect(turns(twin).last).to_contain_text("Hello")
    team.engine.stall_after = None
    for tab, question in ((twin, "two"), (page, "three"), (twin, "four")):
        expect(turns(tab).last).to_contain_text("tokens/s")
        send(tab, question)
        for each in (page, twin):
            expect(turns(each, "user").last).to_contain_text(question)
    wait_until_sent(twin)
    assert questions_on_server(team) == [["one", "two", "three", "four"]]

    url = data_url(picture())
    chat = [user([{"type": "image_url", "image_url": {"url": url}}])]
    choose_files(page, "Import", chat_json=json.dumps(chat).encode())
    expect(titles(page)).to_have_count(2)
    wait_until_sent(page)
    expect(turns(device(team, visit, **PHONE)).locator("img")).to_have_attribute("src", url)


@pytest.mark.full
def test_a_full_store_a_lost_reply_and_a_failing_database_lose_nothing(team, visit):
    for name in "abc":
        team.chats.put(f"/chats/{name}", json={"messages": [user(name * 3)]}).raise_for_status()
    page = device(team, visit)
    button(page, "New chat").click()
    send(page, "one")
    expect(alerts(page)).to_contain_text(re.compile("kept on this device.*limit is 3"))
    page.reload()
    expect(turns(page)).to_have_count(2)
    button(page, "Account").click()
    page.once("dialog", lambda dialog: dialog.dismiss())
    with page.expect_event("dialog") as asked:
        button(page, "Sign out").click()
    assert "Sign out and lose them?" in asked.value.message
    button(page.get_by_role("dialog"), "Close").click()
    for title in ("aaa", "bbb"):
        delete(page, title)
        expect(page.locator(".trash")).to_be_visible()
        empty_trash(page)
        expect(page.locator(".trash")).to_be_hidden()
    wait_until_sent(page)
    expect(alerts(page)).to_have_count(0)

    page.route("**/corral/put-chat", lambda route: (route.fetch(), route.abort()), times=1)
    send(page, "two")
    expect(alerts(page)).to_contain_text("kept on this device")
    with failing_database(team):
        send(page, "three")
        expect(alerts(page)).to_contain_text("The database failed")
    wait_until_sent(page)
    assert questions_on_server(team) == [["ccc"], ["one", "two", "three"]]


@pytest.mark.full
def test_a_spent_budget_is_said_plainly_and_an_admin_sees_everyone(team, visit):
    poor = {"members": [f"{team.ann}@example.com"], "budget": "0.01/month"}
    teams = {"ops": TEAMS["ops"], "poor": poor}
    team.apply(teams=teams, prices=PRICES, sign_in={"oidc": team.provider.section})
    page = device(team, visit)
    send(page, "Hi")
    submit(page, "Again")
    expect(alerts(page)).to_contain_text(re.compile(r"budget.* is spent\. It renews in \d+ \D"))
    expect(box(page)).to_have_value("Again")
    team.chats.post("/keys", json={"name": "forgotten"}).raise_for_status()

    team.provider.add("root")
    admin = device(team, visit, "root", **PHONE)
    button(admin, "Account").click()
    expect(admin.locator("#account-usage")).to_contain_text(re.compile(f"{team.ann}.*poor", re.S))
    expect(admin.locator("#keys tr", has_text="forgotten")).to_contain_text(team.ann)
    assert admin.get_by_role("dialog").evaluate("(node) => node.scrollWidth <= node.clientWidth")

    team.apply(teams={"ops": TEAMS["ops"]}, sign_in={"oidc": team.provider.section})
    expect(page.locator(".banner")).to_contain_text("team")
    button(page, "Sign out").click()
    expect(button(page, "Sign in")).to_be_visible()


@pytest.mark.full
def test_another_sites_frame_gets_no_page_of_a_signed_in_person(team, visit):
    page = device(team, visit)
    # Another port of the same host gets the cookie too.
    page.goto(f"{team.url}/health")
    with page.expect_event("console", lambda message: "frame-ancestors" in message.text):
        page.set_content(f'<iframe src="{team.page}"></iframe>')
    expect(page.frame_locator("iframe").get_by_role("textbox")).to_have_count(0)
