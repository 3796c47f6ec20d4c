"""Draws the arena's leaderboard."""

from typing import Any

from corral.webui import markup


def draw_leaderboard(board: dict[str, Any]) -> str:
    """Return the HTML for a reply of `/arena/leaderboard`."""
    if not (models := board["models"]):
        return markup.remark("There are no votes yet.")
    lowest, highest = min(m["lower"] for m in models), max(m["upper"] for m in models)
    rows = [
        (
            model["model"],
            f"{model['rating']:.0f}",
            f"{model['lower']:.0f} to {model['upper']:.0f}",
            markup.bar(*((model[end] - lowest) / (highest - lowest) for end in ("upper", "lower"))),
            *(model[count] for count in ("wins", "losses", "ties")),
        )
        for model in models
    ]
    headings = ["Model", "Rating", "95% interval", "", "Wins", "Losses", "Ties"]
    return markup.table(headings, rows) + markup.remark(
        f"These are Bradley-Terry ratings from {board['votes']:,} "
        f"{'vote' if board['votes'] == 1 else 'votes'}. A lead of 400 means odds of ten to one. "
        "Where intervals overlap, more votes may change the order."
    )
