"""What the tabs share: the gateway, the visitor's key, and how components are wired."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr

from corral.client.gateway import GatewayClient
from corral.webui import markup

QUIETLY: dict[str, Any] = {"show_progress": "hidden"}

_IMPORT = "import(`${{window.gradio_config.root}}/corral/static/{0}.js`)"


def component(name: str, **options: Any) -> gr.HTML:
    """Create a custom component. `mount` in `static/NAME.js` draws it, and may set its value."""
    return markup.panel(
        html_template="",
        js_on_load=f"{_IMPORT.format(name)}.then(({{ mount }}) => mount(element, props, trigger))",
        elem_classes=f"{name}-component",
        **options,
    )


def _script(function: str, *arguments: str) -> str:
    """Return JavaScript that calls a function of `static/fields.js`."""
    call = f"{function}({', '.join(map(repr, arguments))})"
    return f"async () => (await {_IMPORT.format('fields')}).{call}"


@dataclass
class Page:
    """The client, and the component whose value is the visitor's key."""

    blocks: gr.Blocks
    gateway: GatewayClient
    key: gr.HTML

    def keep(self, **fields: gr.Textbox | gr.Radio | gr.Checkbox) -> None:
        """Have the browser keep what is entered in these fields, through any reload."""
        for name, field in fields.items():
            field.elem_id, field.elem_classes = name, ["kept"]
            self.blocks.load(None, None, field, js=_script("restore", name))

    def run_on(
        self,
        trigger: Callable[..., Any],
        work: Callable[..., Any],
        inputs: Sequence[Any],
        result: gr.HTML,
    ) -> Any:
        """Fill `result` by `work`, and mark it as outdated once one of the inputs changes."""
        assert result.elem_id
        trigger(None, js=_script("markCurrent", result.elem_id))
        for field in inputs:
            field.change(None, js=_script("markOutdated", result.elem_id))
        return trigger(work, [self.key, *inputs], result, **QUIETLY)
