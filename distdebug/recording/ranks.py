"""What a recording knows of one rank."""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distdebug.recording import events as ev
from distdebug.recording.fsdp import FsdpHistory, begins_forward
from distdebug.recording.ops import Channel, Op, count_stacks
from distdebug.recording.phases import Phases

Kind = TypeVar("Kind", bound=ev.Event)


@dataclass
class Wait:
    ops: list[Op]
    kind: ev.WaitKind
    since: float
    queued: dict[Channel, int]
    """For each channel, the sequence number from which on the rank's ops are stuck in a queue."""
    polls: bool = False


@dataclass
class RunState:
    """What a rank did in the latest run."""

    ops: list[Op] = field(default_factory=list)
    steps: list[ev.Step] = field(default_factory=list)
    """Of a long run, `ops` and `steps` have only the start and the end. The next four fields count the rest."""
    dropped_ops: Counter[ev.Stack] = field(default_factory=Counter)
    folded_steps: list[ev.Step] = field(default_factory=list)
    dropped_transitions: int = 0
    dropped_forwards: Counter[str] = field(default_factory=Counter)
    """By the path of their FSDP unit."""
    others: dict[type, list[Any]] = field(default_factory=dict)
    """The events that need no field of their own, by their type."""
    wait: Wait | None = None
    outcome: ev.Finished | ev.Failed | None = None
    sample: ev.StackSample | None = None
    interrupted_at: ev.Stack = ()
    interrupt_failed: ev.InterruptFailed | None = None
    paused: ev.Paused | None = None
    unpaused: float = 0.0
    first_change: int = 0
    """Where this run begins in the rank's FSDP history."""
    rendezvous: ev.RendezvousBegan | None = None
    """Set while a rank of a watched command is inside init_process_group."""
    gpus: ev.UsedGpus | None = None
    """Set if the run used a GPU that earlier runs had not."""
    shardings: dict[str, ev.Sharding] = field(default_factory=dict)
    """Those of the models that the run called."""
    last_progress: float = 0.0

    @property
    def stacks(self) -> Counter[ev.Stack]:
        """How many ops the rank has issued from each stack."""
        return self.dropped_ops + count_stacks(self.ops)

    def events(self, kind: type[Kind]) -> list[Kind]:
        """Return this run's events of a kind that has no field of its own. A long run keeps its first and last."""
        return self.others.get(kind, [])

    def last(self, kind: type[Kind]) -> Kind | None:
        return next(reversed(self.events(kind)), None)

    @property
    def all_steps(self) -> list[ev.Step]:
        """The steps with those that were folded. To count them, add up their `times`."""
        return list(heapq.merge(self.steps, self.folded_steps, key=lambda step: step.t))

    @property
    def current_sample(self) -> ev.StackSample | None:
        """The latest sample of the rank's stack, unless the rank has moved on since."""
        return self.sample if self.sample and self.sample.t >= self.last_progress else None

    @property
    def is_suspended(self) -> bool:
        return (sample := self.current_sample) is not None and sample.state == "stopped"


@dataclass
class Rank:
    """One process. `restart()` replaces it."""

    number: int
    run: RunState = field(default_factory=RunState)
    started: ev.Started | None = None
    exiting: ev.Exiting | None = None
    exited: ev.Exited | None = None
    sites: dict[int, ev.Stack] = field(default_factory=dict)
    calls: dict[int, ev.Call] = field(default_factory=dict)
    groups: dict[str, ev.Group] = field(default_factory=dict)
    meshes: list[ev.Mesh] = field(default_factory=list)
    shardings: dict[str, ev.Sharding] = field(default_factory=dict)
    """The latest for each name."""
    threads: dict[int, int] = field(default_factory=dict)
    """How many threads the program has started from each site."""
    unfinished: dict[int, Op] = field(default_factory=dict)
    creations: list[Op] = field(default_factory=list)
    """The rank's new_group calls since the default group was made."""
    moves: list[ev.Moved] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    phases: Phases = field(default_factory=Phases)
    gpu_memory: list[ev.GpuMemory] = field(default_factory=list)
    fsdp: FsdpHistory = field(default_factory=FsdpHistory)
    gpus: ev.UsedGpus | None = None
    placed: ev.Placed | None = None
    placed_before: ev.Placed | None = None
    """The placement at the pause before this one."""
    plans: dict[int, tuple[ev.Call, ev.Group, ev.Stack, Channel, int]] = field(default_factory=dict)
    """What all the ops of one call share, by the call's id."""
    latest_other: float = 0.0
    """The time of the latest event that is not an op's."""
    # Known only without a launcher.
    clock: float = 0.0
    """How far the clock of the rank's node was ahead. The rank's times have been corrected by this."""
    alive: float = 0.0
    stopped: ev.Stopped | None = None
    vanished: bool = False
    """Whether the process is gone, with no record of why."""

    def forget_transitions(self, n: int) -> None:
        """Forget the oldest `n` of the FSDP history."""
        run = self.run
        of_run = self.fsdp.changes[run.first_change : n]
        run.dropped_transitions += len(of_run)
        run.dropped_forwards.update(change.unit.path for change in of_run if begins_forward(change))
        self.fsdp.changes, run.first_change = self.fsdp.changes[n:], max(run.first_change - n, 0)

    @property
    def last_heard(self) -> float:
        """The time of the rank's latest sign of life."""
        events = (self.started, self.run.outcome, self.run.sample)
        return max(self.alive, self.run.last_progress, *(event.t for event in events if event))

    @property
    def latest(self) -> float:
        """How far the rank's record goes: the time of its latest event, leaving aside the ends of ops."""
        return max(self.latest_other, self.run.last_progress)

    @property
    def last_stack(self) -> ev.Stack:
        """Where the rank was at its latest op, step or stack sample."""
        run = self.run
        known = [(op.start, op.stack) for op in run.ops[-1:]]
        known += [(it.t, self.sites[it.site]) for it in (*run.steps[-1:], *run.folded_steps[-1:])]
        known += [(run.sample.t, run.sample.stack)] if run.sample else []
        return max(known, key=lambda each: each[0])[1] if known else ()

    @property
    def waits_for(self) -> list[Op]:
        if self.run.wait is None or self.run.outcome or self.exited:
            return []
        return [op for op in self.run.wait.ops if op.end is None]

    @property
    def store_wait(self) -> ev.WaitingOnStore | None:
        wait = self.run.last(ev.WaitingOnStore)
        return wait if wait and wait.keys and not (self.run.outcome or self.exited) else None

    @property
    def finished(self) -> bool:
        """Whether the rank's code ended well, by returning or by exiting with code 0."""
        if self.run.outcome:
            return isinstance(self.run.outcome, ev.Finished)
        return self.exited is not None and self.exited.code == 0

    @property
    def error(self) -> ev.Error | None:
        return self.run.outcome.error if isinstance(self.run.outcome, ev.Failed) else None
