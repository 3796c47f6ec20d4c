"""The rules by which Whisper's timestamps may follow each other."""

import torch
from torch import Tensor

from corral.protocol.profile import SpeechTokens


def forbid_misplaced(logits: Tensor, answer: list[int], tokens: SpeechTokens) -> None:
    """Rule out, in one row, what would break the form `<start> text <end> <start> text <end>`."""
    zero = tokens.no_timestamps + 1
    logits[tokens.no_timestamps] = -torch.inf
    if not answer:
        logits[:zero] = -torch.inf
        if tokens.max_first_timestamp is not None:
            logits[zero + tokens.max_first_timestamp + 1 :] = -torch.inf
        return
    latest = max(answer)
    if answer[-1] < zero:  # Within a segment, which must end after its start.
        logits[zero : latest + 1] = -torch.inf
    elif len(answer) == 1 or answer[-2] >= zero:  # A segment has just started.
        logits[zero:] = -torch.inf
    else:  # One has just ended.
        logits[: tokens.end] = -torch.inf
        logits[zero:latest] = -torch.inf


def prefer_timestamp(logits: Tensor, tokens: SpeechTokens) -> None:
    """Leave a row only its timestamps, if they are together likelier than any other token."""
    zero = tokens.no_timestamps + 1
    others = logits[:zero]
    is_due = logits[zero:].logsumexp(0) > others.amax()
    others += torch.where(is_due, -torch.inf, 0.0)
