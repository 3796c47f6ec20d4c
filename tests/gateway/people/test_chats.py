"""A person's stored chats: whole, private, bounded, and gone once they are deleted."""

import contextlib
import random
import sqlite3
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.processes import wait_until
from tests.support.dialogues import user
from tests.support.lasting import sql
from tests.support.people import as_person, team_gateway, with_new_key

CHAT = {"title": "Birds", "messages": [user("Pink 🦩 \0")], "settings": None, "more": [1.5, {}]}
FILE = {"data": "A flamingo stands on one leg."}


@pytest.fixture(scope="module")
def api():
    with team_gateway() as api:
        yield api


@pytest.fixture
def ann(api):
    """A person whom no other test knows."""
    return as_person(api, uuid.uuid4().hex).http


def ids(person, **query):
    return [chat["id"] for chat in person.get("/chats", params=query).json()["data"]]


def stored_bytes(api):
    """The file and its log. To close them in the gateway's own process would drop its locks."""
    path = api.database.removeprefix("sqlite:///")
    return subprocess.check_output(["cat", path, f"{path}-wal"])


def test_a_chat_comes_back_whole_and_only_to_its_person(database):
    with team_gateway(database=database) as api:
        ann, bob, root = (as_person(api, name) for name in ("ann", "bob", "root"))
        reply = ann.http.put("/chats/c1", json=CHAT)
        assert reply.json() == {"id": "c1", "revision": 1}
        assert "x-corral-ignored" not in reply.headers
        ann.http.put("/chats/c1/attachments/f1", json=FILE).raise_for_status()
        for own in (ann.http, with_new_key(ann).http):
            assert own.get("/chats/c1").json() == CHAT | {"id": "c1", "revision": 1}
            assert own.get("/chats/c1/attachments").json() == {"data": [{"id": "f1"}]}
            assert own.get("/chats/c1/attachments/f1").json() == FILE

        calls = [("GET", ""), ("DELETE", ""), ("GET", "/attachments")]
        calls += [("GET", "/attachments/f1"), ("PUT", "/attachments/f1")]
        for other, status in ((bob.http, 404), (root.http, 404), (api.http, 403)):
            for method, path in calls:
                assert other.request(method, f"/chats/c1{path}", json=FILE).status_code == status
        assert ids(bob.http) == ids(root.http, search="pink") == []
        bob.http.put("/chats/c1", json={}).raise_for_status()
        assert bob.http.get("/chats/c1").json() == {"id": "c1", "revision": 1}
        assert bob.http.delete("/chats/c1").json() == {"id": "c1", "deleted": True}
        assert ids(ann.http, search="PINK 🦩 \0") == ["c1"]

        ann.http.delete("/chats/c1").raise_for_status()
        assert ann.http.get("/chats/c1").status_code == 404
        for table in ("chats", "chat_attachments"):
            assert sql(api.database, f"SELECT id FROM {table}") == []


def test_of_many_who_replace_one_revision_at_two_gateways_one_does(database):
    with team_gateway(database=database) as one, team_gateway(database=database) as two:
        devices = [as_person(api, "ann").http for api in (one, two) * 4]

        def put(number, revision):
            chat = {"title": str(number), "revision": revision}
            return devices[number].put("/chats/c", json=chat).status_code

        with ThreadPoolExecutor(len(devices)) as pool:
            for revision in (0, 1):
                statuses = list(pool.map(put, range(8), [revision] * 8))
                assert sorted(statuses) == [200] + [409] * 7
                stored = devices[0].get("/chats/c").json()
                assert stored["title"] == str(statuses.index(200))
                assert stored["revision"] == revision + 1
        assert put(0, None) == 200
        devices[0].delete("/chats/c").raise_for_status()
        assert put(0, 3) == 409 and ids(devices[0]) == []


def test_the_list_has_no_messages_and_a_search_takes_words_as_they_are(ann):
    versions = {"others": [[user("Grey herons")]], "files": [{"name": "notes.txt"}]}
    chats = {
        "old": {"updated": 1000, "messages": [user(" Which\n colour? ") | versions]},
        "binned": {"updated": 2000, "deleted": 3000, "title": "100% of cafe\u0301s"},
        "odd": {"updated": "noon", "title": 7, "messages": [{"content": [{"text": "Parts"}]}]},
    }
    for name, chat in chats.items():
        ann.put(f"/chats/{name}", json=chat).raise_for_status()
    odd, binned, old = ann.get("/chats").json()["data"]
    assert (odd["title"], binned["deleted"]) == ("Parts", 3000)
    summary = {"id": "old", "revision": 1, "title": "Which colour?", "updated": 1000}
    assert old == summary | {"deleted": None}
    assert ids(ann, search="HERON notes.txt") == ["old"]
    assert ids(ann, search="%") == ids(ann, search="CAFÉ") == ["binned"]
    assert ids(ann, search="_") == ids(ann, search="user") == ids(ann, search="grey parts") == []


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/chats/c", "[]", "JSON object"),
        ("/chats/c", '{"revision": "1"}', "revision should"),
        ("/chats/c", '{"revision": -1}', "revision should"),
        ("/chats/c", r'{"title": "\ud83e"}', "surrogate"),
        ("/chats/a%00b", "{}", "chat_id should"),
        (f"/chats/{'x' * 129}", "{}", "chat_id should"),
        ("/chats/c/attachments/f", "{}", "data is required"),
    ],
)
def test_bad_input_is_refused_and_stores_nothing(ann, path, body, words):
    reply = ann.put(path, content=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert ids(ann) == []


def test_each_person_has_a_bounded_store_in_which_deleting_makes_room(database):
    with team_gateway(database=database, max_chats=2, max_chat_bytes=30_000) as api:
        ann, bob = (as_person(api, name).http for name in ("ann", "bob"))
        large = {"data": "x" * 15_000}
        for path, body in (("a", CHAT), ("b", CHAT), *[("a/attachments/f", large)] * 2):
            ann.put(f"/chats/{path}", json=body).raise_for_status()
        for path, body, flag in (
            ("c", CHAT, "--max-chats"),
            ("b", large, "--max-chat-bytes"),
            ("b/attachments/f", large, "--max-chat-bytes"),
        ):
            reply = ann.put(f"/chats/{path}", json=body)
            assert reply.status_code == 413 and flag in reply.json()["error"]["message"]
        assert ann.get("/chats/b").json()["title"] == "Birds"
        assert bob.put("/chats/c", json=large).is_success
        ann.delete("/chats/a").raise_for_status()
        assert ann.put("/chats/c", json=large).is_success


def test_no_byte_of_a_deleted_chat_stays_in_the_file_or_its_log(api, ann):
    choices = random.Random(1)

    def secret(number):
        return f"secret{number:02}x " * choices.choice([1, 20, 100, 3000])

    for number in [*range(30), *choices.choices(range(30), k=60)]:
        chat = {"title": secret(number), "messages": [user(secret(number))]}
        ann.put(f"/chats/{number}", json=chat).raise_for_status()
        ann.put(f"/chats/{number}/attachments/f", json={"data": secret(number)}).raise_for_status()
    for number in choices.sample(range(30), 30):
        assert b"secret%02dx" % number in stored_bytes(api)
        ann.delete(f"/chats/{number}").raise_for_status()
        assert b"secret%02dx" % number not in stored_bytes(api)


def test_an_admin_erases_a_persons_chats_only_by_asking_for_it(api):
    leaver, other = (as_person(api, name).http for name in ("leaver", "other"))
    other.put("/chats/c", json=CHAT).raise_for_status()
    leaver.put("/chats/c", json={"title": "Farewell"}).raise_for_status()
    leaver.put("/chats/c/attachments/f", json={"data": "Farewell"}).raise_for_status()
    assert other.delete("/people/leaver@example.com?erase=true").status_code == 403
    api.http.delete("/people/leaver@example.com").raise_for_status()
    assert ids(leaver) == ["c"]
    api.http.delete("/people/leaver@example.com?erase=true").raise_for_status()
    assert (ids(leaver), ids(other)) == ([], ["c"])
    assert b"Farewell" not in stored_bytes(api)


def test_a_revoked_persons_batch_ends_and_a_mistyped_address_is_refused(api):
    leaver = as_person(api, "batcher")
    lines = lines_of([chat_body("smol", max_tokens=2)] * 5000)
    started = start_batch(with_new_key(leaver).client, lines)
    assert api.http.delete("/people/bacther@example.com").status_code == 404
    api.http.delete("/people/batcher@example.com").raise_for_status()
    ended = batch_when(with_new_key(leaver).client, started)
    assert ended.status == "expired" and ended.request_counts.completed < 5000


def test_the_next_holder_of_an_erased_address_finds_no_file_job_or_response(api):
    leaver, other = (with_new_key(as_person(api, name)) for name in ("mover", "stayer"))
    lines = lines_of([chat_body("smol", max_tokens=2)])
    kept = batch_when(other.client, start_batch(other.client, lines))
    batch_when(leaver.client, start_batch(leaver.client, lines))
    responses = [leaver.ok("/v1/responses", input="Hi", background=each) for each in (False, True)]
    start_batch(leaver.client, lines_of([chat_body("smol", max_tokens=2)] * 1000))

    api.http.delete("/people/mover@example.com?erase=true").raise_for_status()
    heir = as_person(api, "mover").http
    assert [heir.get(path).json()["data"] for path in ("/v1/files", "/v1/batches")] == [[], []]
    assert [heir.get(f"/v1/responses/{each['id']}").status_code for each in responses] == [404, 404]
    assert sql(api.database, "SELECT id FROM jobs") == []
    assert other.client.files.content(kept.output_file_id).text


@pytest.mark.full
def test_a_log_that_a_backup_still_reads_is_wiped_afterwards(api, ann):
    ann.put("/chats/c", json={"title": "Lingering"}).raise_for_status()
    with contextlib.closing(sqlite3.connect(api.database.removeprefix("sqlite:///"))) as backup:
        backup.executescript("BEGIN; SELECT count(*) FROM chats")
        ann.delete("/chats/c").raise_for_status()
    wait_until(lambda: b"Lingering" not in stored_bytes(api))
