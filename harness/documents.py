"""One report as PDFs by three programs, and other documents."""

import io
from pathlib import Path

from PIL import Image

TITLE = "Report on flamingos"
PROSE = [
    f"paragraph {number} says that the flock number {number} wades through the shallow lagoon "
    f"and filters shrimp from the water until the evening of day {number}."
    for number in range(1, 15)
]
"""Enough for two columns on half a page."""
TABLE = [
    ["Bird", "Where it lives", "Count"],
    ["Greater", "Lagoons of Africa, southern Europe and western India", "680"],
    ["Andean", "High lakes", "39"],
]
SCRIPTS = ["Фламинго стоит на одной ноге.", "Το φλαμίνγκο είναι ροζ.", "הפלמינגו ורוד מאוד"]
LAST_PAGE = "The final office of the birds."


def font_folder():
    import matplotlib

    return Path(matplotlib.get_data_path()) / "fonts/ttf"


def by_chromium(browser):
    rows = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in TABLE)
    page = browser.new_page()
    page.set_content(
        f"""<body style="font-family: 'DejaVu Sans'"><h1>{TITLE}</h1>
        <div style="columns: 2; column-gap: 2em">{"".join(f"<p>{each}" for each in PROSE)}</div>
        <table border=1 cellpadding=8 width=400>{rows}</table>
        {"".join(f"<p dir=auto>{each}" for each in SCRIPTS)}
        <p style="break-before: page">{LAST_PAGE}"""
    )
    pdf = page.pdf()
    page.close()
    return pdf


def by_typst():
    import typst

    cells = ", ".join(f"[{cell}]" for row in TABLE for cell in row)
    left, right = ("\n\n".join(half) for half in (PROSE[:7], PROSE[7:]))
    source = f"""#set text(font: "DejaVu Sans", size: 9pt)
= {TITLE}
#columns(2)[{left} #colbreak() {right}]
#table(columns: (3cm, 5cm, 2cm), {cells})
{SCRIPTS[0]}\n\n{SCRIPTS[1]}\n\n#text(lang: "he")[{SCRIPTS[2]}]
#pagebreak() {LAST_PAGE}"""
    return typst.compile(source.encode(), font_paths=[font_folder()], ignore_system_fonts=True)


def by_reportlab():
    """It draws its columns a line at a time across the page, and its title last."""
    from reportlab.lib.styles import ParagraphStyle
    from reportlab.lib.utils import simpleSplit
    from reportlab.platypus import Paragraph, Table

    def draw(canvas):
        lines = simpleSplit(" ".join(PROSE), "DejaVu", 9, 230)
        half = (len(lines) + 1) // 2
        for row in range(half):
            for left, line in zip((50, 310), lines[row::half], strict=False):
                canvas.drawString(left, 760 - 12 * row, line)
        style = ParagraphStyle("cell", fontName="DejaVu", fontSize=9)
        table = Table([[Paragraph(cell, style) for cell in row] for row in TABLE], [80, 150, 60])
        table.wrapOn(canvas, 400, 200)
        table.drawOn(canvas, 50, 330)
        for row, line in enumerate([*SCRIPTS[:2], SCRIPTS[2][::-1]]):
            canvas.drawString(50, 300 - 20 * row, line)
        canvas.drawString(50, 800, TITLE)

    return drawn(draw, lambda canvas: canvas.drawString(50, 800, LAST_PAGE))


def scan(canvas):
    """Draw a page that is one picture."""
    from reportlab.lib.utils import ImageReader

    canvas.drawImage(ImageReader(Image.linear_gradient("L")), 0, 0, 595, 842)


def assert_whole_and_in_order(prompt):
    """Check that a prompt has the report, with any white space between its words."""
    rows = [" | ".join(row) for row in TABLE]
    first, second = [TITLE, *PROSE, *rows, *SCRIPTS], [LAST_PAGE]
    pages = ['<page number="1">', *first, "</page>", '<page number="2">', *second, "</page>"]
    assert " ".join(pages) in " ".join(prompt.split()), prompt


def drawn(*pages, **options):
    """Return a PDF of which each function has drawn a page, on ReportLab's canvas."""
    from reportlab.pdfbase import pdfmetrics
    from reportlab.pdfbase.ttfonts import TTFont
    from reportlab.pdfgen.canvas import Canvas

    pdfmetrics.registerFont(TTFont("DejaVu", font_folder() / "DejaVuSans.ttf"))
    file = io.BytesIO()
    canvas = Canvas(file, **options)
    for draw in pages:
        canvas.setFont("DejaVu", 9)
        draw(canvas)
        canvas.showPage()
    canvas.save()
    return file.getvalue()
