"""Bradley-Terry ratings, against scikit-learn and against known strengths."""

import math
import random
from collections import Counter

import pytest
from sklearn.linear_model import LogisticRegression

from corral.gateway.api.arena.ratings import rate

TRUE = {"m0": 1200, "m1": 1050, "m2": 950, "m3": 800}


def simulate(count, seed):
    chance, votes = random.Random(seed), Counter()
    for _ in range(count):
        a, b = chance.sample(list(TRUE), 2)
        odds = 10 ** ((TRUE[a] - TRUE[b]) / 400)
        votes[a, b, "a" if chance.random() < odds / (1 + odds) else "b"] += 1
    return votes


def test_the_ratings_are_those_of_a_logistic_regression_with_a_tie_as_half_a_win():
    votes = simulate(60, seed=0) + Counter({("m0", "m3", "tie"): 4, ("m2", "m1", "both_bad"): 3})
    rows, outcomes, weights = [], [], []
    for (a, b, winner), count in votes.items():
        share = {"a": 1, "b": 0}.get(winner, 0.5)
        rows += [[(name == a) - (name == b) for name in TRUE]] * 2
        outcomes += [1, 0]
        weights += [count * share, count * (1 - share)]
    fit = LogisticRegression(C=math.log(10) ** 2, fit_intercept=False, tol=1e-10)
    expected = 1000 + 400 / math.log(10) * fit.fit(rows, outcomes, weights).coef_[0]
    ratings = {each["model"]: each["rating"] for each in rate(votes)}
    assert ratings == pytest.approx(dict(zip(TRUE, expected, strict=True)), abs=0.01)


def test_95_of_100_intervals_hold_the_true_rating():
    ratings = [each for seed in range(500) for each in rate(simulate(200, seed))]
    held = sum(each["lower"] < TRUE[each["model"]] < each["upper"] for each in ratings)
    assert held / len(ratings) == pytest.approx(0.95, abs=0.015)


def test_one_vote_decides_nothing_and_a_million_wins_stay_finite():
    winner, loser = rate({("x", "y", "a"): 1})
    assert winner["lower"] < loser["rating"] < winner["rating"] < loser["upper"]
    chain = rate({("x", "y", "a"): 10**6, ("y", "z", "a"): 10**6, ("p", "q", "tie"): 1})
    assert [chain[0]["model"], chain[-1]["model"]] == ["x", "z"]
    assert all(math.isfinite(each["lower"] + each["upper"]) for each in chain)
