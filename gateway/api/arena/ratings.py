"""Rates models from votes, with the Bradley-Terry model."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from corral.gateway.api.arena.battles import Winner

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
