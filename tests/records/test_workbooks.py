from datetime import date, datetime

import pytest

from corral.records import RecordError, read_records
from corral.records.workbooks import read_sheets
from harness.processes import run
from tests.records.test_records import CHATS, CSV, chats
from tests.support.workbooks import COVERED, Merged, edited, workbook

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


def texts(name, content):
    return [record.text for record in read_records(name, content)]


def test_a_cell_that_spans_rows_belongs_to_each(ending):
    rows = [
        [],
        [],
        [None, None, "question", "context"],
        [None, None, "Why?", Merged("Birds.", 3)],
        [None, None, Merged("How?", 2), COVERED],
        [None, None, COVERED, COVERED],
        [None, None, "Who?", None],
    ]
    content = workbook(ending, {"Notes": [[Merged("Ann", 9)]], "A": rows})
    expected = ["Birds.\n\nWhy?", "Birds.\n\nHow?", "Birds.\n\nHow?", "Who?"]
    assert texts(f"a{ending}", content) == expected
    if ending == ".ods":  # LibreOffice writes a run of equal cells or rows once.
        cell, row = "<table:table-cell", "<table:table-row"
        content = edited(content, f"({cell}/>){{2}}", f'{cell} table:number-columns-repeated="2"/>')
        empty = f"{cell}/></table:table-row>"
        twice = f'{row} table:number-rows-repeated="2">{empty}'
        assert texts("a.ods", edited(content, f"({row}>{empty}){{2}}", twice)) == expected


def test_merged_cells_that_overlap_are_refused():
    content = workbook(".ods", {"A": [["text"], *[[Merged("a", 10**12)]] * 9]})
    with pytest.raises(RecordError, match="merged cells that overlap"):
        read_records("a.ods", content)


@pytest.mark.parametrize(
    ("rows", "cell"),
    [
        ([["question", "answer"], ["Why?", "So."], ["Sum?", "=1+2"]], "B3"),
        ([["text"], ["Why?"], [], ["=A2"]], "A4"),
        ([[*[None] * 26, "text", "id"], [*[None] * 26, "Why?", "=1"]], "AB2"),
        ([["id", '="text"'], [1, "Why?"]], "B1"),
        ([["=1"]], "A1"),
    ],
)
def test_a_formula_without_a_saved_value_is_named(rows, cell, ending):
    message = f'sheet "Q & A", cell {cell}: its formula has no saved value'
    with pytest.raises(RecordError, match=message):
        read_records(f"a{ending}", workbook(ending, {"Q & A": rows}))


def test_a_formula_outside_the_table_stops_only_a_reader_of_whole_sheets(ending):
    sheets = {"Sums": [["=1+2"]], "A": [["=TODAY()"], [], *ROWS]}
    content = workbook(ending, sheets)
    assert chats(f"a{ending}", content) == CHATS
    for sheet, name in zip(read_sheets(content, fills_spans=True), sheets, strict=True):
        with pytest.raises(RecordError, match=f'sheet "{name}", cell A1'):
            sheet.rows()


def test_a_missing_column_is_named_before_a_formula_below_the_header(ending):
    content = workbook(ending, {"A": [["city", "area"], ["Oslo", "=1+2"]]})
    with pytest.raises(RecordError, match='no column is called "land"'):
        read_records(f"a{ending}", content, columns=["land"])


def test_a_formula_gives_the_value_that_was_saved_with_it():
    content = workbook(".xlsx", {"A": [["question", "answer"], ["Sum?", "=1+2"]]})

    def saved(kind, value):
        return edited(content, '<c r="B2">.*?</c>', f'<c t="{kind}"><f>1+2</f><v>{value}</v></c>')

    assert texts("a.xlsx", saved("n", 3)) == ["Sum?\n\n3"]
    assert texts("a.xlsx", saved("str", "")) == ["Sum?"]
    assert texts("a.xlsx", edited(saved("n", 0), 'fullCalcOnLoad="1"', "")) == ["Sum?\n\n0"]
    # XlsxWriter's stand-in for a value.
    with pytest.raises(RecordError, match="cell B2: its formula has no saved value"):
        read_records("a.xlsx", saved("n", 0))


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
