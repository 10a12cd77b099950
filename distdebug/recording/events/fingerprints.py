"""What `diff` compares: fingerprints of training steps, and the saves and loads by which two runs are aligned.

An *update* is a call of any optimizer's `step`. Updates are counted from 1, over the whole life of a rank.
"""

from typing import Literal

from msgspec import Struct, field

from distdebug.recording.events.values import Event, Retention, Shape

Reading = float | None
"""None stands for a number that is not finite, which JSON cannot hold."""
TrackedRole = Literal["parameter", "frozen", "buffer", "transient", "copy"]
"""A `parameter` is held by some optimizer, and a `frozen` one by none. A `transient` buffer is in no state dict.
A `copy` is a tensor of a model that was never called, or of a container that mirrors the weights, as an EMA does."""
Restorable = Literal["checkpoint", "weights", "optimizer"]


class Tracked(Struct, frozen=True, array_like=True):
    name: str
    shape: Shape
    role: TrackedRole
    in_model: bool
    """Whether it belongs to the model that is being trained."""
    group: int = -1
    """Its parameter group in the optimizer that steps, if it is in one."""
    trainable: bool = False
    tied: str = ""
    """The earlier name of the same tensor."""
    loaded: int | None = None
    """The site of the load_state_dict that restored its module before the first update."""


class TrackedTensors(Event):
    """The tensors that fingerprints list, in the model's order."""

    retention = Retention.NEEDED
    id: int
    optimizer: str
    tensors: tuple[Tracked, ...]
    loaded: int | None = None
    """The site of the load_state_dict that restored the optimizer before the first update."""


class Batch(Struct, omit_defaults=True):
    """A batch from a DataLoader."""

    site: int
    nth: int
    """Its number within the pass over the loader, from 1."""
    epoch: int | None = None
    """The epoch that the sampler was set to, if it has one."""
    checksum: int = 0


class ForwardFingerprint(Struct, omit_defaults=True):
    """A forward that a backward went through."""

    site: int
    training: int
    """How many of the model's modules were in training mode."""
    generators: dict[str, int]
    """The states of the random number generators just before it."""
    batch: Batch | None = None
    """The latest one before it."""
    inputs: int = 0
    output: int = 0


class StepFingerprint(Event):
    """One update, and the forwards and backwards since the one before."""

    site: int = 0
    update: int = 0
    step: int = 0
    """How many times this optimizer has stepped."""
    since_checkpoint: int = 0
    """Its number among the updates after the latest start, save or load."""
    tensors: int = 0
    """The id of the `TrackedTensors`."""
    weights: list[int] = field(default_factory=list)
    """The checksums of all those tensors before the update. The next four have only those that are in a group."""
    gradients: list[int] = field(default_factory=list)
    norms: list[Reading] = field(default_factory=list)
    """Those of the gradients."""
    after: list[int] = field(default_factory=list)
    state: dict[str, list[int]] = field(default_factory=dict)
    """The optimizer's state before the update, by key. What is absent reads as 0, and so do zeros."""
    count: Reading = None
    """The optimizer's own step count before the update, if it keeps one."""
    rates: list[Reading] = field(default_factory=list)
    settings: list[dict[str, str]] = field(default_factory=list)
    """The other options of each parameter group."""
    schedulers: dict[str, int] = field(default_factory=dict)
    """The `last_epoch` of each scheduler that a variable holds."""
    forwards: list[ForwardFingerprint] = field(default_factory=list)
    losses: list[Reading] = field(default_factory=list)
    backward: int = 0
    """The site of the last backward."""
    scales: list[Reading] = field(default_factory=list)
    """The GradScaler's, at each backward."""
    skipped: int = 0
    """How many of the backwards, from the first on, were for steps that the GradScaler skipped."""
    half: bool = False
    """Whether anything was computed in 16 bits."""
    missed: int = 0
    """How many backwards were over before the rank learnt that this update needs a fingerprint."""
    generators_before: dict[str, int] = field(default_factory=dict)
    """The generators' states after the previous update, save or load."""
    generators: dict[str, int] = field(default_factory=dict)
    """Their states at this update."""
    passes: list[tuple[int, int]] = field(default_factory=list)
    """The site at which a pass over a DataLoader began, and the state of torch's generator just before, for each."""

    @property
    def dispensability(self) -> int:
        """The first two after a save show most faults of a resume: a scheduler's shows only in the second."""
        return max(self.since_checkpoint - 2, 0)


class Saved(Event):
    site: int
    updates: int
    """How many came before."""
    checkpoint: str = ""
    """Identifies what was written, for a later `Restored`. Empty for a call of `state_dict`."""


class Restored(Event):
    """A load before the first update."""

    site: int
    what: Restorable
    checkpoint: str = ""
    missing: tuple[str, ...] = ()
    """The first few keys that `load_state_dict(strict=False)` did not find."""
