"""The README's chart."""

from matplotlib.figure import Figure

COLOURS = ("#9aa3ad", "#e3ad8a", "#c2571a")


def draw(figures, servers, path):
    """`figures` holds tokens a second by workload and server."""
    figure = Figure(figsize=(9, 2.2), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(figures), sharey=True)
    for axes, (workload, speeds) in zip(panels, figures.items(), strict=True):
        bars = axes.barh(servers, [speeds[server] for server in servers], color=COLOURS)
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set_title(workload, fontsize="medium")
        axes.set(xticks=[], xmargin=0.18)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Output tokens a second on two CPU cores, without drafts", fontsize="medium")
    figure.savefig(path)
