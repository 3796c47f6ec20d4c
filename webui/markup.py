"""Builds HTML from untrusted text, so that none of that text can become markup."""

import functools
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import gradio as gr
from markdown_it import MarkdownIt

from corral.errors import CorralError
from corral.webui.errors import explain

# With the image rule off, an image becomes a link, so the browser does not load it.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True, "html": False}).disable("image")
# Gradio reads a value as a template of its own, so its template characters are escaped.
_TEMPLATE_ESCAPES = str.maketrans({"{": "&#123;", "}": "&#125;", "$": "&#36;", "`": "&#96;"})


def panel(js_on_load: str | None = None, **options: Any) -> gr.HTML:
    """Create an HTML component without Gradio's default styles."""
    return gr.HTML(apply_default_css=False, js_on_load=js_on_load, **options)


def text(value: object) -> str:
    """Escape a value for HTML and for Gradio's templates."""
    return escape(str(value)).translate(_TEMPLATE_ESCAPES)


@functools.lru_cache(maxsize=256)
def markdown(source: str) -> str:
    """Render Markdown with no raw HTML or images, and with a copy button on each code block."""
    html: str = _MARKDOWN.render(source).translate(_TEMPLATE_ESCAPES)
    html = html.replace("<a href=", '<a target="_blank" rel="noopener noreferrer" href=')
    return html.replace("<pre>", '<div class="code"><button data-copy>Copy</button><pre>').replace(
        "</pre>", "</pre></div>"
    )


def notice(message: object) -> str:
    """Return the HTML of an alert."""
    return f'<p class="notice" role="alert">{text(message)}</p>'


def failure(error: CorralError) -> str:
    """Return the HTML of an alert that explains an error."""
    return notice(explain(error))


def remark(message: object) -> str:
    """Return the HTML of a side note."""
    return f'<p class="remark">{text(message)}</p>'


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{text(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return (
        f'<div class="grid"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
        "</div>"
    )


def bar(share: float) -> str:
    """Return the HTML of a bar that is filled to `share`, from 0 to 1."""
    return f'<span class="bar"><span style="width: {min(share, 1):.1%}"></span></span>'


def answer(message: dict[str, Any]) -> str:
    """Return the HTML of an assistant's message, with its reasoning and its figures."""
    parts = []
    if reasoning := message.get("reasoning_content"):
        parts.append(f"<details><summary>Reasoning</summary>{markdown(reasoning)}</details>")
    content = message["content"]
    # A constrained answer is data, which Markdown would alter.
    parts.append(
        f'<pre class="data">{text(content)}</pre>' if message.get("verbatim") else markdown(content)
    )
    parts.append(remark(message.get("figures") or "…"))
    return f'<div class="turn assistant">{"".join(parts)}</div>'
