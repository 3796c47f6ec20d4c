"""What a rewritten schema's grammar enforces, and what it leaves to the check."""

import calendar
import copy
import itertools
import json
import random
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter

from corral.gateway.constraints.probing import means_unsatisfiable
from corral.gateway.constraints.schema.places import Unenforceable
from corral.gateway.constraints.schema.rewrite import rewrite
from corral.gateway.constraints.schema.size import weight
from corral.gateway.constraints.schema.validation import find_violation
from tests.gateway.constraints.spelling import SchemaGrammar
from tests.support.dialogues import object_of

BOOLEAN, INTEGER, STRING = ({"type": name} for name in ("boolean", "integer", "string"))
ABC = {"type": "object", "properties": dict.fromkeys("abc", INTEGER), "additionalProperties": False}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PETS = {
    "oneOf": [{"$ref": "#/components/cat"}, {"$ref": "#/components/dog"}],
    "components": {name: object_of(kind={"const": name}) for name in ("cat", "dog")},
}
TREE = {"type": "object", "properties": {"next": {"$ref": "#", "required": ["leaf"]}}}

EXACT = {
    "a discriminated oneOf": (PETS, [{"kind": "cat"}, {"kind": "dog"}], [{"kind": "cow"}]),
    "one of two properties": (
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1, "c": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "not some words": (STRING | {"not": {"enum": ["a.b", ""]}}, ["a", "a-b", "a.bc"], ["", "a.b"]),
    "not some numbers": (INTEGER | {"not": {"enum": [1, 2, 4]}}, [0, 3, 5], [1, 2, 4]),
    "Zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "if": (
        ABC | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
        [{"a": 2}, {"a": 1, "b": 1}],
        [{"a": 1}, {}],
    ),
    "dependencies": (
        ABC | {"dependencies": {"a": ["b"], "b": {"required": ["c"]}}},
        [{}, {"b": 1, "c": 1}],
        [{"a": 1}, {"a": 1, "b": 1}],
    ),
    "a newer keyword under an older draft": (
        DRAFT_7 | {"dependentRequired": {"a": ["b"]}},
        [{"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "a set of an enum": (
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True},
        [[], ["c", "a", "b"]],
        [["a", "b", "a"]],
    ),
    "contains": ({"x-guidance": {"lenient": True}, "contains": BOOLEAN}, [[1, True]], [[], [1]]),
    "listed names": (
        {"additionalProperties": INTEGER, "propertyNames": {"enum": ["a", "b"]}},
        [{"b": 1}],
        [{"c": 1}, {"a": "1"}],
    ),
    "names by pattern": ({"propertyNames": {"pattern": "^x"}}, [{"xa": 1}], [{"a": 1}]),
    "one property at least": ({"properties": {"a": INTEGER}, "minProperties": 1}, [{"a": 1}], [{}]),
    "unevaluatedProperties": (
        {"allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"b": 1}],
    ),
    "draft 4's bounds": (
        INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False},
        [2, 3],
        [1, 4],
    ),
    "an exclusive bound near the other": (
        {"type": "number", "exclusiveMinimum": 0, "allOf": [{"maximum": 0.5}]},
        [0.001, 0.5],
        [0, 0.6],
    ),
    "a fraction in an enum of integers": (INTEGER | {"enum": [1, 1.5]}, [1], [1.5]),
    "an optional definition without values": (
        {"items": {"$ref": "#/$defs/no"}, "$defs": {"no": INTEGER | {"minimum": 2, "maximum": 1}}},
        [[]],
        [[1]],
    ),
    "a tuple": ({"items": [INTEGER], "additionalItems": False}, [[1]], [["a"], [1, 2]]),
    "draft 3's required": ({"properties": {"a": {"required": True}}}, [{"a": 1}], [{}]),
    "draft 7's anchor": (
        DRAFT_7 | {"items": {"$ref": "#n"}, "definitions": {"a": {"$id": "#n", **INTEGER}}},
        [[1]],
        [["a"]],
    ),
    "a pointer from a subschema with an id": (
        {"id": "a", "items": {"id": "b", "$ref": "#/definitions/n"}, "definitions": {"n": INTEGER}},
        [[1]],
        [["a"]],
    ),
    "Python's own escapes": (STRING | {"pattern": r"^\U0001F9A9{,2}\Z"}, ["", "🦩🦩"], ["🦩🦩🦩"]),
    "JavaScript's own sets": (STRING | {"pattern": r"^[^][\p{Lu}]$"}, ["\nÉ"], ["aé"]),
    "$recursiveRef": (
        {"$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}},
        [[[], [[]]]],
        [[1]],
    ),
    "a pattern for a listed key": (
        object_of(a=BOOLEAN) | {"patternProperties": {"^a$": {"const": True}}},
        [{"a": True}],
        [{"a": False}],
    ),
    "a time": (STRING | {"format": "time"}, ["23:59:59Z"], ["12:00:60Z"]),
    "a date and time": (
        STRING | {"format": "date-time"},
        ["2024-02-29T10:00:00.5+01:00"],
        ["2023-02-29T10:00:00Z", "0000-01-01T10:00:00Z"],
    ),
}
CHECKED = {
    "uniqueItems": ({"items": INTEGER, "uniqueItems": True}, [1, 2], [1, 1]),
    "minProperties": ({"minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}),
    "maxProperties": (ABC | {"maxProperties": 2}, {"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}),
    "maxContains": ({"contains": BOOLEAN, "maxContains": 1}, [1, True], [True, True]),
    "maxItems": ({"maxItems": 1001}, [1], [1] * 1002),
    "multipleOf": ({"maximum": -0.01, "multipleOf": 0.01}, -0.07, -0.075),
    "pattern": (STRING | {"pattern": r"^(\p{L})\1$"}, "éé", "ab"),
    "oneOf": ({"oneOf": [{"format": "date"}, {"maxLength": 10}]}, "2023-02-29", "2024-02-29"),
    "minLength": (
        {"patternProperties": {"a": STRING, "b": {"minLength": 1}}},
        {"ab": "x"},
        {"ab": ""},
    ),
    "required": (TREE, {"next": {"leaf": 1}}, {"next": {}}),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), EXACT.values(), ids=EXACT)
def test_the_grammar_alone_enforces(schema, valid, invalid):
    before, grammar = copy.deepcopy(schema), SchemaGrammar(schema)
    assert not grammar.is_looser and schema == before
    assert [value for value in valid + invalid if grammar.accepts(value)] == valid


@pytest.mark.parametrize("keyword", CHECKED)
def test_the_check_names_a_keyword_that_the_grammar_leaves_out(keyword):
    schema, valid, invalid = CHECKED[keyword]
    grammar = SchemaGrammar(schema)
    assert grammar.is_looser and grammar.accepts(valid)
    assert not find_violation(schema, json.dumps(valid))
    assert find_violation(schema, json.dumps(invalid)).endswith(f"breaks {keyword}")


class Cat(BaseModel):
    lives: int = 9
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "pup"] = "dog"
    friend: Annotated["Cat | Dog", Field(discriminator="kind")] | None = None


def test_a_discriminator_with_a_default_is_written_since_pydantic_needs_it():
    pets = TypeAdapter(Annotated[Cat | Dog, Field(discriminator="kind")])
    grammar = SchemaGrammar(pets.json_schema())
    assert grammar.accepts_text('{"lives": 1, "kind": "cat"}')
    assert grammar.accepts({"kind": "pup", "friend": {"kind": "dog", "friend": {"kind": "cat"}}})
    for untagged in ({}, {"lives": 1}, {"lives": "x"}, {"kind": "dog", "friend": {}}):
        assert not grammar.accepts(untagged)
    assert not grammar.accepts({"kind": "dog", "friend": {"friend": None}})
    assert not grammar.is_looser


def test_a_discriminator_that_tells_nothing_apart_changes_nothing():
    branches = [object_of(kind={"enum": kinds}) for kinds in (["a", "b"], ["b", "c"])]
    tagged = {"oneOf": branches, "discriminator": {"propertyName": "kind"}}
    assert rewrite(tagged) == rewrite({"oneOf": branches})


def test_no_key_can_begin_where_a_pattern_has_none_left():
    grammar = SchemaGrammar(object_of(a=BOOLEAN) | {"patternProperties": {"^a$": BOOLEAN}})
    assert {grammar.walk(random.Random(seed)) for seed in range(40)} == {
        '{"a": true}',
        '{"a": false}',
    }


@pytest.mark.parametrize(
    "beside",
    [{"additionalProperties": INTEGER}, {"patternProperties": {"^x": INTEGER}}],
    ids=str,
)
def test_a_key_with_escapes_is_the_key_that_it_spells(beside):
    schema, text = {"properties": {"a": BOOLEAN}, **beside}, '{"a": true, "\\u0061": 1}'
    assert SchemaGrammar(schema).is_looser
    assert find_violation(schema, text) == "$.a is 1, which breaks type"


def test_a_second_spelling_of_a_key_is_no_second_property():
    grammar = SchemaGrammar({"required": ["a"], "minProperties": 2})
    assert grammar.accepts({"a": 1, "b": 1}) and not grammar.accepts_text('{"a": 1, "\\u0061": 1}')


def test_a_date_is_one_of_the_calendar():
    grammar = SchemaGrammar(STRING | {"format": "date"})
    for year in (*range(420), 1900, 2000, 2024, 2100, 9996):
        assert grammar.accepts(f"{year:04}-02-28") == (year > 0)
        assert grammar.accepts(f"{year:04}-02-29") == (year > 0 and calendar.isleap(year))
    assert grammar.accepts("2023-12-31") and not grammar.accepts("2023-04-31")


def test_properties_keep_the_order_of_the_schema():
    inherited, own = {"allOf": [{"properties": {"a": INTEGER}}]}, {"properties": {"b": INTEGER}}
    condition = {"dependentRequired": {"a": ["b"]}}
    assert SchemaGrammar(condition | inherited | own).accepts_text('{"a": 1, "b": 1}')
    assert SchemaGrammar(condition | own | inherited).accepts_text('{"b": 1, "a": 1}')


def test_one_of_very_many_properties_is_left_to_the_check():
    listed = {f"a{number}": STRING for number in range(200)}
    schema = ABC | {"properties": listed, "minProperties": 1}
    rewritten = rewrite(schema)
    assert rewritten.is_looser and weight(rewritten.schema) < 2 * len(listed)
    assert find_violation(schema, "{}").endswith("breaks minProperties")


def test_many_conditions_do_not_multiply_without_bound():
    rules = [
        {"if": {"required": [f"a{number}"]}, "then": {"required": [f"b{number}"]}}
        for number in range(40)
    ]
    grammar = SchemaGrammar({"type": "object", "allOf": rules})
    assert grammar.is_looser and grammar.accepts({"a0": 1, "b0": 1})
    assert not grammar.accepts({"a0": 1})


@pytest.mark.parametrize("beside_if", [{}, {"required": ["kind"]}], ids=str)
def test_many_cases_of_one_property_are_enforced_exactly(beside_if):
    rules = [
        {"if": {"properties": {"kind": {"const": name}}, **beside_if}, "then": {"required": [name]}}
        for name in "abcdefghijklmnop"
    ]
    schema = {"type": "object", "allOf": rules}
    grammar, is_valid = SchemaGrammar(schema), jsonschema.Draft202012Validator(schema).is_valid
    values = [
        kind | rest
        for kind in ({}, {"kind": "a"}, {"kind": "p"}, {"kind": "z"}, {"kind": 1})
        for rest in ({}, {"a": 1}, {"p": 1})
    ]
    assert not grammar.is_looser and [*filter(grammar.accepts, values)] == [
        *filter(is_valid, values)
    ]


def test_only_an_unknown_format_is_ignored():
    schema = object_of(a=STRING | {"format": "uuid"}, format=INTEGER | {"format": "int64"})
    rewritten = rewrite(schema)
    assert rewritten.ignored == ["#/properties/format/format"] and not rewritten.is_looser


@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"format": "time", "pattern": r"^\d\d:\d\d(:\d\d)?$"}, "10:30", "10:30:00Z"),
        ({"format": "duration", "pattern": "^([0-9]+(ms|s|m|h))+$"}, "1h5m", "PT5M"),
        ({"format": "date-time", "maxLength": 10}, "2024-01-02", "2024-01-02T10:00:00Z"),
        ({"format": "uri", "enum": ["/a", "/b"]}, "/a", "/c"),
    ],
)
def test_a_format_that_its_schema_contradicts_is_ignored(keywords, valid, invalid):
    schema = STRING | keywords
    grammar = SchemaGrammar(schema)
    assert rewrite(schema).ignored == ["#/format"] and not find_violation(schema, f'"{valid}"')
    assert grammar.accepts(valid) and not grammar.accepts(invalid)


def test_a_format_that_its_schema_only_narrows_is_enforced():
    for keywords in ({"pattern": "^2"}, {"enum": ["2024-01-02", "2"]}, {"maxLength": 10}):
        grammar = SchemaGrammar(STRING | {"format": "date"} | keywords)
        assert grammar.accepts("2024-01-02") and not grammar.accepts("2")


def test_a_string_without_values_is_refused_in_plain_words():
    fault = rewrite(STRING | {"pattern": "^abc$", "maxLength": 2}).fault
    assert fault.endswith("Unsatisfiable schema: no string meets all of its keywords")


TEXTS = ["".join(each) for size in range(5) for each in itertools.product("ab.1", repeat=size)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[a-z.]+1$",
        r"^(?=.*a)(?=.*\d).{3,}$",
        r"(?=.{2,3}$)^a",
        r"^(?!(?:ab|b)$)",
        r"^(?!a|b1).",
        r"^(?!.*a\.$)",
        r"^(?!.*[ab][b1])",
        r"^(?!.*\.{2})",
        r"^(?!a*$)",
        r"^(?!a+$)",
        r"^(?!$)",
        r"^((?!ab).)*$",
        r"^[\s\S]a[\d-]\Z|^[+-.]$",
    ],
)
def test_the_usual_look_aheads_are_enforced_exactly(pattern):
    grammar = SchemaGrammar(STRING | {"pattern": pattern})
    assert not grammar.is_looser
    assert [*filter(grammar.accepts, TEXTS)] == [text for text in TEXTS if re.search(pattern, text)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"a(?!b)",
        r"(?<!a)b$",
        r"\ba",
        r"^(?!.*ab1)",
        r"(?=.*a)b",
        r"^(^a$|b)+$",
        "a*+a|1",
        "(?x)a b",
        "[]a]",
    ],
)
def test_other_patterns_lose_no_match_and_are_checked(pattern):
    schema = STRING | {"pattern": pattern}
    grammar, matching = SchemaGrammar(schema), [text for text in TEXTS if re.search(pattern, text)]
    assert grammar.is_looser and all(map(grammar.accepts, matching))
    assert [text for text in TEXTS if not find_violation(schema, json.dumps(text))] == matching


@pytest.mark.parametrize(
    ("pattern", "taken"),
    [(r"\D", "aé —"), (r"\W", " —"), (r"[^\w\s]", "—"), (r"\w", "a1"), (r"[\w\W]", "aé1٣ —")],
)
def test_a_class_holds_what_it_does_in_both_javascript_and_python(pattern, taken):
    grammar = SchemaGrammar(STRING | {"pattern": f"^{pattern}$"})
    assert "".join(filter(grammar.accepts, "aé1٣ —")) == taken


@pytest.mark.parametrize(
    "pattern",
    ['^[^"]*$', r"^[^\\\n]+$", "^[^!-z]$", r"^[\x00-\x1f]$", '^(?!.*")', r'^([^"\\]|\\.)*$'],
)
def test_a_set_without_the_quote_or_the_backslash_takes_neither_escape(pattern):
    grammar, texts = SchemaGrammar(STRING | {"pattern": pattern}), [*'a"\\\t', '\\"', '\\\\"']
    assert not grammar.is_looser
    assert [*filter(grammar.accepts, texts)] == [text for text in texts if re.search(pattern, text)]


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^[[:alpha:]_][[:alnum:]-_]*$", ["a", "_a-1"], ["1", "a]", "a.", ":]:-_]"]),
        (r"^[^[:space:][:punct:]]+$", ["é1"], ["a b", "a\\", "a]", "~"]),
        (r"^[:alpha:]$", [":"], ["b"]),
        (r"^(?i)(abort|warn)?$", ["", "Warn"], ["Warns"]),
        (r"^(a(?i)b|c)d$", ["aBd", "Cd"], ["Abd", "cD"]),
        (r"(?s)^.+$", ["a\nb"], [""]),
        (r"^.(?s).$", ["a\n"], ["\na"]),
        (r"(?i)^x\p{L}+$", ["Xé"], ["x1"]),
        (r"^\pL\PL$", ["é1"], ["pLPL", "éé"]),
        (r"^[\p{L}-\_\ ]+]$", ["é-_ ]"], ["{]"]),
        (r"^\p{Alnum}\P{Digit}[\p{XDigit}]$", ["1-f"], ["11f", "1-g"]),
        (r"^\p{Han}[\x{4e00}-\x{9fa5}]{2}$", ["中文字"], ["abc"]),
        (r"\A(?P<a>\d)\.(?<b>\d)\z", ["1.2"], ["A1.2z"]),
        (r"^(?![[:digit:]])\w+$", ["a1"], ["1a"]),
    ],
)
def test_patterns_of_go_rust_and_java_keep_their_meaning(pattern, valid, invalid):
    schema, texts = STRING | {"pattern": pattern}, valid + invalid
    grammar = SchemaGrammar(schema)
    assert not grammar.is_looser and [*filter(grammar.accepts, texts)] == valid
    assert [text for text in texts if not find_violation(schema, json.dumps(text))] == valid


def test_an_unknown_class_is_refused_and_not_read_as_letters():
    with pytest.raises(Unenforceable, match="is not a regex"):
        rewrite(STRING | {"pattern": r"^\p{Unheard}+$"})


VALUES = [
    None,
    True,
    0,
    1,
    2,
    1.5,
    "",
    "a",
    "ab",
    [],
    [1],
    [1, 1],
    {},
    {"a": 1},
    {"a": "a", "b": 1},
]
NAMES, PATTERNS = st.sampled_from("abc"), st.sampled_from(["^a", "b$", "^a$", "^(?!a)", "^[ab]+$"])
COUNTED = "minimum exclusiveMaximum maxLength minProperties maxProperties minItems maxItems"
APPLIED = (
    "additionalProperties propertyNames items contains not if then else "
    "unevaluatedProperties unevaluatedItems"
)


def keywords(names, values):
    return st.builds(lambda name, value: {name: value}, st.sampled_from(names.split()), values)


def merged(options):
    return st.lists(options, min_size=1, max_size=3).map(
        lambda parts: {name: value for part in parts for name, value in part.items()}
    )


PLAIN = st.one_of(
    keywords("type", st.sampled_from(["null", "integer", "number", "string", "array", "object"])),
    keywords("enum", st.lists(st.sampled_from(VALUES), min_size=1, max_size=3)),
    keywords(COUNTED, st.integers(0, 2)),
    keywords("pattern", PATTERNS),
    keywords("required", st.lists(NAMES, max_size=2, unique=True)),
    keywords("uniqueItems", st.booleans()),
)


def applying(inner):
    inner |= st.booleans()
    return merged(
        PLAIN
        | keywords(APPLIED, inner)
        | keywords("allOf anyOf oneOf prefixItems", st.lists(inner, min_size=1, max_size=3))
        | keywords("properties dependentSchemas", st.dictionaries(NAMES, inner, max_size=2))
        | keywords("patternProperties", st.dictionaries(PATTERNS, inner, max_size=2))
    )


@settings(max_examples=300)
@given(applying(applying(merged(PLAIN))), st.integers(0, 999))
def test_any_finished_value_is_valid_and_no_schema_is_made_unsatisfiable(schema, seed):
    grammar, is_valid = SchemaGrammar(schema), jsonschema.Draft202012Validator(schema).is_valid
    if grammar.fault:
        assert means_unsatisfiable(grammar.fault) and not any(map(is_valid, VALUES))
        return
    chance = random.Random(seed)
    walked = filter(None, (grammar.walk(chance) for _ in range(4)))
    for text in (*walked, *filter(grammar.accepts_text, map(json.dumps, VALUES))):
        finishes = not (grammar.is_looser and find_violation(schema, text))
        assert finishes == is_valid(json.loads(text)), text


def test_a_length_that_llguidance_cannot_join_with_a_pattern_is_left_to_the_check():
    schema = {"type": "string", "minLength": 500, "maxLength": 4000, "pattern": r"^\S.*"}
    grammar = SchemaGrammar(schema)
    assert grammar.is_looser and not grammar.fault
    assert grammar.accepts("a" * 500) and not grammar.accepts(" " * 500)
