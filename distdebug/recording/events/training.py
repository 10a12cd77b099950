"""What a rank records of its steps, pipeline stages and checkpoints."""

from typing import Literal

from distdebug.recording.events.collectives import Thread
from distdebug.recording.events.values import Error, Event, Microbatch, Retention, Shape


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

    retention = Retention.NEEDED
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
    folded: int = 0
    """In the middle of a long run, how many steps like it this one stands for. It is the last of them."""

    @property
    def times(self) -> int:
        return self.folded or 1


class Ended(Event):
    retention = Retention.NEEDED
    kind: Literal["forward", "backward", "span"]


class Lingered(Event):
    """The user's line that the main thread was on, after it had recorded nothing for a while."""

    retention = Retention.DROPPED
    site: int


class Descheduled(Event):
    """How long the main thread was ready to run but had no CPU core, since the previous such event."""

    retention = Retention.DROPPED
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

    retention = Retention.DROPPED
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
