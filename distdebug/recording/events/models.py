"""What a rank records of its models: their devices, their FSDP units, and the pauses to look at them."""

from typing import Literal

from distdebug.recording.events.values import Event, GpuUse, Layout, Retention


class Model(Event):
    """A model as it was given to DDP."""

    site: int
    group: str
    tensors: dict[str, str]
    """Parameters and buffers, as name -> `float32[4,2]`."""


class UnusedParameters(Event):
    """DDP was still waiting for these gradients when a backward ended. Empty if the backward reached no parameter."""

    parameters: tuple[str, ...]


class Moved(Event):
    """A module changed device."""

    site: int
    name: str
    source: str
    destination: str


class Placed(Event):
    layouts: tuple[Layout, ...]
    expected: str = ""
    """The rank's own GPU."""


class UsedGpus(Event):
    uses: tuple[GpuUse, ...]
    expected: str
    count: int
    chosen: bool
    """Whether the rank called set_device."""


class GpuMemory(Event):
    """The most that torch held on one GPU since the previous such event."""

    retention = Retention.SAMPLED
    device: str
    uuid: str
    allocated: int
    reserved: int


ROOT_UNIT = "root"


class Unit(Event):
    """An FSDP unit. Sizes are those of its parameters, in the dtype that they are kept in."""

    retention = Retention.NEEDED
    id: int
    model: str
    path: str
    library: str
    """The name of the library's probe, such as "FSDP2"."""
    shard_bytes: int
    full_bytes: int


class Transition(Event):
    retention = Retention.DROPPED
    unit: int
    before: str
    after: str
    recomputing: bool = False
    cut_short: bool = False
    """Whether the unit went back to IDLE because of an exception or an interrupt."""


class UnitAction(Event):
    retention = Retention.DROPPED
    unit: int
    what: Literal["gather", "free", "prefetch", "recompute"]


class StateRefused(Event):
    """One of FSDP's assertions about a unit's state failed."""

    unit: int
    expected: tuple[str, ...]
    actual: str


PauseKind = Literal["placement", "fsdp", "collective", "optimizer", "breakpoint"]


class Paused(Event):
    kind: PauseKind
    text: str
    site: int
    thread: str = ""
    """The name of the thread that paused, unless it is the main one."""
    early: bool = False
    """Whether a breakpoint came before the goal of the latest `Order`."""


class Unpaused(Event):
    pass
