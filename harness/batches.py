"""Batches, as the real `openai` client makes and reads them."""

import json

from harness.processes import wait_until

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def chat_body(model, text="Hi", **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


def lines_of(bodies, endpoint=CHAT):
    """A batch's file, in which each line's `custom_id` is its index."""
    lines = (
        {"custom_id": str(index), "method": "POST", "url": endpoint, "body": body}
        for index, body in enumerate(bodies)
    )
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def start_batch(client, content, endpoint=CHAT, **options):
    file = client.files.create(file=("input.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


def batch_when(client, batch, condition=lambda batch: batch.status in ENDED, seconds=120):
    """Return the batch once it has ended, or meets another condition."""
    return wait_until(lambda: condition(now := client.batches.retrieve(batch.id)) and now, seconds)


def results_in(client, file_id):
    content = client.files.content(file_id).content if file_id else b""
    return [json.loads(line) for line in content.splitlines()]
