"""What every tab shares."""

from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from corral.webui.answers import Streams
from corral.webui.client import Gateway

QUIETLY: dict[str, Any] = {"show_progress": "hidden"}


@dataclass
class Page:
    blocks: gr.Blocks
    gateway: Gateway
    streams: Streams
    key: gr.Textbox
    model: gr.Dropdown
    model_pickers: list[gr.Dropdown] = field(default_factory=list)


def model_picker(label: str, **options: Any) -> gr.Dropdown:
    # The list changes under the page, so the gateway judges the value, not Gradio.
    return gr.Dropdown([], label=label, allow_custom_value=True, interactive=True, **options)
