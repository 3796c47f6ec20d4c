"""Workbooks as other programs write them."""

import io
from datetime import date

import openpyxl
from odf import opendocument, table, text


def workbook(ending, sheets):
    """Return a file with these rows under each sheet's name."""
    file = io.BytesIO()
    (_ods if ending == ".ods" else _xlsx)(sheets).save(file)
    return file.getvalue()


def _xlsx(sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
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
