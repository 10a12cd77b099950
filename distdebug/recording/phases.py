"""How one rank spent its time, as ranges."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from distdebug.recording import events as ev


@dataclass(slots=True)
class Range:
    kind: str
    name: str
    start: float
    end: float | None
    stack: ev.Stack
    parent: "Range | None" = None
    """For a span, the one around it."""

    @property
    def ancestors(self) -> "list[Range]":
        """Outermost first."""
        found, parent = [], self.parent
        while parent:
            found.append(parent)
            parent = parent.parent
        return found[::-1]


@dataclass
class Phases:
    """A rank's training phases and its spans, each in the order of their starts."""

    training: list[Range] = field(default_factory=list)
    spans: list[Range] = field(default_factory=list)
    running: list[Range] = field(default_factory=list)
    """When the rank ran the user's code, and so was neither idle nor paused."""
    lines: list[tuple[float, ev.Stack]] = field(default_factory=list)
    """Where the rank was seen during long stretches, and when."""
    descheduled: list[ev.Descheduled] = field(default_factory=list)
    microbatches: list[ev.StageRan] = field(default_factory=list)
    optimizer_steps: int = 0
    sums: dict[tuple[float, int], list[float]] = field(default_factory=dict)
    """The timeline's sums over stretches that can no longer change, by their length and index."""
    archive: dict[int, list[float]] = field(default_factory=dict)
    """The same sums for the time from `archived_since` to `archived_until`, whose ranges are forgotten."""
    archive_slot: float = 0.125
    archived_since: float = 0.0
    archived_until: float = 0.0
    _open: list[Range] = field(default_factory=list)

    def add(self, step: ev.Step, stack: ev.Stack) -> None:
        if step.folded:
            self.optimizer_steps += step.folded * (step.kind == "optimizer")
        elif step.kind in ("forward", "backward", "span"):
            around = (each for each in reversed(self._open) if each.kind == step.kind == "span")
            self._open.append(Range(step.kind, step.name, step.t, None, stack, next(around, None)))
            (self.spans if step.kind == "span" else self.training).append(self._open[-1])
        elif step.since:
            self.optimizer_steps += step.kind == "optimizer"
            # An optimizer's closure runs a forward and a backward inside the step.
            start = max([step.since, *(last.end or last.start for last in self.training[-1:])])
            self.training.append(Range("optimizer" if step.kind == "optimizer" else "data", "", start, step.t, stack))

    def end(self, kind: str, t: float) -> None:
        latest = next((index for index in reversed(range(len(self._open))) if self._open[index].kind == kind), None)
        if latest is not None:
            self._open.pop(latest).end = t

    def end_all(self, t: float) -> None:
        self.stop_running(t)
        while self._open:
            self._open.pop().end = t

    def start_running(self, t: float) -> None:
        self.stop_running(t)
        self.running.append(Range("other", "", t, None, ()))

    def stop_running(self, t: float) -> None:
        if self.running and self.running[-1].end is None:
            self.running[-1].end = t

    def lines_seen(self, start: float, end: float) -> Counter[ev.Stack]:
        first, last = (bisect_left(self.lines, t, key=lambda line: line[0]) for t in (start, end))
        return Counter(stack for _, stack in self.lines[first:last])

    def seconds_descheduled(self, start: float, end: float) -> float:
        return sum(min(each.seconds, each.t - start) for each in self.descheduled if start < each.t <= end)
