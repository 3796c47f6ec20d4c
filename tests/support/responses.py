"""Requests to the Responses API, whose replies are held to OpenAI's specification."""

from tests.support.openai_spec import check

_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}


def respond(api, stream=False, **fields):
    """Streamed, the events must add up to the response that ends them."""
    if not stream:
        reply = api.client.responses.with_raw_response.create(model=api.model, **fields)
        check("Response", reply.http_response.json())
        return reply.parse()
    with api.client.responses.stream(model=api.model, **fields) as events:
        seen = list(events)
    response = seen[-1].response
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert seen[-1].type == f"response.{response.status}"
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    for item in response.output:
        pieces = [e.delta for e in seen if e.type.endswith(".delta") and e.item_id == item.id]
        field = _CALL_FIELDS.get(item.type)
        assert "".join(pieces) == (getattr(item, field) if field else item.content[0].text)
    return response


def assert_prompt_was(api, messages, **fields):
    assert (
        api.engine.submits[-1].prompt_ids
        == api.ok("/tokenize", messages=messages, **fields)["tokens"]
    )
