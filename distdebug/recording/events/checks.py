"""What the silent checks record."""

from typing import Literal

from msgspec import Struct

from distdebug.recording.events.values import Event, Microbatch, Retention, Shape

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

    retention = Retention.NEEDED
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
    position: int | None = None
    """If the ranks exchanged activations in that forward, how many of its modules' outputs came before the value."""
    reduced: bool = True
    """False if it was in a gradient that no reduction took to other ranks."""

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
