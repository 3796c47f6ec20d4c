"""What grammars accept and refuse, with no model: random walks stand in for one."""

import functools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from corral.errors import InvalidRequest
from corral.gateway.constraints.calls import ToolUse
from corral.gateway.constraints.compiler import compile_recipe
from corral.gateway.constraints.outline import ChatTurn, outline
from corral.gateway.constraints.parts import Choice, Grammar, Regex, Schema
from corral.gateway.output.text import Decoder
from corral.gateway.prompt.conversation import Tool
from corral.model.replies.builtin import THINK, TOOL_FORMATS
from corral.model.replies.formats import ReplyFormat
from corral.model.replies.parser import Syntax
from corral.model.tokenizer import load_tokenizer
from corral.protocol.wire import Submit
from corral.settings import GatewaySettings, Limits
from corral.workers.sampling.grammar import Grammars
from tests.support import models
from tests.support.dialogues import TOOL, object_of, spell, tool, user
from tests.support.scripted import Stack

CHAT = "/v1/chat/completions"
LAMP = object_of(on={"type": "boolean"})


@functools.cache
def syntax(tokenizer, form, thinks):
    replies = ReplyFormat(reasoning=THINK, thinks=thinks, calls=TOOL_FORMATS[form])
    return Syntax(replies, tokenizer, stop_ids=())


class Walker:
    def __init__(self, profile):
        self.tokenizer, self.stop_ids = load_tokenizer(profile.tokenizer), list(profile.stop_ids)
        self._grammars = Grammars(profile, len(self.tokenizer) + 7)

    def start(self, answer=None, use=None, thinking="never", form="hermes"):
        start = "reasoning" if thinking == "opened" else "turn"
        turn = ChatTurn(syntax(self.tokenizer, form, thinks=thinking != "never"), start)
        recipe = outline(answer, use, turn, space_first=self.tokenizer.drops_leading_space)
        return self._grammars.matcher(Submit([1], 999, grammar=compile_recipe(recipe).grammar))

    def walk(self, answer, seed):
        """A text that the grammar lets end, or None if the walk found no end."""
        matcher, chance, ids = self.start(answer), random.Random(seed), []
        closers = [self.tokenizer.encode(f"\n{char}")[-1] for char in '"]},']
        for _ in range(150):
            ids += matcher.take_forced(999)
            allowed = matcher.allowed()
            exits = [token for token in [*self.stop_ids, *closers] if allowed[token]]
            token = int(
                chance.choice(exits if exits and chance.random() < 0.4 else np.flatnonzero(allowed))
            )
            if token in self.stop_ids:
                return Decoder(self.tokenizer).decode(ids)
            matcher.consume([token])
            ids.append(token)
        return None

    def accepts(self, text, **grammar):
        matcher = self.start(**grammar)
        try:
            matcher.consume(
                [self.tokenizer.token_bytes.index(bytes([byte])) for byte in text.encode()]
            )
        except InvalidRequest:
            return False
        return all(matcher.allowed()[stop] for stop in self.stop_ids)


@pytest.fixture(scope="module")
def walker():
    return Walker(models.profile(models.GRANITE))


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def any_walker(request, walker, sentencepiece):
    return walker if request.param == "bytes" else Walker(models.profile(sentencepiece))


NAMES = st.sampled_from(["a", "größe", "🦩", 'say "x"', "<|end_of_text|>", "a\\b", "\x01"])
SCHEMAS = st.recursive(
    st.sampled_from(
        [{"type": "boolean"}, {"type": "null"}, {"type": "string", "pattern": "^[a-c]{2}\\d$"}]
    )
    | st.builds(
        lambda low, span: {"type": "integer", "minimum": low, "maximum": low + span},
        st.integers(-99, 99),
        st.integers(0, 500),
    )
    | st.builds(
        lambda low: {"type": "number", "exclusiveMinimum": low, "maximum": low + 1.5},
        st.integers(-9, 9),
    )
    | st.builds(
        lambda least: {"type": "string", "minLength": least, "maxLength": least + 3},
        st.integers(0, 3),
    )
    | st.builds(
        lambda values: {"enum": values},
        st.lists(NAMES | st.integers(-9, 9) | st.none(), min_size=1, max_size=3),
    ),
    lambda inner: (
        st.builds(
            lambda items, least: {
                "type": "array",
                "items": items,
                "minItems": least,
                "maxItems": 3,
            },
            inner,
            st.integers(0, 2),
        )
        | st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=1, max_size=3))
        | st.builds(
            lambda properties, more: {
                "type": "object",
                "properties": properties,
                "required": list(properties)[:2],
                "additionalProperties": more,
            },
            st.dictionaries(NAMES, inner, max_size=3),
            st.booleans() | inner,
        )
    ),
    max_leaves=6,
)
REGEXES = st.recursive(
    st.sampled_from(
        [
            r"\d",
            r"\D",
            r"\w",
            r"\W",
            r"\s",
            r"\S",
            ".",
            "[a-c]",
            r"[^\d\s]",
            "[]&&[]",
            "é🦩",
            " ",
            "/",
            r"\<",
            r"\.",
        ]
    ),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("(?:{}){}".format, inner, st.sampled_from(["?", "+", "*?", "{2}", "{,2}"]))
    ),
    max_leaves=6,
)


@settings(max_examples=120)
@given(SCHEMAS, st.integers(0, 999))
def test_every_finished_output_validates_under_its_schema(any_walker, schema, seed):
    text = any_walker.walk(Schema("schema", json.loads(json.dumps(schema))), seed)
    assume(text is not None)
    jsonschema.validate(json.loads(text), schema)


@pytest.mark.filterwarnings("ignore:Possible")
@settings(max_examples=120)
@given(REGEXES, st.integers(0, 999))
def test_every_finished_output_matches_its_regex(any_walker, pattern, seed):
    text = any_walker.walk(Regex("regex", pattern), seed)
    assume(text is not None)
    assert re.fullmatch(pattern, text)


@given(
    st.lists(NAMES | st.text("aB ß-İ\n", max_size=4), min_size=1, max_size=4),
    st.booleans(),
    st.integers(0, 999),
)
def test_every_choice_is_one_of_the_options(any_walker, options, case_sensitive, seed):
    text = any_walker.walk(Choice("choice", options, case_sensitive), seed)
    assert text in options if case_sensitive else text.lower() in map(str.lower, options)


def test_a_pattern_with_many_look_aheads_can_be_followed_with_a_real_vocabulary(walker):
    password = {"type": "string", "pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*\W).{8,64}$"}
    assert 8 <= len(json.loads(walker.walk(Schema("s", password), seed=0))) <= 64


def test_case_matters_only_if_asked(walker):
    assert walker.accepts("sALLY", answer=Choice("c", ["Sally"], case_sensitive=False))
    assert not walker.accepts("sALLY", answer=Choice("c", ["Sally"]))


def test_any_of_the_models_stop_ids_ends_a_constraint(llama3):
    walker = Walker(models.profile(llama3, "llama-3"))
    assert len(walker.stop_ids) == 2 and walker.accepts("yes", answer=Choice("c", ["yes"]))


def test_an_additional_key_cannot_replace_a_declared_one(walker):
    schema = Schema("s", {"properties": {"a": {"type": "boolean"}}, "required": ["a"]})
    assert walker.accepts('{"a": true, "b": 1}', answer=schema)
    assert not walker.accepts('{"a": true, "\\u0061": 1}', answer=schema)


def test_a_grammar_that_forces_text_without_end_is_followed_a_token_at_a_time(walker):
    matcher = walker.start(Grammar("g", 'start: /[xy]/ A "a"\nA: /a+/'))
    matcher.consume(walker.tokenizer.encode("x"))
    assert matcher.take_forced(9) == [] and matcher.allowed()[walker.tokenizer.encode("a")[0]]


def test_what_looks_like_an_extension_inside_a_literal_is_text(walker):
    assert walker.accepts("<b>stop=<i>", answer=Grammar("g", 'start: "<b>stop=" /<i>/ // %json'))


def test_braces_that_repeat_nothing_are_text_as_in_python(walker):
    assert walker.accepts("a{1, 2}bb{x}", answer=Regex("r", "a{1, 2}b{,}{x}"))


def test_the_bounds_of_a_64_bit_integer_are_taken(walker):
    schema = Schema("s", {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})
    assert walker.accepts("-1234567890123", answer=schema)


def test_a_think_tag_that_a_constraint_demands_stays_in_the_answer(scripted):
    scripted.engine.will_say("<think>a</think>b")
    assert scripted.say(guided_regex="<think>.</think>.") == ("<think>a</think>b", "stop")
    assert scripted.say(guided_choice=["<think>a</think>b", "c"], stop="b")[1] == "length"


def test_open_objects_can_be_combined(walker):
    halves = [{"properties": {key: {"type": "boolean"}}, "required": [key]} for key in "ab"]
    assert walker.accepts('{"a": true, "b": true, "c": 1}', answer=Schema("s", {"allOf": halves}))
    assert not walker.accepts('{"a": true, "b": 1}', answer=Schema("s", {"allOf": halves}))


@pytest.mark.parametrize("form", TOOL_FORMATS)
def test_each_formats_calls_are_held_to_their_schema(walker, form):
    good, bad = ("set_lamp", {"on": True}), ("set_lamp", {"on": 1})

    def accepts(text, required=False, parallel=True, answer=None):
        use = ToolUse({"tools[0]": Tool("set_lamp", None, LAMP, strict=True)}, required, parallel)
        return walker.accepts(text, use=use, answer=answer, form=form)

    assert accepts(spell(form, good)) and accepts(spell(form, good), required=True)
    assert not accepts(spell(form, bad)) and not accepts(spell(form, ("other", {})))
    assert accepts("No need.") and not accepts("No need.", required=True)
    assert accepts(spell(form, good, good)) == (form != "llama-3")
    assert not accepts(spell(form, good, good), parallel=False)
    yes = Choice("c", ["yes"])
    assert (
        accepts("yes", answer=yes)
        and accepts(spell(form, good), answer=yes)
        and not accepts("no", answer=yes)
    )


def test_a_constraint_applies_after_the_reasoning(walker):
    yes = Choice("c", ["yes"])
    assert walker.accepts("any\n</think>\n\nyes", answer=yes, thinking="opened")
    assert not walker.accepts("any</think>\n\nno</think>\n\nyes", answer=yes, thinking="opened")
    assert not walker.accepts("yes", answer=yes, thinking="opened")
    assert all(
        walker.accepts(text, answer=yes, thinking="optional")
        for text in ("yes", "<think>a</think>\n\nyes")
    )


def test_a_marker_is_forced_as_its_own_token(walker):
    use = ToolUse({"tools[0]": Tool("set_lamp", None, LAMP)}, required=True, parallel=False)
    assert walker.start(use=use).take_forced(99)[0] == walker.tokenizer.marker_ids["<tool_call>"]


def schema_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            schema_format(object_of(a={"type": "array", "uniqueItems": "yes"})),
            ["json_schema.schema", "#/properties/a", "uniqueItems", '"yes"'],
        ),
        (
            schema_format({"$defs": {"P": {"not": {}}}, **object_of(a={"$ref": "#/$defs/P"})}),
            ["#/$defs/P", "Unsatisfiable"],
        ),
        (
            schema_format(object_of(a={"type": "string", "pattern": "(?=a"})),
            ["#/properties/a", "is not a regex"],
        ),
        (schema_format({"items": {"type": "str"}}), ["#/items", "type", '"str"']),
        (schema_format({"properties": {"a": "string"}}), ["#/properties/a", '"string"']),
        (schema_format({"$ref": "http://127.0.0.1/a.json"}), ["a.json", "nothing is fetched"]),
        (schema_format({"$ref": "#/nowhere"}), ["/nowhere"]),
        (schema_format({"description": "x" * 2**20}), ["1048576", "--max-grammar-bytes"]),
        ({"response_format": {"type": "json_schema"}}, ["json_schema"]),
        ({"response_format": {"type": "text", "schema": LAMP}}, ["response_format.schema"]),
        ({"structured_outputs": {"choices": ["a"]}}, ["structured_outputs.choices", "choice"]),
        ({"structured_outputs": {"choice": ["a"], "regex": "a"}}, ["both set"]),
        ({"guided_choices": ["a"]}, ["guided_choices"]),
        ({"guided_choice": []}, ["guided_choice", "at least 1"]),
        ({"guided_choice": ["a"] * 10_001}, ["10001", "10000"]),
        ({"guided_regex": "a*+a"}, ["possessive"]),
        ({"guided_regex": "(", "tools": [TOOL], "tool_choice": "required"}, ["unclosed group"]),
        ({"guided_grammar": "start: x\nx[max_tokens=2]: /a{9}/"}, ["max_tokens="]),
        ({"guided_grammar": 'start: "a" <[2]> "b"'}, ["<[2]>"]),
        ({"guided_grammar": "start: %json {}"}, ["%json"]),
        (schema_format({"type": "integer", "minimum": 2**53 + 1}), ["minimum"]),
        (schema_format({"$ref": "#/parts/X", "parts": {"X": {"const": 2**60}}}), ["#/parts/X"]),
        ({"guided_json": "{"}, ["guided_json"]),
        ({"guided_regex": "(a"}, ["guided_regex", "unclosed group"]),
        ({"guided_regex": r"[^\s\S]"}, ["guided_regex", "no text"]),
        ({"guided_grammar": "start: a\na: missing"}, ["guided_grammar", "line 2", "missing"]),
        ({"guided_grammar": 'root ::= "a" ('}, ["guided_grammar", "line 1"]),
        ({"guided_regex": "a", "ignore_eos": True}, ["ignore_eos"]),
        ({"guided_regex": "a", "stop_token_ids": [100]}, ["stop_token_ids"]),
        ({"tool_choice": "required"}, ["no tools"]),
        ({"tools": [TOOL, TOOL]}, ["two functions"]),
        (
            {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}},
            ['"x"', "set_lamp"],
        ),
        (
            {"tools": [TOOL, tool("f", object_of(a={"not": {}}), strict=True)]},
            ["tools[1]", "#/properties/a"],
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_constraint_that_cannot_be_held_is_refused_with_its_place(scripted, body, words):
    message = scripted.refusal(CHAT, messages=[user("Hi")], stream=True, **body)["message"]
    assert all(word in message for word in words), message


def test_compiling_is_bounded_and_the_next_constraint_still_compiles():
    with Stack(GatewaySettings(limits=Limits(max_grammar_seconds=2))) as stack:
        stack.add("smol", models.profile(models.SMOL))
        costly = {"type": "array", "minItems": 10**9}
        assert (
            "too costly"
            in stack.refusal(CHAT, messages=[user("Hi")], guided_json=costly)["message"]
        )
        stack.ok(
            CHAT,
            messages=[user("Hi")],
            guided_choice=[f"Option {number}" for number in range(10_000)],
        )
