"""One optimizer step of a job beside the same step of its reference, which is the program run as one process."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from distdebug.diagnose.findings import Explanation, quoting
from distdebug.recording.events import Frame
from distdebug.recording.traces import Feeding, Input, Products, Step, Trace, has_loader
from distdebug.text.words import count, listing

TOLERANCE, LOW_PRECISION_TOLERANCE = 2e-3, 3e-2
"""Relative errors up to these are rounding. Correct jobs show about 1e-6 in float32, and 6e-3 under bf16 autocast."""
_LEEWAY = 5
"""One parameter may be off by this many times the tolerance, as when rounding flips a ReLU."""
_FLOOR = 1e-2
"""A gradient that is zero in theory is all rounding, so errors are relative to at least this share of the largest."""


@dataclass(frozen=True)
class Gap:
    """How far one of the job's tensors is from the reference's."""

    versions: Sequence[Products]
    floor: float
    scale: float = 1.0
    """Multiplies the job's tensor."""

    def error(self, factor: float = 1.0) -> float:
        """Return the relative error, after the reference's tensor is multiplied by `factor`."""
        return self.distance(factor) / (max(self.norm, self.floor) * (abs(factor) or 1) or math.ulp(0))

    def distance(self, factor: float = 1.0) -> float:
        k = self.scale
        squares = (k * k * it.job - 2 * k * factor * it.cross + factor**2 * it.reference for it in self.versions)
        return math.sqrt(max(*squares, 0.0))

    @property
    def norm(self) -> float:
        return math.sqrt(self.versions[0].reference)

    @property
    def factor(self) -> float:
        """The multiple of the reference's tensor that is closest to the job's."""
        return self.scale * self.versions[0].cross / (self.versions[0].reference or math.inf)


@dataclass(frozen=True)
class Gaps:
    """The gaps of a step's gradients, or of its updates, by parameter."""

    by_name: Mapping[str, Gap]
    tolerance: float

    @classmethod
    def of(cls, products: Mapping[str, Sequence[Products]], tolerance: float, **extra: Mapping[str, float]) -> "Gaps":
        floor = _FLOOR * math.sqrt(max((versions[0].reference for versions in products.values()), default=0.0))
        floors, scales = extra.get("floors", {}), extra.get("scales", {})
        gaps = {name: Gap(it, max(floor, floors.get(name, 0)), scales.get(name, 1)) for name, it in products.items()}
        return cls(gaps, tolerance)

    def error(self, factor: float = 1.0) -> float:
        """Return the relative error of all the parameters together."""
        gaps = self.by_name.values()
        whole = max(math.hypot(*(gap.norm for gap in gaps)), *(gap.floor for gap in gaps), 0.0) * (abs(factor) or 1)
        return math.hypot(*(gap.distance(factor) for gap in gaps)) / (whole or math.ulp(0))

    @property
    def worst(self) -> float:
        return max((gap.error() for gap in self.by_name.values()), default=0.0)

    @cached_property
    def differing(self) -> list[str]:
        if self.error() <= self.tolerance and self.worst <= _LEEWAY * self.tolerance:
            return []
        return [name for name, gap in self.by_name.items() if not gap.error() <= self.tolerance]

    @cached_property
    def factor(self) -> float | None:
        """The number that the `differing` tensors are exactly so many times the reference's, if there is one."""
        gaps = [self.by_name[name] for name in self.differing]
        factor = max(gaps, key=lambda gap: gap.norm).factor if gaps else 1.0
        is_clear = abs(factor - 1) > _LEEWAY * self.tolerance
        return factor if is_clear and all(gap.error(factor) <= 2 * self.tolerance for gap in gaps) else None

    @property
    def is_uniform(self) -> bool:
        return self.factor is not None and not self.equal

    @property
    def equal(self) -> list[str]:
        """The parameters that agree, but for those whose tensors are too small to tell."""
        gaps = self.by_name.items()
        return [name for name, gap in gaps if gap.error() <= self.tolerance and gap.norm > _FLOOR * gap.floor]


@dataclass(frozen=True)
class Compared:
    job: Sequence[Trace]
    reference: Trace
    index: int
    feeding: Feeding = "merged"
    sources: Iterable[str] = ()

    @property
    def own(self) -> Step:
        return self.reference.steps[self.index]

    @property
    def theirs(self) -> list[Step]:
        return [rank.steps[self.index] for rank in self.job]

    @property
    def first(self) -> Step:
        return self.job[0].steps[self.index]

    @property
    def world_size(self) -> int:
        return len(self.job)

    @property
    def replicas(self) -> int:
        """How many different batches the ranks had at a time."""
        return len({tuple(step.inputs[0]) if step.inputs else rank for rank, step in enumerate(self.theirs)})

    @property
    def is_split(self) -> bool:
        """Whether tensor parallelism splits a parameter."""
        return bool(self.job[0].sharded or self.reference.sharded)

    @property
    def tolerance(self) -> float:
        return LOW_PRECISION_TOLERANCE if any(step.low_precision for step in self.theirs) else TOLERANCE

    @property
    def is_finite(self) -> bool:
        products = (it for each in self.own.parameters.values() for it in (*each.gradients, *each.updates))
        return all(math.isfinite(it.job + it.reference) for it in products)

    @cached_property
    def gradients(self) -> Gaps:
        """As the optimizer gets them."""
        return self._gradients({})

    @cached_property
    def unclipped(self) -> Gaps:
        """With torch's clipping undone in both runs."""
        theirs = {name: it for step in self.theirs for name, it in step.parameters.items() if it.at_step}
        own = self.own.parameters
        return self._gradients({name: own[name].clipped / (it.clipped or 1) for name, it in theirs.items()})

    def _gradients(self, scales: Mapping[str, float]) -> Gaps:
        products = {name: it.gradients for name, it in self.own.parameters.items()}
        gaps = Gaps.of(products, self.tolerance, scales=scales)
        if self.feeding != "whole" or not gaps.by_name:
            return gaps
        # This reference repeats the step's batch for each micro-batch, which multiplies a summed loss.
        factor = max(gaps.by_name.values(), key=lambda gap: gap.norm).factor
        size = math.hypot(*(gap.scale * math.sqrt(gap.versions[0].job) for gap in gaps.by_name.values()))
        ratio = math.hypot(*(gap.norm for gap in gaps.by_name.values())) / size if factor > 0 else 1.0
        return Gaps.of(products, self.tolerance, scales={name: it.scale * ratio for name, it in gaps.by_name.items()})

    @cached_property
    def updates(self) -> Gaps:
        own = self.own.parameters
        floors = {name: it.rounding / TOLERANCE for name, it in own.items()}
        return Gaps.of({name: it.updates for name, it in own.items()}, self.tolerance, floors=floors)

    @property
    def was_equal_after_backward(self) -> bool:
        """Judged by each gradient's norm, which is all that is kept of that moment."""
        own = self.own.parameters
        floor = _FLOOR * math.sqrt(max(it.after_backward for it in own.values()))
        for name, parameter in own.items():
            parts = [it for step in self.theirs if (it := step.parameters.get(name))]
            copies = sum(it.size for it in parts) / (parameter.size or 1) or 1
            theirs, ours = math.sqrt(sum(it.after_backward for it in parts) / copies), parameter.after_backward**0.5
            if abs(theirs - ours) > self.tolerance * max(ours, floor):
                return False
        return True

    def rescaling(self, step: Step) -> float:
        """Return the factor by which a rank's gradients changed between its backward and its step."""
        before = sum(it.after_backward for it in step.parameters.values())
        return math.sqrt(sum(it.at_step for it in step.parameters.values()) / before) if before else 1.0

    @property
    def has_same_loss(self) -> bool:
        theirs = sum(loss.value for step in self.theirs for loss in step.losses) / self.world_size
        return math.isclose(theirs, sum(loss.value for loss in self.own.losses), rel_tol=self.tolerance / 10)

    @cached_property
    def _inputs(self) -> list[tuple[list[float], list[float]]]:
        """For each of the model's inputs but scalars, the ranks' sums together, and the reference's."""
        forwards = [list(filter(None, ranks)) for ranks in zip_longest(*(step.inputs for step in self.theirs))]
        theirs = _added([set(filter(None, each)) for each in zip_longest(*ranks)] for ranks in forwards)
        ours = _added([{each} for each in forward] for forward in self.own.inputs)
        repeats = len(self.own.losses) if self.feeding == "whole" else 1
        return [(a, [it / repeats for it in b]) for a, b in zip(theirs, ours, strict=False) if a[0] > len(forwards)]

    @property
    def has_equal_inputs(self) -> bool:
        """Whether the reference's model was given just what the ranks' were given together."""
        comparable = [pair for pair in self._inputs if pair[0][0] == pair[1][0]]
        return bool(comparable) and comparable[0] is self._inputs[0] and all(_is_close(*pair) for pair in comparable)

    @property
    def has_same_inputs(self) -> bool:
        """Likewise, but a batch that was made of the ranks' samples may be padded to a greater length."""
        is_replayed = has_loader(self.reference) and has_loader(self.job[0])
        is_in_step = self.feeding != "merged" or len(self.own.losses) == len(self.first.losses)
        is_padded = all(theirs[0] < ours[0] for theirs, ours in self._inputs[:1])
        return self.has_equal_inputs or (is_replayed and is_in_step and is_padded)

    def rates(self) -> list[tuple[float, float]]:
        """Return the job's learning rate and the reference's, for each group."""
        pairs = zip(self.first.settings, self.own.settings, strict=False)
        return [(theirs["lr"], ours["lr"]) for theirs, ours in pairs if "lr" in theirs and "lr" in ours]

    @property
    def has_same_rates(self) -> bool:
        return all(math.isclose(theirs, ours, rel_tol=1e-6) for theirs, ours in self.rates())

    @cached_property
    def rate_scaling(self) -> float | None:
        """The factor by which the program scales its learning rate for this many ranks on purpose."""
        if self.has_same_rates:
            return None
        base, own_base = (step.settings[0].get("initial_lr", 0.0) for step in (self.first, self.own))
        if own_base and not math.isclose(base, own_base):
            is_in_step = self.first.scheduler_steps == self.own.scheduler_steps
            is_scaled = all(math.isclose(a * own_base, b * base, rel_tol=1e-4) for a, b in self.rates())
            return base / own_base if is_in_step or is_scaled else None
        # A schedule that the program writes into the groups itself may be scaled throughout.
        steps = (Compared(self.job, self.reference, index) for index in range(len(self.reference.steps)))
        rates = [pair for step in steps for pair in step.rates()]
        usual = [n**power for n in (self.world_size, self.replicas) for power in (1, 0.5) if not self.job[0].scheduler]
        return next((k for k in usual if all(math.isclose(a, k * b, rel_tol=1e-4) for a, b in rates)), None)

    # For findings

    @property
    def when(self) -> str:
        several = len({step.optimizer for step in self.reference.steps}) > 1
        return f"in step {self.own.number}" + f" of the {self.own.kind} optimizer" * several

    def line(self, what: str) -> Frame | None:
        """Return a line of `Step.lines`, or that of the "loss", its "scaling" or the "backward"."""
        if what == "scaling":
            numbers = (
                it for each in self.first.losses[:1] for it in (*each.counts * each.summed, *each.scalings[::-1])
            )
            return self.scaled_by_ranks or next((it.line for it in numbers if it.value != 1), None)
        if what in ("loss", "backward"):
            return next((it.line if what == "loss" else it.backward for it in reversed(self.first.losses)), None)
        return next((step.lines[what] for step in self.theirs if what in step.lines), None)

    @property
    def scaled_by_ranks(self) -> Frame | None:
        """The line that scales the loss by another constant in one process."""
        losses = zip(self.first.losses[:1], self.own.losses, strict=False)
        pairs = (pair for theirs, ours in losses for pair in zip_longest(theirs.scalings, ours.scalings))
        return next((a.line for a, b in pairs if a and (b is None or a.value != b.value)), None)

    def label(self, name: str) -> str:
        """Return a parameter's path, with its model's name if there are several or the path is only a number."""
        model, _, path = name.partition(":")
        models = self.job[0].models
        if not model.isdigit():
            return f"optimizer.{path}"
        is_clear = len({each.partition(":")[0] for each in self._all_names}) == 1 and not path[:1].isdigit()
        return path if is_clear or int(model) >= len(models) else f"{models[int(model)]}.{path}"

    @cached_property
    def _all_names(self) -> list[str]:
        return list(dict.fromkeys(name for step in self.reference.steps for name in step.parameters))

    def named(self, names: Sequence[str]) -> str:
        """List parameters, naming a module in place of all of its own."""
        others = [self.label(name) + "." for name in self.own.parameters if name not in names]
        shown = {}
        for label in map(self.label, names):
            parts = label.split(".")
            prefixes = (".".join(parts[:n]) for n in range(1, len(parts)))
            shown[next((it for it in prefixes if not any(other.startswith(it + ".") for other in others)), label)] = 0
        *rest, last = quoted = [f"`{each}`" for each in shown]
        return listing(quoted, 4) if len(quoted) > 4 else f"{', '.join(rest)} and {last}" if rest else last

    def extent(self, gaps: Gaps) -> str:
        worst = max(gaps.differing, key=lambda name: gaps.by_name[name].error())
        share = f"{len(gaps.differing)} of {count(len(self.own.parameters), 'parameter')}"
        return f"{share} differ, and `{self.label(worst)}` the most, by {gaps.by_name[worst].error():.1%}."

    def explain(self, summary: str, why: str, hint: str, *lines: str | Frame | None) -> Explanation:
        """Quote these lines, and the backward and the step unless the last line given is the step."""
        lines += () if lines[-1:] == ("step",) else ("backward", "step")
        frames = (self.line(it) if isinstance(it, str) else it for it in lines)
        return quoting(list(range(self.world_size)), summary, why, hint, frames)


def _added(forwards: Iterable[Sequence[Iterable[Input]]]) -> list[list[float]]:
    """Add up the sizes and the sums of each argument."""
    arguments = ([it for inputs in each if inputs for it in inputs] for each in zip_longest(*forwards))
    return [[sum(getattr(it, sums) for it in each) for sums in ("size", "total", "squares")] for each in arguments]


def _is_close(a: Sequence[float], b: Sequence[float]) -> bool:
    size, total, squares = a
    return abs(total - b[1]) <= 1e-5 * math.sqrt(size * squares) and math.isclose(squares, b[2], rel_tol=1e-5)
