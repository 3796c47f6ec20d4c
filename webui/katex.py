"""Finds the KaTeX that Gradio ships. Its file names are the one private thing that we use."""

from importlib.resources import files
from pathlib import Path

_ASSETS = Path(str(files("gradio"))) / "templates/frontend/assets"


def katex_tags() -> str:
    """Return the tags that tell `answer.js` where KaTeX is. Without it, a formula stays TeX."""
    return "".join(
        f'<meta name="katex{path.suffix}" content="assets/{path.name}">'
        for pattern in ("katex-*.js", "katex-*.css")
        for path in _ASSETS.glob(pattern)
    )
