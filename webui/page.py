"""What every tab shares."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import gradio as gr

from corral.client.gateway import GatewayClient
from corral.errors import CorralError
from corral.webui.answers import Streams
from corral.webui.errors import NO_ANSWER

NO_PROGRESS: dict[str, Any] = {"show_progress": "hidden"}
_STATUS_SECONDS = 10


@dataclass
class Page:
    """The client, the running answers and the components that all tabs use."""

    blocks: gr.Blocks
    gateway: GatewayClient
    streams: Streams
    key: gr.Textbox
    model: gr.Dropdown
    model_pickers: list[gr.Dropdown] = field(default_factory=list)

    async def status(self, key: str) -> Any:
        """Return the gateway's `/status` as the holder of this key sees it."""
        try:
            async with asyncio.timeout(_STATUS_SECONDS):
                return await self.gateway.call("/status", api_key=key)
        except TimeoutError as error:
            raise CorralError(NO_ANSWER) from error


def model_picker(label: str, **options: Any) -> gr.Dropdown:
    # The list changes under the page, so the gateway checks the value, not Gradio.
    return gr.Dropdown([], label=label, allow_custom_value=True, interactive=True, **options)
