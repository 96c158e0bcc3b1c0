"""Each arm's mean curve, in a band from its lowest to its highest seed."""

import io
from collections.abc import Mapping
from itertools import chain, cycle
from pathlib import Path
from typing import Any

# Okabe and Ito's, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
# Arms that coincide stay visible.
_DASHES = ("solid", "dashed", "dotted")


def styles(result: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    return dict(zip(result["arms"], zip(cycle(_COLOURS), cycle(_DASHES)), strict=False))


def svg_panels(result: Mapping[str, Any]) -> dict[str, bytes]:
    """Without a legend, so that no user's text is in them."""
    from matplotlib.figure import Figure

    panels = {}
    for title in _titles(result):
        figure, file = Figure(figsize=(4.6, 3), layout="constrained"), io.BytesIO()
        _draw(figure.subplots(), result, title)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        panels[title] = file.getvalue()
    return panels


def save_plot(result: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(11, 6), layout="constrained")
    for place, title in enumerate(_titles(result), start=1):
        axes = figure.add_subplot(2, 3, place, title=title)
        _draw(axes, result, title)
    lines = [Line2D([], [], color=colour, linestyle=dash) for colour, dash in styles(result).values()]
    legend = figure.legend(lines, ["arm"] * len(lines), loc="outside upper center", ncols=4, frameon=False)
    for text, arm in zip(legend.get_texts(), result["arms"], strict=True):
        text.set(text=arm, parse_math=False)
    figure.savefig(path, dpi=90)


def _titles(result: Mapping[str, Any]) -> list[str]:
    """A divergence that is 0 throughout has nothing to show."""
    points = {title: list(chain(*bands.values())) for title, bands in result["curves"].items()}
    return [title for title in points if any(p["high"] or "KL" not in title for p in points[title])]


def _draw(axes: Any, result: Mapping[str, Any], title: str) -> None:
    for arm, (colour, dash) in styles(result).items():
        points = result["curves"][title][arm]
        steps, mean, low, high = ([point[key] for point in points] for key in ("step", "mean", "low", "high"))
        axes.plot(steps, mean, color=colour, linestyle=dash, marker="." if len(steps) < 30 else None)
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
