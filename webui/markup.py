"""Builds HTML from untrusted text, so that none of that text can become markup."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import gradio as gr

# Gradio reads a value as a template of its own, so its template characters are escaped.
_TEMPLATE_ESCAPES = str.maketrans({"{": "&#123;", "}": "&#125;", "$": "&#36;", "`": "&#96;"})


class Html(str):
    """Markup that is safe already."""


def panel(js_on_load: str | None = None, **options: Any) -> gr.HTML:
    """Create an HTML component without Gradio's default styles."""
    return gr.HTML(apply_default_css=False, js_on_load=js_on_load, **options)


def text(value: object) -> str:
    """Escape a value for HTML and for Gradio's templates."""
    return value if isinstance(value, Html) else escape(str(value)).translate(_TEMPLATE_ESCAPES)


def heading(title: str) -> str:
    return f'<h2 class="heading">{text(title)}</h2>'


def notice(message: object) -> str:
    """Return the HTML of an alert."""
    return f'<p class="notice" role="alert">{text(message)}</p>'


def remark(message: object) -> str:
    """Return the HTML of a side note."""
    return f'<p class="remark">{text(message)}</p>'


def progress(message: str, share: float | None = None) -> str:
    """Return the HTML that stands in a result's place while it is being worked out."""
    value = "" if share is None else f' value="{share:.3f}"'
    return f'<p class="working" role="status"><progress{value}></progress>{text(message)}</p>'


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return the HTML of a table. On a phone, each row becomes a card with its own headings."""
    head = "".join(f"<th>{text(name)}</th>" for name in headings)
    body = "".join(f"<tr>{''.join(map(_cell, headings, row))}</tr>" for row in rows)
    return f'<table class="report"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _cell(name: str, value: object) -> str:
    shown = f"{value:,}" if isinstance(value, int) else value
    return f'<td data-heading="{text(name)}"><span>{text(shown)}</span></td>'


def bar(end: float, start: float = 0) -> Html:
    """Return the HTML of a bar that is filled from `start` to `end`, both from 0 to 1."""
    style = f"margin-left: {start:.1%}; width: {min(end, 1) - start:.1%}"
    return Html(f'<span class="share"><span style="{style}"></span></span>')
