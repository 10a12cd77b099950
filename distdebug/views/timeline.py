"""What each rank was doing, over the measurements of its CPU, memory and GPU, on one time axis."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from distdebug.diagnose import describe, idling
from distdebug.diagnose.findings import Finding, paragraphs
from distdebug.recording.model import Rank, Recording
from distdebug.recording.phases import Range
from distdebug.views import tracks
from distdebug.views.display import Panel, text_table
from distdebug.words import size

PHASES = {"data": "data loading", "forward": "forward", "backward": "backward", "optimizer": "optimizer"}
PHASES |= {"wait": "waiting in a collective", "span": "your spans"}
_SEGMENTS_IN_ALL = 6_000


class Segment(NamedTuple):
    kind: str
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Window:
    """A stretch of the timeline. Times are seconds since the job began."""

    start: float
    end: float
    total: float
    lanes: list[list[Segment]]
    tracks: list[tracks.Track]
    marks: list[tuple[float, str]]
    notes: list[str]
    sampled: bool


def window(recording: Recording, findings: list[Finding], bounds: Sequence[float] | None = None) -> Window:
    zero, now = _bounds(recording)
    start, end = (zero + bounds[0], zero + bounds[1]) if bounds else (zero, now)
    most = max(min(_SEGMENTS_IN_ALL // len(recording.ranks) // 2, 400), 40)
    lanes, sampled = [], False
    for rank in recording.ranks:
        stop = min(now, rank.exited.t) if rank.exited else now
        lane: list[Segment] = []
        for items, segment_of in _layers(rank, stop):
            segments, thinned = _visible(items, segment_of, start, end, most)
            lane += [Segment(s.kind, round(s.start - zero, 6), round(s.end - zero, 6), s.text) for s in segments]
            sampled |= thinned
        lanes.append(lane)
    measured = list(tracks.tracks(recording, start, end, most))
    for series in (series for track in measured for series in track.series):
        series.points[:] = [(round(t - zero, 3), value and round(value, 4)) for t, value in series.points]
    notes = [
        f"Downsampled: each lane shows what ran at {most} moments. Zoom in to see every range." if sampled else "",
        tracks.gpu_note(recording),
        *tracks.busy_only_waiting(recording),
    ]
    marks = [(onset - zero, finding.summary) for finding in findings if (onset := _onset(recording, finding))]
    return Window(start - zero, end - zero, now - zero, lanes, measured, marks, list(filter(None, notes)), sampled)


def _bounds(recording: Recording) -> tuple[float, float]:
    """From the first rank's start until the last thing that happened, or the present while anything runs."""
    ranks = recording.ranks
    zero = min((rank.started.t for rank in ranks if rank.started), default=recording.run.t)
    ends = [event.t for rank in ranks for event in (rank.now.outcome, rank.exited, rank.now.paused) if event]
    ends += [max(rank.now.last_progress, rank.now.wait.since + 0.3 if rank.now.wait else 0) for rank in ranks]
    ends += [sample.t for sample in recording.samples[-1:]]
    return zero, max(*ends, zero + 0.001)


def _layers(rank: Rank, now: float) -> list[tuple[Sequence[Any], Callable[[int], Segment | None]]]:
    """Lists in the order of their starts, each with the way to draw its nth item."""

    def of_range(each: Range) -> Segment:
        name = each.name if each.kind == "span" else f"{PHASES[each.kind]} {each.name}".strip()
        return Segment(each.kind, each.start, each.end or now, f"{name}{_where(each.stack)}")

    def of_op(index: int) -> Segment | None:
        op = rank.ops[index]
        wait = idling.waited(op, next(iter(rank.ops[index + 1 : index + 2]), None), op.given_up or now)
        bits = "".join(filter(str.isdigit, op.call.dtype)) or "8"
        nbytes = sum(op.call.sizes) * int(bits) // 8
        details = ", ".join(filter(None, (op.call.purpose, size(nbytes) if nbytes else "")))
        return wait and Segment(
            "wait", *wait, f"{describe.op_text(op)}{f' ({details})' * bool(details)}{_where(op.stack)}"
        )

    training, spans = rank.phases.training, rank.phases.spans
    return [(training, lambda i: of_range(training[i])), (rank.ops, of_op), (spans, lambda i: of_range(spans[i]))]


def _where(stack: Any) -> str:
    frame = describe.innermost(stack)
    return f"\n{frame.place}  {frame.code}" if frame and frame.user else ""


def _visible(
    items: Sequence[Any], segment_of: Callable[[int], Segment | None], start: float, end: float, most: int
) -> tuple[list[Segment], bool]:
    """Every item in the window or, if they are too many, what was running at evenly spaced moments."""
    first = max(bisect_left(items, start, key=lambda item: item.start) - 3, 0)
    last = bisect_right(items, end, key=lambda item: item.start)
    if last - first <= most:
        return [s for index in range(first, last) if (s := segment_of(index)) and s.end >= start], False
    step, found = (end - start) / most, []
    for slot in range(most):
        # Uneven within its slot, so that a regular loop cannot keep the same phase under every moment.
        left = start + slot * step
        moment = left + step * (slot * 0.618034 % 1)
        index = bisect_right(items, moment, first, last, key=lambda item: item.start) - 1
        if index >= 0 and (segment := segment_of(index)) and segment.start <= moment <= segment.end:
            found.append(segment._replace(start=left, end=left + step))
    return found, True


def _onset(recording: Recording, finding: Finding) -> float | None:
    if finding.severity == "info":
        return None
    ranks = [recording.ranks[number] for number in finding.ranks]
    lines = {(at.file, at.line) for at in finding.locations}
    if finding.severity == "warning":
        places = ((op.start, describe.innermost(op.stack)) for rank in ranks for op in rank.now.ops)
        return next((t for t, frame in places if frame and (frame.file, frame.line) in lines), None)
    stops = [event.t for rank in ranks for event in (rank.now.outcome, rank.exited) if event]
    stops += [op.start for rank in ranks for op in rank.waits_for]
    return min(stops or [rank.now.last_progress for rank in ranks], default=None)


class Timeline(Panel):
    """In a notebook it is live, with zoom and hover. `figure()` gives the same picture for saving."""

    _tab = "timeline"

    def __init__(self, whole: Window) -> None:
        self._window = whole

    def figure(self) -> Any:
        """A matplotlib Figure."""
        from distdebug.views.figure import draw

        return draw(self._window)

    def _png(self) -> bytes:
        file = io.BytesIO()
        self.figure().savefig(file, format="png", dpi=90)
        return file.getvalue()

    def _text(self) -> str:
        shown = self._window
        rows = []
        for rank, lane in enumerate(shown.lanes):
            seconds = dict.fromkeys(PHASES, 0.0)
            for segment in lane:
                seconds[segment.kind] += segment.end - segment.start
            rows.append([f"rank {rank}", *(f"{seconds[kind]:.2f} s" if seconds[kind] else "-" for kind in PHASES)])
        peaks = []
        for track in shown.tracks:
            values = [value for series in track.series for _, value in series.points if value is not None]
            peaks.append(f"{track.title}: {f'up to {max(values):.3g} {track.unit}' if values else 'not available'}")
        table = text_table([f"of {shown.total:.1f} s", *PHASES.values()], rows)
        return paragraphs(table, "\n".join(peaks), "\n".join(shown.notes))
