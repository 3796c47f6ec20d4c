"""Finds out whether Corral's input gives an embedder's or a reranker's own results.

The gateway tokenizes, so whatever else a model's first module does to a text would be left out.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corral.errors import first_line
from corral.model.encoder import Encoder, Purpose
from corral.model.tokenizer import joined, load_tokenizer
from corral.protocol.profile import Profile
from corral.protocol.wire import Submit
from corral.settings import Limits

_QUERY, _DOCUMENT = "Why Pink?", "It eats shrimp."

Compute = Callable[[list[Submit]], Tensor]


def tasks_of(model: Any, profile: Profile) -> list[str]:
    """Return those of `query` and `document` for which the library's own call gives a vector."""
    tasks = []
    for task in ("query", "document") if profile.kind == "embedding" else ():
        with contextlib.suppress(Exception):  # Each kind of module fails in its own way.
            _own_result(model, profile, Purpose(task=task))
            tasks.append(task)
    return tasks


def problem_in_trial(
    model: Any, profile: Profile, tasks: list[str], compute: Compute
) -> str | None:
    """Compare `compute` with the library's own call. Return how they differ, or None."""
    encoder = Encoder(profile)
    if profile.template_origin != "checkpoint" and encoder.has_template:
        if "message" not in model[0].modality_config:
            return "it has no chat template for --chat-template to replace"
        model.processor.chat_template = profile.chat_template
    for task in (None, *tasks):
        purpose = encoder.purpose(task=task)
        submit = _submit(encoder, profile, purpose)
        lengths = [profile.context_length, profile.encoder.task_lengths.get(purpose.task or "")]
        if any(length and length < len(submit.prompt_ids) for length in lengths):
            continue  # The library would cut it.
        try:
            expected = _own_result(model, profile, purpose).float().cpu().flatten()
            actual = compute([submit])[0, : profile.encoder.truncate_dim].float()
        except Exception as error:  # Each kind of module fails in its own way.
            return f"it fails on a {purpose.task or 'plain text'} ({first_line(error)})"
        if profile.kind == "rerank" and len(expected) != 1:
            return "it gives several scores for a pair"
        tolerance = 1e-3 if model.dtype == torch.float32 else 3e-2
        if actual.shape != expected.shape or (actual - expected).norm() > (
            tolerance * expected.norm().clamp(min=1)
        ):
            return "sentence-transformers prepares its input in a way that Corral does not"
    return None


def _submit(encoder: Encoder, profile: Profile, purpose: Purpose) -> Submit:
    if profile.kind == "embedding" or encoder.has_template:
        texts = [_QUERY] if profile.kind == "embedding" else [_QUERY, _DOCUMENT]
        ids = joined(encoder.parts(texts, purpose, Limits()))
        second = len(ids)
    else:
        query = joined(encoder.text_parts(purpose.prompt + _QUERY))
        document = joined(encoder.text_parts(_DOCUMENT))
        ids, second = load_tokenizer(profile.tokenizer).pair_format.join(query, document)
    prompt_length = encoder.prompt_length(purpose)
    return Submit(ids, 0, second_segment=second, prompt_length=prompt_length, task=purpose.task)


def _own_result(model: Any, profile: Profile, purpose: Purpose) -> Any:
    tokenizer = model.tokenizer
    if getattr(tokenizer, "pad_token", "") is None:  # The library pads even one text.
        tokenizer.pad_token = tokenizer.eos_token
    options = {"convert_to_tensor": True, "show_progress_bar": False}
    if profile.kind == "rerank":
        return model.predict([(_QUERY, _DOCUMENT)], activation_fn=torch.nn.Identity(), **options)
    encode = getattr(model, f"encode_{purpose.task}" if purpose.task else "encode")
    return encode([_QUERY], **options)
