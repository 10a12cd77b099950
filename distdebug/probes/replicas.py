"""Fingerprints an optimizer's parameters around its steps, and notices one that steps the wrong parameters."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes.models import Known
from distdebug.probes.origins import Origin
from distdebug.probes.parameters import Parameters, of_optimizer
from distdebug.probes.readings import Readings, checksum, is_due, plain, unobserved
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev

_MOST_EXTRA_CHECKS = 8
"""In a run, of steps that were not due but for which DDP reduced nothing."""
_MOST_ORPHANS = 8


@dataclass
class _Optimizer:
    id: int
    made: int
    nth: int
    steps: int = 0
    shape: object = None
    """What `watched` and `positions` were worked out from."""
    watched: int = 0
    positions: list[int] = field(default_factory=list)
    untrained: bool = False


class Replicas:
    def __init__(
        self, recorder: Recorder, parameters: Parameters, readings: Readings, made: Mapping[Any, Origin], every: bool
    ) -> None:
        self._recorder = recorder
        self._parameters = parameters
        self._readings = readings
        self._made = made
        self._every_step = every
        self.begin()

    def begin(self) -> None:
        self.steps = 0
        """Of the optimizer that has taken the most."""
        self._optimizers: Any = WeakIdKeyDictionary()
        self._lines: Counter[object] = Counter()
        self._by_hand: dict[int, str] = {}
        self._backwards = self._extra_checks = 0
        self._reduced = self._joined = False
        self._unreduced: tuple[Literal["", "bypass", "no_sync"], int | None] = ("", None)
        self._taken: tuple[list[Any], list[Any]] | None = None

    def on_forward(self, module: Any, known: Known, step: ev.Step) -> None:
        # After join() the ranks have taken different numbers of steps, which cannot be lined up.
        self._joined |= step.join
        if step.grad and step.no_sync:
            self._unreduced = ("no_sync", step.site)
        elif step.grad and known.ddp is None and self._parameters.is_in_ddp(module):
            self._unreduced = ("bypass", step.site)

    def on_backward(self) -> None:
        self._backwards += 1

    def on_reduce(self, call: ev.Call, tensor: Any) -> None:
        self._reduced |= call.purpose.startswith("DDP")
        if call.purpose or call.op != "all_reduce" or self.steps > 2:
            return
        for parameter in (each for optimizer in list(self._made) for each in of_optimizer(optimizer)):
            gradient = plain(parameter.grad)
            if gradient is not None and gradient.data_ptr() == tensor.data_ptr() and gradient.numel() == tensor.numel():
                self._by_hand[id(parameter)] = call.group
        if tensor.dim() == 1 and torch._C._current_graph_task_id() == -1:
            for parameters in map(of_optimizer, list(self._made)):
                # All of an optimizer's gradients, flattened into one buffer.
                if len(parameters) > 1 and sum(each.numel() for each in parameters) == tensor.numel():
                    self._by_hand.update(dict.fromkeys(map(id, parameters), call.group))

    def before_step(self, optimizer: Any) -> None:
        state = self._state_of(optimizer)
        state.steps += 1
        self.steps, self._taken = max(self.steps, state.steps), None
        if not is_due(state.steps, self._every_step):
            if self._reduced or not self._unreduced[0] or self._extra_checks >= _MOST_EXTRA_CHECKS:
                return
            self._extra_checks += 1
        parameters = of_optimizer(optimizer)
        self._check_use(state, parameters)
        if self._joined:
            return
        shape = (tuple(map(id, parameters)), len(self._by_hand))
        if shape != state.shape:
            replicas = self._parameters.replicas(parameters, self._by_hand)
            state.shape, state.watched, state.positions = shape, self._recorder.new_id(), list(replicas)
            self._recorder.write(ev.OptimizerParameters(state.watched, state.made, state.nth, tuple(replicas.values())))
        if watched := [parameters[position] for position in state.positions]:
            with unobserved():
                self._taken = (watched, [*map(checksum, watched), *(checksum(each.grad) for each in watched)])

    def after_step(self, optimizer: Any) -> None:
        taken, unreduced = self._taken, ("", None) if self._reduced else self._unreduced
        self._taken, self._reduced, self._unreduced = None, False, ("", None)
        if taken is None:
            return
        watched, sums = taken
        with unobserved():
            sums += map(checksum, watched)
        state, count = self._state_of(optimizer), len(watched)
        # A rate that is a tensor may be on a GPU.
        rates = tuple(float(r) for group in optimizer.param_groups if isinstance(r := group.get("lr"), (int, float)))
        head, tail = (state.watched, state.steps, self._recorder.here()), (rates, self._backwards, *unreduced)

        def record(numbers: list[int]) -> None:
            before, gradients, after = (tuple(numbers[part * count : (part + 1) * count]) for part in range(3))
            self._recorder.write(ev.StepChecksums(*head, before, gradients, after, *tail))  # type: ignore[arg-type]

        self._readings.ask(sums, record)

    def _state_of(self, optimizer: Any) -> _Optimizer:
        if optimizer not in self._optimizers:
            origin = self._made.get(optimizer)  # none if it was unpickled
            made = self._recorder.site_at(origin.positions) if origin else self._recorder.here()
            line = origin and origin.positions[-1:]
            self._optimizers[optimizer] = _Optimizer(self._recorder.new_id(), made, self._lines[line])
            self._lines[line] += 1
        return self._optimizers[optimizer]

    def _check_use(self, state: _Optimizer, parameters: list[Any]) -> None:
        idle = [parameter for parameter in parameters if parameter.is_leaf and parameter.grad is None]
        orphans: list[tuple[str, str, Any]] = []
        if idle:
            named = list(self._parameters.named())
            in_models = {id(parameter) for _, _, parameter in named}
            held = {id(parameter) for optimizer in list(self._made) for parameter in of_optimizer(optimizer)}
            stale = [parameter for parameter in idle if id(parameter) not in in_models]
            orphans = [(m, path, p) for m, path, p in named if id(p) not in held and p.is_leaf and p.grad is not None]
            # A head that has not been called yet, beside a teacher that nobody trains, is not that.
            replaced = sorted(map(torch.Tensor.dim, stale)) == sorted(p.dim() for _, _, p in orphans)
            replaced |= bool(orphans) and not set(self._parameters.replaced).isdisjoint(map(id, stale))
            orphans = orphans if len(stale) == len(parameters) or replaced else []
        if bool(orphans) != state.untrained:
            state.untrained = bool(orphans)
            model, paths = orphans[0][0] if orphans else "", tuple(path for _, path, _ in orphans[:_MOST_ORPHANS])
            whole = len(idle) == len(parameters)
            self._recorder.write(
                ev.StaleOptimizer(state.id, state.made, self._recorder.here(), state.steps, model, paths, whole)
            )
