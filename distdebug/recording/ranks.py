"""What a recording knows of one rank."""

from __future__ import annotations

from dataclasses import dataclass, field

from distdebug.recording import events as ev
from distdebug.recording.ops import Channel, Op
from distdebug.recording.phases import Phases
from distdebug.recording.units import History


@dataclass
class Wait:
    ops: list[Op]
    kind: ev.WaitKind
    since: float


@dataclass
class Activity:
    """What a rank did in the latest run."""

    ops: list[Op] = field(default_factory=list)
    steps: list[ev.Step] = field(default_factory=list)
    models: list[ev.Model] = field(default_factory=list)
    raised: list[ev.Raised] = field(default_factory=list)
    unreduced: ev.Unreduced | None = None
    wait: Wait | None = None
    outcome: ev.Finished | ev.Failed | None = None
    seen: ev.Seen | None = None
    unfreed: ev.Unfreed | None = None
    paused: ev.Paused | None = None
    unpaused: float = 0.0
    refused: ev.StateRefused | None = None
    first_moment: int = 0
    """Where this run begins in the rank's FSDP history."""
    gpus: ev.UsedGpus | None = None
    """If the run used a GPU that earlier ones had not."""
    last_progress: float = 0.0

    @property
    def still_seen(self) -> ev.Seen | None:
        """Where it was seen, unless it has moved on since."""
        return self.seen if self.seen and self.seen.t >= self.last_progress else None

    @property
    def is_suspended(self) -> bool:
        return (seen := self.still_seen) is not None and seen.state == "stopped"


@dataclass
class Rank:
    """One process. `restart()` replaces it."""

    number: int
    now: Activity = field(default_factory=Activity)
    started: ev.Started | None = None
    exiting: ev.Exiting | None = None
    exited: ev.Exited | None = None
    sites: dict[int, ev.Stack] = field(default_factory=dict)
    calls: dict[int, ev.Call] = field(default_factory=dict)
    groups: dict[str, ev.Group] = field(default_factory=dict)
    unfinished: dict[int, Op] = field(default_factory=dict)
    creations: list[Op] = field(default_factory=list)
    """Its new_group calls since the default group was made."""
    moves: list[ev.Moved] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    phases: Phases = field(default_factory=Phases)
    gpu_memory: list[ev.GpuMemory] = field(default_factory=list)
    fsdp: History = field(default_factory=History)
    gpus: ev.UsedGpus | None = None
    placed: ev.Placed | None = None
    placed_before: ev.Placed | None = None
    """As of the pause before this one."""
    plans: dict[int, tuple[ev.Call, ev.Group, ev.Stack, Channel, int]] = field(default_factory=dict)
    """By call: what all its ops share."""
    # Known only without a launcher.
    clock: float = 0.0
    """How far its node's clock was ahead. Its times have been corrected by this."""
    alive: float = 0.0
    stopped: ev.Stopped | None = None
    vanished: bool = False
    """Its process is gone, and has left no word of why."""

    @property
    def waits_for(self) -> list[Op]:
        if self.now.wait is None or self.now.outcome or self.exited:
            return []
        return [op for op in self.now.wait.ops if op.end is None]

    @property
    def finished(self) -> bool:
        """Its code ended well, by returning or by exiting with code 0."""
        if self.now.outcome:
            return isinstance(self.now.outcome, ev.Finished)
        return self.exited is not None and self.exited.code == 0

    @property
    def error(self) -> ev.Error | None:
        return self.now.outcome.error if isinstance(self.now.outcome, ev.Failed) else None
