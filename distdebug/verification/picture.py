"""Draws how far each parameter is from the reference's, step by step."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure

from distdebug.diagnose.reference import Compared, Gaps
from distdebug.text.controls import visible
from distdebug.text.words import shorten

_SMALLEST, _LARGEST = 1e-7, 1.0
_MOST_LABELS = 40
_MOST_NUMBERS = 8
"""With more columns than this, the cells have no room for their numbers."""


def draw(steps: Sequence[Compared]) -> Any:
    first = steps[0]
    names = list(dict.fromkeys(name for step in steps for name in step.own.parameters))
    tall = 1.5 + 0.2 * min(max(len(names), 5), _MOST_LABELS)
    figure = Figure(figsize=(10, tall), facecolor="white", layout="constrained")
    left, right, rates = figure.subplots(1, 3, width_ratios=(3, 3, 2))
    norm, tolerance = LogNorm(_SMALLEST, _LARGEST, clip=True), max(step.tolerance for step in steps)
    edge = float(norm(tolerance))
    colours = [(0, "#f7fbff"), (edge, "#9ecae1"), (edge + 1e-6, "#fdd9a0"), (1, "#d55e00")]
    scale = {"cmap": LinearSegmentedColormap.from_list("error", colours).with_extremes(bad="#dddddd"), "norm": norm}
    whole = first.feeding == "whole"
    _errors(left, steps, names, lambda step: step.unclipped if step.unclipped.differing else step.gradients, scale)
    image = _errors(right, steps, names, lambda step: step.updates, scale)
    left.set_title("Gradient, against one batch" if whole else "Gradient", fontsize=10)
    right.set_title("Update, from the job's gradient", fontsize=10)
    shown = range(0, len(names), -(-len(names) // _MOST_LABELS))
    labels = [shorten(visible(first.label(names[row])), 44) for row in shown]
    left.set_yticks(shown, labels, fontsize=8, parse_math=False)
    bar = figure.colorbar(image, ax=right, fraction=0.06)
    bar.set_label(f"relative error (blue is rounding, up to {tolerance:g})" if tall > 3.5 else "relative error", size=8)
    bar.ax.tick_params(labelsize=8)
    _rates(rates, [step for step in steps if step.own.optimizer == first.own.optimizer and step.rates()])
    return figure


def _errors(
    axes: Any, steps: Sequence[Compared], names: list[str], of: Callable[[Compared], Gaps], scale: dict[str, Any]
) -> Any:
    """Draw a row for each parameter, in the model's order, and a column for each step."""
    numbers = sorted({step.own.number for step in steps})
    errors = {(name, step.own.number): gap.error() for step in steps for name, gap in of(step).by_name.items()}
    grid = [[max(errors.get((name, number), float("nan")), _SMALLEST) for number in numbers] for name in names]
    image = axes.imshow(grid, aspect="auto", interpolation="nearest", **scale)
    for (name, number), error in errors.items() if len(names) <= _MOST_LABELS and len(numbers) <= _MOST_NUMBERS else ():
        text = f"{error:.0e}" if error < 1e-3 else f"{error:.1%}" if error < 100 else "> 100 times"
        axes.text(numbers.index(number), names.index(name), text if error else "0", ha="center", va="center", size=7)
    every = -(-len(numbers) // _MOST_NUMBERS)
    axes.set_xticks(range(0, len(numbers), every), numbers[::every], fontsize=8)
    axes.set_yticks([])
    axes.set_xlabel("step", fontsize=8)
    return image


def _rates(axes: Any, steps: Sequence[Compared]) -> None:
    numbers = [step.own.number for step in steps]
    axes.plot(numbers, [step.rates()[0][1] for step in steps], "o-", color="#0072b2", label="one process")
    axes.plot(numbers, [step.rates()[0][0] for step in steps], "x--", color="#d55e00", label="the job")
    axes.set_title("Learning rate", fontsize=10)
    axes.set_xticks(numbers[:: -(-len(numbers) // _MOST_NUMBERS) or 1])
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=8, frameon=False)
