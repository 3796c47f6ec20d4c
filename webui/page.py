"""Creates custom components, and wires Gradio's own fields to the page's scripts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gradio as gr

from corral.webui import markup

_IMPORT = "import(`${{window.gradio_config.root}}/corral/static/{0}.js`)"


def component(name: str, **options: Any) -> gr.HTML:
    """Create a custom component. Its entry in `static/components.js` draws it."""
    loading = _IMPORT.format("components")
    return markup.panel(
        html_template="",
        js_on_load=f"{loading}.then((mounts) => mounts.{name}(element, props))",
        elem_classes=f"{name}-component",
        **options,
    )


def _script(module: str, function: str, *arguments: str, fields: Mapping[str, Any] = {}) -> str:
    """Return JavaScript that calls a function of a module, with the fields' values last."""
    names = ", ".join(fields)
    call = f"{function}({', '.join(map(repr, arguments))}, {{ {names} }})"
    return f"async ({names}) => (await {_IMPORT.format(module)}).{call}"


@dataclass
class Page:
    """The page's blocks, and the component whose value is the visitor's key."""

    blocks: gr.Blocks
    key: gr.HTML

    def keep(self, **fields: gr.Textbox | gr.Radio | gr.Checkbox) -> None:
        """Have the browser keep what is entered in these fields, through any reload."""
        for name, field in fields.items():
            field.elem_id, field.elem_classes = name, ["kept"]
            self.blocks.load(None, None, field, js=_script("fields", "restore", name))

    def result(self, name: str, route: str, trigger: Callable[..., Any], **fields: Any) -> None:
        """Add a result that `route` works out from the fields, and that their change outdates."""
        component("results", elem_id=name)
        script = _script("results", "run", name, route, fields=fields)
        trigger(None, [*fields.values()], js=script)
        for field in fields.values():
            field.change(None, js=_script("results", "markOutdated", name))

    def live_result(self, name: str, route: str, **fields: Any) -> None:
        """Add a result that `route` works out again whenever a field or the key changes."""
        component("results", elem_id=name)
        script = _script("results", "update", name, route, fields=fields)
        for field in (self.key, *fields.values()):
            field.change(None, [*fields.values()], js=script)
