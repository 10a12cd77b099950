"""What each rank was doing, over the measurements of its CPU, memory and GPU, on one time axis."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from distdebug.diagnose import describe
from distdebug.diagnose.findings import Finding
from distdebug.diagnose.registry import Stage, declaration
from distdebug.recording import wait_times
from distdebug.recording.events import Event, Stack
from distdebug.recording.model import Recording
from distdebug.recording.phase_totals import LOOK_BACK, SUMMED, exclusive, near, sums, training
from distdebug.recording.phases import Range
from distdebug.recording.ranks import Rank
from distdebug.text.words import paragraphs, size
from distdebug.views import microbatches, tracks
from distdebug.views.display import Panel, Table
from distdebug.views.timeline_data import PHASES, Segment, Window

_SEGMENTS_IN_ALL = 6_000
_THINNEST = 1 / 2000
"""The share of the window below which other code is not drawn. There is a little of it between any two phases."""
_START = attrgetter("start")


def window(recording: Recording, findings: list[Finding], bounds: Sequence[float] | None = None) -> Window:
    zero, now = _bounds(recording)
    start, end = (zero + bounds[0], zero + bounds[1]) if bounds else (zero, now)
    ranks = recording.ranks
    most = max(min(_SEGMENTS_IN_ALL // len(ranks), 800), 40)
    sampled = any(len(near(r.phases.training, start, end)) + len(near(r.ops, start, end)) > most for r in ranks)
    forgotten = start < recording.trimmed and end > recording.kept_until
    sampled |= forgotten
    kept = "the recording was not read" if recording.is_only_end else "only those shares are kept"
    stacked = len(ranks) <= 24
    # A power of two, so that slots stay put as the job runs and their sums can be kept.
    slot = 2.0 ** math.ceil(math.log2(max(end - start, 1e-4) / (160 if stacked else 32)))
    slots = range(int((start - zero) // slot), int((end - zero) // slot) + 1)
    lanes, shares, thinned = [], [], False
    for rank in ranks:
        stop = min(now, rank.exited.t) if rank.exited else now
        spans = _spans(rank, start, end)
        thinned |= len(spans) > most
        spans = sorted(spans, key=lambda span: span.start - (span.end or stop))[:most]
        lane = [] if sampled else list(_segments(rank, start, end, stop))
        lane += [_segment(span, stop) for span in sorted(spans, key=_START)]
        lanes.append([s._replace(start=round(s.start - zero, 6), end=round(s.end - zero, 6)) for s in lane])
        shares.append([[seconds / slot for seconds in each] for each in sums(rank, zero, slot, slots, stop)])
    length = f"{slot:g} s" if slot >= 1 else f"{1000 * slot:.3g} ms"
    notes = [
        f"Downsampled: each column shows how {length} was shared between the phases. Zoom in to see every range."
        * sampled,
        f"Downsampled: only a rank's {most} longest spans are shown." * thinned,
        f"From {recording.kept_until - zero:.0f} s to {recording.trimmed - zero:.0f} s {kept}." * forgotten,
        *microbatches.bubble_notes(recording, start, end),
        *tracks.gpu_notes(recording),
        *tracks.busy_only_waiting(recording),
    ]
    marks = [(onset - zero, finding.summary) for finding in findings if (onset := _onset(recording, finding))]
    marks += [(note.moment, f"Note: {note.text}") for note in recording.annotations if note.moment is not None]
    return Window(
        start=bounds[0] if bounds else 0.0,
        end=bounds[1] if bounds else now - zero,
        total=now - zero,
        lanes=lanes,
        shares=shares,
        slot=slot,
        sampled=sampled,
        stacked=stacked,
        tracks=list(tracks.tracks(recording, start, end, min(most, 300), zero)),
        marks=marks,
        blamed=blamed(recording, findings),
        notes=list(filter(None, notes)),
    )


def blamed(recording: Recording, findings: list[Finding]) -> list[int]:
    """Return the ranks that the leading finding blames, or none if it blames them all."""
    return findings[0].ranks if findings and len(findings[0].ranks) < len(recording.ranks) else []


def _bounds(recording: Recording) -> tuple[float, float]:
    """Return the first rank's start, and the time of the last event, which is about now while anything runs."""
    ranks = recording.ranks
    zero = min((rank.started.t for rank in ranks if rank.started), default=recording.run.t)
    ends = [event.t for rank in ranks for event in (rank.run.outcome, rank.exited, rank.run.paused) if event]
    ends += [max(rank.run.last_progress, rank.run.wait.since + 0.3 if rank.run.wait else 0) for rank in ranks]
    ends += [sample.t for sample in recording.samples[-1:]]
    ends += [reading.t for rank in ranks for reading in rank.gpu_memory[-1:]]
    return zero, max(*ends, zero + 0.001)


def _spans(rank: Rank, start: float, end: float) -> list[Range]:
    indices = near(rank.phases.spans, start, end, 1)
    spans = rank.phases.spans[indices.start : indices.stop]
    return [span for span in (*spans[0].ancestors, *spans) if (span.end or end) >= start] if spans else []


def _segments(rank: Rank, start: float, end: float, now: float) -> Iterator[Segment]:
    """Yield a rank's phases and then its waits, so that a wait is drawn over the phase that it is in."""
    for kind, since, until in exclusive(rank, start, end, now):
        if kind == "other" and until - since >= _THINNEST * (end - start):
            lines = [stack for stack, _ in rank.phases.lines_seen(since, until).most_common(3)]
            labels = (*(text for it in lines[:1] for text in (_where(it, ""), describe.place(it))), PHASES[kind])
            yield Segment(kind, since, until, PHASES[kind] + "".join(map(_where, lines)), labels)
    yield from (_segment(each, now) for each in training(rank, start, end, now))
    yield from microbatches.segments(rank, start, end)
    for since, until, op in wait_times.waits(rank.ops, near(rank.ops, start, end, LOOK_BACK), now):
        if until >= start and until > since:
            bits = "".join(filter(str.isdigit, op.call.dtype.partition("_")[0])) or "8"
            nbytes = sum(map(math.prod, op.call.shapes)) * int(bits) // 8
            details = ", ".join(filter(None, (describe.cause(op.call), size(nbytes) if nbytes else "")))
            text = f"{describe.op_text(op)}{f' ({details})' * bool(details)}{_where(op.stack)}"
            labels = ("bubble",) if op.call.microbatch and op.end else (op.call.op + _where(op.stack, "  "), op.call.op)
            yield Segment("wait", since, until, text, labels)


def _segment(each: Range, now: float) -> Segment:
    name = each.name if each.kind == "span" else f"{PHASES[each.kind]} {each.name}".strip()
    labels = (name,) if each.kind == "span" else ()
    return Segment(each.kind, each.start, each.end or now, name + _where(each.stack), labels, len(each.ancestors))


def _where(stack: Stack, separator: str = "\n") -> str:
    frame = describe.innermost(stack)
    return f"{separator}{frame.place}  {frame.code}" if frame and frame.user else ""


def _onset(recording: Recording, finding: Finding) -> float | None:
    if finding.severity == "info":
        return None
    ranks = [recording.ranks[number] for number in finding.ranks]
    lines = {(at.file, at.line) for at in finding.locations}
    if finding.family == "silent":
        checks = recording.checks
        drifts = (trail.steps[min(steps)] for trail in checks.optimizers.values() for steps in trail.differing.values())
        signs: list[Event] = [*(checks.nonfinite.values() or (each for by_rank in drifts for each in by_rank.values()))]
        # The others are wrong from the start.
        rule = declaration(finding.rule, finding.severity)
        has_onset = rule and rule.stage in (Stage.NON_FINITE, Stage.DRIFT)
        return min((sign.t for sign in signs), default=None) if has_onset else None
    if finding.severity == "warning":
        places = ((op.start, describe.innermost(op.stack)) for rank in ranks for op in rank.run.ops)
        return next((t for t, frame in places if frame and (frame.file, frame.line) in lines), None)
    stops = [event.t for rank in ranks for event in (rank.run.outcome, rank.exited) if event]
    stops += [op.start for rank in ranks for op in rank.waits_for]
    return min(stops or [rank.run.last_progress for rank in ranks], default=None)


class Timeline(Panel):
    """The timeline panel, which in a notebook is live, with zoom and hover."""

    _tab = "timeline"

    def __init__(self, whole: Window) -> None:
        self._window = whole

    def figure(self) -> Any:
        """Return the same picture as a matplotlib Figure, for saving."""
        from distdebug.views.figure import draw

        return draw(self._window)

    def _text(self) -> str:
        shown = self._window
        header, rows = [f"of {shown.total:.1f} s", *map(PHASES.__getitem__, SUMMED), "not running"], []
        for rank, shares in enumerate(shown.shares):
            seconds = [sum(column) * shown.slot for column in zip(*shares, strict=True)]
            seconds.append(max(round(shown.total - sum(seconds), 2), 0))
            rows.append([f"rank {rank}", *(f"{each:.2f} s" if each else "-" for each in seconds)])
        if all(row[-1] == "-" for row in rows):
            header, *rows = (row[:-1] for row in (header, *rows))
        table = Table(header, rows).text()
        spans: dict[str, dict[int, float]] = {}
        for rank, lane in enumerate(shown.lanes):
            for span in (segment for segment in lane if segment.kind == "span"):
                by_rank = spans.setdefault(span.labels[0], {})
                by_rank[rank] = by_rank.get(rank, 0) + span.end - span.start
        lines = [f"Span {name!r}: up to {max(by.values()):.2f} s on a rank" for name, by in list(spans.items())[:12]]
        for track in shown.tracks:
            peak = "not available" if track.peak is None else f"up to {track.peak:.4g} {track.unit}"
            lines.append(f"{track.title}: {peak}")
        notes = shown.notes[shown.sampled :]  # the table is exact, however the lanes are drawn
        return paragraphs(table, "\n".join(lines), "\n".join([*(f"At {t:.2f} s: {s}" for t, s in shown.marks), *notes]))
