"""Reads one run's fingerprints, saves and loads from its files."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from distdebug.diagnose import describe
from distdebug.recording import events as ev
from distdebug.recording.folder import Folder
from distdebug.recording.model import Recording
from distdebug.recording.ranks import Rank, RunState
from distdebug.recording.reader import Reader


class Tensor(NamedTuple):
    """One tensor's part of a fingerprint. All but `weight` are for the parameters of the optimizer that stepped."""

    about: ev.Tracked
    weight: int
    gradient: int = 0
    norm: ev.Reading = 0.0
    after: int = 0
    state: dict[str, int] | None = None


@dataclass
class Step:
    """One rank's fingerprint of one update."""

    event: ev.StepFingerprint
    table: ev.TrackedTensors
    rank: Rank

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        event, tensors = self.event, {}
        held = enumerate(zip(event.gradients, event.norms, event.after, strict=True))
        for about, weight in zip(self.table.tensors, event.weights, strict=True):
            tensors[about.name] = Tensor(about, weight)
            if about.group >= 0:
                index, (gradient, norm, after) = next(held)
                state = {key: values[index] for key, values in event.state.items() if values[index]}
                tensors[about.name] = Tensor(about, weight, gradient, norm, after, state)
        return tensors

    @property
    def is_intact(self) -> bool:
        event, held = self.event, sum(each.group >= 0 for each in self.table.tensors)
        lengths = [len(event.norms), *map(len, [event.gradients, event.after, *event.state.values()])]
        return len(event.weights) == len(self.table.tensors) and all(each == held for each in lengths)

    @property
    def backwards(self) -> int:
        return len(self.event.losses) + self.event.missed

    @property
    def scale(self) -> ev.Reading:
        """The GradScaler's, at the first backward."""
        return self.event.scales[0] if self.event.scales else 1.0

    def without_first(self, backwards: int) -> "Step":
        """Leave out the first few backwards, and their forwards."""
        event = self.event
        seen = max(backwards - event.missed, 0)
        forwards = event.forwards[len(event.forwards) * seen // max(len(event.losses), 1) :]
        counts = {"missed": event.missed - backwards + seen, "skipped": event.skipped - backwards}
        rest = replace(event, forwards=forwards, losses=event.losses[seen:], scales=event.scales[seen:], **counts)
        return Step(rest, self.table, self.rank)

    @property
    def loss(self) -> float | None:
        losses = [each for each in self.event.losses if each is not None]
        is_whole = losses and len(losses) == len(self.event.losses) and not self.event.missed
        return sum(losses) / (self.scale or 1) if is_whole else None

    def line(self, site: int) -> ev.Frame | None:
        return describe.innermost(self.rank.sites.get(site, ()))


class Save(NamedTuple):
    event: ev.Saved
    line: ev.Frame | None


class Restore(NamedTuple):
    event: ev.Restored
    line: ev.Frame | None
    rank: int


@dataclass
class Run:
    name: str
    """What messages call it, as "the first run"."""
    recording: Recording
    steps: dict[int, dict[int, Step]] = field(default_factory=dict)
    """By update, in order, and then by rank."""
    saves: list[Save] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)

    def number(self, update: int) -> int:
        """Return the step that users would call an update. With several optimizers, each counts its own."""
        if update in self.steps:
            return next(iter(self.steps[update].values())).event.step
        nearest = min(self.steps, key=lambda each: abs(each - update))
        return round(update * self.number(nearest) / max(nearest, 1))

    def loads(self, what: str) -> list[Restore]:
        return [each for each in self.restores if each.event.what == what]

    def find_line(self, pattern: str) -> ev.Frame | None:
        """Return the first line of the user's code in which a pattern occurs before any comment."""
        for file, text in self.recording.sources.items():
            for number, line in enumerate(text.split("\n"), 1):
                if re.search(pattern, line.partition("#")[0]):
                    return ev.Frame(file, number, "", line.strip(), True)
        return None


def read(folder: Folder, name: str) -> Run:
    """Read all that the latest processes did, in every cell. A live job's own reader forgets old fingerprints."""
    reader, states = Reader(folder), dict[int, tuple[Rank, RunState]]()

    def keep() -> None:
        states.update({id(rank.run): (rank, rank.run) for rank in reader.recording.ranks})

    reader.shown_run, reader.on_run_end = 0, keep
    reader.poll()
    keep()
    run, tables = Run(name, reader.recording), dict[tuple[int, int], ev.TrackedTensors]()
    latest = set(map(id, reader.recording.ranks))
    for rank, state in (each for each in states.values() if id(each[0]) in latest):
        tables |= {(rank.number, each.id): each for each in state.events(ev.TrackedTensors)}
        for event in state.events(ev.StepFingerprint):
            if (table := tables.get((rank.number, event.tensors))) and (step := Step(event, table, rank)).is_intact:
                run.steps.setdefault(event.update, {})[rank.number] = step
        run.saves += (Save(it, describe.innermost(rank.sites[it.site])) for it in state.events(ev.Saved))
        restores = state.events(ev.Restored)
        run.restores += (Restore(it, describe.innermost(rank.sites[it.site]), rank.number) for it in restores)
    run.steps = dict(sorted(run.steps.items()))
    return run
