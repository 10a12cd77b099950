"""How one rank spent its time, as ranges."""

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
    optimizer_steps: int = 0
    sums: dict[tuple[float, int], list[float]] = field(default_factory=dict)
    """The timeline's sums over stretches that can no longer change, by their length and index."""
    archive: dict[int, list[float]] = field(default_factory=dict)
    """The same sums for the time before `archived_until`, whose ranges are forgotten."""
    archive_slot: float = 0.125
    archived_until: float = 0.0
    _open: list[Range] = field(default_factory=list)

    def add(self, step: ev.Step, stack: ev.Stack) -> None:
        if step.kind in ("forward", "backward", "span"):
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
        while self._open:
            self._open.pop().end = t
