"""Requests to the Messages API, through Anthropic's client."""

import anthropic

from tests.support.dialogues import user


def create(api, stream=False, key="unused", **fields):
    """The client is told to validate every reply and event against its own types."""
    fields = {"model": api.model, "max_tokens": 200, "messages": [user("Hi")], **fields}
    options = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=api.url, api_key=key, **options) as client:
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()
