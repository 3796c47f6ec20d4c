"""Parsers take texts on which time that grows faster than the text would outlast pytest's limit.

`python -m benchmarks.fuzz` looks for more of these.
"""

import html
import json

import pytest

from corral.client.sse import EventReader
from corral.errors import CorralError, InvalidRequest
from corral.gateway.constraints import regex
from corral.gateway.constraints.compiler import compile_recipe
from corral.gateway.constraints.parts import Grammar, Recipe
from corral.gateway.constraints.schema import dialects, matching, patterns
from corral.gateway.generation import report
from corral.gateway.jobs import batch_input
from corral.model.replies.value_types import allowed_for
from corral.records import RecordError, read_records
from corral.records.decoding import decode
from corral.webui.errors import explain
from corral.webui.markdown import render_blocks
from tests.gateway.output.test_parsing import parse
from tests.support.dialogues import spell

MILLION = 1_000_000


def records_of(name, text, **options):
    return read_records(name, text.encode(), **options)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("a|b\n-|-\n" * 6000 + "a|b|c", id="tables with a wide last row"),
        pytest.param("[" * 30_000, id="brackets"),
        pytest.param(("|a" * 100 + "\n" + "|-" * 100 + "\n" + "a\n" * 100 + "\n") * 9, id="cells"),
        pytest.param("> " * 90 + "a\n" + "b\n" * 5000, id="lazy lines in deep quotes"),
    ],
)
def test_markdown_that_takes_too_many_steps_is_shown_as_it_is(source):
    assert render_blocks(source) == [f'<p class="plain">{html.escape(source)}</p>']


def test_long_ordinary_markdown_has_steps_enough():
    section = (
        "# T\n\nIn [0, 1) and [2](http://a).\n\n|a|b|\n|-|-|\n|1|2|\n|3|4|\n\n> - a\n>   - b\n\n"
    )
    assert len(render_blocks(section * 1000)) == 4000


def test_an_opener_of_a_formula_is_not_read_past_the_next():
    (block,) = render_blocks(r"a \( b \( c \) d \[ e \[ f \]")
    assert block.count("data-tex") == 2
    assert 'data-tex=" c "' in block and 'data-tex="f "' in block


def test_a_run_of_carriage_returns():
    assert decode(b"\r" * MILLION + b"a\r\r\nb") == "\n" * MILLION + "a\nb"


def test_a_header_with_many_equal_or_empty_names():
    header, row = "k," * 60_000 + ",text", "1," * 60_000 + "2,Hi"
    (record,) = records_of("a.csv", f"{header}\n{row}\n")
    assert list(record.fields)[-3:] == ["k_60000", "column_60001", "text"]
    with pytest.raises(RecordError, match='two columns are called "text"'):
        records_of("a.csv", "text," * 300_000)


def test_a_wide_header_over_many_short_rows():
    assert len(records_of("a.csv", "text" + "," * MILLION + "\n" + "Hi\n" * 15_000)) == 15_000


def test_a_name_of_many_accents():
    name = "a" + "\u0301\u0316" * MILLION
    (record,) = records_of("a.json", json.dumps({"text": "Hi", name: 1}, ensure_ascii=False))
    assert record.uncounted == (name,)


def test_the_keys_beside_a_list_of_records_are_named_once():
    records = records_of("a.json", json.dumps({"x": 1, "y": 2, "rows": [{"text": "Hi"}] * 3}))
    assert [record.uncounted for record in records] == [("x", "y"), (), ()]


def test_aliases_of_aliases_are_refused_and_ordinary_ones_are_read():
    lines = [f"k{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60)]
    with pytest.raises(RecordError, match="its aliases stand for more than"):
        records_of("a.yaml", "\n".join(["k0: &a0 a", *lines, "? *a60", ": b"]))
    shared = (
        f"- {{context: &c {'a' * 5000}, question: q}}\n" + "- {context: *c, question: q}\n" * 99
    )
    assert [len(record.text) for record in records_of("a.yaml", shared)] == [5003] * 100


@pytest.mark.parametrize("text", [r'text: "\UFFFFFFFF"', r'text: "\U00110000"'])
def test_an_escape_of_no_character_in_yaml_is_refused(text):
    with pytest.raises(RecordError, match="line 1: not valid YAML"):
        records_of("a.yaml", text)


def test_a_reply_of_calls_that_each_run_on_to_its_end_is_text():
    text = '<tool_call>{"a": \'x' * 10_000
    found = parse([text[at : at + 64] for at in range(0, len(text), 64)], tools={"f": None})
    assert (found["text"], found["calls"]) == (text, [])


def test_a_call_is_found_after_many_broken_ones_in_one_piece():
    broken = "<tool_call>{broken}" * 3000 + "a" * MILLION
    found = parse([broken + spell("hermes", ("f", {}))], tools={"f": None})
    assert (found["text"], found["calls"]) == (broken, [["f", "{}"]])


def test_a_schema_with_many_references_into_a_list():
    branches = [{"$ref": "#/anyOf/0"} for _ in range(100_000)]
    schema = {"anyOf": [{"properties": {"a": {"type": "null"}}}, *branches]}
    assert allowed_for(schema, "a").types == {"null"}


@pytest.mark.parametrize("pattern", ["[" * 200_000, "[^" * 200_000], ids=["sets", "negated"])
def test_a_pattern_of_sets_that_are_never_closed(pattern):
    assert regex.translate(pattern) == dialects.to_javascript(pattern) == pattern


def test_a_pattern_of_braces_that_are_never_closed():
    assert dialects.to_javascript("{" + "1" * 300_000) == r"\{" + "1" * 300_000
    wide = "\\p{" + "a" * 20
    assert dialects.to_javascript(wide * 10_000) == wide.replace("{", r"\{") * 10_000


def test_flags_are_opened_once_for_each_alternative():
    assert dialects.to_javascript("(?i)a(?s-i)b|c") == "(?i:a(?s-i:b))|(?s-i:c)"
    assert len(dialects.to_javascript("(?i)" * 1000 + "|" * 1000)) < 20_000


def test_a_long_negative_look_ahead_is_left_to_the_check():
    assert patterns.translate(f"^(?!{'a' * 2000})b") == patterns.Translation(("^[b]",), True)


@pytest.mark.parametrize("pattern", [r"\u{}", r"\u{no}", r"\u{FFFFFF}", r"\UFFFFFFFF"])
def test_an_escape_of_no_character_in_a_pattern_is_left_to_the_check(pattern):
    assert not matching.syntax_error(pattern)
    assert patterns.translate(pattern) == patterns.Translation((), is_looser=True)


def test_a_grammar_with_a_string_that_is_never_closed():
    grammar = Grammar("grammar", 'start: "a" %json {}\n' + '"\\' * 300_000)
    with pytest.raises(InvalidRequest, match="%json is not supported"):
        compile_recipe(Recipe("start: @part", {"part": grammar}))


def test_the_log_leaves_out_a_quote_that_is_never_closed():
    assert report._cause(CorralError('It is "a" or ' + '"\\' * MILLION)) == "It is … or …"


def test_a_message_for_a_page_that_repeats_a_command():
    message = " `corral a" * 50_000 + "a" * 5 * MILLION
    assert explain(CorralError(message)) == message


def test_a_line_of_a_batch_with_many_ids_that_are_never_closed():
    assert batch_input._custom_id_of(b'"custom_id": "' + b'\\"custom_id\\": \\"' * 3000) is None


def test_an_event_that_arrives_in_many_pieces():
    reader, piece = EventReader(), b"a" * 100
    assert not reader.feed(b'data: "') and not any(reader.feed(piece) for _ in range(200_000))
    assert reader.feed(b'"\n\n') == ["a" * 20 * MILLION]


def test_a_billing_line_with_many_spaces_and_a_second_line_is_kept(scripted):
    system = [{"type": "text", "text": "x-anthropic-billing-header:" + " " * MILLION + "\nHi"}]
    asked = {"model": "smol", "system": system, "messages": [{"role": "user", "content": "Hi"}]}
    assert scripted.ok("/v1/messages/count_tokens", **asked)["input_tokens"] > 1000


def test_an_open_formula_before_many_backslashes():
    assert "[" in render_blocks("a \\[ " + "\\" * 200)[0]
