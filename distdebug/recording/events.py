"""Everything a recording can say. Each event is one line of JSON; docs/recording.md describes the files.

These classes are the file format. Add events and fields with defaults; never rename or remove one.
"""

import time
from typing import Literal

from msgspec import Struct, field


class Frame(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    code: str = ""
    user: bool = False
    """False for the standard library and installed packages."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


Stack = tuple[Frame, ...]
"""Outermost call first."""
Shape = tuple[int, ...]


def user_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if frame.user)


class Unpicklable(Struct, frozen=True, omit_defaults=True):
    """The object that kept a DataLoader's workers from starting."""

    path: str
    kind: Literal["lambda", "local", "renamed", "resource"]
    name: str
    """Of its class or function."""
    defined_at: Frame | None = None


Role = Literal["parameter", "buffer", "gradient", "optimizer", "attribute", "unregistered", "input", "stray", "value"]


class Entry(Struct, frozen=True, array_like=True):
    """One tensor of a model. The path of an optimizer's state is `parameter:key`."""

    path: str
    role: Role
    device: str
    dtype: str
    shape: Shape


class Layout(Struct, frozen=True, omit_defaults=True):
    name: str
    entries: tuple[Entry, ...]
    wrapped_on: str = ""
    """The device that DDP was built for."""
    managed: bool = False
    """A library moves its tensors as they are needed."""
    moves_inputs: bool = False


class Suspect(Struct, frozen=True, omit_defaults=True):
    """One of two tensors whose devices differ."""

    name: str
    role: Role
    device: str
    how: Literal["made", "moved", "loaded"]
    origin: Stack
    wrapped_on: str = ""


class Misplacement(Struct, frozen=True, omit_defaults=True):
    odd: Suspect
    other: Suspect
    expected: str
    model: str
    module: str


class ShardedUse(Struct, frozen=True):
    """An FSDP parameter that was read while its unit was sharded."""

    name: str
    unit: str
    full_shape: Shape
    local_shape: Shape


class GpuUse(Struct, frozen=True, omit_defaults=True):
    device: str
    peak: int
    origin: Stack = ()
    loaded: bool = False
    """By torch.load without map_location."""


class Error(Struct, omit_defaults=True):
    type: str
    message: str
    stack: Stack = ()
    locals: dict[str, str] = {}
    cause: "Error | None" = None
    explicit_cause: bool = False
    """`raise ... from cause`, as opposed to an error while handling `cause`."""
    parameters: tuple[str, ...] = ()
    """The names of the parameters that a DDP error gives by index."""
    worker_stack: Stack = ()
    unpicklable: Unpicklable | None = None
    misplacement: Misplacement | None = None
    sharded_use: ShardedUse | None = None
    holders: dict[str, int] | None = None
    """After running out of memory: the bytes that each thing held."""


class Memory(Struct, frozen=True, omit_defaults=True):
    """What the launcher saw of memory before a rank was killed, in bytes."""

    first: int
    last: int
    available: int
    """On the machine, or under the container's limit if that is lower."""
    oom_kills: int | None = None
    """How far the kernel's counter rose. None where it cannot be read."""


class Event(Struct, tag=True, tag_field="event", kw_only=True, omit_defaults=True):
    t: float = field(default_factory=time.time)


# Written by a rank. Ids count within one process, so they start again after `Started`.


class Started(Event):
    pid: int
    torch: str
    node: str = ""
    """Without a launcher: a hash of the host's name, which tells whose clock and whose process id this is."""
    root: str = ""
    """The folder that file names are relative to."""


class Alive(Event):
    """Without a launcher, a rank measures itself: CPU in percent of a core, and resident bytes."""

    cpu: float
    memory: int


class Stopped(Event):
    """A signal from outside ended the rank, through no fault of its own."""

    signal: str
    stack: Stack = ()


class Source(Event):
    file: str
    text: str


class Site(Event):
    id: int
    stack: Stack


class Group(Event):
    id: str
    """The same on all members, and new each time the group is rebuilt."""
    name: str
    members: tuple[int, ...]
    backend: str
    default: bool = False


class Call(Event):
    """What a collective, send, recv or group creation was asked to do. Repeats share one `Call`."""

    id: int
    site: int
    group: str
    op: str
    shapes: tuple[Shape, ...] = ()
    dtype: str = ""
    device: str = "cpu"
    sizes: tuple[int, ...] = ()
    """The element counts on which all ranks must agree; for all_to_all, what goes to each member."""
    expects: tuple[int, ...] = ()
    """For all_to_all, the elements expected from each member."""
    root: int | None = None
    reduce: str = ""
    peer: int | None = None
    """The other end of a send or recv (None: any source), or the rank given to init_process_group."""
    tag: int = 0
    purpose: str = ""
    unit: str = ""
    """The FSDP unit that the collective serves."""


class Issued(Event):
    id: int
    call: int
    seq: int
    key: str = ""
    """The mapping key of the loop around the call, as `name='de'`."""
    handling: Error | None = None
    """The exception that was being handled at the time."""


class Completed(Event):
    op: int
    source: int | None = None
    """Who sent, for a recv from any source."""
    since: float | None = None
    """When the rank began to wait for it, if it did so in Python."""


WaitKind = Literal["blocked", "held", "device", "soft"]


class Waiting(Event):
    """The rank has stopped for unfinished ops.

    blocked: nothing can run until they finish. held: distdebug kept a mismatched op from being issued.
    device: they are queued on a GPU, and the host may yet go on. soft: a timeout or another thread may help.
    """

    ops: tuple[int, ...]
    kind: WaitKind
    since: float


class Resumed(Event):
    pass


StepKind = Literal["loader", "batch", "exhausted", "forward", "backward", "optimizer", "span"]


class Step(Event):
    """The start of a DataLoader pass, one of its batches, its end, or a phase of training."""

    kind: StepKind
    site: int
    name: str = ""
    """The model's variable, the span's name, or the number of the DataLoader pass."""
    wrapper: Literal["", "DDP", "FSDP"] = ""
    grad: bool = True
    no_sync: bool = False
    join: bool = False
    since: float = 0.0
    """When a batch or an optimizer step began. They are recorded as they end, and the rest as they begin."""


class Ended(Event):
    kind: Literal["forward", "backward", "span"]


class Model(Event):
    """A model as it was given to DDP."""

    site: int
    group: str
    tensors: dict[str, str]
    """Parameters and buffers, as name -> `float32[4,2]`."""


class UnusedParameters(Event):
    """A backward ended while DDP still waited for these parameters' gradients, or, with none, without reaching any."""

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
    """The rank called set_device."""


class GpuMemory(Event):
    """What torch holds on one GPU."""

    device: str
    uuid: str
    allocated: int
    reserved: int


ROOT_UNIT = "root"


class Unit(Event):
    """An FSDP unit. Sizes are those of its parameters, in the dtype that they are kept in."""

    id: int
    model: str
    path: str
    library: Literal["FSDP2", "FSDP1", "fairscale"]
    shard_bytes: int
    full_bytes: int


class Transition(Event):
    unit: int
    before: str
    after: str
    recomputing: bool = False


class UnitAction(Event):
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


class Unpaused(Event):
    pass


Sync = Literal["reduced", "by hand", "frozen", "added", "outside"]
"""What keeps a parameter equal on its ranks: DDP, or the program's own all_reduce of its gradient. Or nothing does,
because it was frozen when DDP wrapped its model, was added later, or is in no DDP or FSDP model."""


class Replica(Struct, frozen=True, omit_defaults=True):
    name: str
    size: int
    sync: Sync
    group: str = ""
    """The ranks on which it should be equal. Empty for all."""
    site: int | None = None
    """Where its model was wrapped or, if it was added later, where that happened."""


class OptimizerParameters(Event):
    """An optimizer's parameters that are not sharded, in the order of their `StepChecksums`."""

    id: int
    site: int
    """Where the optimizer was made."""
    nth: int
    """How many optimizers from that line had stepped before it in this run."""
    replicas: tuple[Replica, ...]


class StepChecksums(Event):
    """Checksums of the watched parameters around one optimizer step, which is counted from 1 in each run."""

    watched: int
    step: int
    site: int
    before: tuple[int, ...]
    gradients: tuple[int, ...]
    after: tuple[int, ...]
    rates: tuple[float, ...]
    backwards: int
    """How many the rank has run so far."""
    unreduced: Literal["", "bypass", "no_sync"] = ""
    """Why DDP reduced no gradients for this step."""
    forward: int | None = None
    """The site of the forward that was the cause."""


class StaleOptimizer(Event):
    """An optimizer holds parameters of no model, and a model's get gradients that no optimizer uses."""

    optimizer: int
    made: int
    site: int
    step: int
    model: str
    orphans: tuple[str, ...]
    """Empty once that is no longer so."""
    whole: bool
    """None of the optimizer's parameters had a gradient."""


class InputChecksum(Event):
    """A checksum of the inputs of a DDP or FSDP model's nth forward with gradients."""

    site: int
    model: str
    nth: int
    checksum: int


class Shuffled(Event):
    """A DataLoader pass whose order a DistributedSampler draws from its seed and epoch."""

    loader: str
    sampler: int
    seed: int
    epoch: int


class NonFinite(Event):
    """The first NaN or Inf that a rank saw in a step after which `parameter` was not finite."""

    site: int
    step: int
    moment: tuple[int, int]
    """Which backward of that step, and after how many of its reductions."""
    value: Literal["NaN", "Inf"]
    where: Literal["weights", "input", "module", "loss", "gradient", "unknown"]
    name: str = ""
    exact: bool = True
    """False if it may have come from a module before this one, whose output was no longer there to check."""
    forward: int | None = None
    parameter: str = ""


class Raised(Event):
    """An exception left a model, a backward, a DataLoader or a thread. The program may have caught it."""

    where: Literal["forward", "backward", "DataLoader", "thread"]
    error: Error


class Exiting(Event):
    """`os._exit` was called."""

    stack: Stack
    code: int = 0


class Finished(Event):
    run: int
    result: str = ""
    """The repr of what was returned."""
    exit_stack: Stack = ()
    """Where `sys.exit(0)` was called, if it was."""


class Failed(Event):
    run: int
    error: Error


class Notice(Event):
    text: str


class Imported(Event):
    modules: dict[str, str]
    """The user's own, each with the file of its `Source`."""
    versions: dict[str, str]
    """Of installed packages."""


class Secret(Struct, frozen=True):
    """Enough to find an environment variable's value in a text, without holding it. It is never exported."""

    name: str
    lead: str
    length: int
    head: str
    whole: str
    """Salted hashes of its first characters, and of all."""


class Configured(Event):
    options: dict[str, str | int | float]
    env: dict[str, str]
    """Only variables on the allowlist."""
    given: tuple[str, ...]
    """The names in `env=`, allowed or not."""
    machine: dict[str, str]
    salt: str = ""
    secrets: tuple[Secret, ...] = ()


class Recipe(Struct, frozen=True, omit_defaults=True):
    """How to run something again."""

    kind: Literal["script", "module", "function", "cell", "push"]
    name: str = ""
    """The script's file as `Source` calls it, the module, or the expression for the function."""
    args: tuple[str, ...] = ()
    """A script's arguments; or the expressions for a function's, or for pushed values."""
    kwargs: dict[str, str] = {}
    code: str = ""
    """A cell, or the definitions that the expressions need."""
    caveats: tuple[str, ...] = ()


class RecipeAdded(Event):
    """What no `RunStarted` tells: a push, or the script that another launcher started."""

    recipe: Recipe


class Noted(Event):
    """The user's annotation."""

    text: str
    rank: int | None = None
    finding: str = ""
    """Its summary."""
    moment: float | None = None
    """Seconds on the timeline."""


# Written by the launcher.


class RunStarted(Event):
    """The launch's target, or one cell, was handed to some ranks."""

    run: int
    ranks: tuple[int, ...]
    cell: bool = False
    """More runs may follow on the same ranks."""
    fresh: bool = False
    """On new processes."""
    recipe: Recipe | None = None


class Exited(Event):
    rank: int
    code: int
    """Minus the signal's number, if one ended the rank."""
    signal: str = ""
    stack: Stack = ()
    memory: Memory | None = None


class StackSample(Event):
    """Where a rank was while others waited for it."""

    rank: int
    stack: Stack
    state: Literal["busy", "idle", "stopped", "unknown"]
    worker_stacks: tuple[Stack, ...] = ()


class GpuReading(Struct, frozen=True, omit_defaults=True):
    """None is a field that NVML could not give."""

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
    ranks: dict[int, tuple[float, int]]
    """Each rank's CPU in percent of a core, and its resident bytes."""
    gpus: tuple[GpuReading, ...] = ()


class TimedOut(Event):
    seconds: float


class Interrupted(Event):
    midway: bool = False
    """The run had neither ended nor hung."""


class InterruptFailed(Event):
    """An interrupt could not bring this rank back."""

    rank: int
    stack: Stack = ()
    suspended: bool = False


class Closed(Event):
    pass


EVENT_TYPES = tuple(Event.__subclasses__())
