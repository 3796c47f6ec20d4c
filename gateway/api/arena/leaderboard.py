"""Ranks the revisions that have votes, under the names by which people know them now."""

from collections import Counter
from collections.abc import Callable, Mapping

from corral.gateway.api.arena.battles import Contestant, Winner
from corral.gateway.api.arena.ratings import Rating, rate


class Standing(Rating):
    system_fingerprint: str | None
    """Null for votes from before Corral kept it."""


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
