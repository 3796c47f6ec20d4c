"""`corral inspect`: shows a model's profile, with no weights loaded."""

from json import dumps
from typing import Annotated, Any

import typer

from corral.settings import Limits, ProfileSettings


def inspect(
    settings: ProfileSettings,
    model: Annotated[str, typer.Argument(help="A hub id or a folder.")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")] = False,
) -> None:
    """Show a model's profile, where its stop ids come from, and a sample prompt."""
    report = _report(model, settings)
    if json:
        print(dumps(report, indent=2, ensure_ascii=False))
        return
    stops = [f"{s['id']} {s['token']} (from {', '.join(s['origins'])})" for s in report["stop_ids"]]
    lines = {
        "model": [model],
        "kind": [report["kind"]],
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
        lines["tools"] = [report["tools"]]
    for label, values in lines.items():
        print(f"{label:<20}" + f"\n{'':<20}".join(values or ["none"]))
    if sample := report["sample"]:
        print(f"\nA sample prompt, of {len(sample['ids'])} tokens:\n\n{sample['text']}")


def _report(name: str, settings: ProfileSettings) -> dict[str, Any]:
    from msgspec import to_builtins

    from corral.gateway.output.text import Decoder
    from corral.gateway.prompt.conversation import Conversation, Message
    from corral.gateway.prompt.model import Model
    from corral.model.profile_builder import block_torch_import, read_profile

    block_torch_import(settings)
    profile = read_profile(name, settings)
    model = Model(profile)
    tokenizer, sample, tools = model.tokenizer, None, None
    if model.has_template:
        turns = (
            Message("system", "Be brief."),
            Message("user", "Hello!"),
            Message("assistant", "Hi."),
            Message("user", "Name a bird."),
        )
        ids = model.tokenizer.encode(model.chat_text(Conversation(turns), Limits()))
        sample = {"ids": ids, "text": Decoder(tokenizer, at_start=False).decode(ids)}
        builder = model.builder(with_tools=True)
        prompt = "the generic prompt" if builder.uses_generic_tool_prompt else "the template"
        tools = f"{builder.tool_format.name} format, offered by {prompt}"
    return {
        "model": name,
        "kind": profile.kind,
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
        "sample": sample,
    }
