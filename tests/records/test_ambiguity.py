"""Files that could be read in two ways are read in the right one, or refused with the line."""

import pytest

from corral.records import RecordError, UnknownColumn, read_records
from tests.records.test_records import CHATS, CSV, chats
from tests.support.dialogues import assistant, user

TSV = 'question\tanswer\r\nWhy, 🦩?\t"It eats\nshrimp; lots."\r\nGröße?\tno\r\n'


@pytest.mark.parametrize(
    "text",
    [
        "id,kind,Review text\n1,complaint,Cold.\n2,review,Good.\n3,complaint,Slow.\n",
        "id;kind;Review text\n\nA2;review;Good.\nA3;complaint;Slow.\n",
        ",kind,Review text\nA,review,Good.\nB,complaint,Slow.\n",
        "id, kind, Review text\n2,review,Good.\n3,complaint,Slow.\n",
        "id, kind, Review text\nA, review, Good.\nB, complaint, Slow.\n",
        "Id:,Kind:,Review text:\nA,review,Good.\nB,complaint,Slow.\n",
        "Reviews\n\nkind,Review text\nreview,Good.\ncomplaint,Slow.\n",
        "Review text\nCold.\nreview\nSlow.\n",
        "Review text\nCold.\n\nreview\nSlow.\n",
        "name,Review text,\nAnn,complaint,\nBob,review,urgent\nCy,complaint,x\n",
        ",Review text\nAnn,review\nBob,complaint\n",
        "Name:,Kind,Review text\nAnn,review,Good\nBob,complaint,Slow\n",
        "name, kind, Review text\nAnn,review,Good\nBob,complaint,Slow\n",
        "id;kind;Review text\n1;complaint;Cold\n2;x;Bad, review, meh\n3;x;a, b, c\n",
    ],
)
def test_a_row_is_never_taken_for_the_header(text):
    with pytest.raises(UnknownColumn, match=r'no column is called "review". It has: .*Review text'):
        read_records("a.csv", text.encode(), columns=["review"])
    with pytest.raises(RecordError, match=r"no header row .* If the header is on line \d"):
        read_records("a.csv", text.replace("review", "question").encode())


@pytest.mark.parametrize(
    "titles",
    ["Birds,\n,\n", "# Exported: 1 May, by Ann\n# Source: zoo\n", "Made by:,Ann\n", ",Birds\n"],
)
def test_titles_are_skipped(titles):
    assert chats("a.csv", titles + CSV) == CHATS
    assert len(read_records("a.csv", f"{titles}\ntext\none\ntwo\n".encode())) == 2


def test_a_title_that_fills_its_row_is_skipped_and_named():
    (record,) = read_records("a.csv", b"Exported,2026-01-01\n\nid,text\n1,Hi\n")
    assert (record.text, record.uncounted) == ("Hi", ("id", "the lines above line 3"))


def test_what_only_resembles_a_trap_is_read():
    faq = b"# FAQ\n\n| Question | Answer |\n| --- | --- |\n| Why? | So. |\n"
    assert [len(read_records(name, faq)) for name in ("faq.md", "faq.txt")] == [1, 1]
    assert len(read_records("a.csv", b"word,count\napple,3\nsum,8\n", columns=["word"])) == 2
    assert read_records("a.yaml", b"- id: 1 # first\n  q: x\n  #a: y\n", columns=["q"])


def test_a_row_of_names_for_groups_of_columns_is_a_title():
    (record,) = read_records("a.csv", b"Asked,,Scored\nid,text,points\n1,Hi,2\n")
    assert record.text == "Hi"


def test_rows_with_nothing_to_count_are_named_and_left_out():
    records = read_records("a.csv", b"id,text,weight\n,,kg\n1,a,2\n2,b,3\nTotal,,5\n")
    assert [record.text for record in records] == ["a", "b"]
    assert records[0].uncounted == ("id", "weight", "line 2 and 1 more (nothing to count)")


def test_excels_unicode_text_is_a_table_and_other_text_stays_whole():
    assert chats("a.txt", TSV.encode("utf-16")) == CHATS
    assert len(read_records("a.txt", TSV.encode(), columns=["answer"])) == 2
    assert len(read_records("a.txt", TSV.encode(), "text")) == 1
    for text in ("Question\nWhy?\n", "Text, as it is, and\nso on\n", "\ta = 1\n\tb = 2\n"):
        for encoding in ("utf-8", "utf-16"):
            assert [each.text for each in read_records("a.txt", text.encode(encoding))] == [text]


def test_yaml_values_are_what_their_writer_meant():
    text = """\
version: 3 # of the schema
seed_examples:
- &first
  context: null
  question: "What is issue #12?"
  answer: C#  # checked
  id: 7 #new
- <<: *first
  context: ~
  answer: 'null'
"""
    asked = user("What is issue #12?")
    assert chats("a.yaml", text) == [[asked, assistant("C#")], [asked, assistant("null")]]


PRICES = "text,price,weight\n{}\nTea,3,0.5\nRye bread,4.50,1\n"


@pytest.mark.parametrize(
    "row",
    [
        *("name,EUR,kg", "name,EUR,", "-,-,-", "(free text),Taler,Lot", "Name,Taler,Lot"),
        *("Product,€/kg,-", "Ware,[Taler],[Lot]", "short title,in USD,grams", "item,-,m²"),
        "name of the product,EUR,kg",
    ],
)
@pytest.mark.parametrize("columns", [None, ["text"], ["price", "text"]])
def test_a_row_of_units_under_every_column_is_named(row, columns):
    with pytest.raises(RecordError, match="line 2: this looks like a row of units"):
        read_records("a.csv", PRICES.format(row).encode(), columns=columns)


def test_a_known_unit_is_told_above_one_record():
    with pytest.raises(RecordError, match="line 2: this looks like a row of units"):
        read_records("a.csv", b"text,price\nname,EUR\nTea,3\n")


@pytest.mark.parametrize(
    "row",
    [
        *("Water,free,n/a", "Salt,-,-", "Oats,,unknown", "Ann,A,B", "name,2,kg", "name,,"),
        *("Japan's money?,JPY,none", "Name the unit of mass,none,kg"),
    ],
)
def test_a_first_record_with_words_above_numbers_is_kept(row):
    records = read_records("a.csv", PRICES.format(row).encode())
    assert [record.text for record in records] == [row.split(",")[0], "Tea", "Rye bread"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "q,a,points\nWhy?,So.,2\nHow?,Thus.,3\nTotal,,5\n", "line 4: .* totals"),
        ("a.csv", "q,a,points\n,kg,%\nWhy?,1,2\nHow?,3,4\n", "line 2: .* units"),
        ("a.tsv", 'q\ta\nOne\t"big\nTwo\tsmall\nThree\t5"\n', "line 2: a quote joins .* line 4"),
        ("a.tsv", 'id\ttext\tn\n1\t"Hi\t3\n2\tall\n3\t12"\t4\n', "line 2: a quote joins"),
        ("a.csv", 'id,text\n1,"Hello\n2,world\n3,12"\n', "line 2: a quote joins"),
        ("a.yaml", "- question: Is issue\n    #12 done?\n  answer: b", 'line 1: .* "#12 done'),
        ("a.txt", "你好世界".encode("utf-16-le"), "line 1: .* UTF-16"),
        ("a.txt", TSV, "line 2: .* --format csv"),
        ("a.txt", "x\ty\n1\t2\n".encode("utf-16"), "line 1: no header"),
        ("a.yaml", "- answer: So.\n  question: What is issue #12?", 'line 2: .* "#12\\?"'),
        ("a.yaml", "- question: What does # mean?", 'line 1: .* "# mean\\?"'),
        ("a.yaml", "- question: Colour?\n  answer: #ff0000", 'line 2: .* "#ff0000"'),
        ("a.yaml", "- question: CSS?\n  answer: !important is", 'line 2: .* "!important"'),
        ("a.yaml", "- question: C?\n  answer: &x is its address", 'line 2: .* "&x"'),
        ("a.yaml", "- messages:\n  - role: user\n    content: No. #1", 'line 3: .* "#1"'),
        ("a.txt", "Привет".encode("utf-16-le"), "line 1: .* UTF-16"),
        ("a.txt", "שלום".encode("utf-16-be"), "line 1: .*--encoding"),
        ("a.txt", "一个 例子\n".encode("utf-16-le"), "line 1: .* UTF-16"),
        ("a.txt", "一个 例子\n".encode("utf-16-be"), "line 1: .* UTF-16"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_where_a_file_can_be_read_in_two_ways_the_line_is_named(name, content, message):
    with pytest.raises(RecordError, match=message):
        chats(name, content)
