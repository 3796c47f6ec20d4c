"""Turns what a request says about thinking into a template's variables and a bound."""

from typing import Any

from corral.gateway.prompt.conversation import Thinking
from corral.gateway.prompt.probing import EFFORTS, Traits

# The tokens of reasoning that an effort allows, where the template has no effort that is as low.
_EFFORT_BUDGETS = {"minimal": 256, "low": 2048, "medium": 8192}


def thinking_variables(thinking: Thinking, traits: Traits) -> dict[str, Any]:
    """Return the template's variables that switch thinking and set its effort."""
    variables = {} if thinking.enabled is None else traits.switched(on=thinking.enabled)
    is_switched_off = thinking.enabled is False and variables
    if thinking.effort and traits.efforts and not is_switched_off:
        variables["reasoning_effort"] = _nearest(thinking.effort, traits.efforts)
    return variables


def reasoning_budget(thinking: Thinking, traits: Traits) -> int | None:
    """Return the most tokens that the reasoning may take, or None for no bound."""
    if thinking.enabled is False and not traits.thinking_switches:
        return 0
    if thinking.budget is not None or thinking.effort in traits.efforts:
        return thinking.budget
    return _EFFORT_BUDGETS.get(thinking.effort or "")


def _nearest(effort: str, taken: tuple[str, ...]) -> str:
    """Return the next effort up that the template takes, or its highest. Unknown ones stay."""
    if effort not in ("none", *EFFORTS):
        return effort
    higher = EFFORTS if effort == "none" else EFFORTS[EFFORTS.index(effort) :]
    return next((each for each in higher if each in taken), taken[-1])
