"""Workbooks as other programs write them."""

import io
import re
from dataclasses import dataclass
from datetime import date
from zipfile import ZipFile

import openpyxl
from odf import opendocument, table, text


@dataclass
class Merged:
    """A value that spans rows. The cells below it are `COVERED`."""

    value: object
    rows: int


COVERED = object()


def workbook(ending, sheets):
    """Return a file with these rows under each sheet's name."""
    file = io.BytesIO()
    (_ods if ending == ".ods" else _xlsx)(sheets).save(file)
    return file.getvalue()


def edited(content, old, new):
    """Return a workbook with a piece of its XML replaced, as another program would write it."""
    file, found = io.BytesIO(), 0
    with ZipFile(io.BytesIO(content)) as source, ZipFile(file, "w") as target:
        for name in source.namelist():
            part, count = re.subn(old.encode(), new.encode(), source.read(name))
            target.writestr(name, part)
            found += count
    assert found
    return file.getvalue()


def _xlsx(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for line, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                if isinstance(value, Merged):
                    sheet.merge_cells(None, line, column, line + value.rows - 1, column)
                    value = value.value
                if value is not COVERED:
                    sheet.cell(line, column, value)
    return book


def _ods(sheets):
    book = opendocument.OpenDocumentSpreadsheet()
    for name, rows in sheets.items():
        book.spreadsheet.addElement(sheet := table.Table(name=name))
        for values in rows:
            sheet.addElement(row := table.TableRow())
            for value in values or [None]:
                row.addElement(_ods_cell(value))
    return book


def _ods_cell(value):
    match value:
        case Merged():
            cell = _ods_cell(value.value)
            cell.setAttribute("numberrowsspanned", value.rows)
            return cell
        case _ if value is COVERED:
            return table.CoveredTableCell()
        case str() if value.startswith("="):
            return table.TableCell(formula=f"of:{value}")
        case None:
            return table.TableCell()
        case bool():
            return table.TableCell(valuetype="boolean", booleanvalue=str(value).lower())
        case int() | float():
            return table.TableCell(valuetype="float", value=value)
        case date():
            return table.TableCell(valuetype="date", datevalue=value.isoformat())
    cell = table.TableCell(valuetype="string")
    for line in value.split("\n"):
        cell.addElement(text.P(text=line))
    return cell
