"""Reads a checkpoint's profile from its small files. `reading` adds the weights to its revision."""

import logging
import sys
from collections.abc import Iterator, Mapping

from corral.errors import InvalidRequest, SetupError
from corral.model.checkpoint import Checkpoint
from corral.model.config import read_context_length, read_kind, stated_text_config
from corral.model.generation_config import (
    answer_ends,
    default_sampling,
    read_generation_config,
    stated_stop_ids,
)
from corral.model.gguf import metadata
from corral.model.gguf.header import Header
from corral.model.gguf.tokenizer import build_tokenizer
from corral.model.identity import digest
from corral.model.named_templates import ChosenTemplate, choose_template
from corral.model.processor import processor_files
from corral.model.sentence_config import read_encoder_settings
from corral.model.speech import read_speech_tokens
from corral.model.template import Budget, Template
from corral.model.tokenizer import Tokenizer, load_tokenizer
from corral.model.weights import adapter_refusal
from corral.protocol.profile import Profile
from corral.settings import Limits, ProfileSettings

log = logging.getLogger(__name__)

_SOURCE_FILES = (
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def block_torch_import(settings: ProfileSettings) -> None:
    """Keep torch from being imported, in a process that runs no model.

    transformers takes seconds to import it if it can.
    """
    if not settings.trust_remote_code:  # A checkpoint's own code may need it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def read_profile(model: str, settings: ProfileSettings) -> Profile:
    """Return the profile of a model that is given by its hub id or folder."""
    return build_profile(Checkpoint.open(model, settings), settings)


def build_profile(checkpoint: Checkpoint, settings: ProfileSettings) -> Profile:
    if checkpoint.gguf:
        return _build_gguf_profile(checkpoint.gguf.header, settings)
    # It imports transformers, which gateways that get their profiles from a controller never need.
    from corral.model.tokenizer_loading import read_tokenizer

    override = choose_template(settings.chat_template) if settings.chat_template else None
    _check_is_checkpoint(checkpoint)
    config = stated_text_config(checkpoint)
    generation_config = read_generation_config(checkpoint)
    loaded, tokenizer_sources = read_tokenizer(checkpoint, settings)
    definition = loaded.backend_tokenizer.to_str()
    tokenizer = load_tokenizer(definition)

    own = loaded.chat_template
    own = own if isinstance(own, dict) else {"default": own}
    kind = read_kind(checkpoint)
    files = processor_files(checkpoint) if kind == "generation" else {}
    for_images = checkpoint.read_json("chat_template.json").get("chat_template") if files else None
    default = own.get("default") or for_images
    if kind != "generation":  # sentence-transformers takes the processor's template first.
        default = checkpoint.read_json("chat_template.json").get("chat_template") or default
    chosen = override or (ChosenTemplate(default, "checkpoint") if default else None)
    tokens = {
        name: text for name, text in loaded.special_tokens_map.items() if isinstance(text, str)
    }
    tokens |= _text_start(tokenizer)
    tool_template = None if override else own.get("tool_use")
    image_template = None if override or for_images == default else for_images
    for name, source in [("tool_use", tool_template), ("processor's", image_template)]:
        if source:
            Template(source, tokens, f"{name} template")  # Refused here, not at every gateway.
    declared = checkpoint.read_json("tokenizer_config.json").get("response_template")
    format_stops = chosen.stops if chosen else ()

    stated_ends = {
        "tokenizer": loaded.eos_token_id,
        "config.json": config.get("eos_token_id"),
        "generation_config.json": (
            stated_stop_ids(generation_config, tokenizer.marker_ids)
            if checkpoint.has("generation_config.json")
            else None
        ),
    }
    stop_ids = _stop_ids(stated_ends, chosen, tokens, tokenizer, settings)

    sources = _sources(checkpoint, settings, override)
    sources |= {name: digest(content) for name, content in tokenizer_sources.items()}
    if files:
        sources["processor"] = digest([files, for_images])
    return Profile(
        revision=digest(sources),
        sources=sources,
        kind=kind,
        lowercase=False,
        tokenizer=definition,
        context_length=read_context_length(checkpoint, settings, loaded.model_max_length),
        chat_template=chosen.source if chosen else None,
        tool_template=tool_template,
        template_origin=chosen.origin if chosen else None,
        template_tokens=tokens,
        tool_format=settings.tool_format,
        stop_ids=stop_ids,
        stop_strings=[stop for stop in format_stops if stop not in tokenizer.marker_ids],
        sampling=default_sampling(generation_config, config.get("vocab_size") or len(tokenizer)),
        answer_ends=answer_ends(generation_config, tokenizer.marker_ids),
        response_template=declared if isinstance(declared, dict) else None,
        processor_files=files,
        image_template=image_template,
        encoder=read_encoder_settings(checkpoint, kind, chosen.source if chosen else None, loaded),
        speech=read_speech_tokens(checkpoint, tokenizer) if kind == "transcription" else None,
    )


def _build_gguf_profile(header: Header, settings: ProfileSettings) -> Profile:
    override = choose_template(settings.chat_template) if settings.chat_template else None
    metadata.check_generates(header)
    definition = build_tokenizer(header).to_str()
    tokenizer = load_tokenizer(definition)
    tokens = metadata.template_tokens(header) | _text_start(tokenizer)

    own = header.get("tokenizer.chat_template", str)
    chosen = override or (ChosenTemplate(own, "checkpoint") if own else None)
    tool_template = None if override else header.get("tokenizer.chat_template.tool_use", str)
    if tool_template:
        Template(tool_template, tokens, "tool_use template")  # Refused here, not at every gateway.
    format_stops = chosen.stops if chosen else ()
    stated_ends = {
        "GGUF file": metadata.stated_ends(header),
        "its name": metadata.named_ends(header, tokenizer.marker_ids),
    }
    sources = {metadata.GGUF_SOURCE: digest(header.metadata)}
    sources |= _override_sources(settings, override)
    return Profile(
        revision=digest(sources),
        sources=sources,
        kind="generation",
        lowercase=False,
        tokenizer=definition,
        context_length=metadata.context_length(header),
        chat_template=chosen.source if chosen else None,
        tool_template=tool_template,
        template_origin=chosen.origin if chosen else None,
        template_tokens=tokens,
        tool_format=settings.tool_format,
        stop_ids=_stop_ids(stated_ends, chosen, tokens, tokenizer, settings),
        stop_strings=[stop for stop in format_stops if stop not in tokenizer.marker_ids],
        sampling=metadata.default_sampling(header),
    )


def _stop_ids(
    stated: Mapping[str, object],
    chosen: ChosenTemplate | None,
    tokens: dict[str, str],
    tokenizer: Tokenizer,
    settings: ProfileSettings,
) -> dict[int, list[str]]:
    """Return the ids that files state, and the template's and the flags', with their origins."""
    stop_ids: dict[int, list[str]] = {}
    for origin, ids in {
        **stated,
        "chat template": list(_end_of_turn_ids(chosen, tokens, tokenizer)) if chosen else None,
        "--stop-id": _checked_stop_ids(settings.stop_id, tokenizer),
    }.items():
        for token_id in dict.fromkeys(ids if isinstance(ids, list) else [ids]):
            if isinstance(token_id, int) and 0 <= token_id < len(tokenizer):
                stop_ids.setdefault(token_id, []).append(origin)
    return stop_ids


def _check_is_checkpoint(checkpoint: Checkpoint) -> None:
    refusal = adapter_refusal(checkpoint)
    if any(map(checkpoint.has, _SOURCE_FILES)):
        if refusal:  # The tokenizer that was saved with it can still count.
            log.warning("%s", refusal)
        return
    raise refusal or SetupError(
        f"{checkpoint.model} holds no config.json and no tokenizer. "
        "Pass a checkpoint in the format of transformers."
    )


def _text_start(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the BOS and space that built-in templates write, to start a text as in training.

    SentencePiece puts a space before a text, but not all its ports do so after a special token.
    """
    bos = "".join(map(tokenizer.piece, tokenizer.bos_ids))
    space = "" if tokenizer.encode(f"{bos}a") == tokenizer.bos_ids + tokenizer.encode("a") else " "
    return {"leading_bos": bos, "leading_space": space}


def _end_of_turn_ids(
    chosen: ChosenTemplate, tokens: dict[str, str], tokenizer: Tokenizer
) -> Iterator[int]:
    """Yield the ids of the format's stop markers, and of the marker written after an answer."""
    yield from (tokenizer.marker_ids[s] for s in chosen.stops if s in tokenizer.marker_ids)
    answer, thought = "Zq7answer", "Zq7thought"
    turn = {"role": "assistant", "content": answer, "reasoning_content": thought}
    dialogue = [{"role": "user", "content": "Hi"}, turn]
    try:
        text = Template(chosen.source, tokens).render(
            Budget(Limits()), {"messages": dialogue, "add_generation_prompt": False}
        )
    except InvalidRequest:
        return
    before, _, after = text.partition(answer)
    following = set(tokenizer.encode(after.lstrip())[:1]) & set(tokenizer.marker_ids.values())
    # A marker that closes the reasoning too ends a part of the turn, and not the turn.
    yield from following.difference(tokenizer.encode(before.partition(thought)[2]))


def _checked_stop_ids(stop_ids: list[int], tokenizer: Tokenizer) -> list[int]:
    for token_id in stop_ids:
        if token_id >= len(tokenizer):
            raise SetupError(f"--stop-id {token_id} is beyond the last id, {len(tokenizer) - 1}.")
    return stop_ids


def _sources(
    checkpoint: Checkpoint, settings: ProfileSettings, override: ChosenTemplate | None
) -> dict[str, str]:
    """Return the small files and the overrides that a revision is made from."""
    sources = {}
    more = ("*sentence_*.json", "*processor_config.json", "chat_template.json")
    found = [path.name for pattern in more for path in checkpoint.folder.glob(pattern)]
    for name in (*_SOURCE_FILES, *found):
        if (path := checkpoint.folder / name).exists():
            sources[name] = digest(path.read_bytes())
    return sources | _override_sources(settings, override)


def _override_sources(settings: ProfileSettings, override: ChosenTemplate | None) -> dict[str, str]:
    sources = {}
    if override:
        sources["--chat-template"] = digest([override.source, override.stops])
    if settings.tool_format:
        sources["--tool-format"] = settings.tool_format
    if settings.stop_id:
        sources["--stop-id"] = ",".join(map(str, sorted(set(settings.stop_id))))
    return sources
