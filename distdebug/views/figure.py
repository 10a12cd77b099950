"""The timeline as a matplotlib figure, made without pyplot so that any thread can draw it."""

import base64
import io
import math
import textwrap
from itertools import accumulate
from typing import Any

from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from distdebug.recording.phase_totals import SUMMED
from distdebug.text.controls import visible
from distdebug.text.words import shorten
from distdebug.views.timeline_data import PHASES, Segment, Window
from distdebug.views.tracks import Track

# Okabe and Ito's colour-blind-safe palette. widgets/static/style.css has the same colours.
RANK_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#c9bb1c", "#888888")
PHASE_COLOURS = {"data": "#56b4e9", "forward": "#0072b2", "backward": "#e69f00", "optimizer": "#009e73"}
PHASE_COLOURS |= {"wait": "#c4c4c4", "other": "#dccf8f", "span": "#cc79a7"}
_LABELLED = 0.013
"""The share of the window that a microbatch needs for its name to fit."""
_ALARM = "#d32f2f"
_ABOVE, _BETWEEN, _TRACK = 0.55, 0.3, 0.5  # inches


def draw(window: Window) -> Any:
    notes = [line for note in window.notes for line in textwrap.wrap(visible(note), 140)]
    heights = [min(0.32 * len(window.lanes), 5.5), *[_TRACK] * len(window.tracks)]
    below = 0.5 + 0.16 * len(notes)
    tall = _ABOVE + sum(heights) + _BETWEEN * len(window.tracks) + below
    figure = Figure(figsize=(10, tall), facecolor="white")
    # Placed by hand, because a layout engine draws everything twice.
    margins = {"left": 0.075, "right": 0.98, "top": 1 - _ABOVE / tall, "bottom": below / tall}
    margins["hspace"] = _BETWEEN * len(heights) / sum(heights)
    grid = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False, gridspec_kw=margins)
    lanes, *rest = grid[:, 0]
    _draw_lanes(lanes, window)
    for axes, track in zip(rest, window.tracks, strict=True):
        _draw_track(axes, track)
    for axes in (lanes, *rest):
        axes.set_facecolor("white")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#bbbbbb")
        axes.tick_params(labelsize=8, color="#bbbbbb", labelcolor="black")
        for t, _ in window.marks:
            axes.axvline(t, color=_ALARM, lw=1.2, clip_on=False)
    if window.marks:
        title = shorten(visible(window.marks[0][1]), 130)
        lanes.set_title(title, color=_ALARM, fontsize=9, loc="right", parse_math=False)
    rest[-1].set_xlabel("seconds", fontsize=8, color="black")
    legend = [Patch(color=PHASE_COLOURS[kind], label=name) for kind, name in PHASES.items()]
    figure.legend(handles=legend, loc="upper center", ncols=len(legend), frameon=False, fontsize=9, labelcolor="black")
    figure.text(margins["left"], 0.05 / tall, "\n".join(notes), fontsize=8, color="#555555", va="bottom")
    return figure


def png(window: Window) -> str:
    """Return the figure as a PNG in base64, as notebooks and pages embed it."""
    file = io.BytesIO()
    draw(window).savefig(file, format="png", dpi=90)
    return base64.b64encode(file.getvalue()).decode()


def _draw_lanes(axes: Any, window: Window) -> None:
    boxes: dict[str, list[list[tuple[float, float]]]] = {kind: [] for kind in PHASES}

    def add(kind: str, left: float, right: float, top: float, bottom: float) -> None:
        boxes[kind].append([(left, top), (right, top), (right, bottom), (left, bottom)])

    for rank, lane in enumerate(window.lanes):
        for each in lane:
            top, bottom = (-0.45, -0.32) if each.kind == "span" else (-0.28, 0.42)
            add(each.kind, each.start, each.end, rank + top, rank + bottom)
            if each.kind in ("forward", "backward") and each.labels and len(window.lanes) <= 16:
                _label_microbatch(axes, window, each, rank)
        for index, shares in enumerate(window.shares[rank] if window.sampled else (), int(window.start // window.slot)):
            left = index * window.slot
            filled = min(window.slot, window.total - left)  # the last slot is not over yet
            edges = [each * window.slot / (filled or 1) for each in accumulate(shares, initial=0)]
            for kind, low, high in zip(SUMMED, edges, edges[1:], strict=False):
                if window.stacked:
                    add(kind, left, left + filled, rank + 0.42 - 0.7 * high, rank + 0.42 - 0.7 * low)
                else:
                    add(kind, left + low * filled, left + high * filled, rank - 0.28, rank + 0.42)
    for kind, colour in PHASE_COLOURS.items():
        axes.add_collection(PolyCollection(boxes[kind], color=colour, lw=0, antialiased=False), autolim=False)
    every = math.ceil(len(window.lanes) / 16)
    blamed = window.blamed[:4]
    usual = (n for n in range(0, len(window.lanes), every) if all(abs(n - other) >= every / 2 for other in blamed))
    ticks = sorted({*usual, *blamed})
    axes.set_yticks(ticks, [f"rank {rank}" for rank in ticks])
    for rank, label in zip(ticks, axes.get_yticklabels(), strict=True):
        label.set_fontweight("bold" if rank in window.blamed else "normal")
    axes.set(xlim=(window.start, window.end), ylim=(len(window.lanes) - 0.5, -0.5))


def _label_microbatch(axes: Any, window: Window, segment: Segment, rank: int) -> None:
    left, right = max(segment.start, window.start), min(segment.end, window.end)
    if right - left >= _LABELLED * (window.end - window.start):
        axes.vlines(left, rank - 0.28, rank + 0.42, color="white", lw=0.8)
        colour = "white" if segment.kind == "forward" else "black"
        axes.text((left + right) / 2, rank + 0.1, segment.labels[-1], color=colour, size=7, ha="center", va="center")


def _draw_track(axes: Any, track: Track) -> None:
    title = f"{track.title}: not available" if track.peak is None else f"{track.title} ({track.unit})"
    axes.set_title(title, fontsize=9, loc="left", pad=3, y=1, color="black")
    for series in track.series:
        colour = "#444444" if series.rank is None else RANK_COLOURS[series.rank % len(RANK_COLOURS)]
        values = [math.nan if value is None else value for _, value in series.points]
        marker = "." if len(values) < 60 else ""
        axes.plot([t for t, _ in series.points], values, color=colour, lw=1.2, marker=marker, ms=3, label=series.name)
    top = max(track.peak or 0, 100 if track.unit == "%" else 0) or 1
    axes.set_ylim(0, top * 1.08)
    ticks = [] if track.peak is None else [0, top]
    axes.set_yticks(ticks, [f"{tick:.0f}" if tick >= 100 else f"{tick:.3g}" for tick in ticks])
