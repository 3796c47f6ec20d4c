"""`corral inspect`: shows a model's profile, with no weights loaded."""

import base64
import io
import sys
from contextlib import closing, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corral.cli.printing import show, show_json
from corral.errors import InvalidRequest
from corral.settings import EngineSettings, Limits, ProfileSettings, WorkerSettings

if TYPE_CHECKING:
    from corral.gateway.prompt.model import Model


def inspect(
    settings: ProfileSettings,
    engine: EngineSettings,
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a GGUF file.")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Show a model's profile, a sample prompt, and whether a worker here could serve it."""
    with redirect_stdout(sys.stderr):  # vLLM logs there, and a model's own code may print.
        report = _report(model, WorkerSettings(profile=settings, engine=engine))
    if json:
        show_json(report)
        return
    stops = [f"{s['id']} {s['token']} (from {', '.join(s['origins'])})" for s in report["stop_ids"]]
    lines = {
        "model": [model],
        "servable": ["yes" if report["servable"] else f"no. {report['refusal']}"],
        "kind": [report["kind"]],
        "takes": [
            " and ".join(report["input_modalities"]),
            *filter(None, [report["image_refusal"]]),
        ],
        "revision": [report["revision"]],
        "context": [f"{report['context_length']} tokens"],
        "vocabulary": [f"{report['vocabulary']} tokens"],
        "BOS of raw prompts": report["bos"],
        "stop ids": stops,
        "stop strings": list(map(repr, report["stop_strings"])),
        "default sampling": [f"{key} {value}" for key, value in report["sampling"].items()],
        "chat template": [report["chat_template"] or "none; to chat, pass --chat-template"],
    }
    if report["chat_template"]:
        replies = report["reply_format"]
        markers = replies["reasoning"]
        lines["reasoning"] = [" ... ".join(markers)] if markers else []
        lines["thinking switch"] = replies["thinking_switches"]
        lines["tools"] = [report["tools"], replies["origin"]]
    for label, values in lines.items():
        show(f"{label:<20}" + f"\n{'':<20}".join(values or ["none"]))
    if sample := report["sample"]:
        show(f"\nA sample prompt, of {len(sample['ids'])} tokens:\n\n{sample['text']}")
        show(f"\nA sample reply that calls a tool:\n\n{report['reply_format']['example']}")


def _report(name: str, settings: WorkerSettings) -> dict[str, Any]:
    from msgspec import to_builtins

    from corral.gateway.output.text import Decoder
    from corral.gateway.prompt.conversation import Conversation, Message
    from corral.gateway.prompt.model import Model
    from corral.model.checkpoint import Checkpoint
    from corral.model.profile_builder import block_torch_import
    from corral.model.reading import ModelFiles
    from corral.model.tokenizer import joined
    from corral.workers.engines.preflight import Preflight

    checkpoint = Checkpoint.open(name, settings.profile)
    preflight = Preflight(checkpoint, settings)
    if not preflight.needs_torch:
        block_torch_import(settings.profile)
    profile = ModelFiles.read(checkpoint, settings.profile).served_profile(settings)
    refusal = preflight.refusal(profile)
    model = Model(profile)
    tokenizer = model.tokenizer
    sample = tools = reply_format = None
    if model.can_chat:
        turns = (
            Message("system", "Be brief."),
            Message("user", "Hello!"),
            Message("assistant", "Hi."),
            Message("user", "Name a bird."),
        )
        ids = joined(model.chat_parts(Conversation(turns), Limits()))
        sample = {"ids": ids, "text": Decoder(tokenizer, at_start=False).decode(ids)}
        builder = model.builder(with_tools=True)
        replies, form = builder.replies, builder.replies.syntax.form
        tools = replies.summary
        markers = [form.reasoning.opener.strip(), form.reasoning.closer.strip()]
        reply_format = {
            "origin": replies.origin,
            "reasoning": markers if form.thinks else None,
            "thinking_switches": list(builder.traits.thinking_switches),
            "example": replies.example,
        }
    image_refusal = _image_refusal(name, model) if model.can_see else None
    modalities = ["audio"] if model.speech else ["text"]
    if model.can_see and not image_refusal:
        modalities.append("image")
    return {
        "model": name,
        "servable": refusal is None,
        "refusal": refusal,
        "kind": profile.kind,
        "input_modalities": modalities,
        "image_refusal": image_refusal,
        "revision": profile.revision,
        "sources": profile.sources,
        "context_length": model.own_context_length,
        "vocabulary": len(tokenizer),
        "bos": list(map(tokenizer.piece, tokenizer.bos_ids)),
        "stop_ids": [
            {"id": token_id, "token": tokenizer.piece(token_id), "origins": origins}
            for token_id, origins in sorted(profile.stop_ids.items())
        ],
        "stop_strings": profile.stop_strings,
        "sampling": to_builtins(profile.sampling),
        "chat_template": profile.template_origin,
        "tools": tools,
        "reply_format": reply_format,
        "sample": sample,
    }


def _image_refusal(name: str, model: "Model") -> str | None:
    """Return the message with which a gateway here would refuse a sound image, or None."""
    from corral.cli.counters import LocalCounter
    from corral.model.processor import sample_image

    file = io.BytesIO()
    sample_image().save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    with closing(LocalCounter(name, model)) as counter:
        try:
            counter.count(
                [[{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]]
            )
        except InvalidRequest as error:
            return str(error.__cause__ or error)
    return None
