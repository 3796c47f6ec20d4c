"""Rates models from votes with the Bradley-Terry model, and ranks them under today's names."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from corral.gateway.api.arena.battles import Contestant, Winner

# Elo's scale: the mean is 1000, and a lead of 400 means odds of ten to one.
_MEAN, _POINTS = 1000, 400 / math.log(10)
# Without a prior, a model that has never lost would have an infinite rating.
_PRIOR_DEVIATION = 400 / _POINTS
_DEVIATIONS_FOR_95_PERCENT = 1.96
_MAX_STEPS = 100

Matrix = NDArray[np.float64]


class Rating(TypedDict):
    model: str
    rating: float
    lower: float
    """The ends of the rating's 95% interval."""
    upper: float
    wins: int
    losses: int
    ties: int


class Standing(Rating):
    system_fingerprint: str | None
    """Null for votes from before Corral kept it."""


def rate(votes: Mapping[tuple[str, str, Winner], int]) -> list[Rating]:
    """Return the rating of each model that has votes, best first. A tie is half a win for both."""
    models = sorted({model for a, b, _ in votes for model in (a, b)})
    if not models:
        return []
    wins, ties = np.zeros((2, len(models), len(models)))
    for (a, b, winner), count in votes.items():
        pair = models.index(a), models.index(b)
        if winner in ("a", "b"):
            wins[pair if winner == "a" else pair[::-1]] += count
        else:
            ties[pair] += count
            ties[pair[::-1]] += count
    strengths, deviations = _fit(wins + ties / 2)
    centres = _MEAN + _POINTS * strengths
    margins = _DEVIATIONS_FOR_95_PERCENT * _POINTS * deviations
    ratings = [
        Rating(
            model=model,
            rating=float(centres[at]),
            lower=float(centres[at] - margins[at]),
            upper=float(centres[at] + margins[at]),
            wins=int(wins[at].sum()),
            losses=int(wins[:, at].sum()),
            ties=int(ties[at].sum()),
        )
        for at, model in enumerate(models)
    ]
    return sorted(ratings, key=lambda rating: -rating["rating"])


def _fit(wins: Matrix) -> tuple[Matrix, Matrix]:
    """Return the likeliest strengths and their standard deviations, by Newton's method.

    The deviations come from the curvature there. A bootstrap would call a single vote certain.
    """
    games, strengths = wins + wins.T, np.zeros(len(wins))
    prior = np.eye(len(wins)) / _PRIOR_DEVIATION**2
    for _ in range(_MAX_STEPS):
        chances = 1 / (1 + np.exp(strengths[None, :] - strengths[:, None]))
        weights = games * chances * chances.T
        covariance = np.linalg.inv(np.diag(weights.sum(1)) - weights + prior)
        step = covariance @ ((wins - games * chances).sum(1) - prior @ strengths)
        strengths += step / max(1, np.abs(step).max())  # A long step could overshoot.
        if np.abs(step).max() < 1e-9:
            break
    # Votes say nothing about the mean, so its variance is left out.
    centring = np.eye(len(wins)) - 1 / len(wins)
    return strengths, np.sqrt(np.diag(centring @ covariance @ centring))


def rank(
    votes: Mapping[tuple[Contestant, Contestant, Winner], int],
    served: Mapping[str, str],
    is_shown: Callable[[str], bool],
) -> list[Standing]:
    """Rate the contestants, best first. `served` has the fingerprint of each of today's names."""
    renamed = {each: _renamed(each, served) for a, b, _ in votes for each in (a, b)}
    labels = _labels(set(renamed.values()), served)
    by_label = Counter[tuple[str, str, Winner]]()
    for (a, b, winner), count in votes.items():
        if renamed[a] != renamed[b]:
            by_label[labels[renamed[a]], labels[renamed[b]], winner] += count
    contestants = {label: contestant for contestant, label in labels.items()}
    standings = []
    for rating in rate(by_label):
        contestant = contestants[rating["model"]]
        if is_shown(contestant.name):
            standings.append(Standing(**rating, system_fingerprint=contestant.fingerprint))
    return standings


def _renamed(contestant: Contestant, served: Mapping[str, str]) -> Contestant:
    """Return a contestant under the name that its revision has now, if it has lost its own."""
    names = [name for name, fingerprint in served.items() if fingerprint == contestant.fingerprint]
    if not names or contestant.name in names:
        return contestant
    return contestant._replace(name=min(names))


def _labels(contestants: set[Contestant], served: Mapping[str, str]) -> dict[Contestant, str]:
    """Return each one's name, with its revision added if the name also stands for another."""
    uses = Counter(each.name for each in contestants)
    labels = {}
    for each in contestants:
        if each.name in served and each.fingerprint:
            has_name = served[each.name] == each.fingerprint
        else:
            has_name = uses[each.name] == 1
        labels[each] = each.name if has_name else f"{each.name}@{each.fingerprint or 'earlier'}"
    return labels
