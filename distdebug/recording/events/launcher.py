"""What the launcher records."""

from typing import Literal

from msgspec import Struct, field

from distdebug.recording.events.provenance import Recipe
from distdebug.recording.events.values import Event, Memory, Retention, Stack

Status = Literal["running", "ok", "failed", "hung", "paused", "interrupted"]
Family = Literal["crash", "desync", "deadlock", "stuck", "device", "silent", "slow"]
Severity = Literal["error", "warning", "info"]


class RunStarted(Event):
    """The launch's target, or one cell, was handed to some ranks."""

    retention = Retention.NEEDED
    run: int
    ranks: tuple[int, ...]
    cell: bool = False
    """Whether more runs may follow on the same ranks."""
    fresh: bool = False
    """Whether the ranks are new processes."""
    recipe: Recipe | None = None
    restarts: bool = False
    """Whether a watched command's launcher starts the ranks again if one fails."""

    @property
    def is_command(self) -> bool:
        """Whether a watched command started the ranks. `ranks` are then all that this attempt has."""
        return self.recipe is not None and self.recipe.kind == "command"


Goal = Literal["pause", "fsdp", "collective", "optimizer", "divergence", "line", "call", "place", "end"]
"""The next point of `pause_on`; a transition of `unit` to `state`; one of three events; the next line; the next line,
also inside a call; the line at `place`; or the end of the run."""


class Order(Event):
    """How far the ranks are to run before they pause. The launcher records it and sends it to them."""

    goal: Goal = "pause"
    count: int = 1
    unit: str | None = None
    state: str | None = None
    place: str = ""
    from_breakpoint: bool = False


class Faulted(Event):
    """A run had a finding, and the same ranks are about to be given other code."""

    run: int
    name: str
    summary: str
    launched: bool
    """Whether it was the run that the ranks were started for."""


class CommandExited(Event):
    code: int
    output: str = ""
    """After a failure, the last lines that the command wrote."""
    stack: Stack = ()
    """The last traceback among them."""
    problems: tuple[str, ...] = ()
    """What the Pythons under the command said that could not load distdebug."""


UNSEEN_CODE = 256
"""The exit code of a rank that ended abruptly under a parent that does not tell, such as a shell."""


class Exited(Event):
    rank: int
    code: int
    """Minus the signal's number, if one ended the rank."""
    signal: str = ""
    stack: Stack = ()
    memory: Memory | None = None


class StackSample(Event):
    """Where a rank was while others waited for it, or while all stood still."""

    rank: int
    stack: Stack
    state: Literal["busy", "idle", "stopped", "unknown"]
    worker_stacks: tuple[Stack, ...] = ()


class GpuReading(Struct, frozen=True, omit_defaults=True):
    """One GPU as NVML saw it. A field that NVML could not give is None."""

    index: int
    uuid: str = ""
    name: str = ""
    utilization: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    watts: float | None = None
    processes: dict[int, int | None] = {}
    """Bytes by rank."""


class Sampled(Event):
    retention = Retention.SAMPLED
    ranks: dict[int, tuple[float, int]]
    """Each rank's CPU in percent of a core, and its resident bytes."""
    gpus: tuple[GpuReading, ...] = ()


class TimedOut(Event):
    seconds: float


class Interrupted(Event):
    midway: bool = False
    """Whether the run had neither ended nor hung."""
    stacks: dict[int, Stack] = field(default_factory=dict)
    """Where the ranks were that were still running code."""


class InterruptFailed(Event):
    """An interrupt could not bring this rank back."""

    rank: int
    stack: Stack = ()
    suspended: bool = False


class Closed(Event):
    pass


class Conclusion(Struct, frozen=True):
    """A finding without its evidence."""

    family: Family
    rule: str
    severity: Severity
    ranks: list[int]
    summary: str
    hint: str
    places: list[tuple[str, int]]


class Concluded(Event):
    """The launcher's verdict on the run. It is used only if a rank's file turns out to be incomplete."""

    status: Status
    findings: tuple[Conclusion, ...]
    latest: dict[int, float]
    """The time of each rank's latest event, by which a file that was cut between two records is known."""
