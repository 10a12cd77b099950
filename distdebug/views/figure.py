"""The timeline as a matplotlib figure. It does not use pyplot, so it can be drawn from any thread."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from distdebug.views.timeline import PHASES, Window
from distdebug.words import shorten

# Okabe and Ito's colour-blind-safe palette. widgets/shared.css has the same colours.
RANK_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#c9bb1c", "#888888")
PHASE_COLOURS = {"data": "#56b4e9", "forward": "#0072b2", "backward": "#e69f00", "optimizer": "#009e73"}
PHASE_COLOURS |= {"wait": "#999999", "span": "#cc79a7"}


def draw(window: Window) -> Any:
    heights = [min(0.3 * len(window.lanes), 6) + 0.2, *[0.7] * len(window.tracks)]
    figure = Figure(
        figsize=(10, sum(heights) + 1.2 + 0.15 * len(window.notes)), facecolor="white", layout="constrained"
    )
    lanes, *below = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for rank, lane in enumerate(window.lanes):
        for kind, colour in PHASE_COLOURS.items():
            bars = [(segment.start, segment.end - segment.start) for segment in lane if segment.kind == kind]
            lanes.broken_barh(bars, (rank - 0.45, 0.15) if kind == "span" else (rank - 0.28, 0.68), color=colour, lw=0)
    ticks = range(0, len(window.lanes), math.ceil(len(window.lanes) / 16))
    lanes.set_yticks(ticks, [f"rank {rank}" for rank in ticks])
    lanes.set(xlim=(window.start, window.end), ylim=(len(window.lanes) - 0.5, -0.5))
    legend = [Patch(color=PHASE_COLOURS[kind], label=name) for kind, name in PHASES.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False, fontsize=9)
    for t, summary in window.marks:
        lanes.axvline(t, color="#d32f2f", lw=1.5)
        lanes.set_title(shorten(summary, 120), color="#d32f2f", fontsize=9, loc="right", parse_math=False)
    for axes, track in zip(below, window.tracks, strict=True):
        axes.set_title(
            f"{track.title} ({track.unit}){': not available' * track.missing}", fontsize=9, loc="left", pad=2
        )
        for series in track.series:
            colour = "#444444" if series.rank is None else RANK_COLOURS[series.rank % len(RANK_COLOURS)]
            values = [math.nan if value is None else value for _, value in series.points]
            axes.plot([t for t, _ in series.points], values, color=colour, lw=1.2, marker=".", ms=2)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    for axes in (lanes, *below):
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    below[-1].set_xlabel("\n".join(["seconds", *window.notes]), fontsize=9)
    return figure
