"""What becomes of a file's bytes."""

import io
import zipfile

import docx
import openpyxl
import pypdfium2
import pytest
import typst
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfmetrics

from corral.gateway.documents.messages import DocumentRefusal, Picture, ReadRequest
from corral.gateway.documents.reader import answer
from harness.documents import drawn, font_folder, scan


def read(data, max_pages=10, max_pictures=None, max_bytes=2**20):
    return answer(ReadRequest(data, max_pages, max_pictures, max_bytes))


def lines_of(data):
    return [line for line in "\n".join(read(data).parts).splitlines() if "page" not in line[:6]]


def writing(*placed):
    return lambda canvas: [canvas.drawString(*each) for each in placed]


def saved(document):
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def test_a_page_is_read_from_its_top_and_its_left_whatever_was_drawn_first():
    right = [(320, 700 - 12 * row, f"Right {row}") for row in range(12)]
    left = [(50, 694 - 12 * row, f"Left {row}") for row in range(14)]
    pdf = drawn(writing((50, 30, "Footer"), *right, *left, (50, 800, "Header")))
    assert lines_of(pdf) == ["Header", *(each[2] for each in (*left, *right)), "Footer"]


def test_columns_whose_lines_are_not_level_stay_whole():
    left = [(50, 700 - 22 * row, f"Left {row}") for row in range(20)]
    right = [(320, 689 - 22 * row, f"Right {row}") for row in range(20)]
    assert lines_of(drawn(writing(*left, *right))) == [each[2] for each in (*left, *right)]


def test_a_table_of_long_cells_is_not_taken_for_columns():
    rows = [[f"The task number {row} of the spring", f"Done by the team {row}"] for row in range(6)]
    cells = [
        (x, 700 - 14 * row, rows[row][at]) for row in range(6) for at, x in enumerate((50, 320))
    ]
    assert lines_of(drawn(writing(*cells))) == [" | ".join(row) for row in rows]


STATEMENT = [
    ["", "Debit", "Credit", "Balance"],
    ["Rent", "400", "", "600"],
    ["Salary", "", "900", "1500"],
    ["Both", "1", "2", "1501"],
]


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("rotation", [0, 90])
def test_a_value_stays_in_its_column_beside_an_empty_cell(quarter_turns, rotation):
    def table(canvas):
        canvas.translate(300, 300)
        canvas.rotate(90 * quarter_turns)
        for row, cells in enumerate(STATEMENT):
            for column, cell in enumerate(cells):
                canvas.drawRightString(60 * column, -14 * row, cell)

    pdf, file = pypdfium2.PdfDocument(drawn(table)), io.BytesIO()
    pdf[0].set_rotation(rotation)
    pdf.save(file)
    assert lines_of(file.getvalue()) == [" | ".join(row).strip() for row in STATEMENT]


def test_all_rows_of_a_table_go_in_one_direction():
    source = """#set text(font: "DejaVu Sans", lang: "he")
        #table(columns: 3, [שנה], [חובה], [זכות], [2023], [], [900], [2024], [400], [])"""
    pdf = typst.compile(source.encode(), font_paths=[font_folder()], ignore_system_fonts=True)
    assert lines_of(pdf) == ["שנה | חובה | זכות", "2023 |  | 900", "2024 | 400"]


def test_rules_part_cells_that_are_close_or_not_below_their_heading():
    source = """#table(columns: (4cm, auto, auto), inset: 2pt,
        align(right)[Item], [Debit], [Credit], [Rent], [], [40000])"""
    assert lines_of(typst.compile(source.encode())) == ["Item | Debit | Credit", "Rent |  | 40000"]


def test_a_watermark_and_a_stamp_up_the_margin_leave_the_lines_whole():
    lines = [f"Line {row} of a text that goes on and on" for row in range(9)]

    def page(canvas):
        writing(*((50, 700 - 12 * row, line) for row, line in enumerate(lines)))(canvas)
        canvas.translate(30, 600)
        canvas.rotate(90)
        canvas.drawString(0, 0, "Received 2 May")
        canvas.rotate(-45)
        canvas.setFont("DejaVu", 60)
        canvas.drawString(20, -20, "DRAFT")

    assert lines_of(drawn(page)) == [*lines, "Received 2 May", "DRAFT"]


def test_a_raised_number_is_no_further_digit_and_an_accent_joins_its_letter():
    def page(canvas):
        text = canvas.beginText(50, 700)
        for part, size, rise in [("It is 25", 9, 0), ("3", 6, 3.5), (" in 2023.", 9, 0)]:
            text.setFont("DejaVu", size)
            text.setRise(rise)
            text.textOut(part)
        canvas.drawText(text)
        canvas.setFont("DejaVu", 9)
        after = 50 + canvas.stringWidth("M")
        writing((50, 680, "M\N{DIAERESIS}"), (after, 680, "uller wrote `a`"))(canvas)

    assert lines_of(drawn(page)) == ["It is 25^3 in 2023.", "Müller wrote `a`"]


def test_scripts_that_run_leftward_are_in_the_order_of_typing():
    lines = [
        "مرحبا بالعالم، لا شيء في السلام 2024.",
        "Mixed שלום עולם text.",
        "אני אוהב Open Source מאוד.",
    ]
    source = f"""#set text(font: "DejaVu Sans")
#text(lang: "ar")[{lines[0]}]\n\n{lines[1]}\n\n#set text(lang: "he")\n{lines[2]}"""
    pdf = typst.compile(source.encode(), font_paths=[font_folder()], ignore_system_fonts=True)
    assert lines_of(pdf) == lines


def test_japanese_and_turned_text_are_whole():
    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("HeiseiMin-W3"))

    def japanese(canvas):
        canvas.setFont("HeiseiMin-W3", 12)
        canvas.drawString(50, 700, "フラミンゴは片足で立ちます。")

    def turned(canvas):
        canvas.rotate(90)
        writing((100, -100, "First of the wide page"), (100, -115, "Second of it"))(canvas)

    expected = ["フラミンゴは片足で立ちます。", "First of the wide page", "Second of it"]
    assert lines_of(drawn(japanese, turned)) == expected


def test_filled_fields_comments_and_unread_images_are_not_skipped_silently():
    def form(canvas):
        canvas.drawString(50, 700, "Name")
        canvas.setFont("Helvetica", 9)
        canvas.acroForm.textfield(name="surname", value="Lopez", x=100, y=690)
        canvas.textAnnotation("Check this", Rect=(10, 10, 40, 40))
        canvas.drawImage(ImageReader(Image.new("RGB", (9, 9), "red")), 50, 50, 40, 40)

    pdf = drawn(form)
    assert lines_of(pdf)[:3] == ["Name", "[Field surname: Lopez]", "[Comment: Check this]"]
    assert "images, which are not shown" in lines_of(pdf)[3] and read(pdf).has_unread_images


def test_a_scan_is_a_picture_or_a_refusal_and_a_blank_page_is_neither():
    pdf = drawn(
        writing((50, 700, "Typed")), writing(), scan, lambda canvas: canvas.circle(99, 99, 50)
    )
    assert "page 3 has no text" in read(pdf).reason
    assert "more than 1 of its pages" in read(pdf, max_pictures=1).reason
    parts = read(pdf, max_pictures=2).parts
    assert parts[3:6] == ['<page number="2">', "</page>", '<page number="3">']
    pictures = [Image.open(io.BytesIO(part.jpeg)) for part in parts if isinstance(part, Picture)]
    assert [picture.height for picture in pictures] == [1600, 1600]


def scan_in_a_form(canvas):
    canvas.beginForm("scan")
    canvas.drawImage(ImageReader(Image.linear_gradient("L")), 0, 0, 1, 1)
    canvas.endForm()
    canvas.saveState()
    canvas.scale(595, 842)
    canvas.doForm("scan")
    canvas.restoreState()


def outlines(canvas):
    for at in range(99):
        canvas.circle(50 + 5 * at, 400, 2)


@pytest.mark.parametrize("draw", [scan, scan_in_a_form, outlines])
@pytest.mark.parametrize("stamp", [(300, 90, "- 7 -"), (20, 820, "Filed with the court. " * 6)])
def test_a_stamp_does_not_make_a_scan_a_page_of_text(draw, stamp):
    pdf = drawn(lambda canvas: (draw(canvas), canvas.drawString(*stamp)))
    assert "page 1 has no text" in read(pdf).reason
    _, text, picture, _ = read(pdf, max_pictures=1).parts
    assert text == stamp[2].strip() and isinstance(picture, Picture)


def test_a_grid_and_a_page_of_numbers_are_no_scans():
    def grid(canvas):
        for at in range(200):
            canvas.rect(50, 100 + 3 * at, 400, 3)
        canvas.drawString(300, 20, "7")

    def numbers(canvas):
        outlines(canvas)
        canvas.drawString(50, 700, "1200 3400 5600")

    assert lines_of(drawn(grid, numbers)) == ["7", "1200 3400 5600"]


def test_a_cover_is_read_as_text_and_an_attached_file_is_named():
    cover = drawn(lambda canvas: (scan(canvas), canvas.drawString(200, 500, "Report")))
    pdf, file = pypdfium2.PdfDocument(cover), io.BytesIO()
    pdf.new_attachment("sums.csv").set_data(b"1,2")
    pdf.save(file)
    title, _, note = lines_of(file.getvalue())
    assert (title, note) == ("Report", "[The attached file sums.csv is not shown.]")


def test_word_keeps_what_would_be_printed():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_heading("Größe", 1)
    for item in ("One", "Two"):
        document.add_paragraph(item, "List Number")
    changes = [
        "<w:r><w:t>Pay </w:t></w:r>",
        '<w:del w:id="1" w:author="a"><w:r><w:delText>10</w:delText></w:r></w:del>',
        '<w:ins w:id="2" w:author="a"><w:r><w:t>20</w:t></w:r></w:ins>',
        "<w:sdt><w:sdtContent><w:r><w:t> euros</w:t></w:r></w:sdtContent></w:sdt>",
    ]
    paragraph = document.add_paragraph()
    for change in changes:
        paragraph._p.append(parse_xml(f"<w:p {nsdecls('w')}>{change}</w:p>")[0])
    document.add_comment(paragraph.runs[0], "Too much?")
    for cell, text in zip(document.add_table(1, 3).rows[0].cells, ["a\nb", "", "鳥"], strict=True):
        cell.text = text
    last = document.add_paragraph("End")
    last.runs[0]._r.insert(0, parse_xml(f"<w:lastRenderedPageBreak {nsdecls('w')}/>"))
    assert read(saved(document)).parts[0].splitlines() == [
        "[Header: Draft]",
        '<page number="1">',
        *("# Größe", "1. One", "2. Two", "Pay [Comment 0]20 euros", "a b |  | 鳥"),
        *("</page>", '<page number="2">', "End", "</page>"),
        "[Comment 0: Too much?]",
    ]


def word_file(body):
    document = docx.Document()
    document.element.body[:0] = parse_xml(f"<w:body {nsdecls('w', 'm')}>{body}</w:body>")
    return saved(document)


def run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def test_word_changes_no_number_and_drops_no_symbol():
    raised = '<w:vertAlign w:val="superscript"/>'
    box = '<w:r><w:fldChar><w:ffData><w:checkBox><w:default w:val="0"/>{}</w:checkBox></w:ffData>'
    box += "</w:fldChar></w:r>"
    paragraphs = {
        "10^12 on the 1st": [
            *(run("10"), run("1", raised), run("2", raised)),
            *(run(" on the 1"), run("st", raised)),
        ],
        "5μg": [run("5"), '<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>', run("g")],
        "1/(2+x)": [f"<m:f><m:num>{run('1')}</m:num><m:den>{run('2+x')}</m:den></m:f>"],
        "2√(x+1)": [run("2"), f"<m:rad><m:deg/><m:e>{run('x+1')}</m:e></m:rad>"],
        "2(x+1)": [run("2"), f"<m:d><m:e>{run('x+1')}</m:e></m:d>"],
        "∑^9 x": [
            '<m:nary><m:naryPr><m:chr m:val="∑"/></m:naryPr>',
            f"<m:sub/><m:sup>{run('9')}</m:sup><m:e>{run('x')}</m:e></m:nary>",
        ],
        "☒Yes☐No": [box.format("<w:checked/>"), run("Yes"), box.format(""), run("No")],
    }
    body = "".join(f"<w:p>{''.join(runs)}</w:p>" for runs in paragraphs.values())
    assert lines_of(word_file(body)) == list(paragraphs)


def test_a_contracts_clauses_have_the_numbers_that_word_shows():
    document = docx.Document()
    forms = [("upperRoman", "Article %1", ""), ("decimalZero", "%1.%2", "<w:isLgl/>")]
    levels = "".join(
        f'<w:lvl><w:numFmt w:val="{form}"/>{legal}<w:lvlText w:val="{text}"/></w:lvl>'
        for form, text, legal in [*forms, ("lowerLetter", "(%3)", "")]
    )
    lists = f"""<w:numbering {nsdecls("w")}>
        <w:abstractNum w:abstractNumId="90">{levels}</w:abstractNum>
        <w:num w:numId="90"><w:abstractNumId w:val="90"/></w:num>
        <w:num w:numId="91"><w:abstractNumId w:val="90"/>
        <w:lvlOverride w:ilvl="2"><w:startOverride w:val="1"/></w:lvlOverride></w:num>
        </w:numbering>"""
    document.part.numbering_part.element.extend(parse_xml(lists))

    def add(depth, list_id=90, change="", text="x"):
        number = f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{list_id}"/></w:numPr>'
        content = f"<w:pPr>{number}<w:rPr>{change}</w:rPr></w:pPr>{run(text)}"
        document.element.body.insert(-1, parse_xml(f"<w:p {nsdecls('w')}>{content}</w:p>"))

    for item in [(0,), (0, 90, "<w:del/>", ""), (0,), (1,), (2,), (2, 91), (1,)]:
        add(*item)
    style = document.styles.add_style("Clause", docx.enum.style.WD_STYLE_TYPE.PARAGRAPH)
    style.base_style = document.styles["List Number"]
    document.add_paragraph("x", style)
    labels = ["Article I", "Article II", "2.01", "(a)", "(a)", "2.02", "1."]
    assert lines_of(saved(document)) == [f"{label} x" for label in labels]


def test_a_word_cell_stays_in_its_column_beside_a_merged_one():
    document = docx.Document()
    first, second, third = document.add_table(1, 3).rows[0].cells
    first.merge(second).text, third.text = "Total", "40"
    assert lines_of(saved(document)) == ["Total |  | 40"]


def test_a_word_file_with_macros_is_read():
    document = docx.Document()
    document.add_paragraph("Text")
    document.part._content_type = "application/vnd.ms-word.document.macroEnabled.main+xml"
    assert lines_of(saved(document)) == ["Text"]


def test_an_amount_that_is_merged_over_rows_stands_once():
    book = openpyxl.Workbook()
    for row in (["Rent", 900], ["Heating"]):
        book.active.append(row)
    book.active.merge_cells("B1:B2")
    assert read(saved(book)).parts[0].splitlines()[1:3] == ["Rent,900", "Heating,"]


def test_a_hidden_sheet_is_named_and_not_read():
    book = openpyxl.Workbook()
    book.active.append(["Shown"])
    book.create_sheet("Rates").append(["Unseen"])
    book["Rates"].sheet_state = "hidden"
    lines = read(saved(book)).parts[0].splitlines()
    assert lines[1:] == ["Shown", "</sheet>", "[The hidden sheet Rates is not shown.]"]


def test_each_sheet_is_csv():
    book = openpyxl.Workbook()
    book.active.title = "Birds & co"
    for row in (["Name", "Count"], [], ["Greater, rosy", 680]):
        book.active.append(row)
    book.create_sheet("More").append([1.5])
    assert read(saved(book)).parts[0].splitlines() == [
        *('<sheet name="Birds &amp; co">', "Name,Count", '"Greater, rosy",680', "</sheet>"),
        *('<sheet name="More">', "1.5", "</sheet>"),
    ]
    book.active["B2"] = "=1+1"
    assert "cell B2: its formula has no saved value" in read(saved(book)).reason


def archive(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in members.items():
            zipped.writestr(name.replace("_", "/") + ".xml", content)
    return file.getvalue()


def dynamic_form():
    """Its page only asks for another viewer. The form itself is XML, which that viewer draws."""
    form = b"/Type /Catalog /NeedsRendering true /AcroForm << /Fields [] /XFA [] >>"
    return drawn(writing((50, 700, "Please wait..."))).replace(b"/Type /Catalog", form)


PAGE = writing((50, 700, "Text"))
COMPOUND_FILE = bytes.fromhex("d0cf11e0a1b11ae1")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: drawn(PAGE, encrypt="secret"), "locked with a password"),
        (lambda: drawn(PAGE)[:-200], "damaged"),
        (lambda: b"%PDF-1.7 nothing %%EOF", "damaged"),
        (lambda: drawn(*[PAGE] * 11), "11 pages, and the limit is 10"),
        (lambda: b"x" * (2**20 + 1), "more than 1048576 bytes"),
        (dynamic_form, "XFA form"),
        (lambda: b"", "empty"),
        (lambda: b"caf\xe9", "neither a document nor UTF-8"),
        (lambda: COMPOUND_FILE + "EncryptedPackage".encode("utf-16-le"), "locked with a password"),
        (lambda: COMPOUND_FILE + "WordDocument".encode("utf-16-le"), "Save it as .docx"),
        (lambda: saved(docx.Document())[:-100], "damaged"),
        (lambda: saved(docx.Document()), "has no text"),
        (lambda: word_file(f"<w:p>{run('Title')}</w:p><w:altChunk/>"), "Save it again in Word"),
        (lambda: archive(word_document="<broken"), "damaged"),
        (lambda: archive(ppt_presentation=""), "save it as a PDF"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(make, reason):
    refusal = read(make())
    assert isinstance(refusal, DocumentRefusal) and reason in refusal.reason
