"""The checks for jobs that finish but are wrong. They only read, and add no collectives."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from distdebug.probes import inventory
from distdebug.probes.arguments import tensors_in
from distdebug.probes.board import digest
from distdebug.probes.collectives import Collectives
from distdebug.probes.frames import outwards
from distdebug.probes.models import Known
from distdebug.probes.nonfinite import NonFinite
from distdebug.probes.origins import Origin
from distdebug.probes.parameters import Parameters
from distdebug.probes.patches import Patches
from distdebug.probes.progress import Progress
from distdebug.probes.readings import Readings, checksum, is_capturing, plain, unobserved
from distdebug.probes.recorder import Recorder
from distdebug.probes.replicas import Replicas
from distdebug.recording import events as ev

_FED_FORWARDS = 16
"""Ranks that share their data do so from the start."""


class Silent:
    def __init__(
        self,
        recorder: Recorder,
        progress: Progress,
        collectives: Collectives,
        parameters: Parameters,
        optimizers: Mapping[Any, Origin],
        every_step: bool,
    ) -> None:
        self._recorder = recorder
        self._progress = progress
        self._collectives = collectives
        self._parameters = parameters
        self._readings = Readings()
        self._replicas = Replicas(recorder, parameters, self._readings, optimizers, every_step)
        self._nonfinite = NonFinite(recorder, parameters, self._readings, optimizers, every_step)
        self._samplers: Any = WeakIdKeyDictionary()
        self._forwards: Counter[str] = Counter()
        self._stepping: int | None = None

    def install(self, patches: Patches) -> None:
        self._parameters.install(patches)
        progress = self._progress
        progress.on_forward.append(self._forward)
        progress.on_output.append(self._output)
        progress.on_backward.append(self._backward)
        progress.on_optimizer_start.append(self._before_step)
        progress.on_optimizer.insert(0, self._after_step)  # before a pause lets the user change anything
        progress.on_loader.append(self._loader)

    def begin(self) -> None:
        self._readings.clear()
        self._replicas.begin()
        self._nonfinite.begin()
        self._forwards.clear()
        self._collectives.on_reduce = self._stepping = None

    def end(self) -> None:
        self._readings.deliver()

    def _forward(self, module: Any, known: Known, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        step = self._progress.forward
        if self._stepping is not None and not _in_optimizer():  # its step raised
            self._stepping = None
        self._replicas.on_forward(module, known, step)
        if is_capturing():
            return
        self._nonfinite.on_forward(module, step, args, kwargs)
        if step.grad and module.training and self._forwards[known.name] < _FED_FORWARDS:
            self._forwards[known.name] += 1
            self._record_inputs(step, [item.tensor for item in inventory.of_inputs(module, args, kwargs)])

    def _record_inputs(self, step: ev.Step, inputs: list[Any]) -> None:
        nth = self._forwards[step.name]
        with unobserved():
            # A sum cannot tell the order of rows, nor one one-hot batch from another, so parts are summed too.
            flat = [tensor.detach().flatten() for tensor in map(plain, inputs) if tensor is not None]
            sums = [checksum(part) for each in flat for part in (each, each[::3], each[: len(each) // 2 + 1 : 7])]
        if sums:
            self._readings.ask(
                sums, lambda numbers: self._recorder.write(ev.InputChecksum(step.site, step.name, nth, digest(numbers)))
            )

    def _output(self, module: Any, output: Any, outermost: bool) -> None:
        if not (outermost and is_capturing()):
            self._nonfinite.on_output(module, output, outermost)

    def _backward(self, losses: Any, site: int) -> None:
        self._replicas.on_backward()
        if not is_capturing():
            self._nonfinite.on_backward(losses, site, self._replicas.steps + 1)
            # Gradients are reduced from here until the step, and other collectives need not pay for the look.
            self._collectives.on_reduce = self._reduce

    def _reduce(self, call: ev.Call, data: Any) -> None:
        for tensor in map(plain, tensors_in(data)):
            if tensor is not None and not is_capturing():
                self._replicas.on_reduce(call, tensor)
                self._nonfinite.on_reduce(call, tensor)

    def _before_step(self, optimizer: Any) -> None:
        # ZeRO steps an inner optimizer, and then shares the result. One that runs in a backward is in mid-step too.
        inner = self._stepping is not None
        if not (inner or is_capturing() or torch._C._current_graph_task_id() != -1):
            self._stepping = id(optimizer)
            self._replicas.before_step(optimizer)

    def _after_step(self, optimizer: Any) -> None:
        if self._stepping == id(optimizer):
            self._collectives.on_reduce = self._stepping = None
            self._replicas.after_step(optimizer)
            self._nonfinite.after_step()

    def _loader(self, iterator: Any, name: str) -> None:
        sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
        if getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__ and sampler.shuffle:
            serial = self._samplers.setdefault(sampler, self._recorder.new_id())
            self._recorder.write(ev.Shuffled(name, serial, int(sampler.seed), int(sampler.epoch)))


def _in_optimizer() -> bool:
    return any(frame.f_code.co_filename.endswith("optim/optimizer.py") for frame in outwards(sys._getframe()))
