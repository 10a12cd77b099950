"""Watches each optimizer until its first real step, to find one that never steps or that steps on cleared gradients."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from distdebug.probes.base import Context, Observation, Probe
from distdebug.probes.tensors import is_capturing
from distdebug.probes.training.parameters import Parameters, of_optimizer
from distdebug.probes.training.readings import Readings
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev

_SAMPLED_PARAMETERS = 4
_EARLY = 32


def _is_due(count: int) -> bool:
    return count <= _EARLY or count.bit_count() == 1


@dataclass
class _Watch:
    id: int
    made: int
    held: set[int]
    backwards: int = 0
    with_gradients: int = 0
    """The number of the first backward that left gradients on the optimizer's parameters."""
    weights: list[int] | None = None
    computed: bool = False
    """Whether a backward since the latest step is known to have left gradients that are not zero."""
    steps: int = 0
    reported: bool = False
    done: bool = False


class Updates(Probe):
    name = "updates"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._watches = WeakIdMap[_Watch]()
        self._watching = self._scaled = False
        self._backward = 0
        self._stepping: _Watch | None = None
        self._idle: list[_Watch] = []
        """Those that were reported as not stepping. Their optimizers may have been dropped since."""

    def install(self) -> None:
        self.observe(torch.optim.Optimizer, "__init__", self._new_optimizer)
        self.observe(torch.amp.GradScaler, "__init__", self._new_scaler)

    def _new_optimizer(self, optimizer: Any, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        if error is None:
            held = set(map(id, of_optimizer(optimizer)))
            self._watches[optimizer] = _Watch(self.recorder.new_id(), self.recorder.here(), held)
            self._watching = True

    def _new_scaler(self, scaler: Any, *_args: Any, **_kwargs: Any) -> Observation:
        _, error = yield None
        self._scaled |= error is None and scaler.is_enabled()

    def on_run_start(self, run: int) -> None:
        self._stepping, self._idle = None, []
        for watch in self._watches.values():
            watch.backwards = watch.with_gradients = 0

    def on_backward(self, losses: Any, site: int) -> None:
        self._backward = site

    def on_backward_end(self) -> None:
        if not self._watching or is_capturing():
            return
        if self._stepping:  # a closure computes the gradients
            self._retire(self._stepping)
        for optimizer, watch in list(self._watches.items()):
            watch.backwards += 1
            if watch.done:
                del self._watches[optimizer]
            elif _is_due(watch.backwards) and (trained := _with_gradients(optimizer)[-_SAMPLED_PARAMETERS:]):
                watch.with_gradients = watch.with_gradients or watch.backwards
                receive = partial(self._after_backward, watch, watch.backwards - watch.with_gradients + 1)
                self.context.get(Readings).checksums([*trained, *(each.grad for each in trained)], receive)
        self._watching = bool(self._watches)

    def _after_backward(self, watch: _Watch, backwards: int, sums: list[int]) -> None:
        weights, gradients = sums[: len(sums) // 2], sums[len(sums) // 2 :]
        watch.computed = any(gradients)
        if watch.steps or watch.done:
            return
        watch.weights = watch.weights or weights
        if weights != watch.weights:  # by a compiled step, which no hook sees, or by hand
            self._retire(watch)
        elif backwards > _EARLY or backwards in (4, 8, 16, 32):
            self._idle += [watch] * (not watch.reported)
            self._report(watch, self._backward, backwards=backwards)

    def on_optimizer_start(self, optimizer: Any) -> None:
        if not self._watching or is_capturing():
            return
        watch = self._watches.get(optimizer)
        if watch is None or watch.done:
            return
        if not watch.steps:
            # An optimizer may wrap or replace another one.
            held = set(map(id, of_optimizer(optimizer)))
            for other in (*self._watches.values(), *self._idle):
                if other is not watch and not other.steps and not held.isdisjoint(other.held):
                    self._retire(other)
            self._idle = [each for each in self._idle if not each.done and each is not watch]
        watch.steps, watch.backwards, self._stepping = watch.steps + 1, 0, watch
        receive = partial(self._before_step, watch, watch.steps, self.recorder.here())
        self.context.get(Readings).checksums([each.grad for each in _with_gradients(optimizer)], receive)

    def _before_step(self, watch: _Watch, steps: int, site: int, gradients: list[int]) -> None:
        if any(gradients) or not watch.computed:
            self._retire(watch)
        elif not watch.done and _is_due(steps):
            self._report(watch, site, empty_steps=steps)
        watch.computed = False

    def on_optimizer_end(self, optimizer: Any) -> None:
        self._stepping = None

    def _retire(self, watch: _Watch) -> None:
        if watch.reported and not watch.done:
            self._report(watch, self._backward)
        watch.done = True

    def _report(self, watch: _Watch, site: int, backwards: int = 0, empty_steps: int = 0) -> None:
        watch.reported = True
        name = next((name for name, _, each in self.context.get(Parameters).named() if id(each) in watch.held), "")
        event = ev.NoUpdate(watch.id, watch.made, site, self._backward, name, backwards, empty_steps, self._scaled)
        self.recorder.write(event)


def _with_gradients(optimizer: Any) -> list[Any]:
    return [each for each in of_optimizer(optimizer) if each.is_leaf and each.grad is not None]
