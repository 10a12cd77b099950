"""What the ranks of `verify` write about their first optimizer steps. The files are temporary, and have no format.

The job writes its tensors and samples as blobs. The reference, which is the same program in one process, reads them,
and adds to its own trace how its gradients and updates compare.
"""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from distdebug.recording.events import Frame, Shape

Feeding = Literal["merged", "in turn", "whole"]
"""What a fetch gives the reference: the ranks' batches merged, one rank's batch, or all the batches of a step."""
LOADER = "DataLoader "
"""Begins the key of a DataLoader's fetches."""


@dataclass(frozen=True)
class Plan:
    """What `verify` asks of a rank."""

    steps: int
    started: float
    """Files from before this time are the user's, and must not be overwritten."""
    job: Path | None = None
    """For the reference, the job's scratch folder."""
    feeding: Feeding = "merged"
    repeats: int = 1
    """For the reference, how many micro-batches it runs for each one of a rank's."""


class Piece(Struct, frozen=True, array_like=True):
    """A tensor on disk."""

    blob: str
    """Empty for a gradient that is None."""
    dtype: str
    shape: Shape
    start: int | None = None
    """For a flat shard, the index of its first element."""


class Products(Struct, frozen=True, array_like=True):
    """The dot products of the reference's tensor, and the one that some ranks of the job have."""

    ranks: tuple[int, ...]
    job: float
    cross: float
    reference: float


class Parameter(Struct):
    group: int
    """The index of its `param_group`."""
    size: int
    """How many elements this rank holds."""
    after_backward: float
    at_step: float
    """These two are squared norms of this rank's part of the gradient."""
    clipped: float
    """The factor by which torch's clipping scaled the gradient."""
    weights: Piece | None = None
    gradient: Piece | None = None
    stepped: Piece | None = None
    """These three are the job's. The rest are the reference's."""
    gradients: list[Products] = []
    updates: list[Products] = []
    rounding: float = 0.0
    """The norm of the error that rounding the weights may leave in an update."""


class Number(Struct, frozen=True, array_like=True):
    """Something that a loss is multiplied or divided by."""

    value: float
    line: Frame | None


class Loss(Struct):
    """One backward."""

    backward: Frame | None
    line: Frame | None
    """The latest call of one of torch's loss functions."""
    value: float
    scalings: list[Number]
    """The constants, from the last to be applied to the first."""
    counts: list[Number]
    """What the loss divides by that depends on the batch: numbers of elements or targets, and tensors."""
    over: Literal["", "tokens", "class weights"]
    summed: bool
    factor: float | None
    """If the loss is one mean or sum times a constant, that constant."""
    elements: int
    """If it is one sum, the number of terms."""


class Input(Struct, frozen=True, array_like=True):
    """Sums of a model's input, which do not depend on how it is split or ordered."""

    digest: str
    size: int
    total: float
    squares: float


class Step(Struct):
    """One call of an optimizer's `step`, and all that happened since the call before."""

    number: int = 0
    optimizer: int = 0
    kind: str = ""
    """The optimizer's class."""
    state: dict[str, Piece] = {}
    """The job's parameters and buffers, as its forwards found them."""
    parameters: dict[str, Parameter] = {}
    """By the model's number, a colon, and the path in it."""
    settings: list[dict[str, float]] = []
    """The numbers in each `param_group`."""
    losses: list[Loss] = []
    inputs: list[list[Input]] = []
    """For each forward of the step's first model."""
    lines: dict[str, Frame] = {}
    """By what happened there: "step", "forward", "clip", "early clip", "edit", "reduce", "exchange", "schedule"."""
    libraries: set[str] = set()
    """The modules that called the backward or the scheduler, of those that have a fix of their own."""
    cleared: dict[int, Frame | None] = {}
    """Where gradients were zeroed, by the number of backwards before that."""
    scheduler_steps: int = 0
    fetched: int = 0
    """The samples that DataLoaders gave, or in the reference would have given."""
    random: Literal["", "inputs", "forward"] = ""
    """Where random numbers were drawn that the reference may not share."""
    rng: str = ""
    low_precision: bool = False
    guessed: list[str] = []
    """The parameters that the job splits by hand, and that the reference joined without proof of how."""
    apart: dict[str, list[tuple[int, ...]]] = {}
    """The parameters that the job's ranks had different values of, with the ranks that had each."""


class Ending(Struct, frozen=True):
    """Why a rank was stopped."""

    cause: Literal["done", "save", "no step", "limit"]
    line: Frame | None = None
    detail: str = ""


class Trace(Struct):
    steps: list[Step] = []
    fetches: dict[str, list[str]] = {}
    """For each DataLoader and each line that draws random numbers, the blob of each fetch. Empty ends an epoch."""
    repeated: set[str] = set()
    """The keys of the `fetches` that training makes, unlike setting up."""
    lengths: dict[str, int] = {}
    """For each dataset, the length of the DataLoader that read it."""
    asked_lengths: set[int] = set()
    """The lengths of DataLoaders that the user's code took before training."""
    reduction: Frame | None = None
    """Where the program changed how DDP or FSDP averages gradients."""
    overwritten: set[str] = set()
    """The user's files that the program overwrote or deleted before it trained."""
    scheduler: Frame | None = None
    """Where the scheduler was made."""
    models: list[str] = []
    sharded: list[str] = []
    """The parameters that tensor parallelism splits."""
    turned_off: set[str] = set()
    untrained: int = 0
    """How many parameters require a gradient, and were in none of the `steps`."""
    ending: Ending | None = None


def has_loader(trace: Trace) -> bool:
    return any(key.startswith(LOADER) for key in trace.repeated)


def is_per_micro_batch(trace: Trace, key: str) -> bool:
    """Whether a loader or a draw was used once for each backward, but for reading ahead."""
    backwards = [len(step.losses) for step in trace.steps]
    ahead = sum(map(bool, trace.fetches.get(key, ()))) - sum(backwards)
    return 0 <= ahead <= max(backwards, default=0)


def accumulates(trace: Trace) -> bool:
    """Whether each backward has a batch of its own, unlike the several backwards of a GAN."""
    keys = (key for key in trace.repeated if key.startswith(LOADER) or not has_loader(trace))
    return any(is_per_micro_batch(trace, key) for key in keys)


def scratch_in(recording: Path) -> Path:
    return recording / "verify"


def write(scratch: Path, rank: int, trace: Trace) -> None:
    draft = scratch / f"rank{rank}.draft"  # so that the launcher never sees half of it
    with suppress(OSError) if trace.ending else nullcontext():  # an empty file still tells of the end
        draft.write_bytes(msgspec.msgpack.encode(trace))
        draft.replace(draft.with_suffix(".trace"))
    if trace.ending:
        draft.with_suffix(".ended").touch()


def read(scratch: Path, rank: int) -> Trace:
    path = scratch / f"rank{rank}.trace"
    is_over = path.with_suffix(".ended").exists()
    trace = msgspec.msgpack.decode(path.read_bytes(), type=Trace) if path.exists() else Trace()
    if is_over and not trace.ending:
        trace.ending = Ending("limit", None, "the disk has no room for the steps' tensors")
    return trace


def ranks_in(scratch: Path) -> range:
    return range(len(list(scratch.glob("*.trace"))))


def has_ended(scratch: Path) -> bool:
    return any(scratch.glob("*.ended"))
