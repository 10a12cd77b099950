"""Follows models from device to device, and records where everything is when that matters."""

import sys
import threading
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes import inventory, origins
from distdebug.probes.base import Context, Forward, Observation, Probe
from distdebug.probes.devices.gpus import Gpus
from distdebug.probes.pauses import Pauses
from distdebug.probes.training.parameters import Parameters
from distdebug.recording import events as ev
from distdebug.recording.layouts import problems

_MOST_SURVEYS = 8
"""How often the placement is recorded without being asked for."""


class _Nesting(threading.local):
    moving = False


class Placement(Probe):
    name = "placement"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pauses = context.get(Pauses)
        self._nesting = _Nesting()
        self._moved: Any = WeakIdKeyDictionary()
        self._stepped: Any = WeakIdKeyDictionary()
        self._inputs: Any = WeakIdKeyDictionary()
        self._surveys = 0

    def install(self) -> None:
        self.observe(nn.Module, "_apply", self._apply)

    def _apply(self, module: Any, *_args: Any, **_kwargs: Any) -> Observation:
        """`to`, `cuda` and `cpu` all end here. Two passes over the module's tensors are little beside their copies."""
        if self._nesting.moving:
            return
        before = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
        self._nesting.moving = True
        try:
            yield None
        finally:
            self._nesting.moving = False
        after = (*module.parameters(), *module.buffers())
        if moved := [(old, new) for old, new in zip(before, after, strict=False) if old != new.device]:
            self._record_move(module, moved)

    def _record_move(self, module: Any, moved: list[tuple[Any, Any]]) -> None:
        origin = origins.here("moved", self.recorder.files)
        for _, tensor in moved:
            origins.mark(origins.storage(tensor), origin)
        frames = self.recorder.frames(sys._getframe(1))
        name = self._moved[module] = self._moved.get(module) or self.context.models.name_of(module, frames)
        source, destination = str(moved[0][0]), str(moved[0][1].device)
        self.recorder.write(ev.Moved(self.recorder.site(frames).id, name, source, destination))
        if self._pauses.wanted("placement"):
            self.survey()
            self._pauses.reach("placement", f"`{name}` moved from {source} to {destination}")

    def on_forward(self, forward: Forward) -> None:
        module, name = forward.module, forward.model.name
        first = module not in self._inputs
        self._inputs[module] = tuple(item.entry() for item in inventory.of_inputs(module, forward.args, forward.kwargs))
        if first:
            self._survey_unasked()
        if self._pauses.wanted("placement") and (found := problems(self._layout(name, module))):
            self.survey()
            self._pauses.reach("placement", f"`{name}` is about to run, but {next(iter(found.values()))}")

    def on_optimizer_end(self, optimizer: Any) -> None:
        if optimizer not in self._stepped:
            self._stepped[optimizer] = True
            self._survey_unasked()

    def _survey_unasked(self) -> None:
        """Give the recording a map even of models that are gone when the run ends."""
        self._surveys += 1
        if self._surveys <= _MOST_SURVEYS:
            self.survey()

    def _layout(self, name: str, model: Any) -> ev.Layout:
        return inventory.layout(name, model, self._inputs.get(model, ()), list(self.context.get(Parameters).optimizers))

    def models(self, names: Mapping[str, Any] | None = None) -> list[tuple[str, Any]]:
        """Return the models that were called or moved, and any among the variables in `names`."""
        called = ((model.name, module) for module, model in self.context.models.called())
        variables = [(name, value) for name, value in (names or {}).items() if isinstance(value, nn.Module)]
        # A model is shown under the first of its names. `self` and IPython's `_` say the least.
        vague = [each for each in variables if each[0] == "self" or each[0].startswith("_")]
        moved = ((name, module) for module, name in list(self._moved.items()))
        return inventory.largest([*(each for each in variables if each not in vague), *called, *moved, *vague])

    def survey(self, names: Mapping[str, Any] | None = None) -> None:
        if layouts := tuple(self._layout(name, model) for name, model in self.models(names)):
            self.recorder.write(ev.Placed(layouts, self.context.get(Gpus).own))
