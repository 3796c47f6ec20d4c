"""Python's readers end a line at U+2028 and the like, so no line of JSON may hold one."""

import json

import pytest

from harness.batches import batch_when, chat_body, lines_of, start_batch
from tests.e2e.test_identity import ASKED

SEPARATORS = "a\u2028b\u2029c\x85d"


@pytest.mark.parametrize("path", ASKED)
def test_no_line_separator_in_an_answer_cuts_an_event(scripted, path):
    scripted.engine.will_say(SEPARATORS)
    with scripted.http.stream("POST", path, json={"stream": True, **ASKED[path]}) as reply:
        lines = [line for line in reply.iter_lines() if line and line != "data: [DONE]"]
    events = [json.loads(line.removeprefix("data:")) for line in lines if line[:6] != "event:"]
    assert all(repr(each)[1:-1] in str(events) for each in SEPARATORS)


def test_none_cuts_a_line_of_a_batchs_results(scripted):
    scripted.engine.will_say(SEPARATORS)
    batch = batch_when(scripted.client, start_batch(scripted.client, lines_of([chat_body("smol")])))
    (line,) = scripted.client.files.content(batch.output_file_id).text.splitlines()
    assert json.loads(line)["response"]["body"]["choices"][0]["message"]["content"] == SEPARATORS
