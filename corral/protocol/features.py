"""What a sequence may need of a worker, beyond generating from token ids.

A worker states its features, and a gateway sends it only the sequences that it can serve.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from corral.protocol.wire import Submit


@dataclass(frozen=True)
class Feature:
    """One thing that a worker may be unable to do."""

    description: str
    """Completes "No worker can"."""
    is_needed: Callable[[Submit], object]


FEATURES = {
    "adapters": Feature("apply a LoRA adapter", lambda submit: submit.adapter),
    "grammar": Feature("enforce a constraint", lambda submit: submit.grammar),
}

STANDARD_FEATURES = tuple(name for name in FEATURES if name != "adapters")
"""Those of a worker that states none, as the workers of commit 6c0bfc4 do."""


def missing_feature(submit: Submit, features: Collection[str]) -> str | None:
    """Describe the first thing that a sequence needs and these features lack, if there is one."""
    for name, feature in FEATURES.items():
        if name not in features and feature.is_needed(submit):
            return feature.description
    return None
