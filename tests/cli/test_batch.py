import csv
import io
import json
import signal
import uuid
from pathlib import Path

import pytest

from corral.cli import app
from corral.cli.batch.output import OutputFile
from corral.cli.batch.requests import COMPLETIONS, EMBEDDINGS, RequestBuilder, ServedModel
from corral.cli.batch.results import read_result
from corral.cli.batch.template import PromptTemplate
from corral.client.errors import ConnectionBroken, Refused, UnexpectedReply, Unreachable
from corral.client.gateway import GatewayClient
from corral.errors import CorralError
from corral.records import Record, read_records
from corral.settings import GatewaySettings, Limits
from harness.processes import Process, run, wait_until
from tests.support import models
from tests.support.scripted import Stack, last_prompt
from tests.support.workbooks import workbook

CITIES = "id,City\n1,Köln\n2,Oslo\n3,Lima\n"
LAND = {"Köln": "Germany", "Oslo": "Norway", "Lima": "Peru"}
ASK = "--prompt=Where is {city}?"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("corral.cli.flags.set_up_logging", lambda as_json: None)
    Path("in.csv").write_text(CITIES)


@pytest.fixture
def flags(scripted):
    """The system message keeps a test from finding the batches of another."""
    return [f"--url={scripted.url}", f"--system={uuid.uuid4()}"]


@pytest.fixture
def batch(flags, capsys):
    """Run the command in this process, and return its exit code and all that it printed."""

    def run_batch(*arguments):
        code = app(["batch", *flags, *arguments], standalone_mode=False)
        return code or 0, "".join(capsys.readouterr())

    return run_batch


def answer_by_city(api, answers):
    """Have the engine say what `answers` has for the city in a prompt. Return the cities asked."""
    tokenizer, asked = api.engine.tokenizer, set()

    def script(prompt_ids):
        (city,) = (c for c in answers if tokenizer.encode(f" {c}")[0] in prompt_ids[-12:])
        asked.add(city)
        return tokenizer.encode(answers[city])

    api.engine.script_for = script
    return asked


def table(name, delimiter=","):
    text = Path(name).read_bytes().decode()
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def json_lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def newest_batch(api):
    return api.client.batches.list(limit=1).data[0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{City}, {{ city }}, {{CITY}}, { first name }", "{n}, {n}, {n}, Ada"),
        ('{"a": 1} {"b": {"c": {n}}} {} { "d": 2 }', '{"a": 1} {"b": {"c": 5}} {} { "d": 2 }'),
        (r"\{word} \{{word}} \{word\} a\b {n}", r"{word} {{word}} {word} a\b 5"),
        ("{tags}|{nothing}|", '["é", true]||'),
    ],
)
def test_a_template_is_filled_once_and_leaves_json_alone(template, expected):
    fields = {"City": "{n}", "First_Name": "Ada", "n": 5, "tags": ["é", True], "nothing": None}
    assert PromptTemplate(template).fill(Record(1, fields=fields)) == expected


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_in_a_table_text_never_becomes_a_formula(name, delimiter):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " \n=1", "＝1", "- a list", "-"]
    plain = ["-5", "+1.5e-3", "-0,5", "-12%", "a=b", 'say "x",\n\ty', "", "007"]
    rows = [{"=name": text, "n": -5} for text in formulas + plain]
    OutputFile(name, "in.csv").write(["=name", "n"], rows, byte_order_mark=False)
    assert table(name, delimiter) == [
        ["'=name", "n"],
        *([f"'{text}", "-5"] for text in formulas),
        *([text, "-5"] for text in plain),
    ]


def test_what_follows_a_semicolon_cannot_begin_a_cell():
    OutputFile("out.csv", "in.csv").write(["a"], [{"a": "x;=1+1"}], byte_order_mark=False)
    assert Path("out.csv").read_bytes() == b'a\r\n"x;=1+1"\r\n'


def test_an_interrupted_write_leaves_the_old_file():
    def rows():
        yield {"a": 1}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        OutputFile("in.csv", "other.csv").write(["a"], rows(), byte_order_mark=False)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"in.csv": CITIES}


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [(COMPLETIONS, {"prompt": "Birds.\n\nWhy?"}), (EMBEDDINGS, {"input": "Birds.\n\nWhy?\n\nSo."})],
)
def test_a_model_that_does_not_chat_gets_text(endpoint, body):
    builder = RequestBuilder(ServedModel("m", "r1", endpoint), None, None, None, None, None)
    lines = builder.lines(read_records("a.csv", b"context,q,a\nBirds.,Why?,So."))
    assert [json.loads(line)["body"] for line in lines] == [{"model": "m", **body}]
    newer = RequestBuilder(ServedModel("m", "r2", endpoint), None, None, None, None, None)
    assert newer.digest(lines) != builder.digest(lines)
    with pytest.raises(CorralError, match="line 1: this is a chat, and m takes only text"):
        builder.lines(read_records("a.json", b'[{"role": "user", "content": "Hi"}]'))


def test_empty_and_missing_fields_are_pointed_out():
    builder = RequestBuilder(
        ServedModel("m", "r1", COMPLETIONS), PromptTemplate("{a}{b}"), None, None, None, None
    )
    content = b'{"a": 0, "b": 1}\n{"b": 1}\n{"A": "", "b": 1}\n{"c": 1}'
    assert list(builder.notes(read_records("a.jsonl", content, columns=["a"]))) == [
        "1 of 4 records have nothing to send, and are skipped. The first is on line 4.",
        "{a} is empty or missing in 2 of 3 records. The first is on line 2.",
    ]


def test_json_that_was_cut_has_failed_even_if_it_parses():
    body = {"choices": [{"text": "12", "finish_reason": "length"}], "system_fingerprint": "r1"}
    line = {"response": {"body": body}}
    assert "Another revision" in read_result(line, "r2", as_json=False).error
    result = read_result(line, "r1", as_json=True)
    assert (result.answer, "Raise --max-tokens" in result.error) == ("12", True)
    assert read_result(line, "r1", as_json=False).error is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--prompt={town}"],
            r'in.csv: no column is called "town". It has: "id", "City". .*\\{town}',
        ),
        (["--prompt=Hello"], 'names no column.* "id", "City"'),
        ([], "no header row .* pass a --prompt"),
        ([ASK, "--output=out.xlsx"], "should end in one of .jsonl, .ndjson, .csv, .tsv"),
        ([ASK, "--output=./in.csv"], "is the input file"),
        ([ASK, "--output=none/out.csv"], "Cannot write none/out.csv: No such file"),
        ([ASK, "--schema=in.csv"], "--schema in.csv is not valid JSON"),
        (["--prompt={id}\ud83d"], "in.csv, line 2: .* half a character"),
        ([ASK, "--model=big"], 'no model "big". Pass --model with one of: smol'),
    ],
)
def test_a_mistake_is_explained_before_anything_is_sent(scripted, batch, arguments, message):
    before = scripted.http.get("/v1/files").json()
    with pytest.raises(CorralError, match=message):
        batch("in.csv", "--output=out.csv", *arguments)
    assert scripted.http.get("/v1/files").json() == before
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"in.csv": CITIES}


def test_answers_are_new_columns_in_the_inputs_order(scripted, batch, monkeypatch):
    monkeypatch.setattr("corral.cli.batch.runner._MAX_LINES", 2)
    text = "Cities\n\nAnswer;City\n=1;Köln\n-5;Oslo\n;Lima\n"
    Path("in.csv").write_text(text, encoding="cp1252")
    answer_by_city(scripted, LAND | {"Köln": "It is, " * 20, "Lima": "=Peru"})
    code, said = batch("in.csv", "--output=out.csv", ASK, "--encoding=cp1252")
    assert (code, said.count("Sent ")) == (0, 2)
    assert "3 of 3 records done." in said
    assert table("out.csv", ";") == [
        ["\ufeffAnswer", "City", "answer_2", "finish_reason", "error"],
        ["=1", "Köln", "It is, " * 20, "stop", ""],
        ["-5", "Oslo", "Norway", "stop", ""],
        ["", "Lima", "'=Peru", "stop", ""],
    ]


def test_rows_of_units_and_totals_are_kept_but_not_sent(scripted, batch):
    Path("in.csv").write_text("id;City;area\n;;km²\n1;Köln;405,0\n2;Oslo;454\nTotal;;859\n")
    answer_by_city(scripted, LAND)
    code, said = batch("in.csv", "--output=out.csv", ASK)
    assert (code, newest_batch(scripted).request_counts.total) == (0, 2)
    assert "2 of 4 records have nothing to send" in said
    assert table("out.csv", ";") == [
        ["\ufeffid", "City", "area", "answer", "finish_reason", "error"],
        ["", "", "km²", "", "skipped", ""],
        ["1", "Köln", "405,0", "Germany", "stop", ""],
        ["2", "Oslo", "454", "Norway", "stop", ""],
        ["Total", "", "859", "", "skipped", ""],
    ]


def test_a_workbooks_text_does_not_become_a_formula(scripted, batch):
    sheets = {"Old": [["City"], ["Lima"]], "New": [["note", "City"], ["@ann", "Oslo"]]}
    Path("in.xlsx").write_bytes(workbook(".xlsx", sheets))
    answer_by_city(scripted, LAND)
    assert batch("in.xlsx", "--output=out.csv", ASK, "--sheet=new")[0] == 0
    assert [row[:3] for row in table("out.csv")] == [
        ["\ufeffnote", "City", "answer"],
        ["'@ann", "Oslo", "Norway"],
    ]


def test_json_lines_keep_every_digit_and_stay_one_line_each(scripted, batch):
    record = '{"n": 0.12345678901234567890123, "more": [1.10, 1E5, 1e999], "note": "a\\u2028b"'
    Path("in.jsonl").write_text(record + "}")
    assert batch("in.jsonl", "--output=out.jsonl", "--prompt={n} {more}")[0] == 0
    assert "0.12345678901234567890123 [1.10, 1E5, 1e999]" in last_prompt(scripted)
    (line,) = Path("out.jsonl").read_text().splitlines()
    assert line.startswith(record)


def test_an_input_that_was_no_table_gives_no_formula(scripted, batch):
    Path("in.jsonl").write_text('{"=note": "@ann", "n": -5, "city": "Oslo"}\n')
    answer_by_city(scripted, LAND)
    assert batch("in.jsonl", "--output=out.csv", ASK)[0] == 0
    assert [row[:2] for row in table("out.csv")] == [["'=note", "n"], ["'@ann", "-5"]]


def test_a_schema_gives_columns_in_a_table_and_values_in_json_lines(scripted, batch):
    properties = {"land": {"type": "string"}, "id": {"type": "array"}, "note": {"type": "string"}}
    schema = {"type": "object", "properties": properties}
    Path("schema.json").write_text(json.dumps({"name": "place", "schema": schema}))
    values = {city: {"land": land, "id": [len(land)]} for city, land in LAND.items()}
    answer_by_city(scripted, {city: json.dumps(value) for city, value in values.items()})
    for name in ("out.csv", "out.jsonl"):
        assert batch("in.csv", f"--output={name}", ASK, "--schema=schema.json")[0] == 0
    assert "land" in str(scripted.engine.submits[-1].grammar)
    assert table("out.csv")[:2] == [
        ["id", "City", "land", "id_2", "note", "finish_reason", "error"],
        ["1", "Köln", "Germany", "[7]", "", "stop", ""],
    ]
    assert [row["answer"] for row in json_lines("out.jsonl")] == list(values.values())


def test_without_a_prompt_a_record_is_sent_without_its_answer(scripted, flags):
    record = {"id": 7, "question": "Why pink?", "response": "Shrimp."}
    arguments = ["batch", "-", "--format=json", "--output=out.jsonl", *flags]
    result = run(*arguments, input=json.dumps(record))
    assert result.returncode == 0, result.stderr
    assert "1 of 1 records end with an answer, which is not sent." in result.stderr
    assert last_prompt(scripted).endswith("Why pink?<|im_end|>\n<|im_start|>assistant\n")
    assert json_lines("out.jsonl") == [
        record | {"answer": "Hello there", "finish_reason": "stop", "error": None}
    ]


def test_a_failed_record_is_named_by_its_line_and_alone_is_sent_again(scripted, batch):
    Path("in.csv").write_text(f"Cities\n\nid,City\n1,Köln\n2,{'far ' * 9000}\n3,Lima\n")
    for sent in (3, 1):
        code, said = batch("in.csv", "--output=out.jsonl", ASK)
        assert (code, newest_batch(scripted).request_counts.total) == (1, sent)
        rows = json_lines("out.jsonl")
        assert [row["answer"] for row in rows] == ["Hello there", None, "Hello there"]
        assert "8192" in rows[1]["error"] and "Line" not in rows[1]["error"]
        assert f"in.csv, line 5 (record 2): {rows[1]['error']}" in said


def test_a_record_that_is_too_large_to_parse_fails_alone(batch):
    Path("in.csv").write_text(f"City\nKöln\n{'x' * 3000}\n")
    with Stack(GatewaySettings(limits=Limits(max_body_bytes=2000))) as stack:
        stack.add("smol", models.profile(models.SMOL))
        for _ in range(2):
            code, said = batch("in.csv", "--output=out.csv", ASK, f"--url={stack.url}")
            assert (code, table("out.csv")[1][1]) == (1, "Hello there")
            assert "line 3 (record 2): it has more than 2000 bytes" in said


def test_answers_are_reused_until_again_is_passed_or_they_are_gone(scripted, batch):
    def answers_when_the_model_says(text, *more):
        scripted.engine.will_say(text)
        assert batch("in.csv", "--output=out.jsonl", ASK, *more)[0] == 0
        return {row["answer"] for row in json_lines("out.jsonl")}

    assert answers_when_the_model_says("one") == {"one"}
    scripted.client.files.delete(newest_batch(scripted).output_file_id)
    assert answers_when_the_model_says("two") == {"two"}
    assert answers_when_the_model_says("three") == {"two"}
    assert answers_when_the_model_says("four", "--again") == {"four"}
    assert answers_when_the_model_says("five") == {"four"}
    scripted.engine.failure = "It failed."
    assert batch("in.csv", "--output=out.jsonl", ASK, "--again")[0] == 1
    scripted.engine.failure = None
    assert answers_when_the_model_says("six") == {"six"}


def test_what_would_not_constrain_an_answer_is_named(scripted, batch):
    Path("schema.json").write_text('{"stars": "integer"}')
    with pytest.raises(CorralError, match="has none of the keywords"):
        batch("in.csv", "--output=out.jsonl", ASK, "--schema=schema.json")
    scripted.engine.will_say('"a"')
    Path("schema.json").write_text('{"type": "string", "format": "colour"}')
    assert "did not use" in batch("in.csv", "--output=out.jsonl", ASK, "--schema=schema.json")[1]


def test_json_lines_are_valid_whatever_numbers_the_input_had():
    rows = [{"a": [float("nan"), float("inf"), 1.5]}]
    OutputFile("out.jsonl", "in.csv").write(["a"], rows, byte_order_mark=False)
    assert json_lines("out.jsonl") == [{"a": ["NaN", "Infinity", 1.5]}]


def test_the_command_waits_for_a_gateway_that_is_away(scripted, batch, monkeypatch):
    failures = [
        Refused("The database does not answer.", "store_unavailable", 503),
        UnexpectedReply(scripted.url, "HTTP 502: Bad Gateway"),
        Unreachable("No gateway answers."),
        ConnectionBroken("The connection broke."),
    ]
    real_call = GatewayClient.call

    async def call(client, path, *arguments, **options):
        if path.startswith("/v1/batches/") and failures:
            raise failures.pop()
        return await real_call(client, path, *arguments, **options)

    monkeypatch.setattr(GatewayClient, "call", call)
    code, said = batch("in.csv", "--output=out.jsonl", ASK)
    assert (code, len(json_lines("out.jsonl"))) == (0, 3)
    assert [line for line in said.splitlines() if "is kept" in line] == [
        f"Waiting: {scripted.url} does not answer. The batch is kept.",
        "Waiting: The database does not answer. The batch is kept.",
    ]


def test_ctrl_c_leaves_the_batch_running_and_the_next_run_joins_it(scripted, flags):
    answer_by_city(scripted, LAND)
    scripted.engine.stall_after = 0
    command = ["batch", "in.csv", "--output=out.csv", ASK, *flags]
    with Process(*command) as first:
        batch_id = first.wait_for(r"Sent 3 of 3 records as (\S+)\.")[1]
        assert first.stop(signal.SIGINT) == 130
        assert "--cancel" in first.output and "Traceback" not in first.output
    assert not Path("out.csv").exists()
    with Process(*command) as second:
        second.wait_for(f"Going on with {batch_id}")
        scripted.engine.stall_after = None
        assert second.popen.wait(60) == 0
    assert newest_batch(scripted).id == batch_id
    assert [row[2] for row in table("out.csv")[1:]] == list(LAND.values())


def test_a_cancelled_batch_keeps_its_answers_and_the_rest_is_sent_later(scripted, flags, batch):
    answer_by_city(scripted, {"Köln": "Germany " * 9, "Oslo": "Norway", "Lima": "Peru"})
    scripted.engine.stall_after = 6
    command = ["in.csv", "--output=out.jsonl", ASK]
    with Process("batch", *command, *flags) as waiting:
        waiting.wait_for("Sent 3")
        wait_until(lambda: newest_batch(scripted).request_counts.completed == 2)
        assert "Cancelled." in batch(*command, "--cancel")[1]
        assert waiting.popen.wait(60) == 1
        assert "line 2 (record 1): The batch was cancelled" in waiting.output
    assert [row["answer"] for row in json_lines("out.jsonl")] == [None, "Norway", "Peru"]
    assert "none was cancelled" in batch(*command, "--cancel")[1]

    scripted.engine.stall_after = None
    asked = answer_by_city(scripted, LAND)
    assert (batch(*command)[0], asked) == (0, {"Köln"})
    assert [row["answer"] for row in json_lines("out.jsonl")] == list(LAND.values())
