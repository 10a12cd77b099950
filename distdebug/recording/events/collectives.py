"""What a rank records of its groups, meshes, ops and waits."""

from enum import Enum
from typing import Literal

from msgspec import Struct

from distdebug.recording.events.values import Error, Event, Microbatch, Retention, Shape, Stack


class Group(Event):
    retention = Retention.NEEDED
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

    retention = Retention.NEEDED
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

    retention = Retention.NEEDED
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
    retention = Retention.NEEDED
    id: int
    call: int
    seq: int
    key: str = ""
    """The mapping key of the loop around the call, as `name='de'`."""
    handling: Error | None = None
    """The exception that was being handled at the time."""


class Completed(Event):
    retention = Retention.NEEDED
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
