"""Files as people save them, and `corral count` on them."""

import json

import pytest

from corral.records import RecordError, read_records
from harness.processes import run
from tests.support import models
from tests.support.dialogues import assistant, call, calling, result, system, tool, user

CHATS = [[user("Why, 🦩?"), assistant("It eats\nshrimp; lots.")], [user("Größe?"), assistant("no")]]
CSV = 'question,answer\n"Why, 🦩?","It eats\nshrimp; lots."\nGröße?,no\n'
PAIRS = [{"question": asked["content"], "answer": said["content"]} for asked, said in CHATS]
JSONL = "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS)
YAML = """\
version: 3
seed_examples:
- question: Why, 🦩?
  answer: |
    It eats
    shrimp; lots.
- question: Größe?
  answer: no
"""
QNA = """\
version: 3
created_by: team
seed_examples:
  - context: |
      Flamingos eat shrimp.
    questions_and_answers:
      - question: What do they eat?
        answer: Shrimp.
      - question: How many?
        answer: 1.10
document:
  patterns: [birds.md]
"""


def chats(name, content):
    return [
        record.messages
        for record in read_records(
            name, content if isinstance(content, bytes) else content.encode()
        )
    ]


@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("qna.yaml", YAML)])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings_and_line_ends_change_nothing(name, text, line_end, encoding):
    assert chats(name, text.replace("\n", line_end).encode(encoding)) == CHATS


@pytest.mark.parametrize(
    ("saved_as", "named"),
    [
        ("cp1252", "cp1252"),
        ("utf-8-sig", "cp1252"),
        ("utf-16", "cp1252"),
        ("utf-16-le", "utf-16-le"),
    ],
)
def test_a_named_encoding_applies_unless_the_file_has_a_byte_order_mark(saved_as, named):
    text = "“Größe”, €5"
    assert read_records("a.txt", text.encode(saved_as), encoding=named)[0].text == text


@pytest.mark.parametrize("text", ["a", "€5 t.__format__(x,", "\x1b[31mred\x1b[0m\n" * 8, "東京"])
def test_utf8_is_never_taken_for_another_encoding(text):
    assert read_records("a.txt", text.encode())[0].text == text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'question;answer\nWhy, 🦩?;"It eats\nshrimp; lots."\nGröße?;no'),
        ("a.TSV", 'question\tanswer\nWhy, 🦩?\t"It eats\nshrimp; lots."\nGröße?\tno\n'),
        ("a.csv", CSV.replace("question,answer", ' Question , "ANSWER"')),
        ("a.csv", CSV.replace("Größe", "\n,\n  \nGröße") + ",\n\n"),
        ("a.csv", "Questions\nBird facts, 2026\n\n" + CSV),
        ("a.csv", "sep=,\n" + CSV.replace("Größe", "question,answer\nGröße")),
        (
            "a.csv",
            ',id,answer,question,\n0,7,"It eats\nshrimp; lots.","Why, 🦩?",\n1,8,no,Größe?,\n',
        ),
        ("a.csv", "Questions, answers\n" + CSV),
        ("a.json", json.dumps({"questions": PAIRS})),
        ("a.json", json.dumps(PAIRS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": PAIRS})),
        ("a.json", JSONL.replace("question", "Instruction").replace("answer", "output")),
        ("a.jsonl", "\n\n".join(json.dumps({"messages": chat, "id": 1}) for chat in CHATS)),
        ("a.jsonl", "\n".join(map(json.dumps, CHATS))),
        (
            "a.json",
            json.dumps(
                [
                    {
                        "conversations": [
                            {"from": "human", "value": p["question"]},
                            {"from": "gpt", "value": p["answer"]},
                        ]
                    }
                    for p in PAIRS
                ]
            ),
        ),
    ],
)
def test_other_layouts_give_the_clean_files_records(name, text):
    assert chats(name, text) == CHATS


def test_a_row_that_looks_like_a_header_is_still_a_row():
    records = read_records("a.csv", b"text,label\nfirst,x\nanswer,question\nlast,z")
    assert [record.text for record in records] == ["first", "answer", "last"]


def test_plain_tsv_keeps_its_quotes():
    assert chats("a.tsv", 'q\ta\n"Hamlet" is by?\tHim') == [
        [user('"Hamlet" is by?'), assistant("Him")]
    ]


def test_nested_fields_that_are_not_counted_are_named():
    (record,) = read_records(
        "qna.yaml", QNA.replace("Shrimp.", "Shrimp.\n        why: Colour.").encode()
    )
    assert record.uncounted == ("questions_and_answers.why",)
    (record,) = read_records(
        "a.json", b'{"note": 1, "data": [{"messages": [{"role": "user", "text": "a"}]}]}'
    )
    assert record.uncounted == ("messages.text", "note")


def test_a_seed_example_is_its_context_with_all_its_pairs():
    assert chats("qna.yaml", QNA) == [
        [
            user("Flamingos eat shrimp.\n\nWhat do they eat?"),
            assistant("Shrimp."),
            user("How many?"),
            assistant("1.10"),
        ]
    ]


def test_prompts_and_texts_stay_raw_and_other_fields_are_named():
    records = read_records(
        "a.jsonl", b'"one"\n{"prompt": " two", "id": 1}\n{"text": "three", "context": "c"}'
    )
    assert [(r.text, r.messages, r.uncounted) for r in records] == [
        ("one", None, ()),
        (" two", None, ("id",)),
        ("three", None, ("context",)),
    ]
    assert chats("a.csv", "system,context,q,a\nS,C,Q,A") == [
        [system("S"), user("C\n\nQ"), assistant("A")]
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "one, two,three\n", "line 5: the row has 3 cells"),
        ("a.csv", CSV + "one\n", "line 5: the row has 1 cells"),
        ("a.csv", CSV + '"one,two\nthree,four\n', "line 5: a quoted cell"),
        ("a.csv", "a1,b1\n1,2\n", "line 1: no header"),
        ("a.csv", "Title\nquestion,answer,answer\n1,2,3\n", "line 2: two columns"),
        ("a.csv", "question,answer,response\n1,2,3\n", 'line 2: "answer" and "response"'),
        ("a.csv", "question,answer\n", "holds no records"),
        (
            "a.csv",
            "question,answer\nGröße?,no".encode("cp1252"),
            "line 2: the byte 0xF6 .* --encoding cp1252",
        ),
        ("a.csv", b"PK\x03\x04", "not text"),
        ("a.jsonl", JSONL + '{"question": "cut', "line 3: not valid JSON"),
        ("a.jsonl", JSONL + '{"question": "a", "question": "b"}', 'line 3: .* "question" twice'),
        ("a.json", '[\n{"prompt": "a"},\n{"colour": "b"}]', 'line 3: .*"colour"'),
        ("a.json", '[\n{"question": ["a"]}]', "line 2: .* should be text"),
        ("a.json", '{"title": "a", "tags": ["x"]}', "line 1: a record has"),
        ("a.json", '{"data": [{"text": "a"}, {"x": 1}]}', "Item 2"),
        ("a.json", "1" * 5000, "line 1: a number"),
        ("a.csv", "question,answer,id\nWhy, oh why?\n", "line 2: the row has 2 cells"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("qna.yaml", QNA.replace("        answer: 1.10\n", ""), "line 9: a pair needs"),
        ("qna.yaml", QNA.replace("How many?", "How: many: ?"), "line 9: not valid YAML"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_broken_or_ambiguous_file_gets_a_message_with_the_line(name, content, message):
    with pytest.raises(RecordError, match=message):
        chats(name, content)


@pytest.mark.parametrize("where", ["local", "gateway"])
def test_count_reports_each_record_and_exits_1_if_one_is_over(where, scripted, tmp_path):
    contents = {
        "a.csv": CSV,
        "b.md": "# Birds\n\nSome are pink.\n",
        "c.json": json.dumps({"messages": [user("Hi")]}),
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    sizes = [len(models.chat_ids(models.SMOL, chat, add_generation_prompt=False)) for chat in CHATS]
    sizes += [
        len(models.reference_tokenizer(models.SMOL).encode(contents["b.md"])),
        scripted.chat().usage.prompt_tokens,
    ]
    command = [
        "count",
        *contents,
        *(["--url", scripted.url] if where == "gateway" else ["--model", models.SMOL]),
    ]

    result = run(*command, "--json", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert [
        (row["count"], row["limit"], row["fits"]) for row in json.loads(result.stdout)["records"]
    ] == [(size, 8192, True) for size in sizes]
    result = run(*command, f"--limit={sizes[1]}", cwd=tmp_path)
    assert result.returncode == 1
    assert [line.split()[2:5] for line in result.stdout.splitlines()[1:3]] == [
        [str(sizes[0]), str(sizes[1]), "NO"],
        [str(sizes[1]), str(sizes[1]), "yes"],
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Cannot read a.jsonl"),
        (JSONL + '[{"role": "robot"}]', "a.jsonl, line 3: messages[0].role"),
    ],
)
def test_count_exits_2_on_an_error(scripted, tmp_path, content, words):
    if content:
        (tmp_path / "a.jsonl").write_text(content)
    result = run("count", "a.jsonl", "--url", scripted.url, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_count_goes_on_after_a_bad_file_and_names_each(scripted, tmp_path):
    broken = "seed_examples:\n- question: a\n  answer: [b\n"
    contents = {"a.csv": CSV, "b.yaml": broken, "c.yaml": YAML, "d.jsonl": '[{"role": "robot"}]'}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    result = run("count", *contents, "--url", scripted.url, "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert result.returncode == 2
    assert [row["file"] for row in report["records"]] == ["a.csv"] * 2 + ["c.yaml"] * 2
    assert [error.partition(":")[0] for error in report["errors"]] == [
        "b.yaml, line 4",
        "d.jsonl, line 1",
    ]
    assert all(error in result.stderr for error in report["errors"])


def test_sharegpt_with_tools_counts_as_the_same_chat_in_messages(stack, tmp_path):
    stack.add("granite", models.profile(models.GRANITE))
    clock = tool("clock", {"type": "object"})
    turns = {
        "human": "Time?",
        "function_call": '{"name": "clock", "arguments": {}}',
        "observation": "Noon",
        "gpt": "It is noon.",
    }
    sharegpt = {
        "conversations": [{"from": who, "value": text} for who, text in turns.items()],
        "tools": json.dumps([clock["function"]]),
    }
    chat = [
        user("Time?"),
        calling(call("a", "clock")),
        result("a", "Noon"),
        assistant("It is noon."),
    ]
    (tmp_path / "a.json").write_text(json.dumps([sharegpt, {"messages": chat, "tools": [clock]}]))
    counted = run("count", "a.json", "--url", stack.url, "--json", cwd=tmp_path)
    expected = stack.ok("/tokenize", messages=chat, tools=[clock], add_generation_prompt=False)
    assert [row["count"] for row in json.loads(counted.stdout)["records"]] == [
        expected["count"]
    ] * 2
