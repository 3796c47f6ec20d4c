"""What a sequence may need of a worker, beyond generating from token ids.

A worker states its features, and a gateway sends it only the sequences that it can serve.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from corral.protocol.wire import Submit

# A vLLM server takes 1,024, and the remote engine needs some of those for itself.
_LARGE_LOGIT_BIAS = 900


@dataclass(frozen=True)
class Feature:
    """One thing that a worker may be unable to do."""

    description: str
    """Completes "No worker can"."""
    is_needed: Callable[[Submit], object]


FEATURES = {
    "adapters": Feature("apply a LoRA adapter", lambda submit: submit.adapter),
    "images": Feature("take images", lambda submit: submit.images),
    "grammar": Feature("enforce a constraint", lambda submit: submit.grammar),
    "seed": Feature(
        "sample with a seed",
        lambda submit: submit.sampling.seed is not None and submit.sampling.temperature,
    ),
    "logprobs": Feature(
        "report log-probabilities",
        lambda submit: submit.logprobs is not None or submit.score_from is not None,
    ),
    "min_p": Feature(
        "apply min_p", lambda submit: submit.sampling.min_p and submit.sampling.temperature
    ),
    "cutoffs": Feature(
        "sample with the checkpoint's typical_p, top_h, epsilon_cutoff or eta_cutoff",
        lambda submit: submit.sampling.cutoffs and not submit.sampling.is_greedy,
    ),
    "logit_bias": Feature(
        "apply logit_bias, or the checkpoint's rules for tokens",
        lambda submit: submit.sampling.logit_bias or submit.sampling.rules,
    ),
    "large_logit_bias": Feature(
        f"apply more than {_LARGE_LOGIT_BIAS} entries of logit_bias and suppress_tokens",
        lambda submit: len(submit.sampling.logit_bias) > _LARGE_LOGIT_BIAS,
    ),
    "continued_penalties": Feature(
        "apply presence_penalty or frequency_penalty with a constraint, min_tokens or a resume",
        lambda submit: (
            (submit.sampling.presence_penalty or submit.sampling.frequency_penalty)
            and (submit.grammar or submit.sampling.min_tokens or submit.resume_ids)
        ),
    ),
    "mixed_penalties": Feature(
        "apply repetition_penalty together with presence_penalty or frequency_penalty",
        lambda submit: (
            submit.sampling.repetition_penalty != 1
            and (submit.sampling.presence_penalty or submit.sampling.frequency_penalty)
        ),
    ),
}

STANDARD_FEATURES = tuple(name for name in FEATURES if name not in ("adapters", "images"))
"""Those that an engine has unless it says otherwise."""


def missing_feature(submit: Submit, features: Collection[str]) -> str | None:
    """Describe the first thing that a sequence needs and these features lack, if there is one."""
    for name, feature in FEATURES.items():
        if name not in features and feature.is_needed(submit):
            return feature.description
    return None
