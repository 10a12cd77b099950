"""The base of every event, and the values that events share."""

import time
from enum import Enum, auto
from typing import ClassVar, Literal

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


class Retention(Enum):
    """What is left of a kind of event from the middle of a long recording."""

    KEPT = auto()
    """All of them while there is room. Then the kind that takes the most room keeps only its first and its latest."""
    NEEDED = auto()
    """Later events depend on them, so they are kept even if there is no room."""
    SAMPLED = auto()
    """A few hundred, evenly spaced."""
    DROPPED = auto()


class Event(Struct, tag=True, tag_field="event", kw_only=True, omit_defaults=True):
    retention: ClassVar[Retention] = Retention.KEPT
    t: float = field(default_factory=time.time)

    @property
    def dispensability(self) -> int:
        """When a kind of event has no room, those with the highest number go first."""
        return 0
