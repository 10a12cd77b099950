"""One rank's fingerprints of the same step in two runs, and the plain facts of where they differ."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

from distdebug.diffing.runs import Step, Tensor
from distdebug.recording import events as ev

_ROUNDING, _ROUNDING_IN_HALF = 1e-4, 1e-2
"""How far rounding may move a loss or a gradient's norm, as a share of it."""
_FLOOR = 1e-2
"""A gradient below this share of the whole is measured against that share, because it may be all rounding."""

Tensors = tuple[Tensor, Tensor]
Forwards = tuple[ev.ForwardFingerprint, ev.ForwardFingerprint]


@dataclass
class Pair:
    first: Step
    second: Step
    following: "Pair | None" = None
    """The same rank's next update, if both runs have it."""

    def __post_init__(self) -> None:
        # A step that the GradScaler skipped is no update, so one from just before the save is in the next fingerprint.
        surplus = self.first.backwards - self.second.backwards
        if self.begins_midway and surplus <= self.first.event.skipped:
            self.first = self.first.without_first(surplus)

    @cached_property
    def tensors(self) -> list[Tensors]:
        """The tensors that are in both runs, in the model's order. Renamed ones are paired by value, or by shape."""
        left, right = dict(self.first.tensors), dict(self.second.tensors)
        is_renamed = {it.about.name for it in _model(left.values())} != {it.about.name for it in _model(right.values())}
        keys: list[Callable[[Tensor], Hashable]] = [lambda it: (it.about.name, it.about.shape)]
        if is_renamed:
            keys = [lambda it: it.about.in_model and (it.about.shape, it.weight), *keys]
            keys.append(lambda it: it.about.in_model and (it.about.shape, _is_parameter(it)))
        partners: dict[str, Tensor] = {}
        for key in keys:
            waiting: dict[Hashable, list[str]] = {}
            for name, tensor in reversed(right.items()):
                waiting.setdefault(key(tensor), []).append(name)
            for name, tensor in list(left.items()):
                if key(tensor) and (names := waiting.get(key(tensor))):
                    partners[name] = right.pop(names.pop())
                    del left[name]
        return [(tensor, partners[name]) for name, tensor in self.first.tensors.items() if name in partners]

    def unpaired(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters of the trained model that only the first run has, and those of the second."""
        left, right = ({pair[side].about.name for pair in self.tensors} for side in (0, 1))
        return (
            [each for each in _model(self.first.tensors.values()) if each.about.name not in left],
            [each for each in _model(self.second.tensors.values()) if each.about.name not in right],
        )

    @cached_property
    def weights(self) -> list[Tensors]:
        """The optimizers' parameters that differ before the update."""
        return [(a, b) for a, b in self.tensors if a.weight != b.weight and a.about.role == "parameter"]

    @cached_property
    def others(self) -> list[Tensors]:
        """The buffers, frozen parameters and copies that differ."""
        return [(a, b) for a, b in self.tensors if a.weight != b.weight and a.about.role != "parameter"]

    @cached_property
    def stepped(self) -> list[Tensors]:
        return [(a, b) for a, b in self.tensors if a.about.group >= 0 and b.about.group >= 0]

    @cached_property
    def stepped_once(self) -> list[Tensors]:
        """The parameters that this update changes in one run, and that the optimizer of the other does not hold."""
        odd = ((a, b) for a, b in self.tensors if (a.about.group < 0) != (b.about.group < 0))
        return [(a, b) for a, b in odd if any(it.about.group >= 0 and it.after != it.weight for it in (a, b))]

    @cached_property
    def gradients(self) -> list[Tensors]:
        return [(a, b) for a, b in self.stepped if a.gradient != b.gradient]

    @cached_property
    def states(self) -> list[Tensors]:
        return [(a, b) for a, b in self.stepped if a.state != b.state]

    @cached_property
    def results(self) -> list[Tensors]:
        """The parameters that differ after the update."""
        return [(a, b) for a, b in self.stepped if a.after != b.after]

    @cached_property
    def rates(self) -> list[tuple[int, float, float]]:
        """The parameter groups whose learning rates differ, by their numbers in the second run, with both rates."""
        found = []
        for ours, theirs in dict.fromkeys((a.about.group, b.about.group) for a, b in self.stepped):
            a, b = _at(self.first.event.rates, ours), _at(self.second.event.rates, theirs)
            if a is not None and b is not None and not math.isclose(a, b, rel_tol=1e-6):
                found.append((theirs, a, b))
        return found

    @cached_property
    def settings(self) -> dict[str, tuple[str, str]]:
        found: dict[str, tuple[str, str]] = {}
        for ours, theirs in dict.fromkeys((a.about.group, b.about.group) for a, b in self.stepped):
            for a, b in zip(self.first.event.settings[ours:][:1], self.second.event.settings[theirs:], strict=False):
                found |= {key: (a[key], b[key]) for key in a if key in b and a[key] != b[key]}
        return found

    @property
    def schedulers(self) -> dict[str, tuple[int, int]]:
        """The schedulers whose `last_epoch` differs, with both."""
        ours, theirs = self.first.event.schedulers, self.second.event.schedulers
        return {name: (ours[name], count) for name, count in theirs.items() if ours.get(name, count) != count}

    @property
    def scales_differ(self) -> bool:
        return bool(self.first.event.losses and self.second.event.losses) and self.first.scale != self.second.scale

    @property
    def matters(self) -> bool:
        """Whether training itself differs. A generator's state, say, that differs and changes nothing does not."""
        gradients = self.gradients and not self.scales_differ  # a fused optimizer is given them still scaled
        return bool(self.weights or self.rates or gradients or self.results or self.stepped_once)

    @property
    def seen(self) -> "Pair":
        """The pair whose forwards count. A rank that learnt late of another's save has only the next step's."""
        is_seen = self.first.event.forwards and self.second.event.forwards
        return self if is_seen or self.following is None else self.following

    @cached_property
    def forwards(self) -> list[Forwards]:
        ours, theirs = self.first.event.forwards, self.second.event.forwards
        shared = min(len(ours), len(theirs))
        if self.first.event.missed or self.second.event.missed or self.begins_midway:
            ours, theirs = ours[len(ours) - shared :], theirs[len(theirs) - shared :]
        return list(zip(ours, theirs, strict=False))

    @property
    def begins_midway(self) -> bool:
        """Whether the second run has only the last of the batches that the first accumulates for this update."""
        ours, theirs = ([each.inputs for each in step.event.forwards] for step in (self.first, self.second))
        is_short = self.second.event.update == 1 and self.second.backwards < self.first.backwards
        return is_short and any(theirs) and ours[-len(theirs) :] == theirs

    @property
    def parting(self) -> Forwards | None:
        """The first forward whose output differs. What later ones are given may only follow from that."""
        return next(((a, b) for a, b in self.forwards if a.output != b.output), None)

    @property
    def losses_differ(self) -> bool:
        a, b = self.first.loss, self.second.loss
        return a is not None and b is not None and a != b and not self.begins_midway

    @property
    def computes_differently(self) -> bool:
        return self.parting is not None or self.losses_differ

    @cached_property
    def errors(self) -> dict[str, float]:
        """By how much of itself each gradient's norm differs."""
        floor = _FLOOR * math.hypot(*(a.norm or 0 for a, _ in self.stepped))
        return {a.about.name: _error(a.norm, b.norm, floor) for a, b in self.stepped}

    @property
    def loss_error(self) -> float:
        return _error(self.first.loss, self.second.loss, 0) if self.losses_differ else 0.0

    @property
    def tolerance(self) -> float:
        return _ROUNDING_IN_HALF if self.first.event.half or self.second.event.half else _ROUNDING

    @property
    def is_close(self) -> bool:
        """Whether the loss and the gradients differ by no more than rounding explains."""
        return max([self.loss_error, *self.errors.values()]) <= self.tolerance


def _is_parameter(tensor: Tensor) -> bool:
    return tensor.about.role in ("parameter", "frozen")


def _model(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in tensors if each.about.in_model and _is_parameter(each)]


def _at(rates: list[ev.Reading], index: int) -> ev.Reading:
    return rates[index] if index < len(rates) else None


def _error(a: ev.Reading, b: ev.Reading, floor: float) -> float:
    if a is None or b is None:
        return float(a != b)
    return abs(a - b) / (max(abs(a), abs(b), floor) or 1)
