"""Draws two runs side by side, up to a few steps after they part."""

import math
from collections.abc import Callable
from typing import Any

from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from distdebug.diffing.comparison import Comparison
from distdebug.diffing.pairs import Pair
from distdebug.diffing.runs import Step
from distdebug.text.controls import visible
from distdebug.text.words import shorten
from distdebug.views.figure import RANK_COLOURS

_MOST_STEPS, _BEFORE, _AFTER, _MOST_LABELS = 24, 4, 4, 16
_ALARM = "#d32f2f"
_CELLS = {"not compared": "#dcdcdc", "equal": "#8fd3bd", "differs": "#f3cf8b", "the finding": _ALARM}
_ROWS: dict[str, Callable[[Pair], object]] = {
    "weights": lambda pair: pair.weights,
    "data": lambda pair: any(a.inputs != b.inputs for a, b in pair.forwards),
    "rng": lambda pair: any(
        b.generators.get(name, state) != state for a, b in pair.forwards[:1] for name, state in a.generators.items()
    ),
    "lr": lambda pair: pair.rates,
    "optimizer": lambda pair: pair.states or pair.settings,
    "gradients": lambda pair: pair.gradients,
}


def draw(result: Comparison) -> Any:
    updates = _shown(result)
    figure = Figure(figsize=(10, 6.2), layout="constrained")
    (losses, rates), (things, parameters) = figure.subplots(2, 2, sharex=True, height_ratios=[2, 3])
    _draw_runs(losses, result, updates, "Loss, as the mean over the ranks", lambda step: step.loss)
    _draw_runs(rates, result, updates, "Learning rate", lambda step: next(iter(step.event.rates), None))
    losses.legend(frameon=False, fontsize=8, labelcolor="black")
    _draw_things(things, result, updates)
    _draw_parameters(parameters, result, updates)
    ticks = range(0, len(updates), math.ceil(len(updates) / 12))
    for axes in (losses, rates, things, parameters):
        axes.set_facecolor("white")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#bbbbbb")
        axes.tick_params(labelsize=8, color="#bbbbbb", labelcolor="black")
        if result.parted in updates:
            axes.axvline(updates.index(result.parted) - 0.5, color=_ALARM, lw=1.2)
    for axes in (things, parameters):
        axes.set_xticks(ticks, [result.alignment.first.number(updates[each]) for each in ticks])
        axes.set_xlabel(f"step of {result.alignment.first.name}", fontsize=8, color="black")
    return figure


def _shown(result: Comparison) -> list[int]:
    alignment = result.alignment
    earlier, compared = [it for it in alignment.first.steps if it <= alignment.offset][-_BEFORE:], list(alignment.steps)
    if result.parted is None:
        return [*earlier, *compared][:_MOST_STEPS]
    return [*earlier, *compared[: compared.index(result.parted) + 1 + _AFTER]][-_MOST_STEPS:]


def _title(axes: Any, text: str) -> None:
    axes.set_title(text, fontsize=9, loc="left", color="black")


def _draw_runs(
    axes: Any, result: Comparison, updates: list[int], title: str, value: Callable[[Step], float | None]
) -> None:
    alignment = result.alignment
    styles: tuple[dict[str, Any], ...] = ({"marker": "o", "ms": 7, "mfc": "white"}, {"marker": ".", "ls": "--"})
    runs = ((alignment.first, 0), (alignment.second, alignment.offset))
    for (run, offset), style, colour in zip(runs, styles, RANK_COLOURS, strict=False):
        values = ([value(step) for step in run.steps.get(update - offset, {}).values()] for update in updates)
        means = [sum(filter(None, each)) / len(each) if each and None not in each else math.nan for each in values]
        axes.plot(means, color=colour, lw=1.2, label=run.name, **style)
    _title(axes, title)


def _draw_things(axes: Any, result: Comparison, updates: list[int]) -> None:
    def cell(name: str, update: int) -> int:
        pairs = result.alignment.steps.get(update, {}).values()
        if update == result.parted and any(finding.differs == name for finding in result.findings):
            return 3
        pairs_seen = [pair for pair in pairs if pair.forwards or name not in ("data", "rng")]
        return 1 + any(map(_ROWS[name], pairs_seen)) if pairs_seen else 0

    cells = [[cell(name, update) for update in updates] for name in _ROWS]
    colours = ListedColormap(list(_CELLS.values()))
    edges = [each - 0.5 for each in range(len(updates) + 1)], [each - 0.5 for each in range(len(_ROWS) + 1)]
    axes.pcolormesh(*edges, cells, cmap=colours, vmin=0, vmax=3, edgecolors="white", lw=1)
    axes.set_yticks(range(len(_ROWS)), list(_ROWS))
    axes.invert_yaxis()
    legend = [Patch(color=colour, label=name) for name, colour in _CELLS.items()]
    axes.figure.legend(handles=legend, loc="outside lower left", ncols=4, frameon=False, fontsize=8, labelcolor="black")
    _title(axes, "What is equal on every rank")


def _draw_parameters(axes: Any, result: Comparison, updates: list[int]) -> None:
    errors: dict[str, list[float]] = {}
    for column, update in enumerate(updates):
        for pair in result.alignment.steps.get(update, {}).values():
            for name, error in pair.errors.items():
                row = errors.setdefault(name, [math.nan] * len(updates))
                row[column] = max(error, 1e-8, 0 if math.isnan(row[column]) else row[column])
    _title(axes, "How far each gradient's norm differs")
    if errors:
        axes.imshow([[1] * len(updates)] * len(errors), cmap=ListedColormap([_CELLS["not compared"]]), aspect="auto")
        image = axes.imshow(list(errors.values()), norm=LogNorm(1e-8, 1), cmap="Reds", aspect="auto")
        axes.figure.colorbar(image, ax=axes).ax.tick_params(labelsize=8, labelcolor="black")
        names, ticks = list(errors), range(0, len(errors), math.ceil(len(errors) / _MOST_LABELS))
        axes.set_yticks(ticks, [shorten(visible(names[each])[::-1], 28)[::-1] for each in ticks], parse_math=False)
