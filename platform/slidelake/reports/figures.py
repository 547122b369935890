"""The plots of a study's report."""

import io
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from slidelake.evaluation import censored
from slidelake.reports.page import inline

Painter = Callable[[Axes], None]

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]  # Okabe and Ito's
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # users' names may hold dollar signs
}


def figure(title: str, paint: Painter) -> dict[str, str]:
    with matplotlib.rc_context(_STYLE):
        drawn = Figure(figsize=(3.9, 3.5))
        drawn.suptitle(textwrap.fill(title, 44, max_lines=2), x=0.55, y=0.89, va="bottom", fontsize=10)
        axes = drawn.add_axes((0.18, 0.17, 0.78, 0.70))
        paint(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        drawn.savefig(buffer := io.BytesIO(), format="svg")
    return {"kind": "figure", "text": title, "source": inline(buffer.getvalue(), "svg+xml")}


def roc(curves: dict[str, tuple[np.ndarray, np.ndarray]]) -> Painter:
    """Each curve is who is positive, and the scores."""

    def paint(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], ":", color="grey")
        for label, (positive, scores) in curves.items():
            order = np.argsort(-scores)
            ends = np.append(np.diff(scores[order]) != 0, True)  # ties move together
            x, y = (np.append(0, side[order].cumsum()[ends] / max(1, side.sum())) for side in (~positive, positive))
            axes.plot(x, y, label=textwrap.shorten(label, 40))
        axes.set(xlabel="False positive rate", ylabel="True positive rate")

    return paint


def predicted_against_true(rows: pa.Table) -> Painter:
    def paint(axes: Axes) -> None:
        target = rows["target"].to_numpy()
        axes.plot(*[[target.min(), target.max()]] * 2, ":", color="grey")
        axes.plot(target, rows["prediction"].to_numpy(), "o", markersize=3, alpha=0.5, markeredgewidth=0)
        axes.set(xlabel="True", ylabel="Predicted")

    return paint


def kaplan_meier(rows: pa.Table) -> Painter:
    def paint(axes: Axes) -> None:
        for group in ("low risk", "high risk"):
            if (own := rows["predicted_class"].to_numpy() == group).any():
                time, event = rows["time"].to_numpy()[own], rows["event"].to_numpy()[own]
                times, survival, greenwood = (
                    np.append(start, it)
                    for start, it in zip((0, 1, 0), censored.kaplan_meier(time, event), strict=True)
                )
                (line,) = axes.step(times, survival, where="post", label=f"{group}: {own.sum()}, {event.sum()} events")
                band = censored.survival_interval(survival, greenwood)
                axes.fill_between(times, *band, step="post", color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel="Time", ylabel="Event-free share", ylim=(0, 1.02))

    return paint


def bars(groups: Sequence[str], series: Mapping[str, Sequence[float]], **labels: str) -> Painter:
    def paint(axes: Axes) -> None:
        width = 0.8 / len(series)
        for number, (label, values) in enumerate(series.items()):
            axes.bar(np.arange(len(groups)) + width * (number + 0.5) - 0.4, values, width, label=label)
        axes.set_xticks(range(len(groups)), groups, fontsize=7)
        axes.set(**labels)

    return paint


def lines(steps: Sequence[Any], series: Mapping[str, Sequence[float]], **labels: str) -> Painter:
    def paint(axes: Axes) -> None:
        for label, values in series.items():
            axes.plot(range(len(steps)), values, "o-", markersize=4, label=label)
        axes.set_xticks(range(len(steps)), map(str, steps), fontsize=7)
        axes.set(**labels)

    return paint


def ranks(by_extractor: dict[str, np.ndarray]) -> Painter:
    def paint(axes: Axes) -> None:
        names = sorted(by_extractor, key=lambda name: by_extractor[name].mean())
        means, spreads = ([measure(by_extractor[name]) for name in names] for measure in (np.mean, np.std))
        axes.errorbar(means, range(len(names)), xerr=spreads, fmt="o", capsize=3)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="Rank in each fit: mean ± SD, 1 is best", ylim=(len(names) - 0.5, -0.5))
        axes.set_position((0.34, 0.17, 0.62, 0.70))

    return paint
