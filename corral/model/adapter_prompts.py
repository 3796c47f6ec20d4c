"""Refuses an adapter that was trained on other prompts than those which it would get.

An adapter is served with its base's template, tokenizer and stop ids.
"""

import logging
from typing import Any

from corral.errors import InvalidRequest
from corral.model.checkpoint import Checkpoint
from corral.model.lora import MERGE, AdapterError
from corral.model.template import Budget, Template
from corral.model.tokenizer import load_tokenizer
from corral.protocol.profile import Profile
from corral.settings import Limits

log = logging.getLogger(__name__)

_QUESTION = {"role": "user", "content": "Hi"}
_CHATS = (
    [_QUESTION],
    [
        {"role": "system", "content": "Be brief."},
        _QUESTION,
        {"role": "assistant", "content": "Hello"},
        _QUESTION,
    ],
)
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F", "parameters": _PARAMETERS},
}
_OPTIONS: tuple[dict[str, Any], ...] = (
    {"tools": None},
    {"tools": [_TOOL]},
    {"tools": None, "enable_thinking": False},
)


def check_prompts(adapter: Checkpoint, profile: Profile) -> None:
    """Compare the template and the tokenizer that were saved with an adapter with the model's."""
    config = adapter.read_json("tokenizer_config.json")
    _check_tokens(adapter, config, profile)
    own = config.get("chat_template")
    if adapter.has("chat_template.jinja"):
        own = (adapter.folder / "chat_template.jinja").read_text("utf-8", errors="replace")
    if isinstance(own, list):
        own = next((each.get("template") for each in own if each.get("name") == "default"), None)
    if not (own and profile.chat_template):  # Without any template, a chat is refused.
        return
    if _prompts(own, profile) == _prompts(profile.chat_template, profile):
        return
    if profile.template_origin != "checkpoint":
        log.warning("%s has a template of its own, which --chat-template replaces", adapter.model)
    else:
        raise AdapterError(
            "it comes with a chat template that writes other prompts than the model's. Choose one "
            "for the model and all its adapters with --chat-template, or give the adapter a "
            "worker of its own with that flag."
        )


def _check_tokens(adapter: Checkpoint, config: dict[str, Any], profile: Profile) -> None:
    tokenizer = load_tokenizer(profile.tokenizer)
    padding, end = (_spelling(config.get(key)) for key in ("pad_token", "eos_token"))
    for token in adapter.read_json("tokenizer.json").get("added_tokens", []):
        # Training often adds a token for padding, which no prompt or answer holds.
        if token["content"] != padding and tokenizer.id_of(token["content"]) != token["id"]:
            raise AdapterError(
                f"its tokenizer has the token {token['content']} as {token['id']}, and the "
                f"model's does not. {MERGE}"
            )
    end_id = tokenizer.id_of(end) if end else None
    if end_id is not None and end_id not in profile.stop_ids:
        raise AdapterError(
            f"it ends its answers with {end}, at which the model does not stop. "
            f"Pass --stop-id {end_id}."
        )


def _spelling(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


def _prompts(source: str, profile: Profile) -> list[str | None]:
    """Return what a template writes for some ordinary chats, with None for one that it refuses."""
    template = Template(source, profile.template_tokens)
    prompts: list[str | None] = []
    for options in _OPTIONS:
        for messages in _CHATS:
            variables = {"messages": messages, "add_generation_prompt": True, **options}
            try:
                prompts.append(template.render(Budget(Limits()), variables))
            except InvalidRequest:
                prompts.append(None)
    return prompts
