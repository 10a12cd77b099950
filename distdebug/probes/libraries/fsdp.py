"""What FSDP2, FSDP1 and fairscale share: each unit's state machine is observed in the running library.

A handle is the library's object that holds a unit's training state. If the unit has parameters, it is the object
that manages them.
"""

import ast
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.c10d.callers import Callers, FindUnit
from distdebug.probes.c10d.shared_signatures import SharedSignatures, digest
from distdebug.probes.devices.placement import Placement
from distdebug.probes.expressions import Expression
from distdebug.probes.frames import entries, user_variables, variables
from distdebug.probes.patches import uncompiled
from distdebug.probes.pauses import Pauses
from distdebug.probes.tensors import in_backward
from distdebug.probes.weak import WeakIdMap
from distdebug.recording import events as ev

# These set a unit's state, start its gather, and set the state back. That is no transition.
_PREFETCHERS = ("_prefetch_handle", "use_training_state")
_WAIT_FOR_PEERS = 5.0
"""Seconds for which a rank waits for its peers' transitions. A peer may be paused, or have no FSDP unit to run."""
_SHARD_ERRORS = re.compile(r"and DTensor|size|shape|2-D|matrix|dimension|storage|has no attribute|is a view")


class Shard(NamedTuple):
    name: str
    """The parameter's path within its unit."""
    full_shape: tuple[int, ...]
    local: Any
    has_gradient: bool
    parameter: Any = None
    """What the module holds while the unit is sharded, if that stands for this parameter alone."""


@dataclass(eq=False)
class _Unit:
    event: ev.Unit
    unsharded: bool = False
    prefetching: bool = False
    recomputed: bool = False


class _StateAttribute:
    """Sees every assignment to an attribute, on objects that exist already too. Reading it costs nothing more."""

    def __init__(self, name: str, around: Callable[[Any, Any, Any], None]) -> None:
        self._name = name
        self._around = around

    @uncompiled
    def __set__(self, handle: Any, state: Any) -> None:
        fields = handle.__dict__
        before, fields[self._name] = fields.get(self._name), state
        if before is not None and before is not state:
            self._around(handle, before, state)


class FsdpProbe(Probe):
    """A subclass describes one library, and calls `watch` from its `install`."""

    unit_frames: ClassVar[dict[str, FindUnit]] = {}
    """The library's frames that issue a unit's collectives. See `Callers.unit_frames`."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pauses = context.get(Pauses)
        self._units = WeakIdMap[_Unit]()
        self._spoken_for = WeakIdMap[bool]()
        """The handles for whose unit another handle speaks."""
        self._owners = WeakIdMap[_Unit]()
        self._announced = WeakIdMap[bool]()
        self._run = self._transitions = 0
        self._peers_keep_up = True
        self._fields: dict[type, str] = {}

    def handles(self, module: Any) -> list[Any]:
        """Return a unit's handles. Empty unless the module is one of this library's units."""
        raise NotImplementedError

    def module_of(self, handle: Any) -> Any:
        """Return a handle's unit, or None if another handle speaks for that unit."""
        raise NotImplementedError

    def is_unsharded(self, handle: Any) -> bool:
        raise NotImplementedError

    def shards_of(self, handle: Any) -> Iterator[Shard]:
        raise NotImplementedError

    def reset(self, unit: Any) -> None:
        """Bring a unit back to IDLE after an interrupt, if the library can."""

    def watch(self, states: dict[type, str], owner: type, gather: str, free: str) -> None:
        """Watch the attribute that holds the state in each class of handle, and the methods that gather and free."""
        self._fields = states
        for kind, attribute in states.items():
            self.patches.replace(kind, attribute, _StateAttribute(attribute, self.guarded(self._state_changed)))
        for method in (gather, free):
            self.bracket(owner, method, lambda handle, *_args, **_kwargs: handle, self._gather_or_free)
        self.context.get(Callers).unit_frames.update(self.unit_frames)

    def on_run_start(self, run: int) -> None:
        self._run, self._transitions = run, 0

    def _unit(self, handle: Any) -> _Unit | None:
        if (unit := self._units.get(handle)) or handle in self._spoken_for:
            return unit
        if (module := self.module_of(handle)) is None:
            self._spoken_for[handle] = True
            return None
        if not self.context.models.place_of(module)[0] and self._announce_uncalled(module):
            return self._unit(handle)
        shards = list(self.shards_of(handle))
        local = sum(shard.local.numel() * shard.local.element_size() for shard in shards)
        full = sum(math.prod(shard.full_shape) * shard.local.element_size() for shard in shards)
        event = ev.Unit(self.recorder.new_id(), *self.context.models.place_of(module), self.name, local, full)
        self.recorder.write(event)
        unit = self._units[handle] = _Unit(event)
        self._owners.update(dict.fromkeys(module.modules(), unit))  # inner units come later, and take theirs over
        return unit

    def _state_changed(self, handle: Any, before: Any, state: Any) -> None:
        if (unit := self._unit(handle)) is None:
            return
        if sys._getframe(3).f_code.co_name in _PREFETCHERS:
            unit.prefetching = not unit.prefetching
            if unit.prefetching and not unit.unsharded:
                self.recorder.write(ev.UnitAction(unit.event.id, "prefetch"))
            return
        if self._pauses.is_due:  # for the transition before this one, so the user must still see the old state
            attribute = next(name for kind, name in self._fields.items() if isinstance(handle, kind))
            vars(handle)[attribute] = before
            self._pauses.stop_if_due()
            vars(handle)[attribute] = state
        unit.recomputed = False
        old, new = before._name_, state._name_  # an Enum's `name` takes two calls
        recomputing = new.startswith("FORWARD") and old != "IDLE" and in_backward()
        cut_short = new == "IDLE" and (self.recorder.interrupted.is_set() or _forward_has_raised())
        self.recorder.write(ev.Transition(unit.event.id, old, new, recomputing, cut_short))
        self._transitions += 1
        if not self._pauses.is_stepped:
            return
        diverges = self._differs_from_peers(unit.event.path, new)
        if self._pauses.wanted("fsdp"):
            self._pauses.pass_transition(unit.event, new, diverges=diverges)
            # Nothing follows from IDLE, and the gather that follows a divergence would never end.
            if new == "IDLE" or diverges:
                self._pauses.stop_if_due()

    def _differs_from_peers(self, path: str, state: str) -> bool:
        """Post a transition, and compare it with the peers'. A rank that looks for a divergence waits for theirs."""
        shared, pauses = self.context.get(SharedSignatures), self._pauses
        posted = shared.post([(digest((self.name, self._run)), digest((path, state)))], self._transitions)
        deadline = time.monotonic() + _WAIT_FOR_PEERS * self._peers_keep_up
        while pauses.order.goal == "divergence" and time.monotonic() < deadline:
            if shared.is_complete(posted) or shared.conflict(posted) or self.recorder.interrupted.is_set():
                break
            time.sleep(0.0002)
        self._peers_keep_up = pauses.order.goal != "divergence" or shared.is_complete(posted)
        return shared.conflict(posted)

    def _gather_or_free(self, handle: Any, failed: bool) -> None:
        if not failed and (unit := self._unit(handle)) and self.is_unsharded(handle) != unit.unsharded:
            unit.unsharded = not unit.unsharded
            self.recorder.write(ev.UnitAction(unit.event.id, "gather" if unit.unsharded else "free"))
            if self._pauses.is_stepped and unit.unsharded and not unit.prefetching:
                self._pauses.pass_gather(unit.event)
                self._pauses.stop_if_due()

    def on_recompute(self, module: Any) -> None:
        unit = self._owners.get(module)
        if unit is not None and not unit.recomputed:
            unit.recomputed = True
            self.recorder.write(ev.UnitAction(unit.event.id, "recompute"))

    def state_assertion(self, module: Any, *args: Any, **kwargs: Any) -> Observation:
        """Observe a method that asserts a unit's state. Autograd may replace its exception with a bare SystemError."""
        _, error = yield None
        if isinstance(error, (ValueError, AssertionError)):
            expected = [*args, *kwargs.values()][0]
            names = tuple(each.name for each in (expected if isinstance(expected, list) else [expected]))
            self.record_refusal(next(iter(self.handles(module)), module), names, module.training_state.name)

    def record_refusal(self, handle: Any, expected: tuple[str, ...], actual: str) -> None:
        if unit := self._unit(handle):
            self.recorder.write(ev.StateRefused(unit.event.id, expected, actual))

    def refusal_in(self, message: str) -> tuple[tuple[str, ...], str] | None:
        """Return the expected states and the actual one, if a message is from an assertion that is not observed."""
        return None

    def _record_unobserved_refusal(self, exception: BaseException, message: str) -> None:
        if states := self.refusal_in(message):
            values = (value for it in reversed(entries(exception)) for value in variables(it.tb_frame).values())
            if (holder := next((it for it in values if isinstance(it, tuple(self._fields))), None)) is not None:
                self.record_refusal(next(iter(self.handles(holder)), holder), *states)

    def on_forward(self, forward: Forward) -> None:
        if forward.model.wrapper.kind == "FSDP":
            self._announce(forward.module)

    def _announce(self, model: Any) -> None:
        """Record all of a model's units at its first call, so that the map is whole before any has run."""
        if model not in self._announced:
            self._announced[model] = True
            for handle in (handle for module in model.modules() for handle in self.handles(module)):
                self._unit(handle)

    def _announce_uncalled(self, module: Any) -> bool:
        """Find a unit's model before its first forward, as when a state dict is loaded. Returns whether that worked."""
        frames = self.recorder.frames(sys._getframe(1))
        values = (it for frame in frames for it in variables(frame).values() if isinstance(it, torch.nn.Module))
        around = [it for it in values if self.handles(it) and any(part is module for part in it.modules())]
        if around:
            model = max(around, key=lambda it: len(list(it.modules())))
            self.context.models.register(model, frames)
            self._announce(model)
        return bool(self.context.models.place_of(module)[0])

    def shards(self) -> Iterator[tuple[ev.Unit, bool, Shard]]:
        """Yield every parameter under its full path, with its unit and whether that is unsharded now."""
        for handle, unit in list(self._units.items()):
            prefix = "" if unit.event.path == ev.ROOT_UNIT else f"{unit.event.path}."
            for shard in self.shards_of(handle):
                yield unit.event, unit.unsharded, shard._replace(name=prefix + shard.name)

    def on_recovery(self) -> list[str]:
        notes = []
        for root, model in self.context.models.called():
            units = [module for module in root.modules() if self.handles(module)]
            for unit in units:
                self.reset(unit)
            holders = [each for unit in units for each in (unit, *self.handles(unit))]
            if any(
                vars(it)[name].name != "IDLE"
                for it in holders
                for kind, name in self._fields.items()
                if isinstance(it, kind)
            ):
                notes.append(
                    f"`{model.name}` was stopped in the middle of an FSDP step and cannot be repaired: "
                    "run the code that builds and shards it, and its optimizer, again."
                )
        return notes

    def on_error(self, exception: BaseException, error: ev.Error) -> None:
        self._record_unobserved_refusal(exception, error.message)
        self._find_sharded_use(exception, error)

    def _find_sharded_use(self, exception: BaseException, error: ev.Error) -> None:
        """Look for a parameter of a sharded unit among what the failing expression reads."""
        if isinstance(exception, (NameError, KeyError)) or not _SHARD_ERRORS.search(error.message):
            return
        trace, models = entries(exception), self.context.models
        users = [entry.tb_frame for entry in trace if self.recorder.files.is_users_frame(entry.tb_frame)]
        for _, model in self.context.get(Placement).models(user_variables(exception, self.recorder.files)):
            models.register(model, users)  # it may not have had a forward yet
            self._announce(model)
        sharded = {shard.name: (unit, shard) for unit, unsharded, shard in self.shards() if not unsharded}
        start = max((index for index, entry in enumerate(trace) if entry.tb_frame in users[-1:]), default=len(trace))
        for expression in map(Expression, trace[start:] if sharded else ()):
            for node in expression.nodes:
                value = expression.value(node)
                names = [name for name, (_, it) in sharded.items() if value is not None and it.parameter is value]
                if isinstance(node, ast.Attribute) and isinstance(
                    owner := expression.value(node.value), torch.nn.Module
                ):
                    path = models.place_of(owner)[1]
                    names.append(node.attr if path == ev.ROOT_UNIT else f"{path}.{node.attr}")
                for unit, shard in (sharded[name] for name in names if name in sharded):
                    error.sharded_use = ev.ShardedUse(shard.name, unit.path, shard.full_shape, tuple(shard.local.shape))
                    return


def _forward_has_raised() -> bool:
    """Whether nn.Module is running the hooks that it calls even after an exception."""
    trace = sys.exc_info()[2]
    return trace is not None and trace.tb_frame.f_code.co_name == "_call_impl"


def has_gradient(parameter: Any) -> bool:
    """For a flat parameter, whose gradient FSDP1 and fairscale set aside during a step."""
    return parameter.grad is not None or getattr(parameter, "_saved_grad_shard", None) is not None
