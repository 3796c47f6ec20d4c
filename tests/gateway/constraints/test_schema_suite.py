"""The JSON Schema Test Suite: nothing invalid can finish, and nothing satisfiable is lost."""

import json

import pytest

from corral.gateway.constraints.schema.places import Unenforceable
from corral.gateway.constraints.schema.validation import find_violation
from tests.gateway.constraints.spelling import SchemaGrammar
from tests.support import models

# These need a schema from elsewhere, or a reference whose target depends on the way to it.
REFUSED = {
    "defs: validate definition against metaschema",
    "ref: remote ref, containing refs itself",
    "unevaluatedItems: unevaluatedItems with $dynamicRef",
    "unevaluatedProperties: unevaluatedProperties with $dynamicRef",
}


@pytest.fixture(scope="module")
def groups():
    """Each group's schema, its grammar unless it is refused, and its instances."""
    found = {}
    for path in sorted(models.test_data("json-schema").glob("*.json")):
        for group in json.loads(path.read_text()):
            schema = group["schema"]
            schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
            try:
                grammar = SchemaGrammar(schema)
            except Unenforceable:
                grammar = None
            found[f"{path.stem}: {group['description']}"] = schema, grammar, group["tests"]
    return found


def taken(groups):
    return [
        (name, schema, grammar, tests)
        for name, (schema, grammar, tests) in groups.items()
        if grammar and not grammar.fault
    ]


def can_finish(schema, grammar, value):
    return grammar.accepts(value) and not (
        grammar.is_looser and find_violation(schema, json.dumps(value))
    )


def test_a_schema_with_a_valid_instance_is_taken(groups):
    satisfiable = {name for name, (*_, tests) in groups.items() if any(t["valid"] for t in tests)}
    assert satisfiable - {name for name, *_ in taken(groups)} == REFUSED
    assert len(satisfiable - REFUSED) / len(satisfiable) >= 0.97


def test_no_invalid_instance_can_be_a_finished_answer(groups):
    invalid = [
        (name, test["description"], can_finish(schema, grammar, test["data"]))
        for name, schema, grammar, tests in taken(groups)
        for test in tests
        if not test["valid"]
    ]
    assert len(invalid) > 400 and not [entry for entry in invalid if entry[2]]


def test_valid_instances_can_be_finished_answers(groups):
    shut_out = [
        (name, test["data"])
        for name, schema, grammar, tests in taken(groups)
        for test in tests
        if test["valid"] and not can_finish(schema, grammar, test["data"])
        # The suite takes every format for an annotation.
        if not (name.startswith("format:") and isinstance(test["data"], str))
    ]
    # llguidance writes no negative multiples.
    assert shut_out == [("multipleOf: by number", -4.5)]


def test_the_check_alone_agrees_with_the_suite(groups):
    wrong = [
        (name, test["description"])
        for name, schema, _, tests in taken(groups)
        for test in tests
        if not name.startswith("format:")
        and bool(find_violation(schema, json.dumps(test["data"]))) == test["valid"]
    ]
    assert not wrong
