"""Applies logit biases, penalties and `min_tokens` to a whole batch of logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.workers.sampling.history import History
from corral.workers.sampling.transfer import upload


def penalize(logits: Tensor, histories: Sequence[History[Any]]) -> None:
    """Change each row by its own settings, in place."""
    _add_biases(logits, histories)
    _penalize_repetition(logits, histories)
    _penalize_presence_and_frequency(logits, histories)
    _forbid_early_stops(logits, histories)


def _add_biases(logits: Tensor, histories: Sequence[History[Any]]) -> None:
    biases = {
        row: each.logit_bias
        for row, each in enumerate(histories)
        if each.submit.sampling.logit_bias
    }
    if biases:
        places = _places(logits, {row: ids for row, (ids, _) in biases.items()})
        amounts = np.concatenate([values for _, values in biases.values()])
        logits.view(-1)[places] += upload(amounts, logits.device, logits.dtype)


def _penalize_repetition(logits: Tensor, histories: Sequence[History[Any]]) -> None:
    penalties = [each.submit.sampling.repetition_penalty for each in histories]
    if seen := {row: each.tokens for row, each in enumerate(histories) if penalties[row] != 1}:
        places = _places(logits, seen)
        values, penalty = logits.take(places), _at_places(logits, penalties, places)
        logits.view(-1)[places] = torch.where(values < 0, values * penalty, values / penalty)


def _penalize_presence_and_frequency(logits: Tensor, histories: Sequence[History[Any]]) -> None:
    presence = [each.submit.sampling.presence_penalty for each in histories]
    frequency = [each.submit.sampling.frequency_penalty for each in histories]
    answers = {
        row: each.tokens[-each.generated :]
        for row, each in enumerate(histories)
        if each.generated and (presence[row] or frequency[row])
    }
    if answers:
        places = _places(logits, answers)
        # `unique` would count them too, but its result's size makes the host wait for the device.
        ordered = places.sort().values
        counts = torch.searchsorted(ordered, places, right=True)
        counts -= torch.searchsorted(ordered, places)
        logits.view(-1)[places] -= (
            _at_places(logits, presence, places) + _at_places(logits, frequency, places) * counts
        )


def _forbid_early_stops(logits: Tensor, histories: Sequence[History[Any]]) -> None:
    stops = {
        row: [stop for stop in each.submit.stop_ids if stop < logits.shape[1]]
        for row, each in enumerate(histories)
        if not each.may_stop
    }
    if stops:
        logits.view(-1).index_fill_(0, _places(logits, stops), -torch.inf)


def _places(logits: Tensor, ids_by_row: dict[int, Any]) -> Tensor:
    """Return where each row's token ids lie in the flattened logits."""
    device, size = logits.device, logits.shape[1]
    ids = torch.cat([torch.as_tensor(each, dtype=torch.int64) for each in ids_by_row.values()])
    starts = upload([row * size for row in ids_by_row], device, torch.int64)
    lengths = upload([len(each) for each in ids_by_row.values()], device, torch.int64)
    return upload(ids, device, torch.int64) + starts.repeat_interleave(
        lengths, output_size=len(ids)
    )


def _at_places(logits: Tensor, by_row: list[float], places: Tensor) -> Tensor:
    """Return, for each place, its row's value."""
    return upload(by_row, logits.device, logits.dtype)[places // logits.shape[1]]
