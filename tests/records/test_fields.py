import json

import pytest

from corral.records import RecordError, UnknownColumn, read_records

ROWS = [{"City": "Köln", "river": "Rhine, the"}, {"City": "Oslo", "river": "Aker"}]
CSV = 'City,river\nKöln,"Rhine, the"\nOslo,Aker\n'


def fields(name, text, columns=None):
    return [record.fields for record in read_records(name, text.encode(), columns=columns)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.csv", "Cities, 2026\n\n" + CSV + "City,river\n,\n"),
        ("a.csv", "City;river\r\nKöln;Rhine, the\r\nOslo;Aker"),
        ("a.csv", ',City,river,\n,Köln,"Rhine, the",\n,Oslo,Aker,\n'),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps({"city": "any", "data": ROWS})),
        ("a.yaml", "- City: Köln\n  river: Rhine, the\n- City: Oslo\n  river: Aker\n"),
    ],
)
def test_columns_may_have_any_names(name, text):
    assert fields(name, text, ["city"]) == ROWS


def test_a_counted_record_keeps_all_of_its_fields():
    assert fields("a.csv", ",Q,note,note,note_2\n0,Why?,a,b,c\n") == [
        {"column_1": "0", "Q": "Why?", "note": "a", "note_3": "b", "note_2": "c"}
    ]
    chat = [{"role": "user", "content": "Hi"}]
    assert fields("a.json", json.dumps(["one", chat, {"prompt": "two", "id": None}])) == [
        {"text": "one"},
        {"messages": chat},
        {"prompt": "two", "id": None},
    ]
    assert fields("a.md", "# Birds\n", ["text"]) == [{"text": "# Birds\n"}]


def test_rows_are_not_taken_for_a_chat_a_list_of_records_or_a_header():
    staff = [{"name": "Ada", "role": "engineer"}, {"name": "Bo", "role": "user"}]
    assert fields("a.json", json.dumps(staff), ["name"]) == staff
    posts = [{"body": "a", "comments": [{"body": "b"}]}, {"body": "c", "comments": [{"body": "d"}]}]
    assert fields("a.jsonl", "\n".join(map(json.dumps, posts)), ["body"]) == posts
    assert fields("a.csv", "word\nsword\nword\n", ["word"]) == [{"word": "sword"}, {"word": "word"}]


def test_a_name_in_the_header_may_have_two_lines():
    assert fields("a.csv", 'id,"First\nname"\n1,Ada\n', ["first name"]) == [
        {"id": "1", "First\nname": "Ada"}
    ]


@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "Cities\n" + CSV), ("a.json", json.dumps({"data": ROWS}))]
)
def test_a_missing_column_is_named_with_those_that_exist(name, text):
    with pytest.raises(UnknownColumn, match=r'called "town"\. It has: "City", "river"\.'):
        fields(name, text, ["town"])


def test_a_wanted_column_must_be_the_only_one_of_its_name():
    with pytest.raises(RecordError, match='line 1: two columns are called "City"'):
        fields("a.csv", "City,City\na,b\n", ["city"])
