"""Background responses, through the real `openai` client, on SQLite and on PostgreSQL."""

import pytest
from msgspec.structs import replace

from corral.gateway.jobs import leases
from harness.processes import wait_until
from tests.support import models
from tests.support.lasting import gateway_on, sql, with_database
from tests.support.openai_spec import check, events_of
from tests.support.scripted import last_prompt

PATH = "/v1/responses"
WORDS = [f"w{number} " for number in range(12)]
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}}
AT_ONCE = {"drain_seconds": 0}


def start(api, **fields):
    return api.ok(PATH, **{"input": "Hi", "background": True} | fields)["id"]


def get(api, response_id):
    return api.http.get(f"{PATH}/{response_id}").json()


def stream(api, response_id, **query):
    return events_of(api.http.get(f"{PATH}/{response_id}", params={"stream": True, **query}))


def read_until(api, response_id, words):
    """Return the events up to the one that completes these words, and leave."""
    events, text = [], ""
    with api.client.responses.retrieve(response_id, stream=True) as coming:
        while words not in text:
            events.append(next(coming).to_dict())
            text += events[-1].get("delta", "")
    return events


def text_of(events):
    return "".join(event.get("delta", "") for event in events)


def test_it_runs_with_no_client_and_streams_from_any_number(api):
    api.engine.will_say(*WORDS)
    api.engine.interval = 0.01
    plain = api.ok(PATH, input="Hi")
    queued = api.ok(PATH, input="Hi", background=True, metadata={"a": "b"})
    check("Response", queued)
    assert (queued["status"], queued["background"]) == ("queued", True)
    ahead = stream(api, queued["id"], starting_after=5)
    final, events = get(api, queued["id"]), stream(api, queued["id"])
    for event in events:
        check("ResponseStreamEvent", event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"][9:] for event in events[:3]] == ["created", "queued", "in_progress"]
    assert events[-1]["response"] == final and ahead == events[6:]
    assert (final["status"], final["usage"], final["metadata"]) == (
        "completed",
        plain["usage"],
        {"a": "b"},
    )
    assert text_of(events) == "".join(WORDS) == final["output"][0]["content"][0]["text"]
    for number in range(len(events) - 1):
        assert stream(api, final["id"], starting_after=number) == events[number + 1 :]
    assert api.http.get(f"{PATH}/{final['id']}?stream=true&starting_after=999").text == ""
    api.ok(PATH, input="More", previous_response_id=final["id"])
    assert "".join(WORDS) in last_prompt(api)
    for method, end in [("GET", ""), ("GET", "?stream=true"), ("POST", "/cancel"), ("DELETE", "")]:
        assert api.bob.http.request(method, f"{PATH}/{final['id']}{end}").status_code == 404


def test_it_can_be_streamed_as_it_is_made_and_is_refused_as_any_request_is(api):
    with api.client.responses.stream(model="smol", input="Hi", background=True) as events:
        assert events.get_final_response().output_text == "Hello there"
    assert (
        api.refusal(PATH, input="word " * 9000, background=True)["code"]
        == "context_length_exceeded"
    )
    assert api.refusal(PATH, input="Hi", background=True, store=False)["param"] == "background"
    plain = api.ok(PATH, input="Hi")["id"]
    assert "Only a background" in api.refusal(f"{PATH}/{plain}/cancel")["message"]


def test_cancel_keeps_the_output_so_far_charges_it_and_ends_the_stream(api):
    api.engine.will_say("One", " two", " three")
    api.engine.stall_after = 2
    response_id = start(api.bob)
    read_until(api.bob, response_id, "One two")
    assert get(api.bob, response_id)["status"] == "in_progress"
    assert (
        "has not ended"
        in api.bob.refusal(PATH, input="a", previous_response_id=response_id)["message"]
    )
    with api.bob.client.responses.retrieve(response_id, stream=True) as events:
        cancelled = api.bob.client.responses.cancel(response_id)
        assert (
            list(events)[-1].response == cancelled == api.bob.client.responses.cancel(response_id)
        )
    check("Response", get(api.bob, response_id))
    assert (cancelled.status, cancelled.output_text, cancelled.usage.output_tokens) == (
        "cancelled",
        "One two",
        2,
    )
    wait_until(lambda: api.load() == (0, 0))

    read_until(api.bob, deleted := start(api.bob), "One two")
    api.bob.client.responses.delete(deleted)
    assert get(api.bob, deleted)["error"]["code"] == "not_found"
    (row,) = api.bob.http.get("/usage").json()["rows"]
    assert (row["requests"], row["completion_tokens"]) == (2, 4)


def test_an_answer_that_is_cancelled_while_it_reasons_counts_that_reasoning(api):
    api.engine.will_say("<think>", "Hm", " well", "</think>", "Yes")
    api.engine.stall_after = len(api.engine.script) - 5
    read_until(api, response_id := start(api), "Hm")
    usage = api.client.responses.cancel(response_id).usage
    assert usage.output_tokens_details.reasoning_tokens == usage.output_tokens > 0


def test_a_failure_is_stored_with_its_cause(api):
    api.engine.fail_after = 1
    events = stream(api, response_id := start(api))
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert get(api, response_id) == events[-1]["response"]
    assert events[-1]["response"]["error"]["message"] == "It failed, as scripted."


def test_a_checked_answer_is_charged_though_it_fails_or_is_cancelled(api):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    checked = {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}
    api.engine.will_say("[", "1", ",", "1", "]")
    failed = stream(api, start(api, **checked))[-1]["response"]
    assert "uniqueItems" in failed["error"]["message"]
    assert (failed["output"], failed["usage"]["output_tokens"]) == ([], 4 * 6)

    api.engine.stall_after = 1
    response_id = start(api, **checked)
    wait_until(lambda: get(api, response_id)["status"] == "in_progress")
    assert api.client.responses.cancel(response_id).usage.output_tokens == 1


@pytest.mark.parametrize(
    ("pieces", "fields", "stall", "shown"),
    [
        (["a", "🦩", "b"], {"include": ["message.output_text.logprobs"]}, 2, "a"),
        (["<think>", "Hm", "</think>", "Yes", " sir"], {}, -1, "Yes"),
        (
            ['<tool_call>\n{"name": "add", "arguments": {"a": 1', ', "b": 2}}\n</tool_call>'],
            {"tools": [ADD]},
            22,
            '"a"',
        ),
    ],
    ids=["in a character", "after reasoning", "in a call"],
)
def test_another_gateway_goes_on_with_the_same_events_and_ids(
    database, pieces, fields, stall, shown
):
    with gateway_on(database, worker=AT_ONCE) as first:
        first.engine.will_say(*pieces)
        first.engine.stall_after = stall % len(first.engine.script)
        seen = read_until(first, response_id := start(first, **fields), shown)
    with gateway_on(database, worker={"says": pieces}) as second:
        events = stream(second, response_id)
        assert second.engine.submits[0].resume_ids
        assert events[: len(seen)] == seen
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        final, plain = events[-1]["response"], second.ok(PATH, input="Hi", **fields)
        assert text_of(events) == text_of(
            events_of(second.post(PATH, input="Hi", stream=True, **fields))
        )
        assert final["usage"] == plain["usage"]
        added = [event["item"] for event in events if event["type"].endswith("item.added")]
        for begun, item, expected in zip(added, final["output"], plain["output"], strict=True):
            assert item == expected | {
                name: begun[name] for name in ("id", "call_id") if name in begun
            }


def test_an_answer_never_changes_its_revision(sqlite_url):
    with gateway_on(sqlite_url, worker=AT_ONCE) as first:
        first.engine.stall_after = 1
        read_until(first, response_id := start(first), "Hello")
    with gateway_on(sqlite_url, replace(models.profile(models.SMOL), revision="other")) as second:
        failed = stream(second, response_id)[-1]["response"]
        assert "another revision" in failed["error"]["message"]
        assert failed["output"][0]["content"][0]["text"] == "Hello"


def test_a_response_that_no_gateway_can_run_fails_at_its_deadline(sqlite_url):
    with gateway_on(sqlite_url, worker=AT_ONCE) as first:
        first.engine.stall_after = 0
        response_id = start(first)
    with gateway_on(sqlite_url, api_key=["unused"]) as locked:
        assert locked.say() and len(locked.engine.submits) == 1
        sql(sqlite_url, "UPDATE jobs SET deadline = 1")
        wait_until(lambda: not sql(sqlite_url, "SELECT id FROM jobs"))
    with gateway_on(sqlite_url) as api:
        assert "--job-seconds" in get(api, response_id)["error"]["message"]


def test_a_gateway_that_has_lost_its_lease_can_write_nothing(database):
    async def scenario(database):
        await database.write(leases.add_job, leases.Job("j", "batch", "o", "", [], 0), 9)
        (frozen,) = await database.write(leases.claim, ["j"], -1)
        (heir,) = await database.write(leases.claim, ["j"], 60)
        assert await database.write(leases.claim, ["j"], 60) == []
        assert await database.write(leases.renew, [frozen], 60) == set()
        await database.write(leases.hold, heir)
        with pytest.raises(leases.LeaseLost):
            await database.write(leases.hold, frozen)

    with_database(database, scenario)


def test_input_items_list_the_whole_conversation_in_pages(api):
    first = api.ok(PATH, input="One")["id"]
    call = {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "3"}
    second = start(api, input=[call, result], previous_response_id=first)
    check("ResponseItemList", api.http.get(f"{PATH}/{second}/input_items").json())
    items = list(api.client.responses.input_items.list(second, limit=3, order="asc"))
    assert [item.type for item in items] == ["message", "message", call["type"], result["type"]]
    assert [item.content[0].text for item in items[:2]] == ["One", "Hello there"]
    assert list(api.client.responses.input_items.list(second, limit=1)) == items[::-1]
