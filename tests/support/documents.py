"""Files as the parts of messages."""

import base64


def encoded(pdf):
    return base64.b64encode(pdf).decode()


def file_part(pdf, name="report.pdf"):
    data = f"data:application/pdf;base64,{encoded(pdf)}"
    return {"type": "file", "file": {"filename": name, "file_data": data}}


def document(source):
    return {"type": "document", "title": "report.pdf", "source": source}
