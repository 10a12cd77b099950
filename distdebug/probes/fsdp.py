"""Observes each FSDP unit's state machine in the running library, and pauses between its transitions."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes.board import Board, digest
from distdebug.probes.frames import outwards, variables
from distdebug.probes.fsdp_libraries import FSDP1, FSDP2, Fairscale, Library, Shard
from distdebug.probes.imports import after_import
from distdebug.probes.models import Known, Models
from distdebug.probes.patches import Patches, uncompiled
from distdebug.probes.pauses import Pauses
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev

# These set a unit's state, start its gather, and set the state back. That is no transition.
_PREFETCHERS = ("_prefetch_handle", "use_training_state")


@dataclass(eq=False)
class _Unit:
    event: ev.Unit
    library: Library
    unsharded: bool = False
    prefetching: bool = False
    recomputed: bool = False


class _Observed:
    """Stands in for an attribute, on objects that exist already too. Reading it costs nothing more."""

    def __init__(self, name: str, change: Callable[[Any, str, Any], None]) -> None:
        self._name = name
        self._change = change

    @uncompiled
    def __set__(self, instance: Any, value: Any) -> None:
        self._change(instance, self._name, value)


class Fsdp:
    def __init__(self, recorder: Recorder, models: Models, pauses: Pauses, board: Board, *, observing: bool) -> None:
        self._observing = observing
        self._recorder = recorder
        self._models = models
        self._pauses = pauses
        self._board = board
        self._units: Any = WeakIdKeyDictionary()
        self._owners: Any = WeakIdKeyDictionary()
        self._announced: Any = WeakIdKeyDictionary()
        self._libraries: list[Library] = []
        self._subject = self._transitions = 0

    def install(self, patches: Patches) -> None:
        first = FSDP1()
        for library in (FSDP2(), first):
            self._watch(patches, library)
        if not self._observing:
            patches.wrap(FullyShardedDataParallel, "__init__", _default_to_cpu)
        patches.wrap(FullyShardedDataParallel, "_assert_state", partial(self._assertion, first))
        patches.wrap(_runtime_utils, "_assert_in_training_states", partial(self._assertion, first))
        patches.wrap(_runtime_utils, "_p_assert", partial(self._handle_assertion, first))
        self._patches = Patches()  # for fairscale, which is imported later if at all
        patches.callback(self._patches.close)
        after_import(patches, "fairscale.nn.data_parallel.fully_sharded_data_parallel", self._watch_fairscale)

    def _watch_fairscale(self, module: Any) -> None:
        library = Fairscale(module.FullyShardedDataParallel)
        self._watch(self._patches, library)
        self._patches.wrap(module.FullyShardedDataParallel, "assert_state", partial(self._assertion, library))

    def _watch(self, patches: Patches, library: Library) -> None:
        self._libraries.append(library)
        for carrier, field in library.fields.items():
            patches.replace(carrier, field, _Observed(field, partial(self._set_state, library)))
        owner, *methods = library.sharding
        for method in methods:
            patches.wrap(owner, method, partial(self._gather_or_free, library))

    def begin(self, run: int) -> None:
        self._subject, self._transitions = digest(("transitions", run)), 0

    def _unit(self, library: Library, carrier: Any) -> _Unit | None:
        if not self._recorder.active or torch.compiler.is_compiling():
            return None
        return self._units.get(carrier) or self._meet(library, carrier)

    def _meet(self, library: Library, carrier: Any) -> _Unit | None:
        module = library.module(carrier)
        if module is None:
            return None
        shards = list(library.shards(carrier))
        local = sum(shard.local.numel() * shard.local.element_size() for shard in shards)
        full = sum(math.prod(shard.full_shape) * shard.local.element_size() for shard in shards)
        model, path = self._models.place_of(module)
        event = ev.Unit(self._recorder.new_id(), model, path, library.name, local, full)
        self._recorder.write(event)
        unit = self._units[carrier] = _Unit(event, library)
        for part in module.modules():  # inner units come later, and take their own modules over
            self._owners[part] = unit
        return unit

    def _set_state(self, library: Library, carrier: Any, field: str, state: Any) -> None:
        fields = vars(carrier)
        before = fields.get(field)
        caller = sys._getframe(2).f_code.co_name
        unit = self._unit(library, carrier) if before is not None and before is not state else None
        if unit is not None and caller in _PREFETCHERS:
            unit.prefetching = not unit.prefetching
            if unit.prefetching and not unit.unsharded:
                self._recorder.write(ev.UnitAction(unit.event.id, "prefetch"))
            unit = None
        if unit is None:
            fields[field] = state
            return
        self._pauses.stop_if_due()
        fields[field] = state
        unit.recomputed = False
        recomputing = state.name.startswith("FORWARD") and before.name != "IDLE" and _in_backward()
        self._recorder.write(ev.Transition(unit.event.id, before.name, state.name, recomputing))
        self._transitions += 1
        if self._pauses.wanted("fsdp"):
            posted = self._board.post([(self._subject, digest((unit.event.path, state.name)))], self._transitions)
            diverges = self._board.contradicted(posted)
            self._pauses.pass_transition(unit.event, state.name, diverges=diverges)
            # Nothing follows from IDLE, and the gather that follows a divergence would never end.
            if state.name == "IDLE" or diverges:
                self._pauses.stop_if_due()

    def _gather_or_free(
        self, library: Library, original: Callable[..., Any], carrier: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(carrier, *args, **kwargs)
        unit = self._unit(library, carrier)
        if unit is not None and library.is_unsharded(carrier) != unit.unsharded:
            unit.unsharded = not unit.unsharded
            self._recorder.write(ev.UnitAction(unit.event.id, "gather" if unit.unsharded else "free"))
            if unit.unsharded and not unit.prefetching:
                self._pauses.pass_gather(unit.event)
                self._pauses.stop_if_due()
        return result

    def recomputing(self, module: Any) -> None:
        """A module's forward is running within a backward."""
        unit = self._owners.get(module)
        if unit is not None and not unit.recomputed:
            unit.recomputed = True
            self._recorder.write(ev.UnitAction(unit.event.id, "recompute"))

    def _assertion(self, library: Library, original: Callable[..., Any], state: Any, expected: Any) -> Any:
        """Recorded as it fails, because autograd may replace the exception with a bare SystemError."""
        try:
            return original(state, expected)
        except (ValueError, AssertionError):
            names = tuple(each.name for each in (expected if isinstance(expected, list) else [expected]))
            self._refused(library, next(iter(library.carriers(state)), state), names, state.training_state.name)
            raise

    def _handle_assertion(
        self, library: Library, original: Callable[..., Any], holds: Any, text: str, *args: Any, **kwargs: Any
    ) -> Any:
        if not holds and (expected := re.findall(r"`((?:BACKWARD|FORWARD|IDLE)\w*)`", text)):
            handles = (variables(frame).get("handle") for frame in outwards(sys._getframe()))
            if handle := next(filter(None, handles), None):
                self._refused(library, handle, tuple(expected), handle._training_state.name)
        return original(holds, text, *args, **kwargs)

    def _refused(self, library: Library, carrier: Any, expected: tuple[str, ...], actual: str) -> None:
        if unit := self._unit(library, carrier):
            self._recorder.write(ev.StateRefused(unit.event.id, expected, actual))

    def before_forward(self, model: Any, known: Known, *_: Any) -> None:
        """Announce all of a model's units at its first call, so that the map is whole before any has run."""
        if known.wrapper == "FSDP" and model not in self._announced:
            self._announced[model] = True
            for module, library in product(model.modules(), self._libraries):
                for carrier in library.carriers(module):
                    self._unit(library, carrier)

    def shards(self) -> Iterator[tuple[ev.Unit, bool, Shard]]:
        """Every parameter under its full path, with its unit and whether that is unsharded now."""
        for carrier, unit in list(self._units.items()):
            prefix = "" if unit.event.path == ev.ROOT_UNIT else f"{unit.event.path}."
            for shard in unit.library.shards(carrier):
                yield unit.event, unit.unsharded, shard._replace(name=prefix + shard.name)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _default_to_cpu(original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """With no accelerator, FSDP1 refuses to run unless it is told to use the CPU."""
    if kwargs.get("device_id") is None and len(args) < 10 and torch._C._get_accelerator().type == "cpu":
        kwargs["device_id"] = torch.device("cpu")
    original(wrapper, *args, **kwargs)
