"""Lists the input items of a stored response."""

from typing import Any

from corral.errors import InvalidRequest, quote
from corral.gateway.api.fields.lists import list_body
from corral.gateway.api.responses.store import Record, item_id
from corral.gateway.storage.owned import Page


def list_items(record: Record, page: Page) -> dict[str, Any]:
    """Return a page of the items. One with no id, or with an earlier one's, gets its own."""
    items: dict[str, dict[str, Any]] = {}
    for index, item in enumerate(record.input):
        is_usable = item.get("id") and item["id"] not in items
        items[item["id"] if is_usable else item_id("in", record.response["id"], index)] = item
    ids = list(items if page.order == "asc" else reversed(items))
    if page.after:
        if page.after not in items:
            raise InvalidRequest(
                f"after is {quote(page.after)}, which is none of the items.", param="after"
            )
        ids = ids[ids.index(page.after) + 1 :]
    data = [_in_full(items[each]) | {"id": each} for each in ids[: page.limit]]
    return list_body(data, has_more=len(ids) > page.limit)


def _in_full(item: dict[str, Any]) -> dict[str, Any]:
    """Return an item with what a request may leave out."""
    item = {"type": "message", "status": "completed"} | item
    if item["type"] != "message":
        return item
    text: dict[str, Any] = {"type": "input_text"}
    if item["role"] == "assistant":
        text = {"type": "output_text", "annotations": [], "logprobs": []}
    parts = item["content"]
    parts = [{"text": parts}] if isinstance(parts, str) else parts
    return item | {"content": [part | text if "text" in part else part for part in parts]}
