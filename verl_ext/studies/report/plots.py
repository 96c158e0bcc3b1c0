"""Each arm's mean curve, in a band from its lowest to its highest seed."""

import io
from collections.abc import Callable, Mapping
from itertools import chain, cycle
from typing import Any, BinaryIO

from verl_ext.studies.report.sweep_plots import draw_sweep, swept

# Okabe and Ito's, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
# Arms that coincide stay visible.
_DASHES = ("solid", "dashed", "dotted")


def styles(result: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    return dict(zip(result["arms"], zip(cycle(_COLOURS), cycle(_DASHES)), strict=False))


def svg_panels(result: Mapping[str, Any]) -> dict[str, bytes]:
    """Without a legend, so that no user's text is in them."""
    return {title: _svg(_draw, result, title) for title in _titles(result)}


def sweep_panels(result: Mapping[str, Any]) -> dict[str, bytes]:
    return {key: _svg(draw_sweep, result, key) for key in swept(result)}


def save_sweep_plot(result: Mapping[str, Any], file: BinaryIO) -> None:
    from matplotlib.figure import Figure

    keys = swept(result)
    figure = Figure(figsize=(4.6 * len(keys), 3.4), layout="constrained")
    for place, key in enumerate(keys, start=1):
        draw_sweep(figure.add_subplot(1, len(keys), place), result, key)
    figure.savefig(file, format="png", dpi=90)


def _svg(draw: Callable[[Any, Mapping[str, Any], str], None], result: Mapping[str, Any], what: str) -> bytes:
    from matplotlib.figure import Figure

    figure, file = Figure(figsize=(4.6, 3), layout="constrained"), io.BytesIO()
    draw(figure.subplots(), result, what)
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return file.getvalue()


def save_plot(result: Mapping[str, Any], file: BinaryIO) -> None:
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
    figure.savefig(file, format="png", dpi=90)


def _titles(result: Mapping[str, Any]) -> list[str]:
    """A divergence that is 0 throughout has nothing to show."""
    points = {title: list(chain(*bands.values())) for title, bands in result["curves"].items()}
    return [title for title in points if any(p["high"] or "KL" not in title for p in points[title])]


def _draw(axes: Any, result: Mapping[str, Any], title: str) -> None:
    steps = {point["step"] for points in result["curves"][title].values() for point in points}
    (_side_by_side if len(steps) == 1 else _over_steps)(axes, result, title)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _over_steps(axes: Any, result: Mapping[str, Any], title: str) -> None:
    for arm, (colour, dash) in styles(result).items():
        points = result["curves"][title][arm]
        steps, mean, low, high = ([point[key] for point in points] for key in ("step", "mean", "low", "high"))
        axes.plot(steps, mean, color=colour, linestyle=dash, marker="." if len(steps) < 30 else None)
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True)


def _side_by_side(axes: Any, result: Mapping[str, Any], title: str) -> None:
    """At a single step, as where runs validate only at their end, a band would have no width."""
    for place, (arm, (colour, _)) in enumerate(styles(result).items()):
        for point in result["curves"][title][arm]:
            axes.bar(place, point["high"] - point["low"], 0.5, point["low"], color=colour, alpha=0.25)
            axes.plot(place, point["mean"], color=colour, marker="o")
            axes.set_xlabel(f"step {point['step']}")
    axes.set_xticks([])
    axes.use_sticky_edges = False
