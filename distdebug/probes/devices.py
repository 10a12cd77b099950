"""Follows models from device to device, and records where everything is when that matters."""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes import inventory, origins
from distdebug.probes.models import Known, Models
from distdebug.probes.patches import Patches
from distdebug.probes.pauses import Pauses
from distdebug.probes.recorder import Recorder
from distdebug.recording import events as ev
from distdebug.recording.layouts import problems

_MOST_SURVEYS = 8
"""In one run, of those that nobody asked for."""


class _Nesting(threading.local):
    moving = False


class Devices:
    def __init__(self, recorder: Recorder, models: Models, pauses: Pauses) -> None:
        self._recorder = recorder
        self._models = models
        self._pauses = pauses
        self._nesting = _Nesting()
        self._moved: Any = WeakIdKeyDictionary()
        self._stepped: Any = WeakIdKeyDictionary()
        self._inputs: Any = WeakIdKeyDictionary()
        self._loads: dict[int, origins.Origin] = {}
        self._reported: set[int] = set()
        self._chosen: int | None = None
        self._surveys = 0
        self.optimizers: Any = WeakIdKeyDictionary()
        """Each with where it was made."""
        self.first_uses: Mapping[int, origins.Origin] = {}
        """By device. Only the simulator knows these."""

    def install(self, patches: Patches) -> None:
        patches.wrap(nn.Module, "_apply", self._apply)
        patches.wrap(torch, "load", self._load)
        patches.wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        patches.wrap(torch.cuda, "set_device", self._set_device)
        patches.wrap(torch.accelerator, "set_device_index", self._set_device)

    @property
    def expected(self) -> str:
        """The GPU that is this rank's own: the one it chose, unless that is the default."""
        if not torch.cuda.is_initialized():
            return ""
        return f"cuda:{self._chosen or self._recorder.rank % torch.cuda.device_count()}"

    def share_current_device(self) -> None:
        """Each thread has a current device of its own, which begins as cuda:0."""
        if self._chosen:
            torch.cuda.set_device(self._chosen)

    def _set_device(self, original: Callable[..., Any], device: Any) -> None:
        original(device)
        if threading.current_thread() is threading.main_thread():
            self._chosen = torch.cuda.current_device()

    def _new_optimizer(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.optimizers[optimizer] = origins.here("made", self._recorder.files)

    def _apply(self, original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """`to`, `cuda` and `cpu` all end here. Two passes over the module's tensors are little beside their copies."""
        if self._nesting.moving or not self._recorder.active or torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        before = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
        self._nesting.moving = True
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._nesting.moving = False
        after = (*module.parameters(), *module.buffers())
        if moved := [(old, new) for old, new in zip(before, after, strict=False) if old != new.device]:
            self._recorder.harmless(self._record_move, module, moved)
        return result

    def _record_move(self, module: Any, moved: list[tuple[Any, Any]]) -> None:
        origin = origins.here("moved", self._recorder.files)
        for _, tensor in moved:
            origins.mark(origins.storage(tensor), origin)
        frames = self._recorder.frames(sys._getframe(1))
        name = self._moved[module] = self._moved.get(module) or self._models.variable(module, frames)
        source, destination = str(moved[0][0]), str(moved[0][1].device)
        self._recorder.write(ev.Moved(self._recorder.site(frames).id, name, source, destination))
        if self._pauses.wanted("placement"):
            self.survey()
            self._pauses.reach("placement", f"`{name}` moved from {source} to {destination}")

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if torch.cuda.is_initialized() and len(args) < 2 and kwargs.get("map_location") is None:
            origin = origins.here("loaded", self._recorder.files)
            for _, found in inventory.leaves(result, "", (torch.Tensor, nn.Module)):
                for tensor in found.parameters() if isinstance(found, nn.Module) else [found]:
                    if tensor.is_cuda:
                        origins.mark(origins.storage(tensor), origin)
                        self._loads.setdefault(tensor.device.index, origin)
        return result

    def before_forward(self, model: Any, known: Known, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        first = model not in self._inputs
        self._inputs[model] = tuple(item.entry() for item in inventory.of_inputs(model, args, kwargs))
        if first:
            self._survey_unasked()
        if self._pauses.wanted("placement") and (found := problems(self._layout(known.name, model))):
            self.survey()
            self._pauses.reach("placement", f"`{known.name}` is about to run, but {next(iter(found.values()))}")

    def after_optimizer(self, optimizer: Any) -> None:
        if optimizer not in self._stepped:
            self._stepped[optimizer] = True
            self._survey_unasked()

    def _survey_unasked(self) -> None:
        """So that a recording has a map, even of models that are gone when the run ends."""
        self._surveys += 1
        if self._surveys <= _MOST_SURVEYS:
            self.survey()

    def _layout(self, name: str, model: Any) -> ev.Layout:
        return inventory.layout(name, model, self._inputs.get(model, ()), list(self.optimizers))

    def models(self, names: Mapping[str, Any] | None = None) -> list[tuple[str, Any]]:
        """Those that were called, moved or wrapped, and any among the variables in `names`."""
        variables = [(name, value) for name, value in (names or {}).items() if isinstance(value, nn.Module)]
        return inventory.largest(
            [
                *((name, model) for name, model in variables if name != "self" and not name.startswith("_")),
                *((known.name, model) for model, known in self._models.roots()),
                *((name, model) for model, name in list(self._moved.items())),
            ]
        )

    def survey(self, names: Mapping[str, Any] | None = None) -> None:
        layouts = tuple(self._layout(name, model) for name, model in self.models(names))
        if layouts:
            self._recorder.write(ev.Placed(layouts, self.expected))

    def record_memory(self) -> None:
        """The allocator's own counters, which need no word with the GPU."""
        for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
            if torch._C._cuda_hasPrimaryContext(index):
                uuid = str(torch.cuda.get_device_properties(index).uuid)
                held = torch.cuda.memory_allocated(index), torch.cuda.memory_reserved(index)
                self._recorder.write(ev.GpuMemory(f"cuda:{index}", uuid, *held))

    def record_use(self) -> None:
        """Which GPUs this rank has a context on, if that has changed."""
        if not torch.cuda.is_initialized():
            return
        count = torch.cuda.device_count()
        used = {index for index in range(count) if torch._C._cuda_hasPrimaryContext(index)}
        if used == self._reported:
            return
        self._reported = used
        uses = []
        for index in sorted(used):
            origin = self._loads.get(index) or self.first_uses.get(index)
            stack = self._recorder.stack(origin.positions) if origin else ()
            peak = torch.cuda.max_memory_allocated(index)
            uses.append(ev.GpuUse(f"cuda:{index}", peak, stack, index in self._loads))
        self._recorder.write(ev.UsedGpus(tuple(uses), self.expected, count, self._chosen is not None))
