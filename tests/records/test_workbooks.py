import io
from datetime import date, datetime

import openpyxl
import pytest

from corral.records import RecordError, read_records
from harness.processes import run
from tests.records.test_records import CHATS, CSV, chats
from tests.support.workbooks import workbook

ROWS = [["question", "answer"], ["Why, 🦩?", "It eats\nshrimp; lots."], [], [" Größe?", "no"]]


@pytest.fixture(params=[".xlsx", ".ods"])
def ending(request):
    return request.param


def test_a_workbook_gives_the_records_of_its_csv(ending):
    moved = [[], ["Birds, 2026"], [], *([None, *row] for row in ROWS)]
    content = workbook(ending, {"Notes": [["Made by", "Ann"]], "Empty": [], "Birds": moved})
    assert chats(f"a{ending.upper()}", content) == CHATS
    left_out = "the lines above line 4", 'the sheet "Notes"'
    first, second = read_records(f"a{ending}", content)
    assert (first.line, second.line, first.uncounted) == (5, 7, left_out)


def test_cells_are_the_text_that_their_user_saw(ending):
    values = {
        "7": 7,
        "0.3": 0.1 + 0.2,
        "123456789012345": 123456789012345,
        "007": "007",
        "TRUE": True,
        "2026-02-01": date(2026, 2, 1),
        "2026-02-01 18:30:00": datetime(2026, 2, 1, 18, 30),
    }
    content = workbook(ending, {"A": [["text"], *([value] for value in values.values())]})
    assert [record.text for record in read_records(f"a{ending}", content)] == list(values)


def test_a_cell_that_spans_rows_belongs_to_each():
    rows = [["context", "question"], ["Birds.", "Why?"], [None, "How?"]]
    book, file = openpyxl.load_workbook(io.BytesIO(workbook(".xlsx", {"A": rows}))), io.BytesIO()
    book.active.merge_cells("A2:A3")
    book.save(file)
    assert read_records("a.xlsx", file.getvalue())[1].text == "Birds.\n\nHow?"


def test_of_two_sheets_with_records_one_must_be_chosen(ending):
    content = workbook(ending, {"May": ROWS[:2], "June": ROWS})
    with pytest.raises(RecordError, match=r'"May", "June" each hold records.* --sheet'):
        read_records(f"a{ending}", content)
    assert len(read_records(f"a{ending}", content, sheet="june")) == 2
    with pytest.raises(RecordError, match='no sheet is called "July"'):
        read_records(f"a{ending}", content, sheet="July")


def test_what_cannot_be_read_is_named(ending):
    whole = workbook(ending, {"A": [*ROWS, ["q", "a", "stray"]]})
    with pytest.raises(RecordError, match='sheet "A", line 5: a cell stands to the right'):
        read_records(f"a{ending}", whole)
    for damaged in (b"", CSV.encode(), whole[: len(whole) // 2]):
        with pytest.raises(RecordError, match="cannot be read as a workbook"):
            read_records(f"a{ending}", damaged)


def test_count_gives_a_workbook_the_counts_of_its_csv(ending, scripted, tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    (tmp_path / f"a{ending}").write_bytes(workbook(ending, {"A": ROWS}))
    result = run("count", "a.csv", f"a{ending}", "--url", scripted.url, cwd=tmp_path)
    rows = [line.split()[1:] for line in result.stdout.splitlines()[1:5]]
    assert result.returncode == 0 and rows[:2] == rows[2:]
