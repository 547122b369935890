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

from slidelake.reports.html import inline
from slidelake.tasks.metrics import censored

Painter = Callable[[Axes], None]
Ranking = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Of one fold's patients: who is positive, their scores, and their importance."""

_MOST_DRAWN_DOTS = 2000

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


def figure(title: str, paint: Painter, *, stating: str = "") -> dict[str, str]:
    """`stating` gives the numbers that it shows, below the title."""
    with matplotlib.rc_context(_STYLE):
        drawn = Figure(figsize=(3.9, 3.7))
        drawn.suptitle(textwrap.fill(title, 44, max_lines=2), x=0.55, y=0.9, va="bottom", fontsize=10)
        axes = drawn.add_axes((0.18, 0.16, 0.78, 0.67))
        axes.set_title(stating, fontsize=8)
        paint(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        drawn.savefig(buffer := io.BytesIO(), format="svg", dpi=200)
    return {
        "kind": "figure",
        "text": f"{title}: {stating}" if stating else title,
        "source": inline(buffer.getvalue(), "svg+xml"),
    }


def roc(curves: Sequence[tuple[str, Sequence[Ranking]]]) -> Painter:
    """Each curve is the mean of its folds' true positive rates, so its area is the mean of theirs."""

    def paint(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], ":", color="grey")
        for label, rankings in curves:
            if len(curves) > len(_COLOURS):  # a legend could not tell them apart
                axes.plot(*_mean_curve(rankings), color=_COLOURS[0], alpha=0.4, linewidth=1)
            else:
                axes.plot(*_mean_curve(rankings), label=label.lstrip("_"))  # Matplotlib hides a label that starts so
        axes.set(xlabel="False positive rate", ylabel="True positive rate")

    return paint


def _mean_curve(rankings: Sequence[Ranking]) -> tuple[np.ndarray, np.ndarray]:
    """Folds are weighted by their patients. Those that lack a class have no curve."""
    curves, sizes = [], []
    for positive, scores, importance in rankings:
        levels = np.unique(-scores, return_inverse=True)[1]  # ties move together
        misses, hits = (np.append(0, np.bincount(levels, importance * side).cumsum()) for side in (~positive, positive))
        if misses[-1] and hits[-1]:
            curves.append((misses / misses[-1], hits / hits[-1]))
            sizes.append(len(scores))
    if not curves:
        return np.empty(0), np.empty(0)
    # A curve may rise straight up at any of its corners, so each is taken from just before it and from just after.
    corners = np.unique(np.concatenate([x for x, _ in curves]).round(9))
    at = np.column_stack([corners - 1e-9, corners + 1e-9]).ravel()
    return at.clip(0, 1), np.average([np.interp(at, x, y) for x, y in curves], axis=0, weights=sizes)


def predicted_against_true(rows: pa.Table, seeds: int) -> Painter:
    def paint(axes: Axes) -> None:
        target, prediction = rows["target"].to_numpy(), rows["prediction"].to_numpy()
        axes.plot(*[[target.min(), target.max()]] * 2, ":", color="grey")
        dots = {"markersize": 3, "alpha": max(0.1, 0.5 / seeds**0.5), "markeredgewidth": 0}
        axes.plot(target, prediction, "o", rasterized=len(rows) > _MOST_DRAWN_DOTS, **dots)
        axes.set(xlabel="True", ylabel="Predicted" + (f", with each of {seeds} seeds" if seeds > 1 else ""))

    return paint


def kaplan_meier(rows: pa.Table, repeats: float) -> Painter:
    """With several seeds a patient has `repeats` rows, which may be in either group and count as one between them."""

    def paint(axes: Axes) -> None:
        for group in ("low risk", "high risk"):
            if (own := rows["predicted_class"].to_numpy() == group).any():
                time, event = rows["time"].to_numpy()[own], rows["event"].to_numpy()[own]
                times, survival, greenwood = (
                    np.append(start, values)
                    for start, values in zip((0, 1, 0), censored.kaplan_meier(time, event), strict=True)
                )
                label = f"{group}: {own.sum() / repeats:,.0f}, with {event.sum() / repeats:,.0f} events"
                (line,) = axes.step(times, survival, where="post", label=label)
                band = censored.survival_interval(survival, greenwood * repeats)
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
        axes.set_position((0.34, 0.16, 0.62, 0.67))

    return paint
