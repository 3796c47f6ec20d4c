"""The README's chart."""

from matplotlib.figure import Figure

COLOURS = ("#9aa3ad", "#e3ad8a", "#c2571a")


def draw(results, servers, path):
    """`results` holds tokens a second by model, workload and server."""
    figure = Figure(figsize=(9, 3.8), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (model, figures) in zip(panels, results.items(), strict=True):
        for shift, server, colour in zip((-0.28, 0, 0.28), servers, COLOURS, strict=True):
            speeds = [row[server] for row in figures.values()]
            places = [index + shift for index in range(len(speeds))]
            bars = axes.barh(places, speeds, height=0.26, color=colour, label=server)
            axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(title=model.rpartition("/")[2], xticks=[], xmargin=0.12)
        axes.set_yticks(range(len(figures)), figures)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[-1].legend(frameon=False, loc="lower right")
    figure.supxlabel("Output tokens a second, on a CPU in float32", fontsize="medium")
    figure.savefig(path)
