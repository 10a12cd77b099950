"""A pipeline on the timeline: each stage's microbatches, and the bubble in which it waits for its neighbours."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter

from distdebug.recording import events as ev
from distdebug.recording import wait_times
from distdebug.recording.model import Recording
from distdebug.recording.phase_totals import LOOK_BACK, near
from distdebug.recording.ranks import Rank
from distdebug.text.words import listing, spans
from distdebug.views.timeline_data import Segment

_MOST_SUMMED = 1_000
"""The bubble is summed over so many of a rank's latest ranges, because this runs on every refresh."""
_NAMES = {"forward": "forward", "backward": "backward", "weights": "weight gradients"}


def segments(rank: Rank, start: float, end: float) -> Iterator[Segment]:
    for ran in _within(rank, start, end):
        part = ran.microbatch
        short = f"{part.direction[0].upper()}{part.index}"
        text = f"stage {part.stage}, {_NAMES[part.direction]} of microbatch {part.index}"
        kind = "forward" if part.direction == "forward" else "backward"
        yield Segment(kind, ran.since, ran.t, text, (f"stage {part.stage}: {short}", short))


def bubble_notes(recording: Recording, start: float, end: float) -> list[str]:
    shares = []
    for rank in recording.ranks:
        if ranges := _within(rank, start, end)[-_MOST_SUMMED:]:
            stages = {ran.microbatch.stage for ran in ranges}
            name = f"stage{'s' * (len(stages) > 1)} {spans(stages)} (rank {rank.number})"
            shares.append(f"{_bubble(rank, ranges, start, end):.0%} on {name}")
    legend = "F0 and B0 are the forward and backward of microbatch 0."
    note = f"Pipeline bubble, the share of a stage's steps that it waited for its neighbours: {listing(shares, 8)}."
    return [f"{note} {legend}"] if shares else []


def _within(rank: Rank, start: float, end: float) -> list[ev.StageRan]:
    ranges = rank.phases.microbatches
    return ranges[bisect_left(ranges, start, key=attrgetter("t")) : bisect_right(ranges, end, key=attrgetter("since"))]


def _bubble(rank: Rank, ranges: list[ev.StageRan], start: float, end: float) -> float:
    start = ranges[0].since if len(ranges) == _MOST_SUMMED else start
    waits = wait_times.waits(rank.ops, near(rank.ops, start, end, LOOK_BACK), end)
    # A wait that never ended is a hang, and no part of the schedule.
    idle = wait_times.union((max(a, start), min(b, end)) for a, b, op in waits if op.call.microbatch and op.end)
    waited = sum(until - since for since, until in idle)
    return waited / (waited + sum(min(ran.t, end) - max(ran.since, start) for ran in ranges) or 1)
