"""Takes checksums of an optimizer's parameters around its steps, and notices one that steps the wrong parameters."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from distdebug.probes.base import Context, Forward, Probe, Replication
from distdebug.probes.c10d.groups import Groups
from distdebug.probes.sharding import Axis, axes_in, axes_of, groups_of, root_of, spec_of
from distdebug.probes.tensors import in_backward, is_capturing, plain, tensors_in
from distdebug.probes.training import optimizer_calls
from distdebug.probes.training.parameters import Parameters, of_optimizer
from distdebug.probes.training.readings import Readings
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev

_MOST_EXTRA_CHECKS = 8
"""How many steps of a run are checked out of turn because their gradients were not reduced."""

_LARGEST_BARE_TENSOR = 16
"""An optimized tensor that is no nn.Parameter is a weight if it is a few scalars, and else an input or a latent."""

_MOST_ORPHANS = 8
# FSDP averages its copies' gradients but does not equalise their start, as if it were done by hand.
_SYNCS: dict[ev.Placer, ev.Sync] = {"FSDP": "by hand", "DTensor": "placed", "": "unplanned"}


@dataclass
class _Optimizer:
    id: int
    made: int
    nth: int
    steps: int = 0
    contents: object = None
    """What `event_id` and `positions` were worked out from."""
    event_id: int = 0
    positions: list[int] = field(default_factory=list)
    stale: bool = False
    schedule: int = 0


def _is_due(step: int) -> bool:
    """Steps are chosen by count alone, so that all ranks check the same ones without communicating."""
    return step <= 10 or step % (4 if step <= 64 else 16) == 0


class Replicas(Probe):
    name = "replicas"
    is_silent_check = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parameters = context.get(Parameters)
        self._every_step = context.settings.silent_checks == "every-step"
        self.on_run_start(0)

    def on_run_start(self, run: int) -> None:
        self.steps = 0
        """The most steps that any optimizer has taken in this run."""
        self._optimizers = WeakIdMap[_Optimizer]()
        self._lines: Counter[object] = Counter()
        self._by_hand: set[tuple[int, str]] = set()
        """The ids of parameters, each with a group in which the program reduces its gradient."""
        self._backwards = self._extra_checks = 0
        self._joined = self._has_gradients = False
        self._stepping: int | None = None
        self._checked: tuple[ev.StepChecksums, list[Any]] | None = None

    def on_forward(self, forward: Forward) -> None:
        # After join() the ranks have taken different numbers of steps, which cannot be lined up.
        self._joined |= forward.step.join
        if self._stepping is not None and not optimizer_calls.stepping():  # its step raised
            self._stepping = self._checked = None

    def on_backward(self, losses: Any, site: int) -> None:
        self._backwards += 1
        self._has_gradients = True

    def on_op(self, call: ev.Call, tensors: Any) -> None:
        """Notice gradients that the program reduces itself, which it does from its first steps on."""
        if self.steps > 2 or not (self._has_gradients and call.is_direct and call.op == "all_reduce"):
            return
        for tensor in (tensor for tensor in map(plain, tensors_in(tensors)) if tensor is not None):
            for parameters in map(of_optimizer, list(self._parameters.optimizers)):
                # All of an optimizer's gradients may have been flattened into one buffer.
                flat = tensor.dim() == 1 and len(parameters) > 1 and not in_backward()
                whole = flat and sum(each.numel() for each in parameters) == tensor.numel()
                self._by_hand |= {(id(each), call.group) for each in parameters if whole or _is_gradient(tensor, each)}

    def on_optimizer_start(self, optimizer: Any) -> None:
        # ZeRO steps an inner optimizer, and then shares the result. One that runs in a backward is in mid-step too.
        if self._stepping is not None or is_capturing() or in_backward():
            return
        self._stepping, state = id(optimizer), self._state_of(optimizer)
        state.steps += 1
        self.steps = max(self.steps, state.steps)
        rates = _rates(optimizer)
        state.schedule = hash((state.schedule, rates))
        unreduced = next(filter(None, self.context.call(Probe.skipped_reduction, optimizer)), None)
        if not (self._every_step or _is_due(state.steps)):
            if unreduced is None or self._extra_checks >= _MOST_EXTRA_CHECKS:
                return
            self._extra_checks += 1
        parameters = of_optimizer(optimizer)
        self._check_stale(state, parameters)
        if self._joined:
            return
        contents = (tuple(map(id, parameters)), len(self._by_hand))
        if contents != state.contents:
            replicas = self._replicas(parameters)
            state.contents, state.event_id, state.positions = (
                contents,
                self.recorder.new_id(),
                [at for at, _ in replicas],
            )
            described = tuple(replica for _, replica in replicas)
            self.recorder.write(ev.OptimizerParameters(state.event_id, state.made, state.nth, described))
        if watched := [parameters[position] for position in state.positions]:
            event = ev.StepChecksums(
                state.event_id, state.steps, 0, (), (), (), rates, self._backwards, *unreduced or ()
            )
            event.schedule, state.schedule = state.schedule, 0

            def receive(sums: list[int]) -> None:
                event.before, event.gradients = tuple(sums[: len(sums) // 2]), tuple(sums[len(sums) // 2 :])

            self._checked = event, watched
            self.context.get(Readings).checksums([*watched, *(each.grad for each in watched)], receive)

    def on_optimizer_end(self, optimizer: Any) -> None:
        if self._stepping != id(optimizer):
            return
        checked, self._checked, self._stepping, self._has_gradients = self._checked, None, None, False
        if checked is None:
            return
        event, watched = checked
        event.site, event.backwards, event.t = self.recorder.here(), self._backwards, time.time()
        self.context.get(Readings).checksums(
            watched, lambda sums: self.recorder.write(replace(event, after=tuple(sums)))
        )

    def _replicas(self, parameters: list[Any]) -> list[tuple[int, ev.Replica]]:
        """Describe, with their positions, the parameters that should be equal on some ranks."""
        claims = self.context.call(Probe.replication)
        placed = {key: axes for _, model in self._parameters.models() for key, axes in axes_in(model).items()}
        unused = self._unused_dimensions(parameters, placed)
        found = []
        for index, (parameter, name) in enumerate(zip(parameters, self._parameters.names(parameters), strict=True)):
            claimed = [each[id(parameter)] for each in claims if id(parameter) in each]
            axes = placed.get(id(parameter)) or axes_of(parameter)
            if None in claimed:
                continue
            copies = {how.group: how for how in (*self._copies(axes, unused), *filter(None, claimed))}
            copies |= {group: Replication("by hand", group) for group in self._reduced_by_hand(parameter, axes)}
            is_weight = isinstance(parameter, torch.nn.Parameter) or parameter.numel() <= _LARGEST_BARE_TENSOR
            if is_weight and not (copies or axes or spec_of(parameter)):
                copies[""] = Replication("outside")
            found += [(index, ev.Replica(name, parameter.numel(), *how)) for how in copies.values()]
        return found

    def _copies(self, axes: list[Axis], unused: list[Any]) -> Iterator[Replication]:
        along = [(it.group, _SYNCS[it.by]) for it in axes if it.kind == "replicate" and it.by != "DDP"]
        if axes and not any(axis.by in ("DDP", "FSDP") for axis in axes):
            along += [(handle, "outside") for handle in unused]
        for handle, sync in along:
            if handle.size() > 1 and (group := self.context.get(Groups).find(handle)):
                yield Replication(sync, group.event.id)

    def _unused_dimensions(self, parameters: list[Any], placed: dict[int, list[Axis]]) -> list[Any]:
        """Return the groups of the parameters' mesh along which nothing places any of them."""
        meshes = {root_of(spec.mesh) for spec in map(spec_of, parameters) if spec}
        used = {it.group for each in parameters for it in placed.get(id(each)) or axes_of(each)} if meshes else set()
        members = {member for group in used for member in dist.get_process_group_ranks(group)}
        groups = (group for mesh in meshes for group in groups_of(mesh))
        return [group for group in groups if len(members.intersection(dist.get_process_group_ranks(group))) < 2]

    def _reduced_by_hand(self, parameter: Any, axes: list[Axis]) -> Iterator[str]:
        others = {member for axis in axes if axis.kind == "shard" for member in axis.members} - {self.recorder.rank}
        for group in (each.event for each in self.context.get(Groups).live.values()):
            if (id(parameter), group.id) in self._by_hand and others.isdisjoint(group.members):
                yield group.id

    def _state_of(self, optimizer: Any) -> _Optimizer:
        state: _Optimizer | None = self._optimizers.get(optimizer)
        if state is None:
            origin = self._parameters.optimizers.get(optimizer)  # none if it was unpickled
            made = self.recorder.site_at(origin.positions) if origin else self.recorder.here()
            line = origin and origin.positions[-1:]
            state = self._optimizers[optimizer] = _Optimizer(self.recorder.new_id(), made, self._lines[line])
            self._lines[line] += 1
        return state

    def _check_stale(self, state: _Optimizer, parameters: list[Any]) -> None:
        idle = [parameter for parameter in parameters if parameter.is_leaf and parameter.grad is None]
        orphans = self._orphans(idle, len(parameters)) if idle else []
        if bool(orphans) != state.stale:
            state.stale = bool(orphans)
            model, paths = orphans[0][0] if orphans else "", tuple(path for _, path, _ in orphans[:_MOST_ORPHANS])
            site, whole = self.recorder.here(), len(idle) == len(parameters)
            self.recorder.write(ev.StaleOptimizer(state.id, state.made, site, state.steps, model, paths, whole))

    def _orphans(self, idle: list[Any], total: int) -> list[tuple[str, str, Any]]:
        """Return the models' parameters that get gradients in place of an optimizer's `idle` ones."""
        named = list(self._parameters.named())
        in_models, held = {id(each) for _, _, each in named}, set(map(id, self._parameters.optimized()))
        stale = [parameter for parameter in idle if id(parameter) not in in_models]
        orphans = [(m, path, p) for m, path, p in named if id(p) not in held and p.is_leaf and p.grad is not None]
        # A head that has not been called yet, beside a teacher that nobody trains, has not replaced anything.
        alike = sorted(each.dim() for each in stale) == sorted(each.dim() for _, _, each in orphans)
        replaced = not set(self._parameters.replaced).isdisjoint(map(id, stale))
        return orphans if len(stale) == total or alike or replaced else []


def _rates(optimizer: Any) -> tuple[float, ...]:
    """Return the learning rates, but for tensors on a GPU, which could not be read without waiting."""
    rates = []
    for group in optimizer.param_groups:
        if isinstance(rate := group.get("lr"), (int, float)) or getattr(rate, "is_cpu", False):
            rates.append(float(rate))
    return tuple(rates)


def _is_gradient(tensor: Any, parameter: Any) -> bool:
    gradient = plain(parameter.grad)
    return gradient is not None and (gradient.data_ptr(), gradient.numel()) == (tensor.data_ptr(), tensor.numel())
