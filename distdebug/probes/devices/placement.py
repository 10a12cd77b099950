"""Follows models from device to device, and records where everything is when that matters."""

import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from distdebug.probes import inventory, origins, suite
from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.devices.homes import Allotment, home_of
from distdebug.probes.devices.model_names import ModelNames
from distdebug.probes.inventory import Item
from distdebug.probes.pauses import Pauses
from distdebug.probes.training.parameters import Parameters
from distdebug.probes.weak import WeakIdMap
from distdebug.probes.wrappers import unwrapped
from distdebug.recording import events as ev
from distdebug.recording.layouts import problems, with_operands
from distdebug.text.words import count, listing

_MOST_SURVEYS = 8
"""How often the placement is recorded without being asked for."""


class _Nesting(threading.local):
    moving = False


class Placement(Probe):
    name = "placement"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pauses = context.get(Pauses)
        self._names = context.get(ModelNames)
        self._nesting = _Nesting()
        self._stepped = WeakIdMap[bool]()
        self._inputs = WeakIdMap[tuple[ev.Entry, ...]]()
        self._accepted = WeakIdMap[list[str]]()
        """For each model, the devices of the inputs of its last forward that succeeded since anything moved."""
        self._ran_on = WeakIdMap[dict[str, Any]]()
        """For each module of such a model, the devices of its own tensors then."""
        self._operands: tuple[ev.Entry, ...] = ()
        """The two tensors of this run's device error, with the misplaced one first."""
        self._surveys = 0

    def install(self) -> None:
        self.observe(nn.Module, "_apply", self._move)
        self.observe(nn.Module, "load_state_dict", self._load_state_dict)

    def on_run_start(self, run: int) -> None:
        self._operands = ()

    # Moves

    def _move(self, module: Any, *_args: Any, **_kwargs: Any) -> Observation:
        """`to`, `cuda` and `cpu` all end here. Two passes over the module's tensors are little beside their copies."""
        if self._nesting.moving:
            return
        before = _devices(module)
        self._nesting.moving = True
        try:
            yield None
        finally:
            self._nesting.moving = False
        if moved := _moved(module, before):
            origin = origins.here("moved", self.recorder.files)
            for _, tensor in moved:
                origins.mark(origins.storage(tensor), origin)
            self._record_move(module, moved)

    def _load_state_dict(self, module: Any, *_args: Any, **_kwargs: Any) -> Observation:
        """With `assign=True`, the module takes the given tensors, with their devices and their origins."""
        before = _devices(module)
        yield None
        if moved := _moved(module, before):
            self._record_move(module, moved)

    def _record_move(self, module: Any, moved: list[tuple[Any, Any]]) -> None:
        self._accepted.clear()
        parts = set(map(id, module.modules()))
        for model in [model for model in self._inputs if id(unwrapped(model)) in parts]:
            self._inputs[model] = ()  # they were meant for the old device
        self._names.remember(module)
        pauses = self._pauses.wanted("placement")
        # Finding a path reads every model, which is too slow for a program that moves its layers one by one.
        name = self._names.path_of(module) if pauses else type(unwrapped(module)).__name__
        source, destination = str(moved[0][0]), str(moved[0][1].device)
        site = self.recorder.site(self.recorder.frames(sys._getframe(1)))
        self.recorder.write(ev.Moved(site.id, name, source, destination))
        if pauses:
            self.survey()
            self._pauses.reach("placement", f"`{name}` moved from {source} to {destination}")

    def pause_after_load(self, items: list[Item]) -> None:
        """Show what torch.load has returned beside the models, before the program does anything with it."""
        entries, gpus = [item.entry() for item in items], self.context.get(Gpus).allotment
        shown = tuple(entry for entry in entries if entry.device != "cpu") or tuple(entries)
        devices = sorted({entry.device for entry in shown})
        self.survey(extra=[ev.Layout("torch.load()", shown, home=gpus.own if gpus.taken.intersection(devices) else "")])
        self._pauses.reach("placement", f"torch.load put {count(len(shown), 'tensor')} on {listing(devices)}")

    # Training

    def on_forward(self, forward: Forward) -> None:
        module = forward.module
        first = module not in self._inputs
        self._inputs[module] = tuple(item.entry() for item in forward.inputs)
        if first:
            name = forward.model.name
            self._names.remember(module, "" if name == type(unwrapped(module)).__name__ else name)
            self._survey_unasked()
        if self._pauses.wanted("placement") and problems(layout := self._layout("", module)):
            name = self._names.path_of(module)
            self.survey()
            problem = next(iter(problems(replace(layout, name=name)).values()))
            self._pauses.reach("placement", f"`{name}` is about to run, but {problem}")

    def on_output(self, module: Any, output: Any) -> None:
        """A forward that succeeds shows that its devices are meant. One that raises has no output."""
        if output is not None and torch.cuda.is_initialized():
            if module not in self._accepted:
                self._ran_on.update({part: _devices(part, recurse=False) for part in module.modules()})
            self._accepted[module] = [entry.device for entry in self._inputs.get(module, ())]

    def on_optimizer_end(self, optimizer: Any) -> None:
        if optimizer not in self._stepped:
            self._stepped[optimizer] = True
            self._survey_unasked()

    # The map

    def blame(self, odd: ev.Entry, other: ev.Entry, names: Mapping[str, Any]) -> None:
        """Put the tensors of a device error on the map, so that it shows what the finding names."""
        self._operands = odd, other
        self.survey(names)

    def _survey_unasked(self) -> None:
        """Give the recording a map even of models that are gone when the run ends."""
        self._surveys += 1
        if self._surveys <= _MOST_SURVEYS:
            self.survey()

    def models(self, names: Mapping[str, Any] | None = None) -> list[tuple[str, Any]]:
        return self._names.models(names)

    def _layout(self, name: str, model: Any) -> ev.Layout:
        optimizers = list(self.context.get(Parameters).optimizers)
        return self.judge(inventory.layout(name, model, self._inputs.get(model, ()), optimizers), model)

    def judge(self, layout: ev.Layout, model: Any) -> ev.Layout:
        """Add to a layout where its model belongs, by the rank's own device and by what has run."""
        holders = ((part, devices) for part in model.modules() if (devices := _devices(part, recurse=False)))
        has_run = all(self._ran_on.get(part) == devices for part, devices in holders)
        inputs = [entry.device for entry in layout.entries if entry.role == "input"]
        layout = replace(layout, ran=has_run and self._accepted.get(model) == inputs)
        return replace(layout, home=home_of(layout, model, self.context.get(Gpus).allotment, has_run=has_run))

    def survey(self, names: Mapping[str, Any] | None = None, extra: Iterable[ev.Layout] = ()) -> None:
        layouts = (*(self._layout(name, model) for name, model in self.models(names)), *extra)
        if layouts := with_operands(layouts, *self._operands) if self._operands else layouts:
            self.recorder.write(ev.Placed(layouts, self.context.get(Gpus).own))


def judge(layout: ev.Layout, model: Any) -> ev.Layout:
    """Add to a layout where its model belongs, in a rank or in any other process."""
    if suite.contexts:
        return suite.contexts[-1].get(Placement).judge(layout, model)
    return replace(layout, home=home_of(layout, model, Allotment()))


def _tensors(module: Any, *, recurse: bool = True) -> Iterator[tuple[str, Any]]:
    yield from module.named_parameters(recurse=recurse, remove_duplicate=False)
    yield from module.named_buffers(recurse=recurse, remove_duplicate=False)


def _devices(module: Any, *, recurse: bool = True) -> dict[str, Any]:
    return {name: tensor.device for name, tensor in _tensors(module, recurse=recurse)}


def _moved(module: Any, before: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Return the tensors whose device has changed, each after its old one."""
    return [(before[name], it) for name, it in _tensors(module) if before.get(name, it.device) != it.device]
