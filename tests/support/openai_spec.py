"""OpenAI's published specification, as a judge of replies."""

import functools
import json

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from tests.support import models


def _modern(schema):
    """The file says OpenAPI 3.1, but still has 3.0's `nullable` in places."""
    if schema.get("nullable") is True:
        return {"anyOf": [{k: v for k, v in schema.items() if k != "nullable"}, {"type": "null"}]}
    return schema


@functools.cache
def _components():
    text = models.test_data("openai/openapi.json").read_text()
    return json.loads(text, object_hook=_modern)["components"]


def check(name, value):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
    error = best_match(Draft202012Validator(schema).iter_errors(value))
    assert error is None, f"{error.json_path}: {error.message[:500]} in {value}"


def events_of(response):
    """Each event's data. Where events have names, they must be their types."""
    assert response.status_code == 200, response.text
    assert response.text.endswith("\n\n")
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        if fields["data"] != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events
