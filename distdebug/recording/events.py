"""Everything a recording can say. Each event is one line of JSON; docs/recording.md describes the files.

These classes are the file format. New events, and new fields with defaults, are safe. Any other change needs a new
format number and a step in `migrations`.
"""

import time
from enum import Enum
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
    """The name of the object's class, or of the function."""
    defined_at: Frame | None = None


TensorRole = Literal[
    "parameter", "buffer", "gradient", "optimizer", "attribute", "unregistered", "input", "stray", "value"
]


class Entry(Struct, frozen=True, array_like=True):
    """One tensor of a model. The path of an optimizer's state is `parameter:key`."""

    path: str
    role: TensorRole
    device: str
    dtype: str
    shape: Shape


class Layout(Struct, frozen=True, omit_defaults=True):
    name: str
    entries: tuple[Entry, ...]
    wrapped_on: str = ""
    """The device that DDP was built for."""
    managed: bool = False
    """Whether a library moves the model's tensors as they are needed."""
    moves_inputs: bool = False
    home: str = ""
    """The GPU on which all of it belongs. Empty if its weights are there, or if their layout may be deliberate."""
    ran: bool = False
    """Whether a forward has succeeded with the weights and the inputs on these devices."""
    blamed: tuple[Entry, ...] = ()
    """The tensors that a device error was put down to."""
    met: str = ""
    """The device of the other tensor in that error."""


How = Literal["made", "moved", "loaded", "unpickled"]
"""How a tensor came to be on its device. An unpickled one arrived from another rank, inside an object."""
Via = Literal["", "DataLoader", "map_location"]
"""What chose a tensor's device, if the line that made or loaded it did not."""


class Operand(Struct, frozen=True, omit_defaults=True):
    """One of two tensors whose devices differ."""

    name: str
    role: TensorRole
    device: str
    how: How
    origin: Stack
    wrapped_on: str = ""
    via: Via = ""
    computed: bool = False
    """Whether `how` and `origin` are those of a tensor that this one was computed from."""
    assigned: Stack = ()
    """The line that assigned the variable or the attribute, if the source leaves no doubt."""


class Misplacement(Struct, frozen=True, omit_defaults=True):
    """The cause of a device error: the tensor that is out of place, and one that it met."""

    odd: Operand
    other: Operand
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
    """First used by torch.load without map_location."""
    unpickled: bool = False


class Allocation(Struct, frozen=True, omit_defaults=True):
    """A share of the memory that was in use when an allocation failed, or the failed request itself."""

    kind: Literal["model", "variable", "activations", "request"]
    nbytes: int
    name: str = ""
    role: TensorRole = "value"
    """Which of a model's tensors these are."""
    tensors: int = 1
    """How many tensors a variable holds."""
    graphs: bool = False
    """Whether those tensors keep their autograd graphs alive."""


class Microbatch(Struct, frozen=True, array_like=True):
    """A microbatch on its way through one stage of a pipeline. Both are counted from 0, as PyTorch does."""

    stage: int
    index: int
    direction: Literal["forward", "backward", "weights"]
    """Zero-bubble schedules compute the gradients of the weights apart from the rest of the backward."""


class SplitOutput(Struct, frozen=True, tag=True):
    """The output of a layer under ColwiseParallel, which was used as if it were whole."""

    layer: str
    full_width: int
    parts: int
    reshaped: bool
    uneven: bool
    """Whether the reshape left one size to be inferred, and a rank's share does not divide by the others."""
    planned_at: Stack


class WholeInput(Struct, frozen=True, tag=True):
    """A layer under RowwiseParallel, which takes a rank's share of the features, was given them all."""

    layer: str
    full_width: int
    parts: int
    planned_at: Stack


class UncastTensor(Struct, frozen=True, tag=True):
    """A tensor that FSDP's mixed precision left in float32. It has no name if it is not one of the model's."""

    name: str
    role: TensorRole
    param_dtype: str
    certain: bool
    """Whether the failing expression reads it. Otherwise it belongs to a module that was running."""


class MixedTensors(Struct, frozen=True, tag=True):
    """A plain tensor and a DTensor that met in one operator."""

    operator: str
    plain: str
    role: TensorRole
    distributed: str
    placements: str


class RankOutsideGroup(Struct, frozen=True, tag=True):
    given: int
    members: tuple[int, ...]
    as_global: bool
    """Whether the argument takes a global rank, as `src` does, or a rank within the group, as `group_src` does."""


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
    parallelism: SplitOutput | WholeInput | UncastTensor | MixedTensors | RankOutsideGroup | None = None
    allocations: tuple[Allocation, ...] | None = None
    """After running out of memory: what held it, largest first."""


class Memory(Struct, frozen=True, omit_defaults=True):
    """What the launcher saw of memory before a rank was killed, in bytes."""

    first: int
    last: int
    available: int
    """Free memory on the machine, or under the container's limit if that is lower."""
    oom_kills: int | None = None
    """How many out-of-memory kills the kernel counted during the job. None where it cannot be read."""


class Event(Struct, tag=True, tag_field="event", kw_only=True, omit_defaults=True):
    t: float = field(default_factory=time.time)


# Written by a rank. Ids count within one process, so they start again after `Started`.


class Started(Event):
    pid: int
    torch: str
    node: str = ""
    """A hash of the host's name. Empty for ranks that distdebug launched, which are all on one node."""
    root: str = ""
    """The folder that file names are relative to."""
    local_rank: int | None = None


class Alive(Event):
    """A sign of life from a rank under `record`, with its CPU use in percent of a core, and resident bytes."""

    cpu: float
    memory: int
    gpus: "tuple[GpuReading, ...]" = ()
    """What NVML says of the rank's GPUs. The first rank of a node reports all of them."""


class Stopped(Event):
    """A signal from outside ended the rank, through no fault of its own."""

    signal: str
    stack: Stack = ()
    handled: bool = False
    """Whether the program handled the signal, and then ended by itself."""


class RendezvousBegan(Event):
    """A rank of a watched command called init_process_group, with these arguments or variables."""

    site: int
    method: str
    """The scheme of `init_method`, such as "env", "tcp" or "file"; or "store" if the program made the store."""
    address: str
    """The host, or the file's path."""
    port: int
    rank: int
    world_size: int

    @property
    def is_local(self) -> bool:
        """Whether only this machine's processes can take part."""
        return self.address in ("localhost", "::1") or self.address.startswith(("127.", "/tmp/"))


class RendezvousEnded(Event):
    """init_process_group returned or raised."""


class ChildIsRank(Event):
    """A process that a launched rank had started called init_process_group. That process writes this, and stops."""

    stack: Stack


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
    timeout: float = 0.0
    """Seconds after which the group's watchdog would have ended the rank, had distdebug not turned it off."""
    dimension: str = ""
    """The name of the DeviceMesh dimension that it runs along."""


class Mesh(Event):
    """A DeviceMesh that the rank is in."""

    dimensions: tuple[str, ...]
    shape: Shape
    ranks: tuple[int, ...]
    """In row-major order."""
    groups: tuple[str, ...]
    """The rank's group along each dimension."""
    named: bool = True
    """False if the program gave no names, and `dimensions` are torch's `dim_0`, `dim_1` and so on."""


PlacementKind = Literal["shard", "replicate", "partial"]
Placer = Literal["DTensor", "DDP", "FSDP", ""]
"""What places a tensor along a group. Nothing does for a layer that a tensor-parallel plan leaves out."""


class Placement(Struct, frozen=True, array_like=True):
    group: str
    kind: PlacementKind
    by: Placer
    dim: int | None = None
    """The tensor's dimension that is sharded. None if it was flattened first."""


class Piece(Struct, frozen=True, array_like=True):
    """What one rank holds of a tensor."""

    path: str
    dtype: str
    shape: Shape
    """The shape of the whole tensor."""
    placements: tuple[Placement, ...]
    start: Shape | None = None
    """Where the piece begins in each dimension. None if it is the whole, or was flattened first."""
    size: Shape | None = None
    """The piece's shape. None if it is the whole."""


class Sharding(Event):
    """A model's parameters at its first call in a run, or a model or a DTensor that a run left in a variable."""

    name: str
    pieces: tuple[Piece, ...]
    called: bool = False


class Issuer(str, Enum):
    """Who issued an op."""

    USER = "user"
    DDP = "DDP"
    FSDP = "FSDP"
    DTENSOR = "DTensor"
    PIPELINE = "pipeline"
    CHECKPOINT = "checkpoint"
    JOIN = "join"
    SYNC_BATCH_NORM = "SyncBatchNorm"
    LIBRARY = "library"
    """Any other library, including one that only a later release knows."""

    @classmethod
    def _missing_(cls, value: object) -> "Issuer":
        return cls.LIBRARY


class Role(str, Enum):
    """What an op does for its issuer."""

    NONE = ""
    SETUP = "setup"
    GRADIENTS = "gradients"
    PARAMETERS = "parameters"
    PREFETCH = "prefetch"
    BUFFERS = "buffers"
    BUCKETS = "buckets"
    ORDER_CHECK = "order check"
    CLIPPING = "clipping"
    STATE_DICT = "state dict"
    FULL_TENSOR = "full tensor"
    OBJECTS = "objects"
    METRIC = "metric"
    SHADOW = "shadow"
    """join() issues the op for a rank that has run out of batches."""

    @classmethod
    def _missing_(cls, value: object) -> "Role":
        return cls.NONE


class Thread(Struct, frozen=True, array_like=True):
    """The nth thread that the program started from a site."""

    site: int
    nth: int


class ThreadStarted(Event):
    site: int
    nth: int


class Call(Event):
    """What a collective, send, recv or group creation was asked to do. Repeats share one `Call`."""

    id: int
    site: int
    group: str
    op: str
    """torch's name, such as "all_reduce" or "send", or one of `signatures.CREATIONS`."""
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
    communicator: int = 0
    """Which of NCCL's communicators for the group it uses. There is one for each GPU that a rank uses, counted from 0.
    A send or recv outside a batch uses another, 1, unless the group was given a `device_id`."""
    issuer: Issuer = Issuer.USER
    role: Role = Role.NONE
    via: str = ""
    """The library function that issued it, such as `all_gather_object`. It is only shown."""
    unit: str = ""
    """The path of the FSDP unit that the collective serves."""
    module: str = ""
    """The module that caused an op of DTensor's or of the program's own, as `model.layers.0`. In a backward, it is
    known only for DTensor's ops in the first steps."""
    microbatch: Microbatch | None = None
    """What a pipeline stage sends or receives: activations in the forward, and their gradients in the backward."""
    thread: Thread | None = None
    """None for the main thread, and for autograd's."""

    @property
    def is_direct(self) -> bool:
        """Whether the program itself called this op on its own tensors."""
        return self.issuer is Issuer.USER and self.role is Role.NONE

    @property
    def is_ddp_reduction(self) -> bool:
        return self.issuer is Issuer.DDP and self.role is Role.GRADIENTS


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
    reached: float | None = None
    """When the GPU came to the op, which may be long after the host issued it."""


WaitKind = Literal["blocked", "held", "device", "soft"]


class Waiting(Event):
    """The rank has stopped for unfinished ops.

    blocked: nothing can run until they finish. held: distdebug kept a mismatched op from being issued.
    device: a stream waits for them, but the host may yet go on. soft: a timeout or another thread may help.
    """

    ops: tuple[int, ...]
    kind: WaitKind
    since: float
    queued: tuple[int, ...] = ()
    """The first op of each channel that was issued but has not started, because its stream is stuck."""
    polls: bool = False
    """Whether the program keeps asking if the ops have completed, instead of waiting for them."""


class Resumed(Event):
    pass


class WaitingOnStore(Event):
    """The program has stopped until a store has these keys. With no keys, that wait is over."""

    keys: tuple[str, ...] = ()
    stack: Stack = ()
    since: float = 0.0


class Trained(Event):
    """A rank that has issued no op has stepped an optimizer."""

    site: int
    shares: bool
    """Whether it has another way to its peers, such as shared memory, a queue or a store."""
    accelerate_on: str = ""
    """The type of device on which accelerate runs, if it takes this rank for the only process."""


class ModuleOrder(Event):
    """The modules that ZeRO-3 gathered in the latest forwards: each one's path, and the site of its first call."""

    latest: int
    """The number of the last of these forwards, counted from 1 in each run."""
    forwards: tuple[tuple[tuple[str, int], ...], ...]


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
    """When a batch or an optimizer step began. These two are recorded as they end, and other steps as they begin."""


class Ended(Event):
    kind: Literal["forward", "backward", "span"]


class Lingered(Event):
    """The user's line that the main thread was on, after it had recorded nothing for a while."""

    site: int


class Descheduled(Event):
    """How long the main thread was ready to run but had no CPU core, since the previous such event."""

    seconds: float


class PipelineStep(Event):
    """A pipeline schedule's `step` or `eval` began, for the nth time in this run among these ranks."""

    site: int
    nth: int
    made: int
    """The site at which the schedule was made."""
    schedule: str
    microbatches: int
    backward: bool
    has_loss: bool
    stages: tuple[int, ...]
    """The stages that this rank runs."""
    ranks: tuple[int, ...]
    """The rank on which this rank expects each stage to be."""
    group: tuple[int, ...]
    batch: tuple[Shape, ...] = ()
    """The shapes of the first stage's inputs."""
    first_batch: tuple[Shape, ...] = ()
    """The same, in the step that sized the stages' buffers."""


class StageRan(Event):
    """A stage has computed its part of a microbatch."""

    microbatch: Microbatch
    since: float


class StageFailed(Event):
    """An exception left a stage's forward, its loss function or its backward."""

    microbatch: Microbatch
    in_loss: bool = False


class Checkpointing(Event):
    """torch.distributed.checkpoint began its nth save or load of this run among these ranks."""

    site: int
    action: Literal["save", "load"]
    nth: int
    group: tuple[int, ...]
    path: str
    resolved: str
    """A hash of the absolute path, which is equal for two spellings of one folder."""
    coordinated: bool = True
    """Whether the ranks make one checkpoint together, and not one each."""
    thread: Thread | None = None


class CheckpointFailed(Event):
    """The errors inside a CheckpointException, each with the ranks that had it."""

    began: Checkpointing
    errors: tuple[tuple[tuple[int, ...], Error], ...]


class SaveOverlapped(Event):
    """A call used a group while the thread of an `async_save` from this site was still using it."""

    site: int
    call: int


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
    library: str
    """The name of the library's probe, such as "FSDP2"."""
    shard_bytes: int
    full_bytes: int


class Transition(Event):
    unit: int
    before: str
    after: str
    recomputing: bool = False
    cut_short: bool = False
    """Whether the unit went back to IDLE because of an exception or an interrupt."""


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
    thread: str = ""
    """The name of the thread that paused, unless it is the main one."""
    early: bool = False
    """Whether a breakpoint came before the goal of the latest `Order`."""


class Unpaused(Event):
    pass


Sync = Literal["reduced", "by hand", "frozen", "added", "outside", "placed", "unplanned"]
"""What keeps a parameter equal on its ranks: DDP, or the program's own all_reduce of its gradient. Or nothing does,
because it was frozen when DDP wrapped its model, was added later, or is in no DDP or FSDP model. A "placed"
one is a DTensor that is Replicate() along the group, and an "unplanned" one is left out of a tensor-parallel plan."""


class Replica(Struct, frozen=True, omit_defaults=True):
    name: str
    size: int
    sync: Sync
    group: str = ""
    """The ranks on which it should be equal. Empty for all."""
    site: int | None = None
    """Where the model was wrapped, or where the parameter was added to it afterwards."""


class OptimizerParameters(Event):
    """An optimizer's parameters, once for each group that holds copies, in the order of their `StepChecksums`."""

    id: int
    site: int
    """Where the optimizer was made."""
    nth: int
    """How many optimizers from that line had stepped before it in this run."""
    replicas: tuple[Replica, ...]


Unreduced = Literal["", "bypass", "no_sync"]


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
    """How many backwards the rank has run so far."""
    unreduced: Unreduced = ""
    """Why DDP reduced no gradients for this step."""
    forward: int | None = None
    """The site of the forward that was the cause."""
    schedule: int = 0
    """A hash of the learning rates of all steps since the previous check."""


class StaleOptimizer(Event):
    """An optimizer holds parameters that belong to no model, while a model's own get gradients that nothing uses."""

    optimizer: int
    made: int
    site: int
    step: int
    model: str
    orphans: tuple[str, ...]
    """The model's parameters that no optimizer steps. Empty once the program has put that right."""
    whole: bool
    """Whether none of the optimizer's parameters had a gradient."""


class NoUpdate(Event):
    """An optimizer has yet to step on any gradient. Both counts are 0 once it has."""

    optimizer: int
    made: int
    site: int
    """The site of its latest step, or of the latest backward if it has taken none."""
    backward: int
    model: str
    backwards: int
    """For how many backwards its parameters have had gradients and stayed as they were, without a step."""
    empty_steps: int
    """How many steps it has taken, each after the gradients that a backward had computed were cleared."""
    scaled: bool = False
    """Whether the program has a GradScaler, which skips steps."""


class SkippedLoad(Event):
    """`load_state_dict(strict=False)` was given so many keys, and matched none or skipped some that it was meant to."""

    site: int
    model: str
    keys: int
    matched: int
    alike: int
    """How many skipped keys are the model's own but for a prefix. If any are, the two examples are such a pair."""
    given: str
    wanted: str


class ClippedShard(Event):
    """Gradients were clipped by the norm of this rank's flat shard."""

    site: int
    model: str
    shards: int


class RepeatedByWorkers(Event):
    """The first two workers of a DataLoader yielded the same first batches of an IterableDataset of this class."""

    site: int
    dataset: str
    workers: int


InputOrigin = Literal["batch", "activation", "columns"]
"""What a model's inputs are: data, another model's output, or a view of some of the features of the data."""


class InputChecksum(Event):
    """A checksum of the inputs of a model's nth forward with gradients."""

    site: int
    model: str
    nth: int
    checksum: int
    shapes: tuple[Shape, ...] = ()
    origin: InputOrigin = "batch"


class AssumedEqual(Event):
    """The first tensor in a model's nth forward that `module` made a DTensor of, with Replicate() along `group`."""

    site: int
    model: str
    nth: int
    inputs: int
    shapes: tuple[Shape, ...]
    """The checksum and the shapes of the model's own inputs."""
    group: str = ""
    module: str = ""
    checksum: int = 0


class Shuffled(Event):
    """A DataLoader pass whose order a DistributedSampler draws from its seed and epoch."""

    loader: str
    sampler: int
    seed: int
    epoch: int
    part: int = 0
    parts: int = 1
    """The sampler's `rank` and `num_replicas`."""
    samples: int = 0


class NonFinite(Event):
    """The first NaN or Inf that a rank saw in a step after which `parameter` was not finite."""

    site: int
    step: int
    moment: tuple[int, int]
    """Which backward of that step, and how many reductions that backward had issued."""
    value: Literal["NaN", "Inf"]
    where: Literal["weights", "input", "module", "loss", "gradient", "unknown"]
    name: str = ""
    exact: bool = True
    """False if it may have come from a module before this one, whose output was no longer there to check."""
    forward: int | None = None
    parameter: str = ""
    float16: bool = False
    """Whether a weight or an output was in float16."""
    microbatch: Microbatch | None = None
    """In a pipeline. If its direction is not "forward", the value came in the gradient that the next stage sent."""

    @property
    def flow_order(self) -> tuple[int, int, int]:
        """Orders what a pipeline's stages saw as values flow: step by step, forward through the stages, then back."""
        if (part := self.microbatch) is None:
            return self.step, 2, 0
        return (self.step, 0, part.stage) if part.direction == "forward" else (self.step, 1, -part.stage)


class Uninitialised(Event):
    """A model's first forward read tensors that nothing had written since `to_empty` was called at this site."""

    site: int
    forward: int
    model: str
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]


class Raised(Event):
    """An exception left a model, a backward, a DataLoader or a thread. The program may have caught it."""

    where: Literal["forward", "backward", "DataLoader", "thread"]
    error: Error


class Exiting(Event):
    """`os._exit` was called."""

    stack: Stack
    code: int = 0
    raised: bool = False
    """Instead, a watched program ended by `raise SystemExit`, whose code only its parent is told."""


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
    replaces: str = ""
    """The text of an earlier notice from the same writer, which no longer holds."""


class Imported(Event):
    modules: dict[str, str]
    """The user's own modules, each with the file of its `Source`."""
    versions: dict[str, str]
    """The versions of the installed packages that were imported."""


class Secret(Struct, frozen=True):
    """Enough to find an environment variable's value in a text, without holding it. It is never exported."""

    name: str
    lead: str
    length: int
    head: str
    whole: str
    """Salted hashes of the value's first characters, and of the whole value."""


class Configured(Event):
    options: dict[str, str | int | float]
    env: dict[str, str]
    """Only variables on the allowlist."""
    given: tuple[str, ...]
    """The names in `env=`, allowed or not."""
    machine: dict[str, str]
    salt: str = ""
    secrets: tuple[Secret, ...] = ()
    assigned: dict[str, str] = {}
    """The variables that the user's cells set, with a stand-in for each secret."""


class Excerpt(Struct, frozen=True, omit_defaults=True):
    """Statements from one of the user's cells or files, each on the line that it had there."""

    file: str
    line: int
    """The number of the first line."""
    code: str


class Recipe(Struct, frozen=True, omit_defaults=True):
    """How to run something again."""

    kind: Literal["script", "module", "function", "spawn", "cell", "push", "command"]
    name: str = ""
    """The script's file as `Source` calls it, the module, the cell's label, or the expression for the function."""
    args: tuple[str, ...] = ()
    """A script's arguments or a command's words; or the expressions for a function's, or for pushed values."""
    kwargs: dict[str, str] = {}
    code: str = ""
    """A cell, or the code to run between the excerpts and the expressions."""
    caveats: tuple[str, ...] = ()
    excerpts: tuple[Excerpt, ...] = ()
    """The user's statements that the expressions depend on, in the order in which they ran."""
    modules: dict[str, str] = {}
    """The text of the user's modules that the excerpts import, by relative path."""


class RecipeAdded(Event):
    """Code that ran without a `RunStarted`: a push, or the script that another launcher started."""

    recipe: Recipe


class Noted(Event):
    """The user's annotation."""

    text: str
    rank: int | None = None
    finding: str = ""
    """The summary of the finding that the note is about."""
    moment: float | None = None
    """Seconds on the timeline."""


# Written by the launcher.


class RunStarted(Event):
    """The launch's target, or one cell, was handed to some ranks."""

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
    ranks: dict[int, tuple[float, int]]
    """Each rank's CPU in percent of a core, and its resident bytes."""
    gpus: tuple[GpuReading, ...] = ()


class TimedOut(Event):
    seconds: float


class Interrupted(Event):
    midway: bool = False
    """Whether the run had neither ended nor hung."""
    stacks: dict[int, Stack] = {}
    """Where the ranks were that were still running code."""


class InterruptFailed(Event):
    """An interrupt could not bring this rank back."""

    rank: int
    stack: Stack = ()
    suspended: bool = False


class Closed(Event):
    pass
