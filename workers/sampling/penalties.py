"""Applies grammars, biases, penalties, `min_tokens` and rare cutoffs to a batch of logits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.workers.sampling.cutoffs import cut_off
from corral.workers.sampling.history import TokenHistory, apply_only_at_first, next_biases
from corral.workers.sampling.transfer import upload

Rows = Mapping[int, TokenHistory[Any]]
"""Some rows of a batch of logits, each with its sequence."""


def penalize(logits: Tensor, rows: Rows) -> None:
    """Change each of these rows by its own settings, in place."""
    _apply_bitmasks(logits, rows)
    penalized = {row: each for row, each in rows.items() if each.is_penalized}
    _add_biases(logits, penalized)
    _apply_rules(logits, penalized)
    _penalize_repetition(logits, penalized)
    _penalize_presence_and_frequency(logits, penalized)
    _forbid_early_stops(logits, penalized)
    for row, each in penalized.items():
        sampling = each.submit.sampling
        if sampling.cutoffs and not sampling.is_greedy:
            cut_off(logits[row], sampling, sampling.cutoffs)


def _apply_bitmasks(logits: Tensor, rows: Rows) -> None:
    masks = {row: each.bitmask for row, each in rows.items() if each.bitmask is not None}
    if not masks:
        return
    device, size = logits.device, logits.shape[1]
    octets = upload(np.stack(list(masks.values())).view(np.uint8), device, torch.uint8)
    bits = upload([1 << place for place in range(8)], device, torch.uint8)
    ruled_out = (octets[:, :, None] & bits).flatten(1)[:, :size] == 0
    index = upload(list(masks), device, torch.int64)
    logits.index_copy_(0, index, logits.index_select(0, index).masked_fill_(ruled_out, -torch.inf))


def _add_biases(logits: Tensor, rows: Rows) -> None:
    if biases := {row: it.logit_bias for row, it in rows.items() if it.submit.sampling.logit_bias}:
        places = _places(logits, {row: ids for row, (ids, _) in biases.items()})
        amounts = np.concatenate([values for _, values in biases.values()])
        logits.put_(places, logits.take(places) + upload(amounts, logits.device, logits.dtype))


def _apply_rules(logits: Tensor, rows: Rows) -> None:
    """Add the biases of a checkpoint's rules. Tokens that lie on a GPU are read back for this."""
    biases = {}
    for row, each in rows.items():
        rules = each.submit.sampling.rules
        if rules and not (each.generated and apply_only_at_first(rules)):
            tokens = _as_tensor(each.tokens).cpu().numpy()
            biases[row] = next_biases(rules, tokens, len(each.submit.prompt_ids), logits.shape[1])
    amounts = [bias for own in biases.values() for bias in own.values()]
    if amounts:
        places = _places(logits, {row: list(own) for row, own in biases.items()})
        logits.put_(places, logits.take(places) + upload(amounts, logits.device, logits.dtype))


def _penalize_repetition(logits: Tensor, rows: Rows) -> None:
    penalties = {row: it.submit.sampling.repetition_penalty for row, it in rows.items()}
    if seen := {row: it.tokens for row, it in rows.items() if penalties[row] != 1}:
        places = _places(logits, seen)
        values, penalty = logits.take(places), _at_places(logits, penalties, places)
        logits.put_(places, torch.where(values < 0, values * penalty, values / penalty))


def _penalize_presence_and_frequency(logits: Tensor, rows: Rows) -> None:
    presence = {row: it.submit.sampling.presence_penalty for row, it in rows.items()}
    frequency = {row: it.submit.sampling.frequency_penalty for row, it in rows.items()}
    answers = {
        row: it.tokens[-it.generated :]
        for row, it in rows.items()
        if it.generated and (presence[row] or frequency[row])
    }
    if answers:
        # `unique` would count them too, but its result's size makes the host wait for the device.
        places = _places(logits, answers).sort().values
        counts = torch.searchsorted(places, places, right=True) - torch.searchsorted(places, places)
        penalty = _at_places(logits, presence, places)
        penalty += _at_places(logits, frequency, places) * counts
        logits.put_(places, logits.take(places) - penalty)


def _forbid_early_stops(logits: Tensor, rows: Rows) -> None:
    stops = {
        row: [stop for stop in it.submit.stop_ids if stop < logits.shape[1]]
        for row, it in rows.items()
        if not it.may_stop
    }
    if stops:
        places = _places(logits, stops)
        logits.put_(places, logits.new_full(places.shape, -torch.inf))


def _places(logits: Tensor, ids_by_row: dict[int, Any]) -> Tensor:
    """Return where each row's token ids lie in the flattened logits."""
    device, size = logits.device, logits.shape[1]
    ids = torch.cat([_as_tensor(each) for each in ids_by_row.values()])
    starts = upload([row * size for row in ids_by_row], device, torch.int64)
    lengths = upload([len(each) for each in ids_by_row.values()], device, torch.int64)
    offsets = starts.repeat_interleave(lengths, output_size=len(ids))
    return upload(ids, device, torch.int64) + offsets


def _as_tensor(ids: Any) -> Tensor:
    # numpy copies an `array` whole, where torch would take it number by number.
    return ids.long() if isinstance(ids, Tensor) else torch.from_numpy(np.array(ids, np.int64))


def _at_places(logits: Tensor, by_row: dict[int, float], places: Tensor) -> Tensor:
    """Return, for each place, its row's value."""
    values = [by_row.get(row, 0) for row in range(len(logits))]
    return upload(values, logits.device, logits.dtype)[places // logits.shape[1]]
