"""Files and batches, through the real `openai` client, on SQLite and on PostgreSQL."""

import codecs
import json
import random
import re

import openai
import pytest

from corral.gateway.accounts.key_editing import add_key
from corral.gateway.accounts.keys import digest
from corral.gateway.storage.sweeping import sweep
from harness.batches import CHAT, batch_when, chat_body, lines_of, results_in, start_batch
from harness.processes import wait_until
from tests.support import models
from tests.support.lasting import gateway_on, sql, with_database
from tests.support.openai_spec import check

HI = chat_body("smol")


def upload(api, content=b"{}", name="a.jsonl", **form):
    return api.http.post(
        "/v1/files", files={"file": (name, content)}, data={"purpose": "batch"} | form
    )


def run_batch(api, content, endpoint=CHAT):
    batch = batch_when(api.client, start_batch(api.client, content, endpoint))
    return batch, *(
        results_in(api.client, each) for each in (batch.output_file_id, batch.error_file_id)
    )


def used(api):
    rows = api.http.get("/usage").json()["rows"]
    return [sum(row[name] for row in rows) for name in ("requests", "completion_tokens")]


@pytest.mark.parametrize("size", [0, 2**20, 3 * 2**20])
def test_a_file_comes_back_byte_for_byte_and_to_its_key_alone(api, size):
    content = random.Random(size).randbytes(size)
    file = upload(api, content, "données 🦩.jsonl").json()
    check("OpenAIFile", file)
    assert (file["bytes"], file["filename"]) == (size, "données 🦩.jsonl")
    assert api.client.files.content(file["id"]).content == content
    path = f"/v1/files/{file['id']}"
    for method, end in [("GET", ""), ("GET", "/content"), ("DELETE", "")]:
        assert api.bob.http.request(method, path + end).status_code == 404
    assert api.bob.refusal("/v1/batches", 404, input_file_id=file["id"], endpoint=CHAT)
    assert api.bob.client.files.list().data == []
    assert api.client.files.delete(file["id"]).deleted
    assert api.http.get(path).status_code == api.http.get("/v1/files/a%00").status_code == 404


def test_files_are_listed_in_pages_even_while_they_are_deleted(api):
    ids = [upload(api.bob).json()["id"] for _ in range(5)]
    check("ListFilesResponse", api.bob.http.get("/v1/files").json())
    files = api.bob.client.files
    assert [each.id for each in files.list(limit=2, order="asc")] == ids
    assert files.list(purpose="batch_output").data == []
    assert [files.delete(each.id).id for each in files.list(limit=2)] == ids[::-1]


def test_a_wrong_upload_is_refused_with_its_cause(api):
    multipart = {"content-type": "multipart/form-data; boundary=b"}
    cut = b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n{}'
    for reply, status, words in [
        (upload(api, purpose="fine-tune"), 400, 'be batch or user_data; it was "fine-tune"'),
        (upload(api, bytes(3 * 2**20 + 1)), 413, "3145728 (--max-file-bytes)"),
        (upload(api, bytes(4 * 2**20)), 413, "3145728 (--max-file-bytes)"),
        (upload(api, **{"expires_after[seconds]": "0"}), 400, "--file-seconds"),
        (api.http.post("/v1/files", json={}), 400, "multipart/form-data"),
        (api.http.post("/v1/files", content=b"odd", headers=multipart), 400, "multipart"),
        (api.http.post("/v1/files", content=cut, headers=multipart), 400, "file is required"),
    ]:
        assert reply.status_code == status and words in reply.json()["error"]["message"], reply.text
    assert upload(api, colour="pink").headers["x-corral-ignored"] == "colour"


def test_a_key_has_limited_room_and_expired_files_leave_nothing_behind(database):
    with gateway_on(database, max_storage_bytes=100) as api:
        expiry = {"anchor": "created_at", "seconds": 1}
        brief = api.client.files.create(file=bytes(10), purpose="batch", expires_after=expiry)
        lasting = upload(api, bytes(60)).json()
        assert "100 (--max-storage-bytes)" in upload(api, bytes(41)).json()["error"]["message"]
        wait_until(lambda: api.http.get(f"/v1/files/{brief.id}").status_code == 404)
        assert upload(api, bytes(41)).json()["error"]["code"] == "storage_full"
        api.client.files.delete(lasting["id"])
        kept = upload(api, bytes(100)).json()["id"]
    with_database(database, sweep)
    assert (
        sql(database, "SELECT id FROM file_parts")
        == sql(database, "SELECT id FROM files")
        == [(kept,)]
    )


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        (CHAT, HI, "choices"),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 1}, "choices"),
        ("/v1/responses", {"model": "smol", "input": "Hi"}, "usage"),
    ],
)
def test_a_line_gets_what_its_route_answers_and_is_charged_once(api, endpoint, body, field):
    direct, before = api.ok(endpoint, **body), used(api)
    batch, results, errors = run_batch(api, lines_of([body] * 70, endpoint), endpoint)
    check("Batch", api.http.get(f"/v1/batches/{batch.id}").json())
    assert (batch.status, batch.model, batch.request_counts.completed, errors) == (
        "completed",
        "smol",
        70,
        [],
    )
    assert [(each["custom_id"], each["line"]) for each in results] == [
        (str(n), n + 1) for n in range(70)
    ]
    assert all(each["response"]["body"][field] == direct[field] for each in results)
    assert not results[0]["response"]["body"].get("store")
    assert used(api) == [before[0] + 70, before[1] + batch.usage.output_tokens]
    assert batch.usage.output_tokens == 70 * 3 and api.engine.submits[-1].is_batch
    assert api.bob.http.get(f"/v1/batches/{batch.id}").status_code == 404
    assert api.bob.http.post(f"/v1/batches/{batch.id}/cancel").status_code == 404
    assert api.client.batches.list(limit=1).data == [batch]
    assert api.http.post(f"/v1/batches/{batch.id}/cancel").status_code == 409


def test_a_bad_line_fails_alone_with_its_number(api):
    def line(custom_id, body=HI, **more):
        return json.dumps({"custom_id": custom_id, "body": body, **more}).encode()

    bad = {
        b"{not json": "malformed",
        b'{"custom_id": "latin", "body": "caf\xe9"}': "is not UTF-8",
        line("half", chat_body("smol", "\ud83e")): "half of a UTF-16 surrogate pair",
        b"[1]": "Expected `object`",
        line(7): "$.custom_id",
        line("first"): "also that of line 1",
        line("url", url="/v1/embeddings"): "the batch's endpoint is",
        line("get", method="GET"): "not POST",
        line("typo", bodi={}): "unknown field `bodi`",
        line("text", "Hi"): "must be a JSON object",
        line("model", HI | {"model": "nobody"}): '"nobody" is not served',
        line("hot", HI | {"temperature": 9}): "temperature should",
        line("stream", HI | {"stream": True}): "stream is true",
        line("long", chat_body("smol", "word " * 9000)): "maximum context length",
    }
    content = b"\r\n".join(
        [line("first"), b"", *bad, codecs.BOM_UTF8 + line("\0", HI | {"odd": 1})]
    )
    batch, results, errors = run_batch(api, codecs.BOM_UTF8 + content)
    assert [(each["custom_id"], each["line"]) for each in results] == [
        ("first", 1),
        ("\0", len(bad) + 3),
    ]
    assert results[1]["response"]["ignored"] == ["odd"]
    for number, (result, words) in enumerate(zip(errors, bad.values(), strict=True), 3):
        message = result["error"]["message"]
        assert (
            result["line"] == number and message.startswith(f"Line {number}: ") and words in message
        )
    assert [each["response"]["status_code"] for each in errors[-5:]] == [400, 404, 400, 400, 400]
    assert batch.request_counts.to_dict() == {"total": 16, "completed": 2, "failed": 14}
    assert [error.line for error in batch.errors.data] == list(range(3, 12))
    assert [each["custom_id"] for each in errors[:4]] == [None, "latin", "half", None]


def test_no_depth_of_nesting_stops_a_batch(api):
    lines = (
        b'{"custom_id":"%d","body":{"a":%b%b}}' % (n, b"[" * n, b"]" * n)
        for n in range(900, 1100, 3)
    )
    batch, _, errors = run_batch(api, b"\n".join(lines))
    assert batch.status == "completed" and [each["line"] for each in errors] == list(range(1, 68))
    assert all(re.search("nest|recursion", each["error"]["message"]) for each in errors)


def test_lines_cross_the_parts_of_a_file_and_a_deleted_input_is_still_read(api):
    bodies = [HI | {"user": "x" * 1500}] * 3 + [HI | {"user": "x" * 700_000}] * 4
    batch = start_batch(api.client, lines_of(bodies))
    api.client.files.delete(batch.input_file_id)
    with_database(api.database, sweep)
    assert batch_when(api.client, batch).request_counts.completed == 7


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"\n \n", "no lines"), (lines_of([HI]).decode().encode("utf-16"), "UTF-16")],
)
def test_a_file_that_holds_no_requests_fails_its_batch(api, content, words):
    batch, results, errors = run_batch(api, content)
    assert (batch.status, results, errors) == ("failed", [], []) and words in batch.errors.data[
        0
    ].message


def stall_after_three(api):
    """Start a batch of five lines, of which the last two never end."""
    api.engine.stall_after = 1
    batch = start_batch(api.client, lines_of([HI | {"max_tokens": n} for n in (1, 1, 1, 9, 9)]))
    return batch_when(api.client, batch, lambda now: now.request_counts.completed == 3)


def test_cancel_keeps_what_is_done_and_frees_the_worker(api):
    before, batch = used(api), stall_after_three(api)
    assert api.client.batches.cancel(batch.id).status == "cancelling"
    batch = batch_when(api.client, batch)
    assert (batch.status, batch.error_file_id) == ("cancelled", None)
    assert [each["line"] for each in results_in(api.client, batch.output_file_id)] == [1, 2, 3]
    assert api.client.batches.cancel(batch.id) == batch
    wait_until(lambda: api.load() == (0, 0))
    assert used(api) == [before[0] + 3, before[1] + 3]


def test_a_batch_goes_on_after_a_restart_and_ends_at_its_deadline(database):
    with gateway_on(database, worker={"drain_seconds": 0}) as api:
        resumed, late = stall_after_three(api), stall_after_three(api)
    sql(database, f"UPDATE jobs SET deadline = 1 WHERE id = '{late.id}'")
    with gateway_on(database) as api:
        resumed, late = batch_when(api.client, resumed), batch_when(api.client, late)
        assert (resumed.request_counts.completed, len(api.engine.submits)) == (5, 2)
        assert (late.status, late.request_counts.completed, late.request_counts.failed) == (
            "expired",
            3,
            2,
        )
        errors = results_in(api.client, late.error_file_id)
        assert [(each["custom_id"], each["error"]["code"]) for each in errors] == [
            (n, "batch_expired") for n in "34"
        ]
        assert used(api) == [8, 6 + 2 * 3]
    with_database(database, sweep)
    assert sql(database, "SELECT id FROM batch_lines UNION SELECT id FROM jobs") == []


def test_a_batch_keeps_to_its_keys_models_quota_and_limits(sqlite_url, tmp_path):
    keys = tmp_path / "keys.yaml"
    add_key(
        keys, {"name": "ann", "sha256": digest("unused"), "models": ["smol"], "tokens": "100/day"}
    )
    limits = {"max_batch_lines": 8, "max_jobs": 1, "max_body_bytes": 1000}
    with gateway_on(sqlite_url, keys=str(keys), **limits) as api:
        api.add("secret", models.profile(models.SMOL), wait=False)
        wait_until(lambda: api.post(CHAT, **chat_body("secret")).status_code == 403)
        assert "--max-batch-lines" in run_batch(api, lines_of([HI] * 9))[0].errors.data[0].message
        bodies = [chat_body("secret"), HI | {"n": 2}, chat_body("smol", "x" * 1000)]
        codes = [each["error"]["code"] for each in run_batch(api, lines_of(bodies))[2]]
        assert codes == ["model_not_allowed", "rate_limit_exceeded", "body_too_large"]

        batch = start_batch(api.client, lines_of([HI] * 8))
        batch = batch_when(
            api.client, batch, lambda now: "is spent" in getattr(now, "waiting_for", "")
        )
        assert batch.request_counts.completed == 3 and batch.usage.total_tokens == 102
        with pytest.raises(openai.RateLimitError, match="--max-jobs"):
            start_batch(api.client, lines_of([HI]))


def test_a_batch_leaves_its_keys_live_requests_half_of_the_quota(sqlite_url, tmp_path):
    quotas = {"tokens": "10000/day", "requests": "50/day"}
    add_key(keys := tmp_path / "keys.yaml", {"name": "ann", "sha256": digest("unused"), **quotas})
    with gateway_on(sqlite_url, worker={"drain_seconds": 0}, keys=str(keys), quota_wait=0) as api:
        api.engine.stall_after = 1
        batch = start_batch(api.client, lines_of([HI | {"max_tokens": 1000}] * 20))
        batch_when(api.client, batch, lambda now: "half" in getattr(now, "waiting_for", ""))
        assert len(api.engine.submits) == 4
        reply = api.post(CHAT, **HI, max_tokens=1)
        assert (reply.status_code, reply.headers["x-ratelimit-remaining-requests"]) == (200, "45")


def test_batches_that_wait_for_a_worker_spend_no_quota_and_hold_up_no_other(sqlite_url, tmp_path):
    add_key(
        keys := tmp_path / "keys.yaml",
        {"name": "ann", "sha256": digest("unused"), "requests": "6/day"},
    )
    with gateway_on(sqlite_url, keys=str(keys)) as api:
        api.add("gone", models.profile(models.SMOL)).stop()
        wait_until(lambda: len(api.workers()) == 1)
        for batch in [start_batch(api.client, lines_of([chat_body("gone")])) for _ in range(4)]:
            batch_when(
                api.client, batch, lambda now: "no ready worker" in getattr(now, "waiting_for", "")
            )
        assert run_batch(api, lines_of([HI] * 2))[0].request_counts.completed == 2


def test_a_batch_gives_way_to_a_live_request_and_loses_no_token(sqlite_url):
    with gateway_on(sqlite_url) as api:
        api.engine.will_say(*["word "] * 5)
        api.engine.stall_after = 2
        batch = start_batch(api.client, lines_of([HI] * 8))
        wait_until(lambda: api.load() == (8, 0))
        with api.chat(stream=True):
            wait_until(lambda: api.load() == (2, 0))
        api.engine.stall_after = None
        results = results_in(api.client, batch_when(api.client, batch).output_file_id)
        texts = [each["response"]["body"]["choices"][0]["message"]["content"] for each in results]
        assert texts == ["word " * 5] * 8
        assert sum(bool(submit.resume_ids) for submit in api.engine.submits) == 7
